"""Pools, resizes, pads and patches fuse, with their gradients."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import minifuser as mf
from tests.support import DEVICE, to_device
from tests.support.tracing import (
    check_compiled,
    counted,
    lenient,
    results_and_gradients,
    strict,
    tracers,
    values,
)

COUNT = int(os.environ.get("MINIFUSER_PROGRAMS", "40")) // 5


def check_fused(function, *inputs, **options):
    with counted() as growth:
        check_compiled(lenient(function, **options), function, list(inputs), largest_term=16)
    assert not growth.fallbacks


def draw_image(draw, rank, least):
    shape = [2, draw.choice([1, 3, 8]), *(draw.randint(size, size + 6) for size in least)]
    x = values(*shape, dtype=draw.choice([torch.float32, torch.float32, torch.float64]))
    x = (x * 2).round() if draw.random() < 0.5 else x  # so that there are ties
    if rank > 1 and draw.random() < 0.5:
        x = x.contiguous(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    return x.requires_grad_()


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_pools(seed):
    draw = random.Random(seed)
    rank, kind = draw.choice([1, 2, 2, 3]), ("max", "avg")[seed % 2]
    size = [draw.randint(1, 5 if rank < 3 else 3) for _ in range(rank)]
    settings = {
        "stride": [draw.randint(1, 3) for _ in size] if draw.random() < 0.7 else None,
        "padding": [draw.randint(0, each // 2) for each in size],
        "ceil_mode": draw.random() < 0.4,
    }
    if kind == "max":
        settings["dilation"] = [draw.choice([1, 1, 2]) for _ in size]
    else:
        settings["count_include_pad"] = draw.random() < 0.5
    pool = getattr(F, f"{kind}_pool{rank}d")
    x = draw_image(draw, rank, [2 * each for each in size])
    check_fused(lambda x: pool(x, size, **settings), x, dynamic=draw.random() < 0.3)


@pytest.mark.parametrize("seed", range(COUNT // 2))
def test_random_resizes(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2])
    mode = draw.choice(["nearest", "nearest-exact"]) if seed % 2 else ("linear", "bilinear")[rank - 1]
    factors, x = [draw.choice([1, 2, 2, 3, 4, 8]) for _ in range(rank)], draw_image(draw, rank, [1] * rank)
    settings = {"scale_factor": [*map(float, factors)]}
    if draw.random() < 0.5:
        settings = {"size": [size * factor for size, factor in zip(x.shape[2:], factors, strict=True)]}
    check_fused(lambda x: F.interpolate(x, mode=mode, **settings), x, dynamic=False)


def test_the_gradient_of_a_maximum_goes_where_eagers_does():
    """To the first of equals, to the last NaN, and never to the padding."""
    choices = torch.tensor([-math.inf, -math.inf, -math.inf, -math.inf, 0.0, 1.0, math.nan])
    x = to_device(choices[torch.randint(7, (4, 3, 7, 8))])
    x[0] = -math.inf

    def pool(x):
        return F.max_pool2d(x, 3, 2, 1)

    found = [results_and_gradients(each, [x.requires_grad_()]) for each in (lenient(pool), pool)]
    torch.testing.assert_close(*found, equal_nan=True)


def test_a_pool_fuses_with_the_norm_before_it():
    def stem(x, w, b):
        return F.max_pool2d(F.batch_norm(x, None, None, w, b, True).relu(), 3, 2, 1)

    x = values(2, 8, 6, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    check_fused(stem, x, values(8, seed=1, grad=True), values(8, seed=2, grad=True))


def test_even_adaptive_windows():
    check_fused(lambda x: F.adaptive_avg_pool2d(x, (2, 3)), values(2, 3, 12, 15, grad=True), dynamic=False)


UNEVEN = {
    "reflect": lambda x: F.pad(x, (2, -1, 1, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 1, 3, -2), "replicate"),
    "circular": lambda x: F.pad(x, (2, 1, 0, 3), "circular"),
    "unfold": lambda x: F.unfold(x, (3, 2), (1, 2), 1, (2, 1)),
    "unfold method": lambda x: x.unfold(2, 3, 2) * 2,
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    "adaptive maximum": lambda x: F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=(1.7, 0.6), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, (x.shape[3] + 5, 5), mode="bilinear", align_corners=True),
    "trilinear": lambda x: F.interpolate(x[None], scale_factor=1.5, mode="trilinear"),
}
# Each takes a second or so to trace and compile.
SOME_UNEVEN = list(UNEVEN) if COUNT > 8 or DEVICE == "cuda" else ["circular", "adaptive maximum", "bilinear"]


@pytest.mark.parametrize("name", SOME_UNEVEN)
def test_uneven_windows_of_symbolic_sizes(name):
    compiled = strict(UNEVEN[name], dynamic=True)
    with counted() as growth:
        for shape in [(2, 3, 9, 7), (2, 3, 10, 8)]:
            check_compiled(compiled, UNEVEN[name], [values(*shape, grad=True)], largest_term=16)
    assert not growth.fallbacks


@pytest.mark.parametrize(
    "function",
    [lambda x: F.avg_pool2d(x, 2), UNEVEN["reflect"], UNEVEN["adaptive average"]],
    ids=["average", "reflect", "adaptive"],
)
def test_an_input_is_not_stored_for_its_shape(function):
    x, y = (values(2, 4, 6, 6, seed=seed, grad=True) for seed in (0, 1))
    (forward,) = mf.explain(lambda x, y: function(x + y), x, y).graphs[0].groups
    assert sum(each.bytes_written for each in forward.kernels().segments) == function(x).nbytes


def test_a_sum_of_too_many_windows_is_left_to_pytorch():
    (fallback,) = mf.explain(lambda x: x.unfold(0, 65, 1) * 2, values(70, grad=True)).fallbacks
    assert (fallback.op, fallback.by_design) == ("aten.unfold_backward", True)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: F.pad(F.gelu(x), (1, 1, 1, 1), "reflect"), 1),
        (lambda x: F.adaptive_avg_pool2d(x.relu(), 12), 1),
        (lambda x: F.adaptive_avg_pool2d(x, 3), 1),
        (lambda x: F.adaptive_avg_pool2d(x, (7, 1)), 1),
        (lambda x: F.adaptive_avg_pool2d(F.adaptive_avg_pool2d(x, 14), 5), 2),
        (lambda x: F.interpolate(F.gelu(x), 75, mode="bilinear"), 2),
    ],
    ids=["no overlap", "few taps", "a loop", "a loop along rows", "many taps", "heavy"],
)
def test_what_uneven_windows_would_repeat_too_often_is_stored(function, kernels):
    x = values(1, 2, 32, 32, grad=True)
    assert mf.explain(function, x).groups[0].kernels().launches == kernels


@pytest.mark.parametrize(
    "pool",
    [lambda x: F.max_pool2d(x, (3, 2), 2, 1, (2, 1), ceil_mode=True), UNEVEN["circular"]],
    ids=["max_pool", "circular"],
)
def test_an_op_of_ours_that_cannot_fuse_is_still_right(pool, monkeypatch):
    monkeypatch.setenv("MINIFUSER_EMULATE", "0")
    with counted() as growth:
        check_compiled(lenient(pool), pool, [torch.randn(2, 3, 9, 8, requires_grad=True)])
    assert growth.fallbacks == 2


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: F.max_pool2d((x * 2 + 1).relu(), 3, 2, 1), 1),
        (lambda x: F.avg_pool2d(F.gelu(x), 2), 1),
        (lambda x: F.avg_pool2d(F.gelu(x), 3, 1, 1), 2),
        (lambda x: F.max_pool2d(F.max_pool2d(F.max_pool2d(x, 3, 1, 1), 3, 1, 1), 3, 1, 1), 3),
    ],
    ids=["light", "no overlap", "heavy", "chained"],
)
def test_what_overlapping_windows_would_repeat_too_often_is_stored(function, kernels):
    x = values(1, 2, 32, 32)
    assert mf.explain(function, x).groups[0].kernels().launches == kernels
    check_fused(function, x.requires_grad_())


@tracers
@pytest.mark.parametrize("op", [lambda x: F.max_pool1d(x, 2), lambda x: x.prod(-1)], ids=["max_pool", "prod"])
def test_a_tangent_that_the_function_makes_itself(trace, op):
    def function(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(op(forward_ad.make_dual(x, x * 2))).tangent

    x = values(2, 4, grad=True)
    torch.testing.assert_close(trace(function)(x), function(x))
