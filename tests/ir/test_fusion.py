"""Fusions: how they are declared, verified, printed and evaluated."""

import math

import numpy as np
import pytest
import torch

import minifuser as mf
from minifuser.ir import dtypes, primitives
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.reference import evaluate
from minifuser.ir.verifier import size_scalars, verify
from tests.support import build, check_graph, randn

PROGRAMS = {
    "norm": (lambda x, w, eps: mf.layer_norm(x, [4], w, None, eps), [randn(3, 4), randn(4), 1e-3]),
    "state": (
        lambda x, mean, var: mf.batch_norm(x, None, None, mean, var, True),
        [randn(3, 4), randn(4), randn(4).abs()],
    ),
    "views": (
        lambda x, n: mf.pad(mf.reshape(x[1:, ::2], [-1]), [n, -n]) + mf.flip(x, [0])[0, 0],
        [randn(3, 4), 2],
    ),
    "constants": (
        lambda x: [mf.where(x > 0, x, value) for value in (math.inf, -math.inf, math.nan, -0.0, True, 2**40)],
        [randn(5).half()],
    ),
    "loss": (mf.cross_entropy, [randn(3, 4), torch.tensor([0, -100, 3])]),
    "random": (lambda x: mf.dropout(x * x.shape[0], 0.5), [randn(9)]),
}


def rebuilt(fusion):
    scope = {}
    exec(str(fusion), scope)
    return scope["fusion"]


@pytest.mark.parametrize("concrete", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_printed_fusion_rebuilds_it(name, concrete):
    program, inputs = PROGRAMS[name]
    fusion = build(program, inputs, concrete)
    results = []
    for version in (fusion, rebuilt(fusion)):
        torch.manual_seed(0)
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        results.append(evaluate(version, copies) + copies)
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert str(rebuilt(fusion)) == str(fusion)


def test_the_printer_keeps_dim_order():
    fusion = build(lambda x: [], [randn(2, 3)])
    fusion.addOutput(fusion.inputs[0], dim_order=[1, 0])
    assert rebuilt(fusion).outputs[0].dim_order == (1, 0)


def test_a_long_chain_needs_no_recursion():
    def program(x, y):
        for _ in range(3000):
            x = x + y
        return x

    fusion = rebuilt(build(program, [randn(2), randn(2)]))
    assert evaluate(fusion, [torch.zeros(2), torch.ones(2)])[0].tolist() == [3000, 3000]


@pytest.mark.parametrize("name", [name for name, row in ELEMENTWISE.items() if row.rule is not Rule.BITS])
def test_each_elementwise_row_is_the_torch_op_of_its_name(name):
    row = ELEMENTWISE[name]
    operands = [randn(20, seed=seed) * 2 for seed in range(row.arity)]
    if "f" not in row.kinds:
        operands = [x.long().abs() for x in operands]
    if row.rule is Rule.SELECT:
        operands[0] = operands[0] > 0
    named_otherwise = {
        "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "fma": lambda a, b, c: torch.addcmul(c, a, b),
        "ndtr": torch.special.ndtr,
    }
    oracle = named_otherwise.get(name) or getattr(torch, name)
    check_graph(lambda *values: primitives.elementwise(*values, function=name), oracle, operands)


@pytest.mark.parametrize("dtype", [x for x in dtypes.SUPPORTED if x not in dtypes.INTEGERS], ids=str)
def test_the_rows_for_bits_are_torchs_views(dtype):
    def program(x, bits):
        return x.view(bits.dtype), bits.view(dtype).to(torch.float64)

    x = randn(20).to(dtype)
    inputs = [x, x.view(dtypes.bits_dtype(dtype))]
    assert all(map(torch.equal, evaluate(build(program, inputs), inputs), program(*inputs)))


def test_the_evaluator_rounds_only_at_explicit_casts():
    fusion = build(
        lambda x: ((x * x) / x, (x.to(torch.float32) * x).to(torch.float16) / x), [randn(1).half()]
    )
    assert [y.item() for y in evaluate(fusion, [torch.tensor([300.0]).half()])] == [300, math.inf]


def test_every_op_reads_the_inputs_as_they_were():
    fusion = build(lambda x, y: x + y, [randn(2), randn(2)])
    first, second = fusion.inputs
    fusion.aliasOutputToInput(second, first)
    fusion.aliasOutputToInput(mf.sum(first), second)
    x, y = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])
    assert evaluate(fusion, [x, y])[0].tolist() == [11, 22]
    assert (x.tolist(), y.tolist()) == ([10, 20], [3, 3])


