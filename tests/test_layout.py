"""The tests mirror the package, and share helpers only through `tests.support`."""

import re

from tests.support import ROOT


def test_each_folder_of_tests_is_named_for_one_of_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert [folder for folder in folders if not (ROOT / "minifuser" / folder).is_dir()] == []


def test_nothing_imports_a_test():
    sources = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    imports = re.compile(r"^\s*(from|import) tests\.(?!support\b)", re.MULTILINE)
    assert [path for path in sources if imports.search(path.read_text())] == []
