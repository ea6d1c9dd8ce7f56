"""The verifier passes the bodies that lowering makes, and refuses each kind of broken one."""

from dataclasses import replace

import pytest
import torch

import minifuser as mf
from minifuser.lowering.body import Level, Scalar
from minifuser.lowering.indexing import Axis
from minifuser.lowering.online import make_online
from minifuser.lowering.verifier import verify_body
from tests.support.programs import EVERY_PRIMITIVE, program_of
from tests.support.schedules import CASES

FUSIONS = {name: (fused, inputs) for name, (fused, _, inputs) in CASES.items()} | {"all": EVERY_PRIMITIVE}


@pytest.mark.parametrize("name", FUSIONS)
def test_real_bodies_pass(name, any_size):
    bodies = [each.body for each in program_of(*FUSIONS[name]).arrangements]
    assert bodies
    for body in bodies:
        verify_body(body)
        verify_body(make_online(body))


@pytest.fixture(scope="module")
def body():
    """It has a gather, a total and a trailing sum."""

    def fused(x, table, picks):
        y = x * mf.gather(table, 1, picks)
        return y - mf.sum(y, 1, keepdim=True), mf.sum(y, 0)

    inputs = [torch.ones(64, 8), torch.ones(64, 5), torch.zeros(64, 8, dtype=torch.int64)]
    (arrangement,) = program_of(fused, inputs).arrangements
    verify_body(arrangement.body)
    return arrangement.body


def changed(body, op, change):
    return body.rewrite(lambda _, x: replace(x, **change(x)) if x.op == op else x)


def subtracting(body, value):
    return changed(body, "sub", lambda x: {"operands": (x.operands[0], value)})


FAULTS = {
    "needs rows and columns": lambda b: replace(b, levels=b.levels[1:]),
    "each axis in one level": lambda b: replace(b, levels=(Level(b.axes), b.levels[1])),
    "must end in its stores": lambda b: replace(b, stores=b.stores[0].operands),
    "one for each place": lambda b: replace(b, stores=(*b.stores, replace(b.stores[0]))),
    "does not walk": lambda b: changed(b, "load", lambda x: {"index": x.index + Axis(2).expr}),
    "before it is checked": lambda b: changed(b, "load", lambda _: {"operands": ()}),
    "load .* cannot give torch.float64": lambda b: changed(b, "load", lambda _: {"dtype": torch.float64}),
    "sub .* cannot give": lambda b: subtracting(b, Scalar("constant", torch.int64, detail=1)),
    "mul .* cannot give": lambda b: changed(b, "mul", lambda x: {"operands": x.operands[:1]}),
    "reduce .* cannot give": lambda b: changed(b, "reduce", lambda _: {"detail": "ArgMax"}),
    "cannot read a reduce": lambda b: subtracting(b, b.totals[0]),
    "before it is complete": lambda b: subtracting(b, b.stores[1].operands[0]),
    "Sum does not offer": lambda b: changed(b, "field", lambda _: {"detail": "peak"}),
    "whole levels": lambda b: changed(b, "reduce", lambda _: {"over": frozenset(b.axes)}),
    "to one address": lambda b: changed(b, "store", lambda _: {"index": b.columns[0].expr}),
    "`sort` has no row in the table TYPINGS": lambda b: changed(b, "mul", lambda _: {"op": "sort"}),
    "`Median` has no row in the table COMBINERS": lambda b: changed(
        b, "reduce", lambda _: {"detail": "Median"}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_broken_bodies_are_refused(body, message):
    with pytest.raises(mf.CompileError, match=message):
        verify_body(FAULTS[message](body))