def test_an_arg_reduction_counts_row_major():
    check_graph(
        lambda x: primitives.reduce(x, "argmax", (0, 2)),
        lambda x: x.transpose(0, 1).flatten(1).argmax(1).reshape(1, -1, 1),
        [randn(3, 4, 5)],
    )


def test_numbers_of_numpy_and_sizes_are_operands():
    check_graph(
        lambda x: (np.float32(0.5) * x + np.int64(2), x.shape[0] - x, x.shape[0] == mf.iota(5)),
        lambda x: (0.5 * x + 2, 3 - x, torch.arange(5) == 3),
        [randn(3)],
    )


def test_only_scalars_that_decide_a_size_count_as_sizes():
    fusion = build(lambda x, n, k, scale: x[: n + 1] * k * scale, [randn(4), 2, 3, 0.5])
    assert size_scalars(fusion) == {1}


def test_a_snapshot_does_not_see_later_outputs():
    fusion = build(mf.exp, [randn(2)])
    snapshot = fusion.snapshot()
    fusion.addOutput(fusion.inputs[0])
    assert (len(snapshot.outputs), len(fusion.outputs)) == (1, 2)


def test_guards_nest():
    outer, inner = mf.Fusion(), mf.Fusion()
    with mf.FusionGuard(outer):
        with mf.FusionGuard(inner):
            inner.addInput(mf.makeScalar())
        outer.addInput(mf.makeScalar())
    with pytest.raises(mf.GraphError, match="no fusion is active"):
        mf.makeScalar()


def foreign():
    return build(lambda x: x, [randn(2)]).inputs[0]


def forged(x, op="elementwise", operands=None, dtype=torch.float32):
    return mf.Value(op, operands or [x], x.shape, dtype, {"function": "exp"})


MISTAKES = [
    (lambda f, x: None, "the fusion has no outputs"),
    (lambda f, x: f.addOutput(x + mf.makeSymbolicTensor(1)), "which was not passed to its addInput"),
    (lambda f, x: f.addOutput(x + foreign()), "which was not passed to its addInput"),
    (lambda f, x: f.addOutput(x * foreign().shape[0]), "uses the size of a value that was not passed"),
    (lambda f, x: f.addOutput(x[(None,) * 32]), "expected at most 32 dims, got 33"),
    (lambda f, x: f.addOutput(forged(x, op="sort")), "sort is not a primitive"),
    (lambda f, x: f.addOutput(forged(x, dtype=torch.int64)), "does not follow from its operands"),
    (lambda f, x: f.addOutput(forged(x, operands=[x, x])), "exp: expected 1 operands of one dtype"),
    (lambda f, x: f.addOutput(torch.ones(2)), "addOutput: expected a symbolic value"),
    (lambda f, x: f.addOutput(x, dim_order=[1]), "dim_order: expected each of 1 dims once"),
    (lambda f, x: f.addInput(x), "is already input 0"),
    (lambda f, x: f.addInput(x + 1), "expected the result of makeSymbolicTensor"),
    (lambda f, x: f.addInput(foreign()), "FusionGuard of another fusion"),
    (lambda f, x: f.aliasOutputToInput(x, x + 1), "expected a tensor input of this fusion"),
    (lambda f, x: f.aliasOutputToInput(x[None], x), "cannot expand"),
    (lambda f, x: [f.aliasOutputToInput(-x, x) for _ in range(2)], "input 0 is already written"),
    (lambda f, x: mf.makeSymbolicTensor(-1), "ndims: expected an int from 0 to 32, got -1"),
    (lambda f, x: mf.makeConcreteTensor([2, -2]), "shape: expected a list of ints of at least -1"),
    (lambda f, x: mf.makeConcreteTensor([2]) + mf.makeConcreteTensor([3]), "do not broadcast"),
    (lambda f, x: mf.makeScalar(float), "dtype: expected one of"),
    (lambda f, x: x + x.to(torch.float8_e5m2), "have no common type"),
    (lambda f, x: x + 2**63, "does not fit int64"),
    (lambda f, x: bool(x > 0), "no truth value"),
    (lambda f, x: list(x), "cannot be iterated"),
    (lambda f, x: primitives.reduce(x.to(torch.float16), "sum", (0,)), "the type that it accumulates in"),
    (lambda f, x: mf.FusionGuard(None), "expected a Fusion, got NoneType"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_ill_formed_fusions(mistake, message):
    fusion = build(lambda x: [], [randn(2)])
    with mf.FusionGuard(fusion), pytest.raises(mf.GraphError, match=message):
        mistake(fusion, fusion.inputs[0])
        verify(fusion)
