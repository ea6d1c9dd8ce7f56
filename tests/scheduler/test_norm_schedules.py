"""The heuristics' picks for random norms of images: legal at any size on any GPU, and right.

MINIFUSER_FUZZ_GRAPHS and MINIFUSER_FUZZ_SEED work as for the graph fuzzer.
"""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.runtime.executor import Executor
from minifuser.scheduler.device import H100, TINY, model_for
from tests.support import build, check_run, randn
from tests.support.schedules import gradients

COUNT = int(os.environ.get("MINIFUSER_FUZZ_GRAPHS", "25"))
SEED = int(os.environ.get("MINIFUSER_FUZZ_SEED", "0"))
EPS = 1e-5


def draw_norm(draw, channels):
    """Ours, its backward, and torch's."""
    groups = draw.choice([count for count in range(1, 33) if channels % count == 0])

    def last(ops, x):
        return ops.permute(x, (0, 2, 3, 1))

    def channels_first(x, w, b):
        y, *statistics = mf.layer_norm(last(mf, x), [0], w, b, EPS)
        return mf.permute(y, (0, 3, 1, 2)), *statistics

    def channels_first_backward(dy, x, mean, rstd, w, b):
        dx, *others = mf.layer_norm_backward(last(mf, dy), last(mf, x), [0], mean, rstd, w, b)
        return mf.permute(dx, (0, 3, 1, 2)), *others

    return draw.choice(
        [
            (
                lambda x, w, b: mf.group_norm(x, groups, w, b, EPS),
                lambda dy, x, *rest: mf.group_norm_backward(dy, x, groups, *rest),
                lambda x, w, b: F.group_norm(x.contiguous(), groups, w, b, EPS),
            ),
            (
                lambda x, w, b: mf.batch_norm(x, w, b, None, None, True, eps=EPS),
                lambda *inputs: mf.batch_norm_backward(*inputs, True),
                lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=EPS),
            ),
            (
                lambda x, w, b: mf.instance_norm(x, w, b, eps=EPS),
                mf.instance_norm_backward,
                lambda x, w, b: F.instance_norm(x, weight=w, bias=b, eps=EPS),
            ),
            (
                channels_first,
                channels_first_backward,
                lambda x, w, b: F.layer_norm(last(torch, x), [channels], w, b, EPS).permute(0, 3, 1, 2),
            ),
        ]
    )


def draw_step(draw, elements, make):
    """A forward or a backward pass, as ours and as torch's, and its inputs. The output of a forward pass and
    the gradient that comes in may lie the other way than the input."""
    channels = draw.choice([draw.randint(2, 700), 2 ** draw.randint(1, 9), 32 * draw.randint(1, 30)])
    pixels = max(4, elements // channels // draw.choice([1, 2, 8, 64]))
    height = draw.randint(2, max(2, math.isqrt(pixels)))
    width = max(2, pixels // height)
    width += -width % draw.choice([1, 2, 8, 8])
    shape = max(2, elements // (channels * height * width)), channels, height, width
    dtype = draw.choice([torch.float32, torch.bfloat16])
    layouts = draw.choices([torch.contiguous_format, torch.channels_last], k=2)
    x, dy = (make(shape, dtype, n).contiguous(memory_format=each) for n, each in enumerate(layouts))
    w, b = (make([channels], dtype, seed) for seed in (2, 3))
    forward, backward, reference = draw_norm(draw, channels)
    if draw.random() < 0.5:
        return (
            lambda *inputs: mf.reshape(forward(*inputs)[0], [-1] if layouts[0] != layouts[1] else shape),
            lambda *inputs: reference(*inputs).reshape([-1] if layouts[0] != layouts[1] else shape),
            [x, w, b],
        )
    return (
        lambda dy, x, w, b: backward(dy, x, *forward(x, w, b)[1:], w, b),
        lambda dy, *leaves: gradients(reference, dy, *leaves),
        [dy, x, w, b],
    )


@pytest.mark.parametrize("model", [H100, model_for(80, 108), model_for(86, 84)], ids=lambda x: x.name)
def test_every_norm_has_a_legal_schedule(model):
    for number in range(2 * COUNT):
        draw = random.Random(f"{SEED} {model.name} {number}")
        fused, _, inputs = draw_step(
            draw,
            int(2 ** draw.uniform(16, 30)),
            lambda shape, dtype, _: torch.empty(shape, dtype=dtype, device="meta"),
        )
        executor = Executor(build(fused, inputs), mf.Options(), device_model=model)
        program, bindings = executor.program_for(executor.signature(inputs))
        kernels = program.kernels(bindings, program.schedules(bindings))
        assert all(kernel.shared_bytes <= model.shared_bytes for kernel in kernels)


@pytest.mark.parametrize("number", range(COUNT // 4))
def test_norms_that_fill_a_small_gpu(any_size, number):
    draw = random.Random(f"{SEED} {number}")
    fused, formula, inputs = draw_step(
        draw, int(2 ** draw.uniform(14, 19)), lambda shape, dtype, seed: randn(*shape, dtype=dtype, seed=seed)
    )
    executor = mf.FusionExecutorCache(build(fused, inputs), device_model=TINY)
    check_run(executor, formula, inputs, largest_term=4 * math.sqrt(inputs[0].numel() / inputs[0].shape[1]))
