"""The heuristic's picks compile for each supported GPU, within its limits."""

import random

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.compiler.pipeline import build_program
from minifuser.scheduler.device import H100, TINY, model_for
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.specialize.signature import Context, describe
from tests.support import IS_THOROUGH, build, check_run, randn
from tests.support.schedules import layer_norm, layer_norm_backward

bf16 = torch.bfloat16

# The SMs of one product; then for each SM its threads, blocks and KiB of shared memory, as given by NVIDIA's
# libcu++ in cuda/__device/arch_traits.h. The driver takes 1 KiB of each block's.
LIMITS = {
    80: (108, 2048, 32, 164),
    86: (84, 1536, 16, 100),
    89: (128, 1536, 24, 100),
    90: (132, 2048, 32, 228),
    100: (148, 2048, 32, 228),
    120: (170, 1536, 24, 100),
}


def meta(*shape, dtype=bf16):
    return torch.empty(shape, dtype=dtype, device="meta")


def forward(x, weight):
    return mf.layer_norm(x, [0], weight, weight).output


def backward(dy, x, mean, rstd, weight):
    return mf.layer_norm_backward(dy, x, [0], mean, rstd, weight, weight)


def backward_inputs(rows, width):
    statistic = meta(rows, 1, dtype=torch.float32)
    return [meta(rows, width), meta(rows, width), statistic, statistic, meta(width)]


def quantise(x, weight):
    normed = forward(x, weight).to(torch.float32)
    scale = mf.amax(mf.abs(normed), 1, keepdim=True) / 448
    return (normed / scale).to(torch.float8_e4m3fn), normed.to(torch.float8_e5m2), scale


PROBLEMS = {
    "forward": (forward, [meta(16384, 4096), meta(4096)]),
    "wide forward": (forward, [meta(2048, 65536), meta(65536)]),
    "one long row": (lambda x: mf.softmax(x, 1), [meta(1, 2**24)]),
    "backward": (backward, backward_inputs(16384, 4096)),
    "wide backward": (backward, backward_inputs(4096, 32768)),
    "outer": (lambda x: mf.layer_norm(mf.permute(x, (1, 0)), [0]).output, [meta(100352, 256)]),
    "odd backward": (backward, backward_inputs(16384, 1023)),
    "narrow backward": (backward, backward_inputs(1 << 20, 21)),
    "bundles": (lambda x: mf.group_norm(x, 32).output, [meta(8, 64, 64, 320).permute(0, 3, 1, 2)]),
    "fp8": (quantise, [meta(8192, 1024), meta(1024)]),
}


@pytest.mark.parametrize("architecture", LIMITS)
def test_the_device_model_claims_no_more_than_the_gpu_has(architecture):
    sms, threads, blocks, shared_kib = LIMITS[architecture]
    model = model_for(architecture, sms)
    assert (model.threads_per_sm, model.shared_bytes) == (threads, (shared_kib - 1) * 1024)
    assert model.resident_blocks(32, 0) <= blocks
    assert model.max_cluster <= (8 if architecture >= 90 else 1)


@pytest.mark.parametrize("architecture", LIMITS if IS_THOROUGH else [80, 90, 120])
@pytest.mark.parametrize("name", PROBLEMS)
def test_picks_compile_within_the_limits(name, architecture):
    (fused, inputs), (sms, threads, blocks, shared_kib) = PROBLEMS[name], LIMITS[architecture]
    executor = mf.FusionExecutorCache(build(fused, inputs), device_model=model_for(architecture, sms))
    segments = executor.explain(inputs).segments
    assert segments
    for segment in segments:
        schedule, resident = segment.schedule, max(1, segment.schedule.blocks_per_sm)
        assert schedule.threads <= 1024
        assert resident <= blocks
        assert resident * schedule.threads <= threads
        assert 0 < resident * schedule.threads * segment.registers <= 65536
        assert resident * (segment.shared_bytes + 1024) <= shared_kib * 1024
        assert schedule.cluster <= (8 if architecture >= 90 else 1)


@pytest.mark.parametrize("model", [TINY, model_for(86, 84), H100], ids=lambda model: model.name)
def test_every_bundle_has_a_legal_schedule(any_size, model):
    draw = random.Random(0)
    for run in range(2, 65):
        dtype = draw.choice([bf16, torch.float32, torch.float64])
        x = meta(
            draw.choice([1, 3, 200]), draw.choice([16, 1000, 1 << 18]), draw.choice([7, 32]), run, dtype=dtype
        )

        def fused(x, order=draw.choice([(0, 1, 2, 3), (0, 2, 3, 1)])):  # noqa: B008
            variance, mean = mf.var_mean(x, (1, 3), keepdim=True)
            return mf.reshape(mf.permute((x - mean) * variance, order), [-1])

        signature = describe([x], ()), Context(x.device, frozenset())
        program = build_program(build(fused, [x]), signature, model, pick_schedule, mf.Options())
        (schedule,), (traits,) = program.schedules(program.bind(signature)), program.traits
        assert traits.bundle == (run if run * x.itemsize % 128 or traits.transposed else 1)
        assert schedule.tile_rows(traits) % traits.bundle == 0


@pytest.mark.parametrize(
    "case",
    [
        lambda: layer_norm(16, 20000, bf16),
        lambda: layer_norm(2, 70001, torch.float32),
        lambda: layer_norm(128, 1500, torch.float32, transposed=True),
        lambda: layer_norm_backward(12, 6144, bf16),
        lambda: layer_norm_backward(12, 20000, torch.float32),
        lambda: (
            lambda x: mf.log_softmax(x, 1),
            lambda x: F.log_softmax(x, 1),
            [randn(8, 50257, dtype=bf16)],
        ),
    ],
    ids=["wide forward", "few long rows", "outer", "backward", "wide backward", "vocabulary"],
)
def test_wide_rows_are_right_without_clusters(case):
    fused, formula, inputs = case()
    executor = mf.FusionExecutorCache(build(fused, inputs), device_model=model_for(86, 4))
    check_run(executor, formula, inputs, largest_term=16)
    assert "cluster_dims" not in executor.getMostRecentCode()
