"""The bounds of the coarse functions of half tensors, and the divisions that share a reciprocal."""

import math

import pytest
import torch

import minifuser as mf
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.primitives import convert
from minifuser.ir.value import apply
from minifuser.ops import activations
from tests.support import build, check, randn, run

f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2

SUBNORMAL_STEP = 2.0**-149
SPECIAL = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 3e38, -1e-40])
COARSE_FUNCTIONS = [name for name, row in ELEMENTWISE.items() if row.coarse and row.arity == 1]


def every(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def any_floats(*shape):
    return torch.randint(-(2**31), 2**31, shape).to(torch.int32).view(f32)


def assert_same(actual, expected):
    """Down to the sign of a zero."""
    actual, expected = actual.cpu().double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[actual == 0].signbit(), expected[expected == 0].signbit())


def source_of(fused, inputs):
    (segment,) = mf.FusionExecutorCache(build(fused, inputs)).explain(inputs).segments
    return segment.source


def test_each_coarse_function_is_within_its_bound():
    """Fused values are not rounded, so a half tensor may hold any float32."""
    x = torch.cat([every(bf16).float(), every(f16).float(), torch.linspace(-104, 88, 9999), randn(50000)])
    outputs = run(lambda x: [convert(apply(name, convert(x, bf16)), f32) for name in COARSE_FUNCTIONS], [x])
    for name, output in zip(COARSE_FUNCTIONS, outputs, strict=True):
        output, expected = output.cpu(), ELEMENTWISE[name].reference(x.double())
        expected = torch.where(expected.float().isinf(), expected.float(), expected)
        # As in eager, a sigmoid is 0 once exp(-x) overflows.
        rtol, atol = {"ndtr": (2**-15, 2**-25), "sigmoid": (2**-16, 2**-128)}.get(
            name, (2**-16, SUBNORMAL_STEP)
        )
        torch.testing.assert_close(
            output.double(), expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )
        assert_same(output[(x == 0) | x.isinf()], expected[(x == 0) | x.isinf()])
        assert name not in ("tanh", "erf", "ndtr", "sigmoid") or output.nan_to_num().abs().max() == 1


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_gelu_of_every_half_value_is_right_to_the_last_place(dtype):
    """In the negative tail, eager's `1 + erf` has an error of 2^-24 too. The gradient crosses zero."""
    x = every(dtype)
    x = x[x.isfinite()]
    value, slope = run(lambda x: (mf.gelu(x), activations.gelu_backward(1.0, x)), [x])
    wide, limits = x.double(), torch.finfo(dtype)
    cdf, density = torch.special.ndtr(wide), torch.exp(-wide * wide / 2) / math.sqrt(2 * math.pi)
    for actual, expected, tail in (
        (value, wide * cdf, wide.abs().clamp(max=6)),
        (slope, cdf + wide * density, 4),
    ):
        bound = limits.eps * expected.abs().clamp(min=limits.tiny) + tail * 2.0**-25
        assert ((actual.cpu().double() - expected).abs() <= bound).all()


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_a_quotient_of_half_values_rounds_as_in_eager(dtype):
    special = SPECIAL.to(dtype)
    a = torch.cat([every(dtype), every(dtype), special.repeat(len(special))])
    b = torch.cat(
        [every(dtype), every(dtype)[torch.randperm(2**16)], special.repeat_interleave(len(special))]
    )
    assert_same(*run(mf.div, [a, b]), a / b)


def test_an_exact_quotient_stays_exact():
    whole, divisor = torch.arange(-40, 41).to(f16), torch.arange(1, 51).to(f16)[:, None]
    by_tensor, by_number = run(
        lambda a, b, c: (mf.floor(a / b), mf.floor(c / 41)), [whole * divisor, divisor, whole * 41]
    )
    assert (by_tensor.cpu() == whole).all() and (by_number.cpu() == whole).all()


