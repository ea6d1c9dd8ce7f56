"""Running totals."""

import math

import pytest
import torch

import minifuser as mf
from minifuser.scheduler.device import TINY
from tests.support import build, check, check_run, randn


def both(formula):
    return lambda *inputs: formula(mf, *inputs), lambda *inputs: formula(torch, *inputs)


def every_scan(dim):
    def formula(ops, x):
        sums = ops.cumsum(x, dim), ops.cumprod(1 + x / 64, dim), ops.logcumsumexp(x * 4, dim)
        return *sums, *ops.cummax(ops.round(x), dim), *ops.cummin(ops.round(x), dim)

    return both(formula)


@pytest.mark.parametrize(
    ("dim", "shapes"), [(1, [(3, 5000), (40, 7), (2, 1), (0, 3)]), (0, [(700, 12), (5, 3)])]
)
def test_every_scan(dim, shapes):
    fused, formula = every_scan(dim)
    executor = mf.FusionExecutorCache(build(fused, [randn(2, 2)]), device_model=TINY)
    for shape in shapes:
        check_run(executor, formula, [randn(*shape)], launches=1, largest_term=256)


def test_special_values():
    x = randn(6, 40)
    x[0, :5], x[1, 7], x[2, 9], x[3, 3], x[3, 30], x[4] = (
        -math.inf,
        math.inf,
        math.nan,
        math.nan,
        math.nan,
        -math.inf,
    )
    check(*every_scan(1), [x], largest_term=32)


def test_integers_and_halves():
    def formula(ops, small, flags, half):
        sums = ops.cumsum(small, 1), ops.cumsum(flags, -1), ops.cumsum(small, 1, dtype=torch.int8)
        return (
            *sums,
            *ops.cummin(small, 1),
            *ops.cummax(flags, 1),
            ops.cumsum(half, 1),
            ops.cumsum(half[0, 0], 0),
        )

    small = torch.randint(-100, 100, (4, 50), dtype=torch.int8)
    check(*both(formula), [small, small > 80, randn(4, 50, dtype=torch.bfloat16)])


def test_a_scan_between_flips_runs_backwards():
    fused, formula = both(lambda ops, x: ops.flip(ops.cumsum(ops.flip(x, [1]), 1), [1]) * x)
    executor = check(fused, formula, [x := randn(5, 64, dtype=torch.bfloat16)], launches=1, largest_term=32)
    (segment,) = executor.explain([x]).segments
    assert segment.schedule.vector == 8


def test_scans_along_two_dims_and_through_views():
    def formula(ops, x):
        table = ops.cumsum(ops.cumsum(x, 0), 1)
        return table[1:, 2:] - table[:-1, :-2], ops.sum(ops.reshape(ops.cumsum(x, 1), (6, 3, 4)), 2)

    check(*both(formula), [randn(6, 12)], largest_term=64)
