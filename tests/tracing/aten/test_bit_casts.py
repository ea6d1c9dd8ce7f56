"""Views of another dtype in traced code: block-scaled casts are one kernel, and aliases stay aliases."""

from functools import partial

import pytest
import torch

from tests.support import DEVICE, randn, to_device
from tests.support.bits import assert_same_bits, patterns
from tests.support.tracing import counted, strict, tracers

e4m3, e5m2, e8m0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


def check_bits(trace, function, inputs, launches):
    """The oracle runs on the CPU, where a division by a number is no product with its reciprocal."""
    given = [to_device(x.clone()) for x in inputs]
    with counted() as growth:
        results = trace(function)(*given)
    assert_same_bits([results, given], [function(*inputs), inputs])
    assert growth.launches <= launches
    assert growth.fallbacks == 0


def blocks_of(x, size=32):
    blocks = x.reshape(*x.shape[:-1], -1, size)
    return blocks, blocks.abs().amax(-1, keepdim=True)


def saturate(x, dtype):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def mx_by_float_bits(x):
    blocks, amax = blocks_of(x)
    power = (amax.float().view(torch.int32) >> 23 & 0xFF) - 127 - 8
    biased = torch.where(amax.isnan(), 255, (power.clamp(-127, 128) + 127).to(torch.uint8))
    scale = (biased.to(torch.int32) << 23).view(torch.float32).clamp(min=2.0**-126)
    return saturate(blocks.float() / scale, e4m3).reshape(x.shape), biased.view(e8m0).squeeze(-1)


def mx_by_half_bits(x):
    blocks, amax = blocks_of(x)
    biased = ((amax.view(torch.int16) >> 7 & 0xFF) - 15).clamp(1, 254).to(torch.uint8)
    data = saturate(blocks / torch.exp2(biased.float() - 127), e5m2)
    return data.view(torch.uint8).reshape(x.shape), biased.view(e8m0)


def mx_by_logarithm(x):
    blocks, amax = blocks_of(x)
    biased = (torch.ceil(torch.log2(amax.float() / 448)).clamp(-127, 127) + 127).to(torch.uint8)
    inverse = torch.where(biased == 0, 1.0, torch.exp2(127 - biased.float()))
    return saturate(blocks * inverse, e4m3).flatten(-2), biased.squeeze(-1).view(e8m0)


def mx_by_cast(x):
    blocks, amax = blocks_of(x)
    scale = (amax.float() / 256).to(e8m0)
    return saturate(blocks / scale.float(), e4m3).view(torch.uint8), scale.view(torch.uint8)


def power_of_two_scales(x):
    blocks, amax = blocks_of(x.float(), 128)
    scale = ((amax.clamp(min=1e-4) / 448).view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    return (blocks / scale).to(e4m3).view(x.shape), scale.squeeze(-1)


def activations():
    x = randn(6, 8, 32) * torch.logspace(-38, 36, 48).view(6, 8, 1)
    x[0, 1], x[3, 0] = 0, 448
    return x.flatten(1).bfloat16()


@tracers
@pytest.mark.parametrize(
    "cast", [mx_by_float_bits, mx_by_half_bits, mx_by_logarithm, mx_by_cast, power_of_two_scales]
)
def test_a_block_scaled_cast_is_one_kernel(trace, cast):
    check_bits(trace, cast, [activations()], launches=1)


def test_a_block_scaled_cast_with_symbolic_sizes():
    check_bits(partial(strict, dynamic=True), mx_by_float_bits, [activations()], launches=1)


@tracers
def test_dequantising_is_one_kernel(trace):
    def dequantise(data, scale):
        blocks, scale = data.unflatten(-1, (-1, 32)).float(), scale[..., None]
        by_bits = (scale.view(torch.uint8).to(torch.int32) << 23).view(torch.float32)
        return (blocks * scale.to(torch.float32)).bfloat16().flatten(-2), blocks * by_bits

    check_bits(trace, dequantise, mx_by_float_bits(activations()), launches=1)


@tracers
def test_stochastic_rounding_is_one_kernel(trace):
    def round_randomly(x):
        noise = torch.randint_like(x, 0, 1 << 16, dtype=torch.int32)
        return (x.view(torch.int32) + noise & -65536).view(torch.float32).bfloat16()

    with counted() as growth:
        rounded = trace(round_randomly)(torch.full((8192,), 1 + 2**-9, device=DEVICE))
    assert (growth.launches, growth.fallbacks) == (1, 0)
    assert rounded.unique().tolist() == [1, 1 + 2**-7]
    assert (rounded > 1).float().mean().item() == pytest.approx(0.25, abs=0.03)


@tracers
def test_patterns_survive_where_pytorch_makes_the_view(trace):
    def function(x, words):
        joined = torch.cat([x[1:], x[:1]]).clone()
        return joined, joined.view(torch.int16), joined.view(torch.uint8), words.view(x.dtype).flip(0)

    x = patterns(torch.float16)
    check_bits(trace, function, [x, x.view(torch.int32)], launches=2)


@tracers
def test_a_view_of_another_size_fuses(trace):
    def function(x):
        return (x * 3).view(torch.uint8) ^ 1, (x + 1).view(torch.int32) >> 1

    check_bits(trace, function, [randn(3, 8).half()], launches=1)


@tracers
def test_views_are_free_and_stay_aliases(trace):
    def function(x):
        doubled = x * 2
        return x.view(torch.int32), x.view(torch.uint8), doubled, doubled.view(torch.int32)

    x = to_device(randn(4, 8))
    with counted() as growth:
        words, octets, doubled, bits = trace(function)(x)
    assert growth.launches == 1
    assert words.data_ptr() == octets.data_ptr() == x.data_ptr() != doubled.data_ptr() == bits.data_ptr()


def update_whole(x):
    x.view(torch.int16).add_(1)
    return x.view(torch.int16) ^ 1


def update_part(x):
    x.view(torch.int16)[1:].bitwise_xor_(0x100)
    return x.view(torch.int16) + 1


def update_bytes(x):
    x.view(torch.uint8).add_(1)


def update_computed(x):
    copy = x.clone()
    copy.view(torch.int16).sub_(1)
    return copy


@tracers
@pytest.mark.parametrize("update", [update_whole, update_part, update_bytes, update_computed])
def test_a_write_through_a_view(trace, update):
    x = patterns(torch.float16).view(16, -1)
    given = to_device(x.clone())
    assert_same_bits([trace(update)(given), given], [update(x), x])
