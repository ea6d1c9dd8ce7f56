"""The first and second derivatives of every op, against torch in fp64, with the reference evaluator.

MINIFUSER_GRADIENT_KERNELS=1 runs them on kernels too, as always on a GPU.
"""

import copy
import math
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.autodiff.derivatives import DERIVATIVES
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.value import apply, as_value
from tests.support import DEVICE, build, randn
from tests.support.gradients import check_derivatives, evaluated, leaf

ON_KERNELS = DEVICE == "cuda" or bool(os.environ.get("MINIFUSER_GRADIENT_KERNELS"))
NAN, INF = math.nan, math.inf


def given(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def check(ours, theirs, inputs, orders=2):
    check_derivatives(evaluated(build(ours, inputs), checks_sizes=True), theirs, inputs, orders)
    if ON_KERNELS:
        executor = mf.FusionExecutorCache(build(ours, inputs, concrete=True))

        def on_device(*inputs):
            return [x.cpu() for x in executor(*(x.to(DEVICE) for x in inputs))]

        check_derivatives(on_device, theirs, inputs, orders)


@pytest.mark.parametrize("name", [name for name, row in DERIVATIVES.items() if row and name != "digamma"])
def test_elementwise_primitives(name):
    row = ELEMENTWISE[name]
    inputs = [leaf(*shape, seed=n).detach() for n, shape in enumerate([(3, 4), (3, 1), (4,)][: row.arity])]
    inputs[0] = inputs[0].sigmoid() + (name == "acosh") if row.costly else inputs[0]
    inputs = [x.requires_grad_() for x in inputs]
    if name == "where":
        inputs[0] = inputs[0] > 0
    reference = (lambda a, b: a.div(b, rounding_mode="floor")) if name == "floor_divide" else row.reference
    check(lambda *operands: apply(name, *operands), reference, inputs, 1 if name == "lgamma" else 2)


# torch under the names and arguments of `mf`.
TORCH = SimpleNamespace(
    **{name: getattr(F, name, None) or getattr(torch, name, None) for name in mf.ops.__all__}
    | {name: getattr(torch, name) for name in ("sigmoid", "tanh")}
    | {
        "expand": torch.Tensor.expand,
        "slice": torch.ops.aten.slice,
        "vector_norm": torch.linalg.vector_norm,
        "batch_norm": lambda *arguments: [torch.batch_norm(*arguments, 0.1, 1e-5, False)],
        "instance_norm": lambda x, weight, bias: [F.instance_norm(x, None, None, weight, bias)],
        **{
            name: lambda *arguments, name=name, **options: [getattr(F, name)(*arguments, **options)]
            for name in ("layer_norm", "rms_norm", "group_norm", "cross_entropy")
        },
    }
)

X, Y, ROW, IMAGE = leaf(3, 6), leaf(3, 6, seed=1), leaf(6, seed=2), leaf(2, 6, 4, 5, seed=3)
TIES = given([0, 1, 1, -2], [0, 0, 0, 0], [3, 0, -1, 3], [2, 0, 5, 0])
MASKED = given([0.5, -INF, 2, -INF], [1, 2, 3, 900])
LABELS, PICKS = torch.tensor([4, -100, 0]), torch.tensor([[0, 2, 2], [1, 0, 2]])


def by_size(m, x, bound):
    width = as_value(x.shape[1]) if m is mf else torch.tensor(x.shape[1])
    return m.where(width > bound, x * x, x) + m.where(width == bound, m.sin(x), x)


CASES = {
    "broadcasts": (lambda m, x, a, b: x * a + m.exp(b) / a, X, leaf(1, 6), leaf(3, 1)),
    "a computed size that broadcasts": (lambda m, x, y: x[1:] * y, leaf(2, 6), Y),
    "a branch on a size": (
        lambda m, x: [by_size(m, x, bound) for bound in (5, 6)],
        X,
    ),
    "0-d": (lambda m, x, s: m.sum(x * s) * s, X, leaf()),
    "empty": (lambda m, x, w: [m.sum(x * w, 0), m.flip(x, [0])[::2], m.prod(x, 0)], leaf(0, 6), ROW),
    "an input as an output": (lambda m, x: [x, x * x, x], X),
    "casts": (lambda m, x: x.to(torch.int32) * x + (x.view(torch.int64) > 0) * x, X),
    "abs and sign at 0": (lambda m, x: [m.abs(x), m.sign(x)], TIES),
    "ties": (lambda m, x, y: [m.maximum(x, y), m.minimum(x, y)], TIES, given(0, 1, 5, 3)),
    "NaN in a maximum": (lambda m, x, y: [m.maximum(x, y), m.relu(x)], given(NAN, 1), given(0, NAN)),
    "ties of a row": (lambda m, x: [m.amax(x, 1), m.amin(x, [0, 1])], TIES),
    "relu at 0": (lambda m, x: [m.relu(x), m.leaky_relu(x)], TIES),
    "clamp": (lambda m, x: [m.clamp(x, 0, 1), m.clamp(x, 0), m.clamp(x, None, 1), m.clamp(x, 2, 1)], TIES),
    "clamp by tensors": (lambda m, *xs: m.clamp(*xs), TIES, given(0, 0, 2, -1), given(1, 1, 0, 3)),
    "pow": (lambda m, x: [x**0, x**1, x**2, x**3, m.square(x), 2**x], TIES),
    "atan2 on the axes": (lambda m, x, y: m.atan2(x, y), given(1, 0), given(0, 2)),
    "activations": (lambda m, x: [m.gelu(x), m.gelu(x, approximate="tanh"), m.silu(x), m.softplus(x, 2)], X),
    "softplus where exp overflows": (lambda m, x: m.softplus(x), given(-900, 0, 21, 900)),
    "compound": (lambda m, x, y, z: [m.lerp(x, y, z), m.addcmul(x, y, z), m.addcdiv(x, y, z)], X, Y, ROW),
    "fills": (lambda m, x: [m.nan_to_num(x, 0.0, 1.0), m.masked_fill(x, x > 1, 2)], given(NAN, INF, 2, 0.5)),
    "fractions": (lambda m, x: [m.frac(x), m.round(x, decimals=1)], X),
    "moments": (lambda m, x: [m.mean(x, 0), m.var(x, 1), m.std(x), *m.var_mean(x, 0, correction=0)], X),
    "prod": (lambda m, x: [m.prod(x, 1), m.prod(x, 0), m.prod(x)], X),
    "prod with zeros": (lambda m, x: [m.prod(x, 1), m.prod(x, 0)], TIES),
    "norms": (lambda m, x: [m.vector_norm(x, p, 1) for p in (1, 2, 3, 0.5, -1, INF, -INF)], X),
    "scans": (lambda m, x: [m.cumsum(x, 0), m.cumprod(x, 1), m.logcumsumexp(x, 1)], X),
    "scans of ties": (lambda m, x: [m.cumprod(x, 1), m.cummax(x, 1)[0], m.cummin(x, 0)[0]], TIES),
    "softmaxes": (lambda m, x: [m.softmax(x, 1), m.log_softmax(x, 0), m.logsumexp(x, 1)], X),
    "softmax with -inf": (lambda m, x: [m.softmax(x, 1), m.logsumexp(x, 1)], MASKED),
    "a shift that matters": (lambda m, x: m.exp(x - m.amax(x, 1, True)), X),
    "a shift of other dims": (lambda m, x: (e := m.exp(x - m.amax(x, 0, True))) / m.sum(e, 1, True), X),
    "a shift that turns": (lambda m, x: m.exp(x - m.amax(x, 1, True)) * m.exp(m.amax(x, 1)), TIES),
    "a centre that is no mean": (lambda m, x: m.sum((x - m.sum(x, 1, True) / 5) ** 2, 1), X),
    "a mean of other dims": (lambda m, x: m.sum((x - m.mean(x, 0, True)) ** 2, 1), X),
    "a mean that turns": (lambda m, x: m.sum((x - m.mean(x, 1)) ** 2, 1), TIES),
    "a mean of another": (lambda m, x, y: m.sum((x - m.mean(y, 1, True)) ** 2, 1), X, Y),
    "layer_norm": (lambda m, x, w, b: m.layer_norm(x, [6], w, b)[0], X, ROW, leaf(6)),
    "rms_norm": (lambda m, x, w: m.rms_norm(x, [6], w, 1e-3)[0], X, ROW),
    "batch_norm": (lambda m, x, w, b: m.batch_norm(x, w, b, None, None, True)[0], IMAGE, ROW, leaf(6)),
    "instance_norm": (lambda m, *xs: m.instance_norm(*xs)[0], IMAGE, ROW, leaf(6)),
    "group_norm": (lambda m, x, w, b: m.group_norm(x, 2, w, b)[0], IMAGE, ROW, leaf(6)),
    "cross_entropy": (lambda m, x, labels: m.cross_entropy(x, labels)[0], X, LABELS),
    "smoothed cross_entropy": (
        lambda m, *xs: m.cross_entropy(*xs, reduction="none", label_smoothing=0.2)[0],
        *(X, LABELS, ROW.detach().abs()),
    ),
    "cross_entropy of probabilities": (lambda m, x, y: m.cross_entropy(x, m.softmax(y, 1))[0], X, Y),
    "views": (lambda m, x: m.permute(m.reshape(x, [2, 3, -1]), [1, 2, 0])[1] * m.squeeze(x[:1, :2], 0), X),
    "expand": (lambda m, x: m.expand(m.unsqueeze(x, 1), [2, -1, 4, 6]), X),
    "slices": (lambda m, x: [x[1:, 1::2], x[:, :-1:4], x[5:], m.flip(x, [0, 1]), m.roll(x, 2, 1)], X),
    "pieces": (lambda m, x: [m.cat(m.chunk(x, 3, 1)[::-1], 0), m.stack(m.split(x, [1, 5], 1)[1:])], X),
    "pad": (lambda m, x, y: [m.pad(x, [2, -1, 0, 1]), m.select_scatter(x, y, 0, 1)], X, ROW),
    "slice_scatter": (lambda m, x, y: m.slice_scatter(x, y[:, :2], 1, 1, 6, 3), X, Y),
    "gather": (lambda m, x, i: [m.gather(x, 1, i), m.gather(x, 0, i), m.gather(x, 1, i[:, :1])], X, PICKS),
    "rows": (lambda m, x, i: [m.embedding(i, x), m.index_select(x, 1, i[0])], X, PICKS),
    "scatter_add": (lambda m, x, y, i: m.scatter_add(x, 1, i, y[:2, :3]), X, Y, PICKS),
    "scatter": (lambda m, x, y, i: m.scatter(x, 1, i[1:], y[:1, :3]), X, Y, PICKS),
    "index_add": (lambda m, x, y, i: m.index_add(x, 0, i[0], y), X, Y, PICKS),
    "index_copy": (lambda m, x, y, i: m.index_copy(x, 0, i[1], y), X, Y, PICKS),
    "index_put": (lambda m, x, y, i: m.index_put(x, [i[0], i[0]], y[:, 0], True), X, Y, PICKS),
    "copying pads": (
        lambda m, x: [m.pad(x, [2, 1], mode) for mode in ("reflect", "replicate", "circular")],
        X,
    ),
    "patches": (lambda m, x: [m.fold(m.unfold(x, 2) ** 2, [4, 5], 2), m.unfold_copy(x, 3, 3, 2)], IMAGE),
    "adaptive pools": (lambda m, x: [m.adaptive_avg_pool2d(x, [3, 2]), m.adaptive_max_pool2d(x, 3)], IMAGE),
    "resizes": (
        lambda m, x: [m.interpolate(x, [7, 3], mode=mode) for mode in ("nearest", "bilinear", "area")],
        IMAGE,
    ),
    "a pad by a size": (lambda m, x: m.pad(x, [x.shape[0], -1], "reflect") ** 2, X),
    "uneven patches": (lambda m, x: m.unfold(x, [3, 2], [1, 2], [2, 0], [2, 1]) ** 2, IMAGE),
    "more windows than a fold takes": (lambda m, x: m.unfold_copy(x, 0, 65, 1), leaf(67)),
    "avg_pool": (lambda m, x: [m.avg_pool2d(x, 3, 2, 1), m.avg_pool1d(x[0], 2)], IMAGE),
    "max pools of ties": (lambda m, x: [m.max_pool2d(x[None], 3, 1, 1), m.adaptive_max_pool1d(x, 3)], TIES),
    "topk": (lambda m, x: [m.topk(x, 2)[0], m.topk(x, 1, 0, False)[0]], leaf(3, 6, dtype=torch.float32)),
    "max_pool": (lambda m, x: m.max_pool2d(x, 2, 1, 1), IMAGE),
}

# Torch's second derivative is NaN or missing here.
FIRST_ORDER = {
    "pow at 0": (lambda m, x, y: x**y, given(0, 0, 0, 0, 2), given(0, 1, 2, 0.5, 0)),
    "copysign at 0": (lambda m, x: m.copysign(x, -x), TIES),
    "std of equal values": (lambda m, x: m.std(x, 1), TIES),
    "norms of zeros": (lambda m, x: [m.vector_norm(x, p, 1) for p in (1, 2, 3, 0.5, -1, INF)], TIES),
    "an empty batch": (lambda m, x, w: m.batch_norm(x, w, w, None, None, True)[0], leaf(0, 6), ROW),
    "log_softmax with -inf": (lambda m, x: m.log_softmax(x, 1), MASKED),
    "cross_entropy with -inf": (lambda m, *xs: m.cross_entropy(*xs)[0], MASKED, torch.tensor([2, -100])),
}


@pytest.mark.parametrize("name", [*CASES, *FIRST_ORDER])
def test_ops(name):
    function, *inputs = (CASES | FIRST_ORDER)[name]
    check(lambda *xs: function(mf, *xs), lambda *xs: function(TORCH, *xs), inputs, 1 + (name in CASES))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: mf.adaptive_avg_pool2d(x, 5),
        lambda x: mf.interpolate(x, [100, 75], mode="bilinear"),
        lambda x: mf.interpolate(x, scale_factor=1.3),
        lambda x: mf.pad(x, [1, 1, 2, 2], "reflect"),
        lambda x: mf.unfold(x, 3),
    ],
)
def test_a_gather_at_computed_places_has_a_backward_of_one_kernel(op):
    x = torch.empty(8, 64, 56, 56, device="meta", requires_grad=True)
    executor = copy.deepcopy(mf.FusionExecutorCache(build(op, [x], concrete=True)))
    assert len(executor.backward([x]).explain().segments) == 1


