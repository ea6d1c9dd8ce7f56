"""Planning grows no faster than its graph, up to the stated limits. Work is counted in Python calls."""

import itertools
import sys

import pytest
import torch

import minifuser as mf
from benchmarks.planning import GRAPHS, plan
from minifuser.ir import sizes
from minifuser.ir.fusion import MAX_FUSION_INPUTS
from minifuser.runtime.inputs import InputRules
from minifuser.specialize.facts import Facts
from tests.support import build, check, randn, to_device

STEPS = {"chain": 15, "sum": 15, "interleave": 4, "roll": 5, "recurrence": 10, "updates": 10}


def calls_to_plan(graph, steps):
    calls = itertools.count()

    def count(*_):
        next(calls)

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        plan(graph, steps)
    finally:
        sys.settrace(earlier)
    return next(calls)


@pytest.mark.parametrize("name", GRAPHS)
def test_ten_times_the_graph_is_at_most_fifteen_times_the_work(name, monkeypatch):
    if name == "chain":  # with small kernels, a short chain needs many cuts
        monkeypatch.setattr("minifuser.lowering.lower.MAX_VALUES", 20)
        monkeypatch.setattr("minifuser.scheduler.cuts.MAX_VALUES", 20)
    graph, steps = GRAPHS[name], STEPS[name]
    assert calls_to_plan(graph, 10 * steps) <= 15 * calls_to_plan(graph, steps)


def test_nested_cats_give_the_right_values_once_they_are_cut():
    def program(ops, x):
        for i in range(7):
            x = x + ops.cat([x[:, 1:], x[:, :1]], 1)
            x = ops.select_scatter(x, ops.select(x, 1, i) * 0.25, 1, i + 1)
        return x

    check(lambda x: program(mf, x), lambda x: program(torch, x), [randn(2, 9).round()])


def test_a_slice_of_a_cat_that_is_one_piece():
    def program(ops, x, y):
        joined = ops.cat([x, y, x], 1)
        return joined[:, 3:5] + 1, joined[:, 3:7:2] + 1, joined[:, 2:4] + 1

    inputs = [randn(2, 3), randn(2, 2, seed=1)]
    executor = mf.FusionExecutorCache(build(lambda x, y: program(mf, x, y), inputs, concrete=True))
    outputs = executor.runFusionWithInputs(list(map(to_device, inputs)))
    assert [x.tolist() for x in outputs] == [x.tolist() for x in program(torch, *inputs)]


def test_a_broadcast_of_many_sizes_stays_shallow_and_right():
    symbols = [sizes.Symbol(f"n{n}") for n in range(1000)]
    size = 1
    for symbol in symbols:
        size = sizes.broadcast([size, symbol.expr])
    assert sizes.nesting(size) <= 5 and sizes.symbols(size) == set(symbols)
    assert sizes.evaluate(size, dict.fromkeys(symbols, 1) | {symbols[77]: 5}) == 5


def test_a_size_with_a_term_for_each_input_compiles():
    facts = Facts()
    length = sizes.total([facts.symbol(f"n{n}", 2) * (-1) ** n for n in range(MAX_FUSION_INPUTS)])
    assert facts.compile_sizes([length])(*range(MAX_FUSION_INPUTS)) == (-MAX_FUSION_INPUTS // 2,)


def doubling(count):
    with mf.FusionGuard(mf.Fusion()) as fusion:
        for _ in range(count):
            fusion.addInput(x := mf.makeSymbolicTensor(1))
            fusion.aliasOutputToInput(x * 2, x)
    return fusion


def test_overlap_among_many_written_inputs():
    rules = InputRules.of(doubling(6))
    assert rules.overlapping([10, 20, 30, 40, 50, 60], [10] * 6) == set()
    assert rules.overlapping([10, 12, 30, 90, 50, 52], [25, 2, 4, 4, 8, 0]) == {0, 1, 2}


def test_a_repeated_call_notices_that_many_written_inputs_now_overlap():
    executor = mf.FusionExecutorCache(doubling(6))
    rows = to_device(torch.ones(6, 8))
    executor.runFusionWithInputs(list(rows))
    executor.runFusionWithInputs([*rows[:5], rows[0]])
    assert rows[:, 0].tolist() == [4, 4, 4, 4, 4, 2]


def test_too_many_inputs():
    with mf.FusionGuard(mf.Fusion()) as fusion:
        for _ in range(MAX_FUSION_INPUTS):
            fusion.addInput(mf.makeScalar())
        with pytest.raises(mf.GraphError, match=f"at most {MAX_FUSION_INPUTS} inputs"):
            fusion.addInput(mf.makeScalar())


def test_too_many_values(monkeypatch):
    monkeypatch.setattr("minifuser.ir.verifier.MAX_FUSION_VALUES", 60)
    chain = GRAPHS["chain"].formula
    mf.FusionExecutorCache(build(lambda x: chain(9, x), [randn(3)]))
    with pytest.raises(mf.GraphError, match="at most 60 values, got 61"):
        mf.FusionExecutorCache(build(lambda x: chain(10, x), [randn(3)]))
