"""Pads, patches, adaptive pools and resizes of drawn sizes, each with its gradient."""

import itertools
import math
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.ir.reference import evaluate
from minifuser.ops import adaptive_pools, interpolation, joins, patches
from minifuser.scheduler.device import TINY
from tests.support import assert_refused, build, check, check_graph, check_run, randn, run, to_device

COUNT = int(os.environ.get("MINIFUSER_PROGRAMS", "40")) // 8


def draw_pad(draw):
    mode, rank = draw.choice(["reflect", "replicate", "circular"]), draw.randint(1, 3)
    lengths, widths = [draw.randint(1, 7) for _ in range(rank)], []
    for length in reversed(lengths):
        crop = draw.randrange(length) * (draw.random() < 0.3)
        most = {"reflect": length - 1, "replicate": draw.choice([1, 9]), "circular": length - crop}[mode]
        widths += draw.sample([-crop or draw.randint(0, most), draw.randint(0, most)], 2)
    return (
        [2, 3, *lengths],
        lambda ops, x: ops.pad(x, widths, mode),
        lambda dy, x: joins.pad_backward(dy, tuple(widths), mode),
    )


def draw_patches(draw):
    size, dilation, padding, stride = ([draw.randint(low, 3) for _ in "hw"] for low in (1, 1, 0, 1))
    spans = [
        (n - 1) * apart + 1 - 2 * margin for n, apart, margin in zip(size, dilation, padding, strict=True)
    ]
    return (
        [*[2] * draw.randint(0, 1), 3, *(max(1, span) + draw.randint(0, 5) for span in spans)],
        lambda ops, x: ops.unfold(x, size, dilation, padding, stride),
        lambda dy, x: mf.fold(dy, x.shape[-2:], size, dilation, padding, stride),
    )


def draw_slides(draw):
    shape = [draw.randint(1, 9) for _ in range(draw.randint(0, 3))]
    dim = draw.randrange(-len(shape), len(shape)) if shape else 0
    window = dim, draw.randint(0, shape[dim] if shape else 1), draw.randint(1, 4)
    return (
        shape,
        lambda ops, x: (torch if ops is F else mf).unfold_copy(x, *window),
        lambda dy, x: patches.unfold_copy_backward(dy, x.shape, *window),
    )


def draw_lengths(draw, rank):
    """Some are so far apart that a run is a reduction."""
    pairs = [[draw.randint(1, 9), draw.randint(1, 9)] for _ in range(rank)]
    if draw.random() < 0.25:
        pairs[draw.randrange(rank)] = draw.sample([draw.randint(1, 3), draw.randint(50, 99)], 2)
    return map(list, zip(*pairs, strict=True))


def draw_adaptive(draw):
    kind, rank = draw.choice(["avg", "max"]), draw.randint(1, 3)
    lengths, counts = draw_lengths(draw, rank)

    def backward(dy, x):
        if kind == "avg":
            return adaptive_pools.adaptive_avg_pool_backward(dy, x.shape[2:])
        _, places = adaptive_pools.adaptive_max_pool("pool", x, tuple(counts))
        return adaptive_pools.adaptive_max_pool_backward(dy, places, x.shape[2:])

    return [2, 3, *lengths], lambda ops, x: getattr(ops, f"adaptive_{kind}_pool{rank}d")(x, counts), backward


def draw_resize(draw):
    rank = draw.randint(1, 3)
    mode = draw.choice([*interpolation.NEAREST, *[list(interpolation.LINEAR)[rank - 1]] * 2])
    corners = None if mode in interpolation.NEAREST else draw.random() < 0.5
    (lengths, size), factors = draw_lengths(draw, rank), None
    if draw.random() < 0.5:
        # Torch's CPU kernels ignore a factor that leaves a size as it is or doubles it; its CUDA ones do not.
        pairs = zip(lengths, size, strict=True)
        factors, size = (
            [(new + draw.random() * (new not in (old, 2 * old))) / old for old, new in pairs],
            None,
        )

    def backward(dy, x):
        dy, found = interpolation.resizes_of(dy, x.shape[2:], dy.shape[2:], factors or (), bool(corners))
        if corners is None:
            return interpolation.nearest_backward(dy, found, interpolation.NEAREST[mode])
        return interpolation.linear_backward(dy, found)

    return [2, 3, *lengths], lambda ops, x: ops.interpolate(x, size, factors, mode, corners), backward


def both_ways(family, seed):
    """The arguments of `check`. The oracle runs on the CPU, where a resize's gradient follows its result."""
    draw = random.Random(seed)
    shape, forward, backward = family(draw)
    x = (randn(*shape) * 2).round() if draw.random() < 0.5 else randn(*shape)  # so that there are ties

    def in_torch(x, dy):
        y = forward(F, x := x.detach().cpu().requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, dy.cpu())[0]

    return lambda x, dy: (forward(mf, x), backward(dy, x)), in_torch, [x, randn(*forward(F, x).shape, seed=1)]


families = pytest.mark.parametrize(
    "family", [draw_pad, draw_patches, draw_slides, draw_adaptive, draw_resize]
)


@families
@pytest.mark.parametrize("seed", range(COUNT))
def test_random_graphs(family, seed):
    check_graph(*both_ways(family, seed), largest_term=16)


