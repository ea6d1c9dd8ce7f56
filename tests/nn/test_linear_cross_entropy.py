"""`linear_cross_entropy` against `cross_entropy` of `linear`."""

import functools
import inspect
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from minifuser.ir.reference import evaluate
from minifuser.nn.chunked import autograd, cross_entropy
from minifuser.nn.chunked.function import TokenFunction
from minifuser.nn.chunked.loop import Loop, count_piece_tokens
from minifuser.nn.functional import linear_cross_entropy
from tests.support import DEVICE
from tests.support.losses import (
    CLASSES,
    OPTIONS,
    TOKENS,
    Products,
    check,
    check_under_autocast,
    compilers,
    labels,
    no_emulator,  # noqa: F401
    peak_bytes,
    projection,
)
from tests.support.nn import fused
from tests.support.tracing import lenient, values

without_kernels = pytest.mark.usefixtures("no_emulator")
REDUCTIONS = ["mean", "sum", "none"]


def plain(x, w, b, target, weight=None, **settings):
    logits = F.linear(x, w.flatten(0, -2), b if b is None else b.flatten())
    return F.cross_entropy(logits.unflatten(-1, w.shape[:-1]), target, weight, **settings)


def ours(x, w, b, target, weight=None, options=OPTIONS, **settings):
    return linear_cross_entropy(x, w, target, linear_bias=b, weight=weight, options=options, **settings)


def both(**settings):
    return functools.partial(ours, **settings), functools.partial(plain, **settings)


def class_weights(dtype=torch.float32):
    return values(CLASSES, dtype=dtype, seed=5).abs()


@pytest.fixture
def evaluated(monkeypatch):
    """With no GPU, the reference evaluator runs each fusion."""

    def executor(fusion, options):
        return types.SimpleNamespace(run=functools.partial(evaluate, fusion))

    if DEVICE == "cpu":
        for module, name in ((cross_entropy, "_executor"), (autograd, "_scaling")):
            monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
            monkeypatch.setattr(module, "Executor", executor)


@pytest.mark.parametrize("steps", ["evaluated", "no_emulator"])
@pytest.mark.parametrize("extents", [(), (2, 3)], ids=["flat", "k_dims"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_argument(reduction, extents, steps, request):
    request.getfixturevalue(steps)
    x, w, b = projection(classes=(CLASSES, *extents))
    hard, soft = labels(TOKENS, *extents), values(TOKENS, CLASSES, *extents, seed=7).softmax(1)
    targets = [(hard.masked_fill(hard == 5, -100), {}), (hard, {"ignore_index": 5}), (soft, {})]
    for (target, more), weight, smoothing in itertools.product(targets, [None, class_weights()], [0.0, 0.2]):
        pair = both(reduction=reduction, label_smoothing=smoothing, **more)
        check(*pair, [x, w, b if smoothing else None, target, weight])


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.gpu)])
def test_one_kernel_a_chunk_overwrites_the_logits(dtype):
    x, w, _ = projection(12, dtype=dtype)
    with fused(launches=3 + 2):  # the chunks, and the scaling of two gradients
        check(*both(), [x, w, None, labels(12)])


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 128256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_vocabulary(classes, dtype):
    x, w, b = projection(300, (classes,), dtype)
    options = types.SimpleNamespace(batch_chunk_size=128)
    for settings in ({"label_smoothing": 0.1}, {"reduction": "none"}):
        with fused(launches=6):
            pair = functools.partial(ours, options=options, **settings), functools.partial(plain, **settings)
            check(*pair, [x, w, b, labels(300, classes=classes)])


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with torch 2.13")
@without_kernels
def test_it_is_torchs_function():
    def parameters(function):
        return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]

    assert parameters(linear_cross_entropy) == parameters(F.linear_cross_entropy)
    x, w, _ = projection()
    for options in (None, torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)):
        check(
            functools.partial(linear_cross_entropy, options=options), F.linear_cross_entropy, [x, w, labels()]
        )


