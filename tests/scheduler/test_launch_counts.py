"""How few kernels common formulas take, and that large graphs stay cheap."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.runtime.executor import open_device
from minifuser.scheduler.device import H100, TINY
from tests.support import (
    DEVICE,
    IS_THOROUGH,
    assert_within_contract,
    build,
    check,
    check_run,
    randn,
    to_device,
)

bf16, fp8 = torch.bfloat16, torch.float8_e4m3fn


def values(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def meta(*shapes, dtype=bf16):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def assert_launches(fn, inputs, most):
    explanation = mf.FusionExecutorCache(build(fn, inputs)).explain(inputs)
    assert explanation.launches <= most, explanation


def gradients(function, dy, *leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    return torch.autograd.grad(function(*leaves), leaves, dy)


def test_layer_norm_forward():
    def fused(x, w, b):
        return mf.layer_norm(x, [0], w, b)

    def formula(x, w, b):
        return torch.native_layer_norm(x, [67], w, b, 1e-5)

    check(fused, formula, values((5, 7, 67), (67,), (67,)), launches=1, largest_term=1)
    assert_launches(fused, meta((20, 100, 35, 67), (67,), (67,)), 1)
    assert_launches(fused, meta((2048, 65536), (65536,), (65536,)), 1)


def test_layer_norm_backward():
    def fused(dy, x, w, b):
        _, mean, rstd = mf.layer_norm(x, [0], w, b)
        return mf.layer_norm_backward(dy, x, [0], mean, rstd, w, b)

    def formula(dy, x, w, b):
        return gradients(lambda x, w, b: F.layer_norm(x, [67], w, b), dy, x, w, b)

    check(fused, formula, values((5, 7, 67), (5, 7, 67), (67,), (67,)), launches=2, largest_term=8)
    assert_launches(fused, meta((16384, 4096), (16384, 4096), (4096,), (4096,)), 2)


def test_relu_of_a_layer_norm_plus_a_residual():
    def fused(x, y, w, b):
        return y + mf.relu(mf.layer_norm(x, [0], w, b).output)

    def formula(x, y, w, b):
        return y + F.layer_norm(x, [8], w, b).relu()

    check(fused, formula, values((2, 16, 8, 8), (2, 16, 8, 8), (8,), (8,)), launches=1)
    assert_launches(fused, meta((16384, 768), (16384, 768), (768,), (768,)), 1)


def test_residual_dropout_and_layer_norm():
    def fused(x, residual, w, b):
        dropped, mask = mf.dropout(x, 0.25)
        return mf.layer_norm(dropped + residual, [0], w, b).output, mask

    inputs = [to_device(x) for x in values((9, 96), (9, 96), (96,), (96,))]
    before = mf.stats().launches
    output, mask = mf.FusionExecutorCache(build(fused, inputs)).runFusionWithInputs(inputs)
    assert mf.stats().launches == before + 1

    def formula(x, residual, w, b):
        return F.layer_norm(x * mask / 0.75 + residual, [96], w, b)

    assert 0.65 < mask.float().mean() < 0.85
    assert_within_contract(output, formula(*(x.double() for x in inputs)), formula(*inputs))
    assert_launches(fused, meta((16384, 1024), (16384, 1024), (1024,), (1024,)), 1)


def test_residual_rms_norm_and_fp8_cast():
    def fused(x, residual, w):
        hidden = x + residual
        return hidden, mf.rms_norm(hidden, [0], w, 1e-6).output.to(fp8)

    def formula(x, residual, w):
        return x + residual, F.rms_norm(x + residual, [96], w, 1e-6).to(fp8).to(x.dtype)

    inputs = [to_device(x) for x in values((9, 96), (9, 96), (96,))]
    before = mf.stats().launches
    hidden, quantised = mf.FusionExecutorCache(build(fused, inputs)).runFusionWithInputs(inputs)
    assert mf.stats().launches == before + 1
    assert quantised.dtype == fp8
    references, eager = formula(*(x.double() for x in inputs)), formula(*inputs)
    for results in zip((hidden, quantised.float()), references, eager, strict=True):
        assert_within_contract(*results)
    assert_launches(fused, meta((16384, 4096), (16384, 4096), (4096,)), 1)


def test_masked_softmax():
    def fused(scores, mask):
        return mf.softmax(mf.masked_fill(scores * 0.125, mask, -torch.inf), -1)

    def formula(scores, mask):
        return (scores * 0.125).masked_fill(mask, -torch.inf).softmax(-1)

    check(fused, formula, [randn(2, 3, 20, 20), torch.ones(20, 20, dtype=torch.bool).triu(1)], launches=1)
    assert_launches(fused, meta((8, 12, 1024, 1024)) + meta((1024, 1024), dtype=torch.bool), 1)


def test_rotary_embedding():
    def rotary(module, q, cos, sin):
        q = module.transpose(q, 1, 2)
        low, high = module.chunk(q, 2, -1)
        return q * cos + module.cat([-high, low], -1) * sin

    fused, formula = functools.partial(rotary, mf), functools.partial(rotary, torch)
    check(fused, formula, values((2, 5, 3, 16), (5, 16), (5, 16)), launches=1)
    assert_launches(fused, meta((4, 4096, 32, 128), (4096, 128), (4096, 128)), 1)


def test_cross_entropy_of_each_row():
    def fused(logits, labels):
        return mf.cross_entropy(logits, labels, reduction="none").output

    formula = functools.partial(F.cross_entropy, reduction="none")
    check(fused, formula, [randn(4, 301), torch.tensor([0, 300, -100, 17])], launches=1)
    assert_launches(fused, meta((4096, 50257)) + meta((4096,), dtype=torch.int64), 1)


def channels_first(module, x, w, b):
    u = module.mean(x, 1, keepdim=True)
    s = module.mean(module.pow(x - u, 2), 1, keepdim=True)
    return w[:, None, None] * ((x - u) / module.sqrt(s + 1e-6)) + b[:, None, None]


def test_channels_first_layer_norm_forward():
    fused, formula = functools.partial(channels_first, mf), functools.partial(channels_first, torch)
    check(fused, formula, values((2, 24, 6, 6), (24,), (24,)), launches=1)
    assert_launches(fused, meta((64, 96, 56, 56), (96,), (96,), dtype=torch.float32), 1)


def test_channels_first_layer_norm_backward():
    def fused(dy, x, w, b):
        centered = x - mf.mean(x, 1, keepdim=True)
        std = mf.sqrt(mf.mean(mf.pow(centered, 2), 1, keepdim=True) + 1e-6)
        y, g = centered / std, dy * w[:, None, None]
        dx = (g - y * mf.mean(g * y, 1, keepdim=True) - mf.mean(g, 1, keepdim=True)) / std
        return dx, mf.sum(dy * y, (0, 2, 3)), mf.sum(dy, (0, 2, 3))

    formula = functools.partial(gradients, functools.partial(channels_first, torch))
    check(fused, formula, values((2, 24, 6, 6), (2, 24, 6, 6), (24,), (24,)), launches=2, largest_term=8)
    assert_launches(fused, meta((64, 96, 56, 56), (64, 96, 56, 56), (96,), (96,), dtype=torch.float32), 2)


def modulated(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def test_modulated_layer_norm_forward():
    def fused(x, scale, shift):
        return mf.layer_norm(x, [0]).output * (1 + scale[:, None]) + shift[:, None]

    check(fused, modulated, [randn(3, 17, 48), *randn(3, 96, seed=1).chunk(2, 1)], launches=1)
    assert_launches(fused, [*meta((8, 4096, 3072)), *meta((8, 6144))[0].chunk(2, 1)], 1)


def test_modulated_layer_norm_backward():
    def fused(dy, x, scale, shift):
        y, mean, rstd = mf.layer_norm(x, [0])
        dx = mf.layer_norm_backward(dy * (1 + scale[:, None]), x, [0], mean, rstd).grad_input
        return dx, mf.sum(dy * y, 1), mf.sum(dy, 1)

    inputs = [*values((3, 17, 48), (3, 17, 48)), *randn(3, 96, seed=2).chunk(2, 1)]
    check(fused, functools.partial(gradients, modulated), inputs, launches=2, largest_term=8)
    assert_launches(fused, [*meta((8, 4096, 3072), (8, 4096, 3072)), *meta((8, 6144))[0].chunk(2, 1)], 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_relu_of_a_batch_norm_plus_a_residual(layout):
    def fused(x, y, w, b, mean, variance):
        return y + mf.relu(mf.batch_norm(x, w, b, mean, variance, True).output)

    def formula(x, y, w, b, mean, variance):
        return y + F.batch_norm(x, mean, variance, w, b, training=True).relu()

    def inputs(make, shape):
        x, y, w, b, mean, variance = make(shape, shape, *[shape[1:2]] * 4)
        return [x.to(memory_format=layout), y.to(memory_format=layout), w, b, mean, variance.abs()]

    for shape, model, launches in [((2, 16, 8, 8), H100, 1), ((8, 4, 32, 32), TINY, 3)]:
        executor = mf.FusionExecutorCache(build(fused, inputs(values, shape)), device_model=model)
        check_run(executor, formula, inputs(values, shape), launches)
    assert_launches(fused, inputs(meta, (2, 16, 8, 8)), 1)
    assert_launches(fused, inputs(meta, (32, 256, 56, 56)), 3)


def test_softmax_at_many_widths():
    executor = mf.FusionExecutorCache(build(lambda x: mf.softmax(x, 1), [randn(3, 2)]))
    for width in range(1, 4097) if DEVICE == "cuda" else (1, 2, 33, 1023, 4096):
        check_run(executor, lambda x: x.softmax(1), [randn(3, width)], launches=1)


def alternating_softmaxes(module, blocks, x):
    for _ in range(blocks):
        x = module.softmax(module.softmax(x, 0) * 3, 1) * 3
    return x


def test_a_returned_mask_joins_the_kernel_that_uses_it():
    def fused(x, unrelated):
        weights = mf.softmax(x, 1)
        output, mask = mf.dropout(weights, 0.1)
        return weights, mask, output, unrelated + 1

    assert_launches(fused, meta((4096, 512), (77,)), 2)


def test_equal_segments_compile_once():
    x, rounds = randn(24, 40), 200 if IS_THOROUGH else 30
    fused, formula = (functools.partial(alternating_softmaxes, module, rounds) for module in (mf, torch))
    before = mf.stats()
    executor = check(fused, formula, [x], launches=2 * rounds)
    after = mf.stats()
    sources = {segment.source for segment in executor.explain([to_device(x)]).segments}
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= len(sources) <= 20


def test_intermediates_are_freed_after_their_last_use(monkeypatch):
    x = to_device(randn(24, 40))
    device, made, most_alive = open_device(x.device), [], []

    def tracked(*layout, empty=device.empty):
        tensor = empty(*layout)
        made.append(weakref.ref(tensor))
        most_alive.append(sum(each() is not None and each().nbytes >= x.nbytes for each in made))
        return tensor

    monkeypatch.setattr(device, "empty", tracked)
    fused, formula = (functools.partial(alternating_softmaxes, module, 10) for module in (mf, torch))
    check(fused, formula, [x])
    assert len(made) >= 10
    assert max(most_alive) <= 3


def test_threads_take_single_elements_of_a_target_with_gaps():
    x = to_device(randn(64, 96))
    with mf.FusionGuard(mf.Fusion()) as fusion:
        fusion.addInput(target := mf.makeSymbolicTensor(2))
        fusion.aliasOutputToInput(target + 1, target)
    executor, expected = mf.FusionExecutorCache(fusion), x.clone()
    expected[:, 1::3] += 1
    executor.runFusionWithInputs([x[:, 1::3]])
    assert torch.equal(x, expected)
    assert [executor.explain([each]).segments[0].schedule.vector for each in (x[:, 1::3], x)] == [1, 4]


def test_a_chain_of_2000_ops():
    def chain(x):
        for _ in range(1000):
            x = x * 0.5 + 1
        return x

    check(chain, chain, [randn(40)], launches=20)


def test_1000_operands():
    def total(*terms):
        return sum(terms[1:], terms[0])

    check(total, total, list(randn(1000, 8)), launches=50, largest_term=32)
