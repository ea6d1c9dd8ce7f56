"""`view(dtype)` and `float8_e8m0fnu`, bit for bit against PyTorch."""

import itertools

import pytest
import torch

import minifuser as mf
from minifuser.ir.dtypes import DECODED, NARROW_FLOATS, SUPPORTED, bits_dtype
from tests.support import assert_refused, build, randn, run, to_device
from tests.support.bits import assert_same_bits, patterns
from tests.support.schedules import executor_with, schedules_of

e8m0 = torch.float8_e8m0fnu


def check_bits(program, inputs):
    """`program` first takes `mf` or `torch`."""
    assert_same_bits(run(lambda *values: program(mf, *values), inputs), program(torch, *inputs))


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_views_between_types_of_one_size_keep_every_pattern(size):
    types = [dtype for dtype in SUPPORTED if dtype.itemsize == size]

    def program(_, *tensors):
        direct = [x.view(dtype) for x, dtype in zip(tensors, types[1:] + types[:1], strict=True)]
        chained = [tensors[0].view(a).view(b) for a, b in itertools.pairwise(types[::-1])]
        return direct + chained

    check_bits(program, [patterns(dtype) for dtype in types])


@pytest.mark.parametrize("dtype", [*DECODED, torch.float32], ids=str)
def test_patterns_survive_ops_that_move_them(dtype):
    def moved(ops, x, mask, picks):
        joined = ops.cat([ops.transpose(x, 0, 1)[1:], ops.reshape(x, [x.shape[1], x.shape[0]])[:1]], 0)
        return ops.index_select(ops.where(mask, joined, joined[:1]), 1, picks)

    x = patterns(dtype).view(16, -1)
    bits, mask, picks = x.view(bits_dtype(dtype)), randn(x.shape[1], 16) > -1, torch.arange(16).roll(3)
    results = run(
        lambda x, bits, *rest: (moved(mf, x, *rest).view(bits.dtype), moved(mf, bits.view(dtype), *rest)),
        [x, bits, mask, picks],
    )
    expected = moved(torch, bits, mask, picks)
    assert_same_bits(results, [expected, expected.view(dtype)])


def test_patterns_survive_beside_computed_values_and_between_kernels():
    def program(ops, x, y):
        joined = ops.cat([x, y * 3, (y + 1).to(torch.float32).to(x.dtype)], 0).view(torch.int16)
        for _ in range(2):
            joined = joined ^ ops.amax(joined, 0, True) ^ ops.amin(joined, 1, True)
        return joined.view(x.dtype)

    check_bits(program, [patterns(torch.float16).view(-1, 256), randn(2, 256).mul(8).round().half()])


def test_the_bits_of_a_computed_half_value_are_those_of_its_rounded_value():
    def program(_, x, y, z):
        narrowed = [z.to(dtype) for dtype in NARROW_FLOATS]
        return [each.view(bits_dtype(each.dtype)) for each in (x * x, y / 3, *narrowed)]

    check_bits(program, [randn(500).half(), randn(500).bfloat16(), randn(500)])


@pytest.mark.parametrize("width", [7, 203])
def test_patterns_survive_each_way_of_moving_memory(width):
    def program(ops, x):
        top = ops.amax(x.view(torch.int16), 1, True)
        return (x.view(torch.int16) ^ top & 1).view(x.dtype), top.view(x.dtype), x < 0

    x = patterns(torch.float16)[0x7C00 : 0x7C00 + 40 * width].view(40, width)  # NaNs come first
    fusion, inputs = build(lambda x: program(mf, x), [x]), [to_device(x)]
    for schedule in {each.mover: each for each in schedules_of(fusion, inputs)}.values():
        assert_same_bits(executor_with(fusion, schedule).runFusionWithInputs(inputs), program(torch, x))


def test_an_input_is_updated_through_its_bits():
    x = patterns(torch.bfloat16)
    fusion = build(lambda x: None, [x])
    (value,) = fusion.inputs
    fusion.aliasOutputToInput(mf.flip(value.view(torch.int16) + 1, 0).view(x.dtype), value)
    written = to_device(x.clone())
    mf.FusionExecutorCache(fusion).runFusionWithInputs([written])
    assert_same_bits(written, (x.view(torch.int16) + 1).flip(0).view(x.dtype))


def test_constants_keep_their_bits():
    def program(ops, x):
        signalling = ops.full([2], 0x7C01, dtype=torch.int16).view(torch.float16)
        placed = ops.where(x > 0, x, 0.1).view(torch.int16)
        return signalling, placed, ops.full([2], 3.0, dtype=e8m0).view(torch.uint8)

    check_bits(program, [randn(9).half()])


@pytest.mark.parametrize("source", [torch.int8, torch.float16, torch.float32, torch.int64], ids=str)
def test_views_between_sizes(source):
    targets = [torch.float8_e5m2, torch.bfloat16, torch.int32, torch.float64]
    check_bits(lambda _, x: [x.view(dtype) for dtype in targets], [patterns(source)[-240:].view(3, 2, 40)])


def test_bad_views_are_refused():
    assert_refused(lambda x: x.view(torch.int32), [randn(2, 3).half()], "last dim, modulo 2: expected 0")
    for argument, message in [(torch.int16, "0-d"), ([1], "use mf.reshape"), (torch.uint32, "expected one")]:
        with pytest.raises(mf.GraphError, match=message):
            build(lambda x, argument=argument: mf.view(x, argument), [randn()])


def test_e8m0_rounds_and_widens_as_in_torch():
    mantissas = torch.tensor([0, 1, 0x3FFFFF, 0x400000, 0x400001, 0x7FFFFF])
    x = (torch.arange(512)[:, None] << 23 | mantissas).to(torch.int32).view(torch.float32)

    def program(_, x, scales, counts):
        return x.to(e8m0), x.to(e8m0).to(torch.float32), scales.to(torch.float32), counts.to(e8m0)

    check_bits(program, [x, patterns(e8m0), torch.arange(-4, 100)])


def test_e8m0_holds_no_zero_and_no_sign():
    def program(_, scales, mask):
        return [x.to(e8m0).to(torch.float32) for x in (-scales.to(torch.float32), mask)]

    check_bits(program, [patterns(e8m0), randn(256) > 0])