@pytest.mark.parametrize("flags", [[False], [True], [False, True]])
def test_a_resize_by_a_factor(flags):
    def resized(m, x):
        return m.interpolate(x, None, 1.5, "linear", *flags)

    x = leaf(1, 2, 5)
    check_derivatives(evaluated(build(partial(resized, mf), [x], concrete=True)), partial(resized, F), [x])


def test_the_gradient_of_a_backward_op():
    def backward(dy, x, weight):
        _, mean, rstd = mf.layer_norm(x, [6])
        return mf.layer_norm_backward(dy, x, [6], mean, rstd, weight)

    def torch_backward(dy, x, weight):
        x, weight = x.view_as(x), weight.view_as(weight)
        return torch.autograd.grad(F.layer_norm(x, [6], weight), (x, weight), dy, create_graph=True)

    check(backward, torch_backward, [Y, X, ROW], orders=1)


def test_a_third_derivative():
    def formula(m, x):
        return m.softmax(m.tanh(x) * m.std(x, 1, keepdim=True), 1) * m.prod(x, 0)

    check_derivatives(evaluated(build(lambda x: formula(mf, x), [X])), lambda x: formula(torch, x), [X], 3)


def test_a_gradient_of_zero_does_not_stop_the_second_derivative_of_logcumsumexp():
    function = evaluated(build(lambda x: mf.logcumsumexp(x, 0), [ROW]))
    upstream = (randn(6, dtype=torch.float64) * torch.tensor([1, 0, 1, 0, 0, 1])).requires_grad_()
    assert torch.autograd.gradgradcheck(function, [ROW], [upstream], fast_mode=True)


def test_atan2_is_flat_at_the_origin():
    inputs = [given(0), given(0)]
    assert torch.autograd.grad(evaluated(build(mf.atan2, inputs))(*inputs), inputs) == (0, 0)


def test_a_missing_derivative_is_an_error_only_where_it_is_needed():
    inputs = [given(1.5, 2), given(3, 4)]
    special, plain = evaluated(build(lambda x, y: [mf.digamma(x) * y, x * y], inputs))(*inputs)
    assert torch.autograd.grad(plain.sum(), inputs[0], retain_graph=True)[0].tolist() == [3, 4]
    with pytest.raises(mf.GraphError, match="digamma has no gradient"):
        special.sum().backward()
    check(lambda x, y: mf.digamma(x) * y, lambda x, y: x.digamma() * y, [inputs[0].detach(), inputs[1]])
