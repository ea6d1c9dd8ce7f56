"""Where half values are rounded, and that all readers of one get the same bits."""

import math

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.ir import primitives
from minifuser.ir.reference import evaluate
from minifuser.ops import activations
from tests.support import build, randn, run

bf16 = torch.bfloat16


def placements(ops, x, number, index):
    """Each puts 0.7 in a half tensor. The cast afterwards would show digits that the type does not hold."""
    mask = x < 1
    placed = [
        ops.masked_fill(x, mask, 0.7),
        ops.masked_fill(x, mask, number),
        ops.where(mask, 0.7, x),
        ops.where(mask, x, number),
        ops.clamp(x, max=0.7),
        ops.clamp(x, min=number),
        ops.maximum(x, number),
        ops.minimum(number, x),
        ops.nan_to_num(x * math.inf, posinf=0.7),
        (mf if ops is mf else F).pad(x, (1, 1), value=0.7),
        ops.scatter(x, 0, index, 0.7),
        ops.cat([x, index + 2049]),
    ]
    return [each.to(torch.float32) for each in placed]


@pytest.mark.parametrize("dtype", [bf16, torch.float16])
def test_a_number_that_is_placed_in_a_half_tensor_is_rounded(dtype):
    inputs = [torch.tensor([0.5, 2.0], dtype=dtype), torch.tensor(0.7), torch.tensor([0])]

    def fused(*inputs):
        return placements(mf, *inputs)

    for outputs in (run(fused, inputs), evaluate(build(fused, inputs), inputs)):
        assert [x.tolist() for x in outputs] == [x.tolist() for x in placements(torch, *inputs)]


def test_a_number_in_arithmetic_is_not_rounded():
    (product,) = run(lambda x: (x * 0.7).to(torch.float32), [torch.ones(1, dtype=bf16)])
    assert product.item() == torch.tensor(0.7).item()


def test_a_placed_number_compares_equal_to_itself():
    def fused(x):
        return mf.masked_fill(x, x < 4, -1e9) == -1e9, mf.clamp(x, max=0.7) <= 0.7

    assert all(each.all() for each in run(fused, [torch.tensor([1.0, 2.0], dtype=bf16)]))


@pytest.mark.parametrize("activation", [mf.gelu, mf.silu, mf.sigmoid, lambda x: mf.gelu(x, "tanh")])
def test_a_value_equals_its_stored_copy(activation):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).nan_to_num()
    (stored,) = run(activation, [x])
    (equal,) = run(lambda x, stored: activation(x) == stored, [x, stored])
    assert equal.all()


def test_a_later_kernel_sees_the_bits_that_an_earlier_one_reduced():
    """`h` is returned, and transposed on its way to a second kernel."""

    def fused(a, b):
        h = a + b
        g = mf.gelu(h)
        shifted = mf.exp(mf.permute(h, (1, 0)) - mf.amax(h, 1))
        return h, mf.amax(shifted, 0), mf.any(g == mf.amax(g)), mf.sum(shifted, 1)

    inputs = [randn(8, 8, dtype=bf16) * 1e6, randn(8, 8, dtype=bf16, seed=1) * 1e6]
    segments = mf.FusionExecutorCache(build(fused, inputs)).explain(inputs).segments
    assert len(segments) > 1 and not any("load(0, p.out0" in each.source for each in segments)
    _, largest, found, total = run(fused, inputs)
    assert (largest == 1).all() and found and total.sum() == 8


def rounds(fused, inputs):
    (segment,) = mf.FusionExecutorCache(build(fused, inputs)).explain(inputs).segments
    return segment.ops.get("cast", 0)


def test_exact_values_and_composites_need_no_cast():
    def exact(x, y):
        picked = mf.where(x > y, -abs(x), mf.clamp(mf.relu(y), max=0.7))
        return picked == mf.amax(picked, 0, keepdim=True), primitives.cast(picked, bf16) + 1

    def composites(x, y):
        h = x + y
        return (
            mf.relu(h) + mf.leaky_relu(h) + mf.sign(h) + mf.nan_to_num(h) + activations.relu_backward(y, h),
            mf.dropout(h, 0.1).output,
        )

    inputs = [randn(8, dtype=bf16), randn(8, dtype=bf16)]
    assert rounds(exact, inputs) == rounds(composites, inputs) == 0
    assert rounds(lambda x, y: x + y > y, inputs) == 1
