"""Every combiner under every kind of schedule, along rows and as column sums.

NVRTC and the host's compiler may differ, so on a GPU all of it runs. The emulator runs a seeded few, or
all with MINIFUSER_COMBINERS=all.
"""

import itertools
import os
import random
from typing import NamedTuple

import pytest
import torch

import minifuser as mf
from minifuser.scheduler.device import TINY
from minifuser.scheduler.space import legal_schedules
from tests.support import DEVICE, build, check_run
from tests.support.schedules import covering, executor_with, problem_of

RUNS_ALL = DEVICE == "cuda" or os.environ.get("MINIFUSER_COMBINERS") == "all"
FLOATS = [torch.float32, torch.float64, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64]
RARE = 250  # the largest input; all are even, and exact in every dtype
MAX_ELEMENTS_PER_THREAD = 32  # more only unroll the same code further, and take long to compile


class Layout(NamedTuple):
    shape: tuple[int, ...]  # ragged: no block covers its rows or its columns evenly
    dims: tuple[int, ...]
    memory_order: tuple[int, ...] | None = None
    beside: int | None = None  # the axis of a row reduction that makes the others column sums
    combiners: slice = slice(None)  # those that it takes
    bundle: int = 1


ROW_LAYOUTS = {
    "rows": Layout((37, 264), (1,)),
    "odd_rows": Layout((21, 203), (1,)),
    "narrow_rows": Layout((301, 11), (1,)),
    "across_rows": Layout((40, 75), (1,), (1, 0)),
    "bundles": Layout((3, 120, 4, 10), (1, 3), combiners=slice(4), bundle=10),
}
COLUMN_LAYOUTS = {
    "columns": Layout((150, 136), (0,), beside=1),
    "odd_columns": Layout((150, 67), (0,), beside=1),
    "narrow_columns": Layout((301, 10), (0,), beside=1),
    "grouped_columns": Layout((3, 37, 70), (1,), beside=2),
    "columns_of_all_groups": Layout((3, 37, 24), (0, 1), beside=2),
}
# A kernel with bundles has at most four reductions.
LAYOUTS = (
    ROW_LAYOUTS | COLUMN_LAYOUTS | {"bundles_rest": ROW_LAYOUTS["bundles"]._replace(combiners=slice(4, 8))}
)


def laid_out(x, layout):
    if layout.memory_order is None:
        return x
    return torch.empty_permuted(x.shape, layout.memory_order, dtype=x.dtype).copy_(x)


def rarely(layout):
    """True about once in each reduction, so that `any` and `all` have both results."""
    return torch.rand(layout.shape) * torch.Size(layout.shape[dim] for dim in layout.dims).numel() < 1


def product(ops, x, dims):
    if ops is mf:
        return mf.prod(x, dims, keepdim=True)
    for dim in dims:
        x = x.prod(dim, keepdim=True)
    return x


def position(function, ops, layout, x):
    """It takes one dim, so the layout's become one."""
    kept = [dim for dim in range(x.ndim) if dim not in layout.dims]
    merged = ops.reshape(ops.permute(x, (*kept, *layout.dims)), [*(layout.shape[dim] for dim in kept), -1])
    return ops.reshape(
        function(merged, -1), [size if dim in kept else 1 for dim, size in enumerate(layout.shape)]
    )


def combine(ops, layout, positive):
    """Zero would be a wrong identity for each extreme and product here, as would one for a sum."""
    dims, negative, rare = layout.dims, -positive, positive == RARE
    factors = ops.sign(positive - 101) * ops.clamp(positive - (RARE - 2), min=1)  # 1, -1, and rarely 2
    totals = [
        ops.sum(positive, dims, keepdim=True),
        product(ops, factors, dims),
        ops.amax(negative, dims, keepdim=True),
        ops.amin(positive, dims, keepdim=True),
        ops.all(~rare, dims, keepdim=True),
        ops.any(rare, dims, keepdim=True),
    ]
    totals += [position(ops.argmax, ops, layout, negative), position(ops.argmin, ops, layout, positive)]
    totals = totals[layout.combiners]
    if layout.beside is None:
        return *totals, positive - totals[-1]  # a second pass, for which every thread needs the total
    grouped = [ops.amin(positive, 1)] if len(dims) > 1 else []
    return *totals, *grouped, ops.amin(positive, layout.beside)


def statistics(ops, layout, x):
    variance, mean = ops.var_mean(x, layout.dims, keepdim=True)
    if ops is torch:  # its running mean is many ulps off in fp64, which is no oracle
        mean = x.mean(layout.dims, keepdim=True)
    total = ops.logsumexp(x, layout.dims, keepdim=True)
    return variance, mean, total, x - total


def cases(layouts, dtypes, emulated):
    """Of each layout and dtype, or in the emulator of the first `emulated` after a shuffle."""
    pairs = list(itertools.product(layouts, dtypes))
    pairs = pairs if RUNS_ALL else random.Random(0).sample(pairs, emulated)
    return [
        pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}") for name, dtype in pairs
    ]


def check_schedules(formula, layout, inputs, seed, wanted=lambda schedule: True, largest_term=None):
    inputs = [laid_out(x, layout) for x in inputs]
    fusion = build(lambda *values: formula(mf, layout, *values), inputs)
    problem = problem_of(fusion, inputs)
    small = [
        s
        for s in legal_schedules(problem, TINY)
        if wanted(s) and s.items * s.vector * s.row_vector <= MAX_ELEMENTS_PER_THREAD
    ]
    assert small and problem.traits.bundle == layout.bundle
    failures = []
    for schedule in covering(small, problem.traits, seed, extra=0)[: None if RUNS_ALL else 1]:
        executor = executor_with(fusion, schedule)
        try:
            check_run(executor, lambda *tensors: formula(torch, layout, *tensors), inputs, None, largest_term)
        except (AssertionError, mf.FusionError) as error:
            failures.append(f"with {schedule}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(("name", "dtype"), cases(LAYOUTS, FLOATS + INTEGERS, 4))
def test_combiners(name, dtype, any_size):
    layout = LAYOUTS[name]
    positive = (2 * torch.randint(1, 100, layout.shape)).masked_fill(rarely(layout), RARE)  # with ties
    check_schedules(combine, layout, [positive.to(dtype)], f"{name} {dtype}")


@pytest.mark.parametrize(("name", "dtype"), cases(ROW_LAYOUTS, FLOATS, 1))
@pytest.mark.parametrize("online", [True, False], ids=["online", "in_passes"])
def test_moments_and_softmax_sums(name, dtype, online, any_size):
    """So far below zero that a peak of zero makes each sum underflow, and a mean of zero shows."""
    layout = LAYOUTS[name]
    centre = -800 if dtype == torch.float64 else -120
    x = (torch.randint(-8, 9, layout.shape) / 2 + centre).to(dtype)
    check_schedules(statistics, layout, [x], f"{name} {dtype}", lambda s: s.online == online, -centre)
