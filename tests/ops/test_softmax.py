"""Softmax, log-softmax and cross entropy, forward and backward."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import assert_refused, build, check, check_graph, check_run, randn, run

INF = math.inf


def softmaxes(ops, dim):
    return lambda x: (ops.softmax(x, dim), ops.log_softmax(x, dim))


def with_gradient(forward, x, dy):
    leaf = x.detach().requires_grad_()
    output = forward(leaf)
    return output, torch.autograd.grad(output, leaf, dy)[0]


def softmax_case(name, dim):
    def program(x, dy):
        output = getattr(mf, name)(x, dim)
        return output, getattr(mf, f"{name}_backward")(dy, output, dim)

    return program, lambda x, dy: with_gradient(lambda x: getattr(torch, name)(x, dim), x, dy)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [((5, 67), -1, torch.float32), ((3, 10, 16), 1, torch.bfloat16), ((9, 4), 0, torch.float64)],
    ids=str,
)
def test_softmax_and_its_gradient(name, shape, dim, dtype):
    x, dy = randn(*shape, dtype=dtype) * 3, randn(*shape, dtype=dtype, seed=1)
    check(*softmax_case(name, dim), [x, dy], launches=1, largest_term=dy.abs().max())


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 0), (0, 3)], ids=str)
def test_softmax_of_little_or_nothing(name, shape):
    inputs = [randn(*shape), randn(*shape, seed=1)]
    check_graph(*softmax_case(name, -1), inputs)
    if 0 in shape:
        check(*softmax_case(name, -1), inputs, launches=0)


def test_softmax_casts_its_input_to_dtype():
    check_graph(
        lambda x: mf.softmax(x, 1, torch.float32),
        lambda x: torch.softmax(x, 1, torch.float32),
        [randn(3, 5).half()],
    )


def extreme_logits(width):
    """Rows masked but for one entry; wholly masked; with a NaN; with an infinity; ordinary."""
    x = torch.full((8, width), -INF)
    for row, column in enumerate([0, 1, width // 2, width - 1]):
        x[row, column] = row - 2.0
    x[5:] = randn(3, width)
    x[5, width // 3], x[6, width // 3] = math.nan, INF
    return x


@pytest.mark.parametrize("width", [37, 70001])
def test_masked_and_huge_logits(width):
    executor = check(softmaxes(mf, 1), softmaxes(torch, 1), [extreme_logits(width)])
    for x in (randn(8, width) * 1e30, randn(8, width) - 1e4, torch.full((8, width), 3e38)):
        check_run(executor, softmaxes(torch, 1), [x])


def cross_entropy_case(x, target, weight=None, **options):
    def program(x, target, weight, dy):
        result = mf.cross_entropy(x, target, weight, **options)
        return result.output, mf.cross_entropy_backward(dy, x, target, *result[1:], weight, **options)

    def oracle(x, target, weight, dy):
        return with_gradient(lambda x: F.cross_entropy(x, target, weight, **options), x, dy)

    rows = x.shape[:1] + x.shape[2:] if x.ndim > 1 else ()
    dy = randn(*(rows if options.get("reduction") == "none" else ()), dtype=x.dtype, seed=2)
    return program, oracle, [x, target, weight, dy]


def labels(classes, *shape):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(0))


def class_weights(classes, dtype=torch.float32):
    return randn(classes, dtype=dtype, seed=1).abs() + 0.1


@pytest.mark.parametrize("shape", [(5,), (6, 5), (4, 5, 2, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_options(shape, reduction):
    x = randn(*shape) * 3
    indices = labels(5, *(shape[:1] + shape[2:] if len(shape) > 1 else ()))
    targets = [(indices, -100), (indices, 3), (indices.masked_fill(indices == 3, -100), -100)]
    targets.append((randn(*shape, seed=3).softmax(min(1, x.ndim - 1)), -100))
    for (target, ignored), weight, smoothing in itertools.product(
        targets, [None, class_weights(5)], [0, 0.2]
    ):
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        check_graph(*cross_entropy_case(x, target, weight, **options))


@pytest.mark.parametrize(
    ("dtype", "weighted", "options"),
    [
        (torch.bfloat16, False, {"reduction": "none"}),
        (torch.float32, False, {"reduction": "mean", "ignore_index": 3}),
        (torch.float32, True, {"reduction": "mean", "label_smoothing": 0.1}),
        (torch.float64, True, {"reduction": "sum", "ignore_index": 3}),
    ],
    ids=str,
)
def test_cross_entropy_kernels(dtype, weighted, options):
    target = labels(37, 12)
    target[::4] = options.get("ignore_index", -100)
    weight = class_weights(37, dtype) if weighted else None
    check(*cross_entropy_case(randn(12, 37, dtype=dtype) * 3, target, weight, **options))


def test_cross_entropy_of_probabilities():
    check(*cross_entropy_case(randn(3, 7, 4), randn(3, 7, 4, seed=3).softmax(1), class_weights(7)))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_of_extreme_logits(smoothing):
    target = torch.tensor([0, 0, 18, 36, 1, 1, 1, 1])
    program, oracle, inputs = cross_entropy_case(
        extreme_logits(37), target, reduction="none", label_smoothing=smoothing
    )
    executor = check(program, oracle, inputs)
    for x in (randn(8, 37) + 1e4, torch.full((8, 37), 1e30)):
        check_run(executor, oracle, [x, *inputs[1:]])


@pytest.mark.parametrize("rows", [0, 12])
def test_the_mean_of_no_labels_is_nan(rows):
    program, _, inputs = cross_entropy_case(randn(rows, 37), torch.full((rows,), 3), ignore_index=3)
    loss, gradient = run(program, inputs)
    assert loss.isnan()
    assert gradient.shape == (rows, 37) and not gradient.any()


def test_a_label_out_of_range_gives_nan_in_its_own_row():
    target = torch.tensor([0, 37, -1, 2**40, -100, 36])
    program, _, inputs = cross_entropy_case(randn(6, 37), target, class_weights(37), reduction="none")
    loss, gradient = run(program, inputs)
    expected = [False, True, True, True, False, False]
    assert loss.isnan().tolist() == gradient.isnan().any(1).tolist() == expected


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([randn(4, 5), labels(5, 1), None], "target: the size of dim 0: expected 4, got 1"),
        ([randn(4, 5), labels(5, 4), randn(6)], "weight: the size of dim 0: expected 5, got 6"),
        ([randn(4, 0), labels(5, 4), None], "the number of classes: expected > 0, got 0"),
    ],
)
def test_sizes_that_do_not_fit(inputs, message):
    assert_refused(mf.cross_entropy, inputs, message)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, t: mf.softmax(t, 0), "softmax: x: expected a floating-point tensor, got torch.int64"),
        (lambda x, t: mf.softmax(x, None), "softmax: dim: expected an int from -2 to 1, got None"),
        (lambda x, t: mf.softmax_backward(x[0], x, 1), "dy: expected 2 dims, got 1"),
        (lambda x, t: mf.cross_entropy(x, t, reduction="avg"), "reduction: expected one of .* got 'avg'"),
        (lambda x, t: mf.cross_entropy(x, t, label_smoothing=2), "label_smoothing: .* from 0 to 1, got 2"),
        (lambda x, t: mf.cross_entropy(x, t > 0), "target: expected an integer tensor, got torch.bool"),
        (lambda x, t: mf.cross_entropy(x, t[:, None]), "target: expected 1 dims, got 2"),
    ],
)
def test_errors(program, message):
    with pytest.raises(mf.GraphError, match=message):
        build(program, [randn(4, 5), labels(5, 4)])