@families
@pytest.mark.parametrize("seed", range(COUNT // 5))
def test_random_kernels(family, seed):
    check(*both_ways(family, seed), largest_term=16)


@pytest.mark.parametrize("mode", interpolation.NEAREST)
def test_nearest_sources_round_as_in_torch(mode):
    """Exact arithmetic picks another element for some of these sizes."""

    def resize(x, dy):
        dy, found = interpolation.resizes_of(dy, x.shape[2:], dy.shape[2:], (), False)
        back = interpolation.nearest_backward(dy, found, interpolation.NEAREST[mode])
        return mf.interpolate(x, dy.shape[2:], mode=mode), back

    executor = mf.FusionExecutorCache(build(resize, [torch.ones(1, 1, 1)] * 2))
    inexact = 0
    for length, size in itertools.product(range(22, 47, 4), range(23, 48)):
        x, dy = torch.arange(length).float().view(1, 1, -1), torch.arange(size).float().view(1, 1, -1) + 1
        sources = F.interpolate(x, size, mode=mode)
        expected = [sources, torch.zeros_like(x).index_add(2, sources.flatten().long(), dy)]
        exact = (2 * torch.arange(size) + (mode != "nearest")) * length // (2 * size)
        if inexact < 3 and not torch.equal(exact, sources.flatten().long()):
            inexact += 1
            actual = executor.runFusionWithInputs([to_device(x), to_device(dy)])
            torch.testing.assert_close([each.cpu() for each in actual], expected, rtol=0, atol=0)
    assert inexact


def test_a_symbolic_size_scales_as_a_python_float_does():
    fusion = build(lambda x: mf.interpolate(x, scale_factor=0.7), [torch.ones(1, 1, 1)])
    for length in (10, 90, 100, 170, 200):
        assert evaluate(fusion, [torch.ones(1, 1, length)])[0].shape[2] == int(length * 0.7)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_adaptive_windows_take_one_kernel(layout):
    def pools(ops, x):
        return ops.adaptive_avg_pool2d(x, (7, 5)), ops.adaptive_max_pool2d(x, (7, 5))

    x = randn(4, 32, 41, 33, dtype=torch.bfloat16).contiguous(memory_format=layout)
    executor = mf.FusionExecutorCache(build(partial(pools, mf), [x], True), device_model=TINY)
    check_run(executor, partial(pools, F), [x], launches=2)
    assert all(segment.bytes_read == x.nbytes for segment in executor.explain([x]).segments)


@pytest.mark.parametrize("counts", [(3, 5), (1, 2)])
def test_an_adaptive_maximum_is_where_eagers_is(counts):
    """At the first of equals, and at the last NaN."""
    choices = torch.tensor([-math.inf] * 8 + [0.0, 1.0, math.nan])
    x = choices[torch.randint(11, (8, 7, 8), generator=torch.Generator().manual_seed(0))]
    found = run(lambda x: adaptive_pools.adaptive_max_pool("pool", x, counts), [x])
    torch.testing.assert_close(
        [each.cpu() for each in found], list(F.adaptive_max_pool2d(x, counts, True)), equal_nan=True
    )


def test_an_adaptive_maximum_of_computed_halves_ties_as_in_eager():
    x = randn(2, 41, 33, dtype=torch.bfloat16)
    _, places = run(lambda x: adaptive_pools.adaptive_max_pool("pool", x + 40, (7, 5)), [x])
    assert torch.equal(places.cpu(), F.adaptive_max_pool2d(x + 40, (7, 5), True)[1])


def test_other_forms_of_the_arguments():
    def function(ops, x):
        return [
            ops.adaptive_avg_pool2d(x, (None, 4)),
            ops.adaptive_max_pool2d(x, 3),
            ops.interpolate(x, 4, mode="area"),
            ops.interpolate(x, scale_factor=1.3, mode="bilinear", recompute_scale_factor=True),
            ops.fold(ops.unfold(x, 2), 6, 2),
            ops.pad(x.to(torch.int32), (x.shape[-1] - 1, 1, 0, 2), "reflect"),
        ]

    check_graph(lambda x: function(mf, x), lambda x: function(F, x), [randn(2, 3, 6, 6)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mf.pad(x, (6, 0), "reflect"), "a reflect width of dim 2: expected < 6, got 6"),
        (lambda x: mf.pad(x, (-1, 6), "circular"), "a circular width of dim 2: expected <= 5, got 6"),
        (lambda x: mf.unfold_copy(x, 2, 7, 1), "size of dim 2: expected >= 7, got 6"),
        (lambda x: mf.fold(x, (3, 4), 2), "dim 1, modulo 4: expected 0, got 3"),
        (lambda x: mf.fold(x, (3, 4), 1), "dim 2: expected 12, got 6"),
        (lambda x: mf.interpolate(x, scale_factor=0.1), "size of dim 2: expected > 0, got 0"),
    ],
)
def test_sizes_that_do_not_fit(function, message):
    assert_refused(function, [randn(2, 3, 6)], message)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mf.pad(x, (1, 1), "reflect", 1.0), "value: expected none"),
        (lambda x: mf.interpolate(x), "either size or scale_factor"),
        (lambda x: mf.interpolate(x, scale_factor=-1), "expected positive numbers"),
        (lambda x: mf.interpolate(x, 4, mode="bilinear"), "expected 4 dims"),
        (lambda x: mf.interpolate(x, 4, align_corners=True), "align_corners: expected None"),
        (lambda x: mf.adaptive_avg_pool2d(x, [2]), "expected 2 sizes"),
        (lambda x: mf.adaptive_max_pool1d(x, 0), "output_size: expected > 0"),
        (lambda x: mf.pad(mf.iota(2**31), (1, 1), "replicate"), "expected <= 1073741824"),
        (lambda x: mf.fold(x, 20, 9), "at most 64 windows over an element, got 81"),
    ],
)
def test_bad_arguments(function, message):
    with pytest.raises(mf.GraphError, match=message):
        build(function, [randn(2, 3, 6)])
