"""Seeded, random training steps of group, batch, instance and channels-first norms, beside copy time.

    python -m benchmarks.norms [group ...] [--seed 1] [--count 48] [--inductor] [--kernels all]

Each input takes 30 to 150 MB. The heuristics were fitted on seed 0, so any other shows how well they carry
over. The method is that of benchmarks/layers.py.
"""

import math
import random

import torch.nn.functional as F

from benchmarks import harness, layers, steps
from benchmarks.layers import bf16, f16, f32

COUNT = 48
BYTES = 30e6, 150e6
UNUSUAL = 1 / 3  # the share of channel counts, and of image sizes, that are any number at all
CHANNELS = 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 960, 1024, 1280, 2048
SIDES = 7, 8, 14, 16, 20, 28, 32, 40, 56, 64, 80, 96, 112, 128, 160, 224, 256
ACTIVATIONS = {"": lambda x: x, "_relu": F.relu, "_silu": F.silu}


def channels_first(x, w, b):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return w[:, None, None] * ((x - mean) / (variance + 1e-6).sqrt()) + b[:, None, None]


def draw_norm(draw, kind, channels):
    if kind == "group":
        groups = draw.choice([count for count in range(1, 33) if channels % count == 0][-2:])
        return f"group{groups}", lambda x, w, b: F.group_norm(x, groups, w, b)
    return kind, {
        "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        "chfirst": channels_first,
    }[kind]


def draw_case(draw, kind, tiny):
    dtype, nhwc = draw.choice([f32, f16, bf16]), draw.random() < 0.5
    while True:
        channels = draw.randint(24, 1000) if draw.random() < UNUSUAL else draw.choice(CHANNELS)
        is_unusual = draw.random() < UNUSUAL
        image = [draw.randint(7, 200) for _ in "hw"] if is_unusual else [draw.choice(SIDES)] * 2
        wanted = math.exp(draw.uniform(*map(math.log, BYTES)))
        if (samples := wanted / (channels * math.prod(image) * dtype.itemsize)) >= 1:
            break
    shape = (2, channels, 3, 2) if tiny else (math.ceil(samples), channels, *image)
    (name, norm), (suffix, activation) = draw_norm(draw, kind, channels), draw.choice([*ACTIVATIONS.items()])
    label = f"{name}{suffix}_{str(dtype).removeprefix('torch.')}"
    return layers.affine_image(label, lambda *xs: (activation(norm(*xs)),), shape, nhwc, dtype, dtype)


def draw_cases(seed, count, tiny=False):
    draw, kinds = random.Random(seed), ("group", "batch", "instance", "chfirst")
    return [draw_case(draw, kinds[n % len(kinds)], tiny) for n in range(count)]


def trials(options):
    cases = draw_cases(options.seed, options.count, options.tiny)
    return [steps.StepTrial(case, options, beside_copy=True) for case in cases]


if __name__ == "__main__":
    parser = steps.parser(__doc__, jobs=12, timeout=180)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=COUNT)
    raise SystemExit(harness.run(trials, layers.describe, parser.parse_args()))