@pytest.mark.usefixtures("evaluated")
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_unusual_batches(reduction):
    x, w, b = projection()
    masked = b.detach().masked_fill(torch.arange(CLASSES, device=DEVICE) > 9, -torch.inf)
    for smoothing, weight in ((0.0, None), (0.1, class_weights())):
        for batch in (
            [x, w, b, torch.full_like(labels(), -100)],
            [x[:0], w, b, labels()[:0]],
            [x[:0], w, b, values(0, CLASSES)],
            [x[0], w, b, labels()[0]],
            [x[0], w, b, values(CLASSES).softmax(0)],
            [x.t().contiguous().t()[1::2], w.t().contiguous().t(), b, labels()[1::2]],
        ):
            check(*both(reduction=reduction, label_smoothing=smoothing), [*batch, weight])
    check(*both(reduction=reduction), [x, w, masked, labels(classes=9)])


@without_kernels
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_probabilities_and_their_class_weights_have_gradients(reduction):
    target = values(TOKENS, CLASSES, seed=7).softmax(1).requires_grad_()
    check(*both(reduction=reduction), [*projection(), target, class_weights().requires_grad_()])


@without_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def in_fp32(x, w, b, target, weight, **settings):
        """As on the CPU. On a GPU, torch also rounds the log-probabilities, which can cancel an error."""
        return F.cross_entropy(F.linear(x, w, b).to(weight.dtype), target, weight, **settings)

    for reduction in ("mean", "none"):
        functions = (functools.partial(each, reduction=reduction) for each in (ours, in_fp32))
        check_under_autocast(*functions, [*projection(), labels(), class_weights()], dtype)


@pytest.mark.usefixtures("evaluated")
@pytest.mark.parametrize("mass", [1, 4096])
def test_a_scaled_fp16_loss_keeps_small_gradients(mass):
    x, w, b = projection(dtype=torch.float16)
    b = (b - 20 * (torch.arange(CLASSES, device=DEVICE) > 9)).detach().requires_grad_()
    target = F.one_hot(labels(classes=9), CLASSES).half() * mass
    (found,) = torch.autograd.grad(ours(x / 4, w, b, target).float() * (2**15 / mass), b)
    (exact,) = torch.autograd.grad(plain(*(y.double() for y in (x / 4, w, b, target))) * (2**15 / mass), b)
    assert 0 < exact[10:].max() < 2**15 * 2**-25  # unscaled, it would round to 0
    torch.testing.assert_close(found, exact, rtol=0.1, atol=0)


@without_kernels
def test_the_weights_gradient_is_summed_in_fp32():
    x, w, _ = projection(1, dtype=torch.bfloat16)
    options = types.SimpleNamespace(batch_chunk_size=1)
    one, many = (
        torch.autograd.grad(ours(x.expand(n, -1), w, None, labels(1).expand(n), options=options), w)
        for n in (1, 512)
    )
    torch.testing.assert_close(many, one, rtol=2**-7, atol=0)


@without_kernels
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_backward_pass_can_be_repeated_checkpointed_and_differentiated(reduction):
    def twice(loss, x, w, b):
        y = loss(x, w, b, labels()).sum()
        return [*torch.autograd.grad(3 * y, [x, w], retain_graph=True), *torch.autograd.grad(y, [x, w])]

    def checkpointed(loss, x, w, b):
        return checkpoint(loss, x.sin(), w, b, labels(), use_reentrant=False)

    def penalty(loss, x, w, b):
        return torch.autograd.grad(loss(x, w, b, labels()).sum(), x, create_graph=True)

    def jacobian(loss, x, w, b):
        return torch.autograd.functional.jacobian(lambda x: loss(x, w, b, labels()), x, vectorize=True)

    def transformed(loss, x, w, b):
        return torch.func.grad(lambda x: loss(x, w, b, labels()).sum())(x)

    for use in (twice, checkpointed, penalty, jacobian, transformed):
        check(*(functools.partial(use, loss) for loss in both(reduction=reduction)), projection())


