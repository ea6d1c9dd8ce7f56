"""Reductions: every set of dims, dtypes, special values and empty inputs."""

import math

import pytest
import torch

import minifuser as mf
from tests.support import assert_refused, build, check, check_graph, check_run, randn, run, to_device

INF, NAN = math.inf, math.nan

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def vector_norm(ops):
    return mf.vector_norm if ops is mf else torch.linalg.vector_norm


def with_identity(ops, x, dim, keepdim=False):
    """The reductions that are defined over no elements."""
    every_dim = tuple(range(x.ndim)) if dim is None else dim
    return (
        ops.sum(x, dim, keepdim),
        ops.mean(x, dim, keepdim),
        ops.var(x, dim, keepdim=keepdim),
        ops.std(x, dim, correction=0, keepdim=keepdim),
        ops.logsumexp(x, every_dim, keepdim),
        ops.any(x > 1, every_dim, keepdim),
        ops.all(x > -1, every_dim, keepdim),
        [vector_norm(ops)(x, order, dim, keepdim) for order in (0, 1, 2, 3)],
    )


def every_reduction(ops, x, dim, keepdim=False):
    listed = () if dim is None else dim
    results = [
        with_identity(ops, x, dim, keepdim),
        ops.var_mean(x, dim, correction=0.5, keepdim=keepdim),
        ops.amax(x, listed, keepdim),
        ops.amin(x, listed, keepdim),
        [vector_norm(ops)(x, order, dim, keepdim) for order in (INF, -INF, -1.5)],
    ]
    if dim is None or isinstance(dim, int):
        results += [ops.argmax(x, dim, keepdim), ops.argmin(x, dim, keepdim)]
    if isinstance(dim, int):
        results.append(ops.prod(x, dim, keepdim))
    return results


def both(program, *arguments):
    return lambda x: program(mf, x, *arguments), lambda x: program(torch, x, *arguments)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [None, 0, 1, -1, (0, 1), (2, 0), (-1, -2), (0, 1, 2)], ids=str)
def test_dims_and_keepdim(dim, keepdim):
    check_graph(*both(every_reduction, dim, keepdim), [randn(3, 4, 5)])


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_zero_dim_input(dim):
    check_graph(*both(every_reduction, dim), [torch.tensor(1.5)])


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((7, 67), 1, torch.float32),
        ((7, 64), 1, torch.bfloat16),
        ((37, 24), 0, torch.float16),
        ((5, 11, 6), 1, torch.float64),
        ((5, 3, 8), (0, 2), torch.float32),
        ((9, 13), None, torch.float32),
    ],
    ids=str,
)
def test_kernels(shape, dim, dtype):
    x = randn(*shape, dtype=dtype)
    check(*both(every_reduction, dim), [x], largest_term=x.abs().max())


@pytest.mark.parametrize("dim", [0, 1])
def test_nan_infinity_and_ties(dim):
    def program(ops, x):
        names = ["sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "logsumexp", "any", "all", "var"]
        return [getattr(ops, name)(x, dim) for name in names]

    rows = torch.tensor(
        [
            [1, NAN, 3, NAN, 2],
            [1, INF, 3, INF, 2],
            [-INF, -INF, -INF, -INF, -INF],
            [-INF, -INF, 3, -INF, -INF],
            [INF, 0, -INF, 1, 1],
            [2, 5, 2, 5, 3],
            [0, 0, 0, 0, 0],
        ]
    )
    check(*both(program), [rows if dim else rows.T.contiguous()])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool], ids=str)
def test_integers(dtype):
    def program(ops, x):
        names = ["sum", "prod", "amax", "amin", "any", "all"] + ["argmax", "argmin"] * (dtype != torch.bool)
        return [getattr(ops, name)(x, 1) for name in names], ops.sum(x, 1, dtype=torch.int8)

    check(*both(program), [(randn(6, 9) * 40).long().to(dtype)])


