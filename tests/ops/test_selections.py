"""`topk` and `bucketize`."""

import math

import pytest
import torch

import minifuser as mf
from tests.support import assert_refused, check, randn, run

SPECIAL = [0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40, -1e-40, 3e38, -3e38]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort(dtype, largest):
    x = (randn(12, 37) * 3).round() + 0.0
    if dtype.is_floating_point:
        x[:6, 5:14] = torch.tensor(SPECIAL[:5] + SPECIAL[7:] + [2.5, -2.5])
    else:
        x[0] = -(2**31)
    x = x.to(dtype)
    values, indices = run(lambda x: mf.topk(x, 5, 1, largest), [x])
    expected = torch.sort(x, dim=1, descending=largest, stable=True)
    torch.testing.assert_close(values.cpu(), expected.values[:, :5], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(indices.cpu(), expected.indices[:, :5])


def test_topk_of_a_softmax_along_an_outer_dim():
    check(
        lambda x: mf.topk(mf.softmax(x, 0), 2, 0),
        lambda x: torch.topk(x.softmax(0), 2, 0),
        [randn(9, 20)],
        launches=2,
    )


def test_topk_refuses_a_row_that_is_too_short_or_too_long():
    assert_refused(lambda x: mf.topk(x, 4), [randn(2, 3)], "topk: the size of dim 1: expected >= 4, got 3")
    assert_refused(lambda x: mf.topk(x, 4), [randn(40000)], "expected <= 32768, got 40000")


@pytest.mark.parametrize("count", [0, 1, 4, 7])
def test_bucketize(count):
    boundaries = torch.tensor([-2.0, -1.0, 0.0, 0.0, 1.0, 2.5, math.inf])[:count]
    x = torch.cat([(randn(40) * 4).round() / 2, torch.tensor(SPECIAL)])

    def formula(ops, x, boundaries):
        return [ops.bucketize(x, boundaries, right=right, out_int32=right) for right in (False, True)]

    check(
        lambda x, edges: formula(mf, x, mf.reshape(edges, [count])),
        lambda *inputs: formula(torch, *inputs),
        [x, boundaries],
    )