@without_kernels
def test_it_multiplies_only_for_the_gradients_that_are_wanted():
    def products_a_chunk(x, w, **settings):
        with Products() as products:
            if (loss := ours(x, w, None, labels(), **settings)).requires_grad:
                loss.sum().backward()
        return products.count / 3

    x, w, _ = projection()
    assert [products_a_chunk(x, w), products_a_chunk(x, w, reduction="none")] == [3, 4]
    assert products_a_chunk(x, w.detach()) == products_a_chunk(x.detach(), w) == 2
    with torch.no_grad():
        assert products_a_chunk(x, w) == 1


@without_kernels
@compilers
def test_compiled(compiler):
    def losses(loss, x, w, b, target):
        return loss(x * 2, w, b, target, label_smoothing=0.1), loss(x, w, None, target, reduction="none")

    compiled = compiler(functools.partial(losses, ours))
    for tokens in (TOKENS, 18, 7):
        check(compiled, functools.partial(losses, plain), [*projection(tokens), labels(tokens)])
    check_under_autocast(
        compiled, functools.partial(losses, plain), [*projection(), labels()], torch.bfloat16
    )


@without_kernels
@pytest.mark.parametrize("compiler", [lambda function: function, lenient], ids=["eager", "backend"])
def test_it_never_holds_all_the_logits(compiler):
    tokens, classes, options = 1024, 512, types.SimpleNamespace(batch_chunk_size=64)

    def losses(x, w, b, target):
        return [ours(x, w, b, target, options=options, reduction=each) for each in ("mean", "none")]

    inputs = [*projection(tokens, (classes,)), labels(tokens)]
    assert peak_bytes(compiler(losses), *inputs) < tokens * classes * 4 / 2


@pytest.mark.parametrize("tokens", [0, 1, 1000, 4096, 16385, 1 << 20])
@pytest.mark.parametrize("classes", [10, 32000, 128256, 1 << 26])
def test_chunks_are_bounded_in_bytes(tokens, classes):
    tensors = [torch.empty(size, 8, dtype=torch.bfloat16, device="meta") for size in (tokens, classes)]
    piece = max(1, count_piece_tokens(tensors, "xw", None))
    chunk = Loop(TokenFunction(None), "xw", None, None).count_chunk_tokens(tensors, piece)
    assert 0 < chunk * classes * 2 <= 1.07 * 2**30
    assert chunk <= max(tokens / 2, 1024) or chunk * classes <= 1 << 22


@without_kernels
def test_symbolic_trace_records_one_call():
    traced = torch.fx.symbolic_trace(lambda x, w, target: linear_cross_entropy(x, w, target, reduction="sum"))
    x, w, _ = projection()
    check(traced, lambda x, w, target: plain(x, w, None, target, reduction="sum"), [x, w, labels()])


def test_bad_arguments():
    (x, w, b), target = projection(), labels()
    for message, arguments, settings in [
        (r"\[tokens, features\]", (x[None], w, b, target[None]), {}),
        (r"\[classes, features\]", (x, w.t(), b, target), {}),
        (r"bias of \[classes\]", (x, w, b[1:], target), {}),
        ("one dtype and device", (x.double(), w, b, target), {}),
        ("int64 labels of shape", (x, w, b, target[1:]), {}),
        ("int64 labels of shape", (x, w, b, target.float()), {}),
        ("weight: expected 13 floats", (x, w, b, target, b[1:]), {}),
        ("no gradient", (x, w, b, target, b), {}),
        ("ignore_index", (x, w, b, values(TOKENS, CLASSES)), {"ignore_index": 1}),
        ("reduction", (x, w, b, target), {"reduction": "max"}),
        ("label_smoothing", (x, w, b, target), {"label_smoothing": 2}),
    ]:
        with pytest.raises(mf.InputError, match=message):
            ours(*arguments, **settings)


@pytest.mark.skipif(DEVICE != "cpu", reason="as with torch's, the GPU would assert")
def test_a_label_out_of_range_is_an_error():
    for label in (CLASSES, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            ours(*projection(), torch.full_like(labels(), label))
