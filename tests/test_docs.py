"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import doctest
import logging
import os
import re
import sys
import types

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import DEVICE, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    yield
    logging.getLogger("minifuser").setLevel(logging.NOTSET)


@each_page([page for page in PAGES if page != RECIPES and BLOCK.search(page.read_text())])
def test_the_code_runs(page, isolated, monkeypatch):
    module = types.ModuleType(f"manual_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dynamo imports a function's globals by name
    names = vars(module)
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            examples = doctest.DocTestParser().get_doctest(code, names, page.name, page.name, 0)
            assert doctest.DocTestRunner().run(examples).failed == 0


PREAMBLE, *SECTIONS = re.split(r"^## ", RECIPES.read_text(), flags=re.MULTILINE)
NEEDS = {"Trainer": "accelerate", "import peft": "peft"}


def run_recipe(section):
    """What it leaves behind: tokens, or the changes to weights and their gradients."""
    torch.manual_seed(0)
    names = {"__name__": "recipes"}
    exec(BLOCK.search(PREAMBLE)[2], names)
    weights = [*names["model"].parameters()]
    before = torch.nn.utils.parameters_to_vector(weights).detach()
    for _, code in BLOCK.findall(section):
        exec(compile(code, RECIPES.name, "exec"), names)
    if "tokens" in names:
        return [names["tokens"].double()]
    gradients = [x.grad.flatten() for x in names["model"].parameters() if x.grad is not None]
    change = torch.nn.utils.parameters_to_vector(weights).detach() - before
    return [change, torch.cat([change[:0], *gradients])]


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0].strip("`"))
def test_a_recipe_does_what_eager_does(section, isolated, monkeypatch):
    """With no GPU it only traces, unless MINIFUSER_RECIPES=kernels: emulating a model takes minutes."""
    for module in ["transformers", *(module for sign, module in NEEDS.items() if sign in section)]:
        pytest.importorskip(module)
    monkeypatch.setattr("transformers.CompileConfig._compile_all_devices", True)
    if not (has_kernels := DEVICE == "cuda" or os.environ.get("MINIFUSER_RECIPES") == "kernels"):
        monkeypatch.delenv("MINIFUSER_EMULATE")
    with torch.compiler.set_stance("force_eager"), monkeypatch.context() as plain:
        plain.setattr(mf.nn.functional, "linear_cross_entropy", lambda x, w, y: F.cross_entropy(x @ w.t(), y))
        expected = run_recipe(section)
    before = mf.stats()
    actual = run_recipe(section)
    assert mf.stats().launches > before.launches if has_kernels else mf.stats().fallbacks > before.fallbacks
    assert any(x.any() for x in expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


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
