"""Small kernels of every layout, and a few of their legal schedules that between them have every feature."""

import random
from functools import partial

import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.compiler.pipeline import build_program
from minifuser.scheduler.device import TINY
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.scheduler.resources import has_owners
from minifuser.scheduler.schedule import Held, Lagged, OneBlock, Resident, Shifted, Spans
from minifuser.scheduler.space import legal_schedules
from minifuser.specialize.signature import Context, describe
from tests.support import DEVICE, build, randn

bf16 = torch.bfloat16
# On a GPU compiles are parallel, so there is time for more than it takes to have every feature.
EXTRA_SCHEDULES = 10 if DEVICE == "cuda" else 0


def layer_norm(rows, width, dtype, transposed=False):
    x = randn(width, rows, dtype=dtype).t() if transposed else randn(rows, width, dtype=dtype)
    inputs = [x, randn(width, dtype=dtype, seed=1), randn(width, dtype=dtype, seed=2)]
    return (
        lambda x, w, b: mf.layer_norm(x, [0], w, b).output,
        lambda x, w, b: F.layer_norm(x, [width], w, b),
        inputs,
    )


def gradients(function, dy, *leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    return torch.autograd.grad(function(*leaves), leaves, dy)


def layer_norm_backward(rows, width, dtype, transposed=False):
    x, dy = (
        randn(width, rows, dtype=dtype, seed=seed).t()
        if transposed
        else randn(rows, width, dtype=dtype, seed=seed)
        for seed in (0, 1)
    )
    variance, mean = torch.var_mean(x.double(), 1, correction=0, keepdim=True)
    statistics = [mean.float(), (variance + 1e-5).rsqrt().float()]
    return (
        lambda dy, x, mean, rstd, w, b: mf.layer_norm_backward(dy, x, [0], mean, rstd, w, b),
        lambda dy, x, _, __, w, b: gradients(lambda x, w, b: F.layer_norm(x, [width], w, b), dy, x, w, b),
        [dy, x, *statistics, randn(width, dtype=dtype, seed=2), randn(width, dtype=dtype, seed=3)],
    )


def grouped_sums(width):
    def formula(dy, x, scale):
        return dy * scale - (dy * x).sum(2, keepdim=True), (dy * x).sum(1), dy.sum((0, 1))

    def fused(dy, x, scale):
        return dy * scale - mf.sum(dy * x, 2, keepdim=True), mf.sum(dy * x, 1), mf.sum(dy, (0, 1))

    return fused, formula, [randn(3, 37, width), randn(3, 37, width, seed=1), randn(3, 1, width, seed=2)]


def group_norm(output_format, groups=4):
    """Channels-last, with 40 channels."""

    def fused(x, w, b):
        output, _, rstd = mf.group_norm(x, groups, w, b)
        return (mf.reshape(output, [-1]) if output_format == torch.contiguous_format else output), rstd

    def formula(x, w, b):
        output, _, rstd = torch.native_group_norm(x.contiguous(), w, b, 3, 40, 120, groups, 1e-5)
        return (output.flatten() if output_format == torch.contiguous_format else output), rstd

    x = randn(3, 40, 10, 12).contiguous(memory_format=torch.channels_last)
    return fused, formula, [x, randn(40, seed=1), randn(40, seed=2)]


def group_norm_backward(shape, groups, dtype, layout=torch.contiguous_format):
    """Without the sums over samples, which take a kernel of their own."""
    x, dy = (randn(*shape, dtype=dtype, seed=seed).contiguous(memory_format=layout) for seed in (0, 1))
    variance, mean = torch.var_mean(x.double().reshape(shape[0], groups, -1), 2, correction=0)
    return (
        lambda dy, x, mean, rstd, w: mf.group_norm_backward(dy, x, groups, mean, rstd, w).grad_input,
        lambda dy, x, _, __, w: gradients(lambda x: F.group_norm(x.contiguous(), groups, w), dy, x),
        [dy, x, mean.float(), (variance + 1e-5).rsqrt().float(), randn(shape[1], dtype=dtype, seed=2)],
    )


def spelled_out(formula, *inputs):
    return partial(formula, mf), partial(formula, torch), list(inputs)


def response_norm(ops, x):
    size = ops.sqrt(ops.sum(x * x, 1, True))
    return x * (size / ops.mean(size, 2, True)), ops.argmax(size, 2)


def norm_then_blocks(ops, x, w):
    centered = x - ops.mean(x, (1, 2), True)
    y = centered * ops.rsqrt(ops.mean(centered * centered, (1, 2), True)) * w
    scale = ops.amax(ops.abs(y), 2, True)
    return y / scale, scale


def centred_channels(ops, x, w):
    centered = x - ops.mean(x, (0, 2), True)
    return centered * ops.rsqrt(ops.mean(centered * centered, (0, 2), True)) * w, ops.amax(x, (0, 2))


def spelled_out_backward(ops, dy, x, mean, deviation):
    """As autograd derives it, with a sum that waits for another."""
    centered = x - mean
    slope = ops.sum(-dy * (centered / deviation / deviation), 1, True) / (deviation * x.shape[1])
    dx = dy / deviation + slope * centered
    return dx - ops.sum(dx, 1, True) / x.shape[1], ops.sum(dy, 0)


def nucleus(ops, x):
    """Scans before, between and after totals."""
    running = ops.cumsum(ops.softmax(x, 1), 1)
    return running / ops.amax(running, 1, True), ops.cummax(x, 1)[1]


def sums_to_the_end(ops, x, w):
    return ops.flip(ops.logcumsumexp(ops.flip(x * w, [1]), 1), [1]) + x


CASES = {
    "forward": layer_norm(37, 520, bf16),
    "forward_odd": layer_norm(21, 203, torch.float32),
    "forward_across_rows": layer_norm(40, 75, torch.float32, transposed=True),
    "backward": layer_norm_backward(150, 264, bf16),
    "backward_odd": layer_norm_backward(150, 131, torch.float32),
    "backward_across_rows": layer_norm_backward(328, 24, torch.float32, transposed=True),
    "forward_narrow": layer_norm(301, 21, bf16),
    "backward_narrow": layer_norm_backward(301, 10, bf16),
    "bundles": group_norm(torch.channels_last),
    "bundles_both_ways": group_norm(torch.contiguous_format),
    "bundles_in_columns": group_norm(torch.contiguous_format, groups=1),
    "nested": group_norm_backward((3, 12, 20, 28), 4, bf16),
    "nested_odd": group_norm_backward((2, 10, 9, 15), 2, torch.float32),
    "nested_across_rows": group_norm_backward((3, 40, 6, 12), 4, torch.float32, torch.channels_last),
    "large_bundles": spelled_out(response_norm, randn(3, 50, 104)),
    "blocks_of_a_norm": spelled_out(norm_then_blocks, randn(5, 13, 32), randn(13, 32, seed=1)),
    "padded_runs": spelled_out(centred_channels, randn(5, 6, 77, dtype=bf16), randn(6, 1, seed=1)),
    "factored_sums": spelled_out(
        spelled_out_backward,
        randn(72, 40).t(),
        randn(72, 40, seed=1).t(),
        randn(40, 1),
        randn(40, 1).abs() + 1,
    ),
    "scans": spelled_out(nucleus, randn(9, 520)),
    "scans_across_rows": spelled_out(sums_to_the_end, randn(3, 75, 24), randn(75, 1, seed=1)),
    "long_rows": spelled_out(lambda ops, x: ops.softmax(x, 1), randn(7, 3000)),
    "grouped_sums": grouped_sums(70),
    "softmax_long": (lambda x: mf.softmax(x, 1), lambda x: x.softmax(1), [randn(3, 4099, dtype=bf16) * 8]),
    "argmax_split_axes": (
        lambda x: (mf.argmax(x, 1), mf.amin(x, 1)),
        lambda x: (x.argmax(1), x.amin(1)),
        [randn(3, 150, 12).round()],
    ),
    "transpose": (
        lambda x, y: x + mf.permute(y, (1, 0)),
        lambda x, y: x + y.t(),
        [randn(40, 24), randn(24, 40)],
    ),
    "pointwise_odd": (lambda x, b: x * b, torch.mul, [randn(9, 77, dtype=bf16), randn(9, 1, dtype=bf16)]),
}


def features(s, traits):
    """The things that select different code."""
    team = "block" if s.warps > 1 else "warp"
    team = team if s.blocks == OneBlock() else type(s.blocks)
    hold, is_resident, has_spans = type(s.hold), isinstance(s.walk, Resident), s.mover == Spans()
    yield team, hold
    yield team, is_resident, s.teams > 1
    yield s.mover == Shifted(), hold, min(s.stages, 2)
    yield "owners", has_owners(traits, s), team
    yield "spans", has_spans, s.stages if has_spans else 0, is_resident
    yield "bundles", traits.bundle > 1, team, s.threads % 32 == 0
    yield "idle teams", s.tile_rows(traits) < s.slots, s.tile_rows(traits) == traits.bundle
    yield "lagged", *((s.warps > 1, s.blocks_per_sm > 1) if s.walk == Lagged() else ())
    yield "warm", s.settings().get("warm")
    yield "edges", min(s.edges, 2), s.teams > 1, s.cluster > 1
    yield "online", s.online, team == "warp"
    yield "hoist", isinstance(s.hold, Held) and s.hold.hoist, is_resident
    yield "pairs", s.paired_lanes, team if s.paired_lanes else ""
    yield "scans", *((hold, s.warps > 1, s.lanes_in_warp > 1, s.fastest) if traits.scan_bytes else ())
    yield "layout", s.fastest, s.row_vector > 1


def covering(schedules, traits, seed, extra=EXTRA_SCHEDULES):
    """A few schedules that between them have every feature."""
    schedules = random.Random(seed).sample(schedules, len(schedules))
    found = {schedule: set(features(schedule, traits)) for schedule in schedules}
    missing, chosen = set().union(*found.values()), schedules[:extra]
    while missing:
        chosen.append(max(schedules, key=lambda schedule: len(missing & found[schedule])))
        missing -= found[chosen[-1]]
        schedules = [schedule for schedule in schedules if not missing.isdisjoint(found[schedule])]
    return chosen


def problem_of(fusion, inputs):
    """Of a fusion that must be one kernel."""
    signature = describe(inputs, ()), Context(inputs[0].device, frozenset())
    program = build_program(fusion, signature, TINY, pick_schedule, mf.Options())
    (problem,) = program.problems(program.bind(signature))
    return problem


def schedules_of(fusion, inputs):
    return legal_schedules(problem_of(fusion, inputs), TINY)


def executor_with(fusion, schedule):
    return mf.FusionExecutorCache(fusion, heuristic=lambda *_: schedule, device_model=TINY)


def covering_executors(fused, inputs, seed):
    fusion = build(fused, inputs)
    problem = problem_of(fusion, inputs)
    for schedule in covering(legal_schedules(problem, TINY), problem.traits, seed):
        yield schedule, executor_with(fusion, schedule)
