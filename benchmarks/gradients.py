"""The backward passes that are derived from spelled-out formulas, beside the hand-written backward ops.

    python -m benchmarks.gradients [layer_norm ...]

The ratio is of device times, from CUDA graphs over rotating inputs. The "host" row is the wall time of a
forward and backward pass on a tiny input, beside torch.nn.functional's.
"""

import functools
import math

import torch
import torch.nn.functional as F

import minifuser as mf
from benchmarks import harness
from benchmarks.host import warm_microseconds
from benchmarks.timing import Timer, rotation, total_bytes

SIZES = [(32768, 768), (16384, 1024), (8192, 4096), (2048, 16384)]
DTYPES = [torch.bfloat16, torch.float32]
EPS = 1e-5
UNTIMED = {"ratio": math.nan, "us": [math.nan] * 2}


def layer_norm(x, weight, bias):
    centred = x - mf.mean(x, -1, True)
    return [centred * mf.rsqrt(mf.mean(centred * centred, -1, True) + EPS) * weight + bias]


def rms_norm(x, weight):
    return [x * mf.rsqrt(mf.mean(x * x, -1, True) + EPS) * weight]


def softmax(x):
    weights = mf.exp(x - mf.amax(x, -1, True))
    return [weights / mf.sum(weights, -1, True)]


# A formula, its number of parameters, and the backward op over the inputs of the derived backward pass.
CASES = {
    "layer_norm": (layer_norm, 2, lambda dy, x, w, *saved: mf.layer_norm_backward(dy, x, [0], *saved, w, w)),
    "rms_norm": (rms_norm, 1, lambda dy, x, w, rstd: mf.rms_norm_backward(dy, x, [0], rstd, w)),
    "softmax": (softmax, 0, lambda dy, y, *_: [mf.softmax_backward(dy, y, -1)]),
}


def executor_of(formula, examples):
    with mf.FusionGuard(mf.Fusion()) as fusion:
        inputs = [mf.makeSymbolicTensor(x.ndim, x.dtype) for x in examples]
    for value in inputs:
        fusion.addInput(value)
    for value in formula(*inputs):
        fusion.addOutput(value)
    return mf.FusionExecutorCache(fusion)


def leaves(shape, parameters, dtype, device):
    shapes = [shape, *[shape[-1:]] * parameters]
    return [torch.randn(each, dtype=dtype, device=device, requires_grad=True) for each in shapes]


class BackwardTrial:
    def __init__(self, kind, shape, dtype, device):
        self.name = f"{kind}_{str(dtype).removeprefix('torch.')}_{shape[0]}x{shape[1]}"
        self.kind, self.shape, self.dtype, self.device = kind, shape, dtype, device

    def inputs(self):
        return [torch.rand(shape, dtype=dtype, device=self.device) + 0.5 for shape, dtype in self.layouts]

    def prepare(self):
        formula, parameters, op = CASES[self.kind]
        examples = leaves(self.shape, parameters, self.dtype, self.device)
        backward = executor_of(formula, examples).backward(examples)
        self.layouts = [(x.shape, x.dtype) for x in backward.inputs]
        self.executors = [mf.FusionExecutorCache(backward.fusion), executor_of(op, backward.inputs)]
        inputs = self.inputs()
        outputs = [each(*inputs) for each in self.executors]
        self.bytes = total_bytes(inputs) + total_bytes(outputs[0])

    def measure(self):
        if self.device == "cpu":
            return UNTIMED
        timer, input_sets = Timer(), rotation(self.inputs, self.bytes)
        rounds = [[timer.microseconds(each, input_sets) for each in self.executors] for _ in range(3)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        del input_sets
        timer.release_memory()
        return {"ratio": ours / theirs, "us": [ours, theirs]}


class HostTrial:
    name = "host"

    def __init__(self, device):
        self.device = device

    def prepare(self):
        inputs = leaves((8, 1024), 2, torch.float32, self.device)
        executor, dy = executor_of(layer_norm, inputs), torch.ones_like(inputs[0])

        def step(forward):
            return torch.autograd.grad(forward(), inputs, dy)

        forwards = lambda: executor(*inputs), lambda: F.layer_norm(inputs[0], [1024], *inputs[1:], EPS)
        self.steps = [functools.partial(step, forward) for forward in forwards]
        torch.testing.assert_close(*(each() for each in self.steps), atol=1e-4, rtol=1e-4)

    def measure(self):
        if self.device == "cpu":
            return UNTIMED
        ours, theirs = warm_microseconds(*self.steps, rounds=10)
        return {"ratio": ours / theirs, "us": [ours, theirs]}


def trials(options):
    sizes = [(6, 16)] if options.tiny else SIZES
    rows = [
        BackwardTrial(kind, x, dtype, options.device) for kind in CASES for dtype in DTYPES for x in sizes
    ]
    return [*rows, HostTrial(options.device)]


def describe(row):
    return "{:7.1f} us beside {:7.1f} us".format(*row["us"]) + f"  {row['ratio']:.3f}"


if __name__ == "__main__":
    raise SystemExit(harness.run(trials, describe, harness.parser(__doc__, jobs=6).parse_args()))
