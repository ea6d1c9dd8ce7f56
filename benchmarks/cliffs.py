"""Hunts for ops that are slower through the backend than in eager: forward + backward, in device time.

    python -m benchmarks.cliffs [interpolate "^index" ...] [--kernels] [--out cliffs.json]

cliff_cases.py has the ops. One that synchronises cannot be captured in a CUDA graph, so it is "profiled".
"""

import functools
import inspect

import torch

from benchmarks import harness, steps
from benchmarks.cliff_cases import CASES, RANDOM_CASES, Operands

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def trials(options):
    def maker(names, dtype, channels_last):
        return functools.partial(Operands(dtype, channels_last, options.tiny).named, names)

    cases = []
    for name, function in (CASES | RANDOM_CASES).items():
        names = list(inspect.signature(function).parameters)
        for channels_last in [False, True] if Operands.HAVE_LAYOUTS.intersection(names) else [False]:
            make, wide = (
                maker(names, dtype, channels_last) for dtype in (DTYPES[options.dtype], torch.float32)
            )
            label = name + " nhwc" * channels_last
            cases.append(steps.Case(label, function, make, random=name in RANDOM_CASES, make_wide=wide))
    return [steps.StepTrial(case, options) for case in cases]


def describe(row):
    times = ", ".join(f"{side} {time:.0f}" for side, time in row["us"].items())
    return f"{row['ratio']:6.2f}  us: {times}{steps.notes(row)}"


def main():
    parser = steps.parser(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="or fp32, where torch lacks it")
    return harness.run(trials, describe, parser.parse_args())


if __name__ == "__main__":
    raise SystemExit(main())