def test_dtype_argument_casts_the_input():
    def program(ops, x):
        return (
            ops.sum(x, 1, dtype=torch.int32),
            ops.sum(x, 1, dtype=torch.bool),
            ops.prod(x, 1, dtype=torch.float64),
            ops.mean(x > 0, 1, dtype=torch.float32),
            ops.logsumexp(x > 0, 1),
            vector_norm(ops)(x, 2, 1, dtype=torch.float64),
        )

    check_graph(*both(program), [randn(4, 6, dtype=torch.float16) * 3])


def test_an_empty_list_of_dims_means_what_it_does_in_torch():
    check_graph(*both(lambda ops, x: (ops.sum(x, ()), ops.amax(x, ()), ops.any(x > 0, ()))), [randn(3, 4)])


def test_half_sums_accumulate_in_fp32():
    total, mean = run(lambda x: (mf.sum(x / 1024), mf.mean(x)), [torch.full((4096,), 1000.0).half()])
    assert (total.item(), mean.item()) == (4000, 1000)


def test_variance_does_not_cancel():
    x = randn(2, 32768) * 0.01 + 100
    (variance,) = run(lambda x: mf.var(x, 1), [x])
    torch.testing.assert_close(variance.cpu().double(), x.double().var(1), rtol=1e-4, atol=0)


def test_empty_and_single_elements():
    program, oracle = both(lambda ops, x: (with_identity(ops, x, 1), ops.prod(x, 1)))
    check_graph(program, oracle, [randn(3, 0)])
    executor = check(program, oracle, [randn(3, 0)])
    check_run(executor, oracle, [randn(0, 3)], launches=0)
    check_run(executor, oracle, [randn(3, 1)])


@pytest.mark.parametrize("concrete", [False, True])
def test_the_norm_of_one_element_is_its_magnitude(concrete):
    orders = (2, 1, 3, 0.5, -1, -2, -3.5, INF, -INF)
    x = torch.tensor([[1e-30], [-1e30], [0.0], [-INF]])
    fusion = build(lambda x: [mf.vector_norm(x, order, 1) for order in orders], [x], concrete)
    executor = mf.FusionExecutorCache(fusion)
    for order, norm in zip(orders, executor.runFusionWithInputs([to_device(x)]), strict=True):
        assert torch.equal(norm.cpu(), x.abs().flatten()), order


def test_a_norm_of_one_element_then_of_more():
    program, oracle = both(lambda ops, x: vector_norm(ops)(x, 2, 1))
    executor = check(program, oracle, [randn(3, 1)])
    check_run(executor, oracle, [randn(3, 2)])
    assert executor.explain([randn(3, 2)]).segments[0].ops["sum"] == 1


@pytest.mark.parametrize("name", ["amax", "amin", "argmax", "argmin"])
def test_extremes_of_nothing_are_refused(name):
    assert_refused(
        lambda x: getattr(mf, name)(x, 1), [randn(3, 0)], f"{name}: the size of dim 1: expected > 0"
    )


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: mf.sum(x, 2), "sum: dim: expected an int from -2 to 1, got 2"),
        (lambda x: mf.sum(x, (0, -2)), "expected each dim at most once"),
        (lambda x: mf.argmax(x, (0, 1)), "argmax: dim: expected an int"),
        (lambda x: mf.mean(x > 0), "mean: x: expected a floating-point tensor, got torch.bool"),
        (lambda x: mf.var(x.to(torch.int32)), "var: x: expected a floating-point tensor"),
        (lambda x: mf.sum(x, dtype="float"), "dtype: expected one of"),
        (lambda x: mf.vector_norm(x, "fro"), "ord: expected a Python number, got 'fro'"),
    ],
)
def test_errors(program, message):
    with pytest.raises(mf.GraphError, match=message):
        build(program, [randn(2, 3)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_extremes_of_negated_integers(dtype):
    """On a GPU, ptxas may join two maxima in one instruction, and lose a negation."""

    def formula(ops, x, y):
        larger = ops.where(-x > -y, -x, -y)
        return (
            ops.amax(-x, 1),
            ops.amin(x, 1),
            ops.maximum(larger, -(x + y)),
            ops.minimum(ops.minimum(-x, y), -y),
        )

    inputs = [torch.randint(1, 60, (37, 264), dtype=dtype) for _ in range(2)]
    check(lambda x, y: formula(mf, x, y), lambda x, y: formula(torch, x, y), inputs)
