"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import doctest
import logging
import re

import pytest
import torch

import minifuser as mf
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    yield
    logging.getLogger("minifuser").setLevel(logging.NOTSET)


@each_page([page for page in PAGES if BLOCK.search(page.read_text())])
def test_the_code_runs(page, isolated):
    names = {"__name__": page.stem}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            examples = doctest.DocTestParser().get_doctest(code, names, page.name, page.name, 0)
            assert doctest.DocTestRunner().run(examples).failed == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_public_name_is_in_the_manual():
    text = " ".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"\w+", text))
    for prefix, endings in re.findall(r"(\w+)\{([\w,]+)\}", text):
        words.update(prefix + ending for ending in endings.split(","))
    assert not {*mf.__all__, *mf.nn.__all__, *mf.nn.functional.__all__} - words
