"""Pools, resizes, pads, patches and scans on their own, as multiples of copy time (with launches).

    python -m benchmarks.windows ["pool.*nhwc" "^cum.*forward" ...] [--inductor] [--kernels]

A row's forward pass moves 1 GB or more. A "step" is that and the backward pass.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import harness, layers, steps
from benchmarks.timing import total_bytes

FORWARD_BYTES = 1e9
IMAGE, VOLUME, SIGNAL, ROWS = (128, 64, 64), (32, 16, 32, 32), (128, 4096), (4096,)
LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Op(NamedTuple):
    function: Callable
    sample: tuple = IMAGE  # its shape; the batch is as large as it takes
    linear: bool = True  # the least traffic does not read the input again in the backward pass


def resized(mode, scale, sample=IMAGE, **options):
    return Op(lambda x: F.interpolate(x, scale_factor=scale, mode=mode, **options), sample)


def scanned(scan, sample):
    return Op(lambda x: scan(x, 1), sample, linear=scan is torch.cumsum)


SCANS = {
    "cumsum": torch.cumsum,
    "cumprod": lambda x, dim: torch.cumprod(1 + x / 64, dim),  # so that it stays in range
    "cummax": lambda x, dim: torch.cummax(x, dim).values,
    "logcumsumexp": torch.logcumsumexp,
}
OPS = {
    "max_pool2d 2": Op(lambda x: F.max_pool2d(x, 2)),
    "max_pool2d 3": Op(lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg_pool2d 2": Op(lambda x: F.avg_pool2d(x, 2)),
    "avg_pool2d 3": Op(lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "adaptive_avg_pool2d 7": Op(lambda x: F.adaptive_avg_pool2d(x, 7)),
    "adaptive_avg_pool2d 48": Op(lambda x: F.adaptive_avg_pool2d(x, 48)),
    "adaptive_avg_pool2d 3 of 97": Op(lambda x: F.adaptive_avg_pool2d(x, 3), (128, 97, 97)),
    "adaptive_max_pool2d 7": Op(lambda x: F.adaptive_max_pool2d(x, 7)),
    "adaptive_max_pool2d 48": Op(lambda x: F.adaptive_max_pool2d(x, 48)),
    "resize nearest 2": resized("nearest", 2),
    "resize nearest 1.5": resized("nearest", 1.5),
    "resize bilinear 2": resized("bilinear", 2),
    "resize bilinear 4": resized("bilinear", 4),
    "resize bilinear 0.75": resized("bilinear", 0.75),
    "resize bilinear 2 corners": resized("bilinear", 2, align_corners=True),
    "resize bilinear 8 corners": resized("bilinear", 8, (32, 32, 32), align_corners=True),
    "resize trilinear 2": resized("trilinear", 2, VOLUME),
    **{
        f"pad {mode}": Op(functools.partial(F.pad, pad=(1, 1, 1, 1), mode=mode))
        for mode in ("reflect", "replicate", "circular")
    },
    "pad replicate 3": Op(lambda x: F.pad(x, (3, 3, 3, 3), "replicate")),
    "pad replicate 3d": Op(lambda x: F.pad(x, (1, 1, 1, 1, 2, 0), "replicate"), VOLUME),
    "unfold 3": Op(lambda x: F.unfold(x, 3, padding=1)),
    "unfold 3 by 2": Op(lambda x: F.unfold(x, 3, padding=1, stride=2)),
    "unfold method": Op(lambda x: x.unfold(2, 16, 4) * 2, SIGNAL),
    **{f"{name} inner": scanned(scan, ROWS) for name, scan in SCANS.items()},
    **{f"{name} outer": scanned(scan, (1024, 1024)) for name, scan in SCANS.items()},
}


def operands(op, channels_last, with_gradient, tiny):
    if tiny:
        shape = (2, *(max(4, size // 8 if size < 1024 else 32) for size in op.sample))
    else:
        sample = torch.empty(1, *op.sample, dtype=torch.bfloat16, device="meta")
        shape = (8 * -int(-FORWARD_BYTES // (8 * total_bytes([sample, op.function(sample)]))), *op.sample)
    layout = LAYOUTS[len(shape)] if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=torch.bfloat16, memory_format=layout).normal_()
    return (x.requires_grad_(with_gradient),)


def cases(tiny=False):
    return [
        steps.Case(
            f"{name}{' nhwc' * channels_last} {'step' if with_gradient else 'forward'}",
            op.function,
            functools.partial(operands, op, channels_last, with_gradient, tiny),
            linear=op.linear,
        )
        for name, op in OPS.items()
        for channels_last in ([False, True] if len(op.sample) + 1 in LAYOUTS else [False])
        for with_gradient in (False, True)
    ]


def trials(options):
    return [steps.StepTrial(case, options, beside_copy=True) for case in cases(options.tiny)]


if __name__ == "__main__":
    options = steps.parser(__doc__, jobs=7, timeout=120).parse_args()  # a worker's check takes several GB
    raise SystemExit(harness.run(trials, layers.describe, options))