def test_a_division_by_a_number_is_rounded_like_a_true_one():
    numbers = [3, -30, 448, 0.7, 1e-6, 128**0.5]
    x = torch.cat([randn(4000), SPECIAL[:-1]])
    outputs = run(lambda x: [x / number for number in numbers], [x])
    for number, output in zip(numbers, outputs, strict=True):
        assert_same(output, x / torch.tensor([number], dtype=f32))


def quantised(ops, x, scale):
    quotient = x / scale
    whole = ops.clamp(ops.round(quotient), -(2.0**30), 2.0**30)
    narrow = [quotient.to(dtype) for dtype in (f16, e4m3, e5m2)]
    return *narrow, ops.clamp(quotient, -448, 448).to(e4m3), whole.to(torch.int32)


def test_quantising_by_a_shared_scale_gives_eagers_bits():
    """An int32 shows every bit of a large quotient. Others lie at, or beside, a tie of the narrow types."""
    scale = torch.cat([any_floats(200), randn(46), SPECIAL, torch.tensor([2 - 2.0**-23])])[:, None]
    ties = torch.randint(17, 32, (256, 32)) * 2.0 ** torch.randint(-12, 13, (256, 32)) * scale
    beside = [torch.nextafter(ties, ties * factor) for factor in (0, 2)]
    large = randn(256, 96) * 2.0**26 * scale
    large[-1, 0] = 2.0**28  # the hardest case for a reciprocal: the last scale's mantissa is all ones
    x = torch.cat([ties, *beside, large, any_floats(256, 55), SPECIAL.expand(256, -1)], 1)
    assert "divide_by_shared" in source_of(lambda *inputs: quantised(mf, *inputs), [x, scale])
    *narrow, whole = run(lambda *inputs: quantised(mf, *inputs), [x, scale])
    *expected_narrow, expected_whole = quantised(torch, x, scale)
    for actual, expected in zip(narrow, expected_narrow, strict=True):
        assert_same(actual, expected)
    defined = ~(x / scale).isnan()
    assert torch.equal(whole.cpu()[defined], expected_whole[defined])


def test_a_quotient_by_a_shared_divisor_is_a_true_one_unless_it_is_tiny():
    edges = torch.tensor([2.0**-149, 2.0**-126, 2.0**126, 2.0**127, torch.finfo(f32).max, 0.5, 2 - 2.0**-23])
    x = torch.cat([any_floats(2000), SPECIAL, edges])
    divisor = torch.cat([any_floats(200), SPECIAL, edges, -edges])[:, None]
    actual, expected = run(mf.div, [x, divisor])[0].cpu(), x / divisor
    tiny = (expected.abs() < 2.0**-100) & (x != 0) & divisor.isfinite()
    assert_same(actual[~tiny], expected[~tiny])
    assert (actual[tiny].view(torch.int32) - expected[tiny].view(torch.int32)).abs().max() <= 2


def test_only_a_clamp_to_the_range_of_e4m3_is_left_to_the_conversion():
    def program(ops):
        bounds = [(-448, 448), (-448, 100), (-500, 500), (None, 448), (448, -448)]
        return lambda x: [ops.clamp(x, *each).to(dtype) for each in bounds for dtype in (e4m3, e5m2)]

    x = torch.cat([torch.tensor([464.0, 465.0, 61439.0, 61440.0]), torch.linspace(0, 600, 51), SPECIAL])
    x = torch.cat([x, -x])
    for actual, expected in zip(run(program(mf), [x]), program(torch)(x), strict=True):
        assert_same(actual, expected)


def test_addcmul_rounds_once():
    x = torch.tensor([1 + 2.0**-20])
    assert run(lambda x, square: mf.addcmul(-square, x, x), [x, x * x])[0].item() == 2.0**-40
    check(mf.addcmul, torch.addcmul, [torch.tensor([2**40 + 1]), torch.tensor([3]), torch.tensor([5])])
