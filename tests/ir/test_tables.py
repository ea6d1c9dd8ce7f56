"""Each rule table has a row for exactly the ops that can reach it."""

import re

import pytest
import torch

import minifuser as mf
from minifuser.autodiff.derivatives import DERIVATIVES
from minifuser.autodiff.rules import REVERSE_RULES
from minifuser.autodiff.totals import TOTALS
from minifuser.codegen.expressions import SPELLINGS
from minifuser.ir import primitives
from minifuser.ir.combiners import COMBINERS, REDUCTIONS, SCANS
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.graph import topological
from minifuser.ir.reference import MEANINGS
from minifuser.lowering.lower import LOWERINGS
from minifuser.lowering.verifier import TYPINGS
from minifuser.specialize.concretize import BUILDERS
from minifuser.specialize.links import LINKS
from minifuser.specialize.shapes import SHAPE_CHECKS
from minifuser.specialize.simplify import FITS
from tests.support import ROOT, build
from tests.support.programs import EVERY_PRIMITIVE, program_of

TABLES = [MEANINGS, SHAPE_CHECKS, BUILDERS, FITS, LINKS, LOWERINGS, TYPINGS, SPELLINGS, COMBINERS, REDUCTIONS]
TABLES += [REVERSE_RULES, DERIVATIVES, TOTALS]


def test_the_tables_over_a_fusion():
    used = {value.op for value in build(*EVERY_PRIMITIVE).values()} - {"input", "scalar"}
    assert used == set(primitives.__all__) == MEANINGS.keys() == SHAPE_CHECKS.keys() == BUILDERS.keys()


def test_the_tables_of_gradients():
    assert REVERSE_RULES.keys() == set(primitives.__all__)
    assert TOTALS.keys() == REDUCTIONS.keys() | SCANS.keys()
    assert DERIVATIVES.keys() == ELEMENTWISE.keys()
    assert [name for name, row in DERIVATIVES.items() if len(row) not in (0, ELEMENTWISE[name].arity)] == []


def test_the_tables_over_a_concrete_graph():
    ops = {node.op for node in topological(program_of(*EVERY_PRIMITIVE).graph.results)}
    assert LOWERINGS.keys() == ops  # no kernel computes an empty tensor
    assert LINKS.keys() == ops | {"empty"}
    assert FITS.keys() == ops - {"output"} | {"empty"}


def test_the_tables_over_a_body():
    bodies = [each.body for each in program_of(*EVERY_PRIMITIVE).arrangements]
    ops = {scalar.op for body in bodies for scalar in body.scalars} | ELEMENTWISE.keys()
    assert TYPINGS.keys() == ops
    assert SPELLINGS.keys() == ops - {"constant", "reduce", "scan", "field", "store"}


def test_the_combiners_are_the_accumulators_of_the_device_library():
    library = (ROOT / "minifuser/codegen/templates/accumulators.cuh").read_text()
    defined = re.findall(
        r"^template <class T> (?:struct|using) (?:alignas\(\w+\) )*(\w+)", library, re.MULTILINE
    )
    assert COMBINERS.keys() == set(defined)
    assert {row.combiner for row in REDUCTIONS.values()} <= COMBINERS.keys()


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_a_missing_row_is_an_error_that_names_the_op_and_the_table(table):
    assert globals()[table.name] is table
    with pytest.raises(mf.CompileError, match=f"`sort` has no row in the table {table.name}"):
        table["sort"]


@pytest.mark.parametrize(
    "table", [SHAPE_CHECKS, BUILDERS, FITS, LINKS, LOWERINGS], ids=lambda table: table.name
)
def test_no_stage_falls_back_on_a_default(table, monkeypatch):
    monkeypatch.delitem(table, "expand")
    with pytest.raises(mf.CompileError, match=f"`expand` has no row in the table {table.name}"):
        program_of(lambda x: primitives.expand(x, (2, *x.shape)), [torch.ones(3)])
