"""Definitions in nvFuser's Python, spelled as Thunder prints them, beside eager and a copy of their bytes.

    python -m benchmarks.nvfuser

Device times are in us. So are the host times of a warm call, on the tiny sizes.
"""

import functools

import torch
from torch.nn import functional

import minifuser as mf
from benchmarks import harness
from benchmarks.host import warm_microseconds
from benchmarks.steps import relative_error
from benchmarks.timing import Timer, rotation, total_bytes
from minifuser.nvfuser import DataType, FusionDefinition


def wide(o, x):
    return o.cast(x, DataType.Float)


def narrow(o, x):
    return o.cast(x, DataType.BFloat16)


def per_row(o, x, shape):
    """A value for each row, first with a dim of 1 and then expanded."""
    kept = o.broadcast_in_dim(x, [*shape[:-1], 1], range(len(shape) - 1))
    return o.broadcast_in_dim(kept, shape, range(len(shape)))


def per_column(o, x, shape):
    return wide(o, o.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape))))


def layer_norm(o, shape, x, weight):
    variance, mean = o.var_mean(wide(o, x), [2], correction=0)
    rstd = o.rsqrt(o.add(variance, 1e-5))
    normal = o.mul(o.sub(wide(o, x), per_row(o, mean, shape)), per_row(o, rstd, shape))
    return [narrow(o, o.mul(normal, per_column(o, weight, shape)))]


def rms_norm_backward(o, shape, dy, x, weight):
    dy, x = wide(o, dy), wide(o, x)
    rstd = o.rsqrt(o.add(o.mul(o.sum(o.mul(x, x), [2]), o.reciprocal(float(shape[-1]))), 1e-5))
    scaled = o.mul(dy, per_column(o, weight, shape))
    through_rstd = o.mul(o.mul(-0.5, o.sum(o.mul(x, scaled), [2])), o.pow(rstd, 3.0))
    through_squares = o.mul(x, per_row(o, o.mul(through_rstd, o.reciprocal(float(shape[-1]))), shape))
    dx = o.add(o.add(o.mul(per_row(o, rstd, shape), scaled), through_squares), through_squares)
    return [narrow(o, dx), narrow(o, o.sum(o.mul(o.mul(x, per_row(o, rstd, shape)), dy), [0, 1]))]


def eager_rms_norm_backward(dy, x, weight):
    rstd = (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    normal, scaled = x * rstd, dy * weight
    dx = rstd * (scaled - normal * (normal * scaled).mean(-1, keepdim=True))
    return [dx.to(x.dtype), (normal * dy).sum((0, 1)).to(x.dtype)]


def softmax(o, shape, x):
    powers = o.exp(o.sub(wide(o, x), per_row(o, o.max(wide(o, x), [2]), shape)))
    return [narrow(o, o.mul(powers, o.reciprocal(per_row(o, o.sum(powers, [2]), shape))))]


def halves(o, x, shape):
    middle = shape[-1] // 2
    return o.slice(x, [0, 0, 0], [*shape[:2], middle]), o.slice(x, [0, 0, middle], shape)


def rope(o, shape, x, cos, sin):
    left, right = halves(o, x, shape)
    turned = wide(o, o.cat([narrow(o, o.neg(wide(o, right))), left], -1))
    cos, sin = per_column(o, cos, shape), per_column(o, sin, shape)
    return [narrow(o, o.add(o.mul(wide(o, x), cos), o.mul(turned, sin)))]


def rope_backward(o, shape, dy, cos, sin):
    left, right = halves(o, narrow(o, o.mul(wide(o, dy), per_column(o, sin, shape))), shape)
    middle = shape[-1] // 2
    left, right = o.pad(narrow(o, o.neg(wide(o, left))), [middle, 0], 0.0), o.pad(right, [0, middle], 0.0)
    return [narrow(o, o.add(o.add(o.mul(wide(o, dy), per_column(o, cos, shape)), left), right))]


def turned(x):
    left, right = x.chunk(2, -1)
    return torch.cat([-right, left], -1)


def mlp(o, shape, x, weight):
    hidden = narrow(o, o.silu(wide(o, o.linear(x, weight))))
    return [narrow(o, o.add(wide(o, o.linear(hidden, o.permute(weight, [1, 0]))), wide(o, x)))]


ROWS, HEADS, TINY = (4, 2048, 4096), (64, 4096, 128), (2, 8, 64)

# The definition, eager, the shape, and each input's dims as a slice of the shape.
ALL, LAST, TWO = slice(None), slice(2, None), slice(1, None)
CASES = {
    "layer_norm": (layer_norm, lambda x, w: [functional.layer_norm(x, w.shape, w)], ROWS, [ALL, LAST]),
    "rms_norm_backward": (rms_norm_backward, eager_rms_norm_backward, ROWS, [ALL, ALL, LAST]),
    "softmax": (softmax, lambda x: [x.softmax(-1)], ROWS, [ALL]),
    "rope": (rope, lambda x, cos, sin: [x * cos + turned(x) * sin], HEADS, [ALL, TWO, TWO]),
    "rope_backward": (rope_backward, lambda dy, c, s: [dy * c - turned(dy * s)], HEADS, [ALL, TWO, TWO]),
    "mlp": (mlp, lambda x, w: [functional.silu(x @ w.T) @ w + x], ROWS, [ALL, TWO]),
}


class Trial:
    def __init__(self, name, options):
        self.name, self.options = name, options
        self.build, self.eager, shape, self.dims = CASES[name]
        self.shape = TINY if options.tiny else shape

    def inputs(self, shape):
        return [
            torch.randn(shape[dims], dtype=torch.bfloat16, device=self.options.device) for dims in self.dims
        ]

    def define(self, inputs):
        with FusionDefinition() as fd:
            handles = [fd.from_pytorch(x, static_sizes=True) for x in inputs]
            for output in self.build(fd.ops, list(inputs[0].shape), *handles):
                fd.add_output(output)
        return fd

    def prepare(self):
        inputs, tiny = self.inputs(self.shape), self.inputs(TINY)
        self.fd, self.tiny_call = self.define(inputs), functools.partial(self.define(tiny).execute, tiny)
        self.tiny_call()
        before = mf.stats().launches
        outputs = self.fd.execute(inputs)
        self.launches, self.bytes = mf.stats().launches - before, total_bytes(inputs + outputs)
        error = max(map(relative_error, outputs, self.eager(*inputs)))
        self.wrong = None if error <= 2e-2 else f"differs from eager by {error:.2g}"

    def measure(self):
        row = {"launches": self.launches, "wrong": self.wrong, "ratio": 1.0}
        if self.options.device == "cpu":
            return row
        timer, input_sets = Timer(), rotation(lambda: self.inputs(self.shape), self.bytes)
        sides = {"minifuser": lambda *inputs: self.fd.execute(inputs), "eager": self.eager}
        times = {side: timer.microseconds(function, input_sets) for side, function in sides.items()}
        host = warm_microseconds(self.tiny_call, functools.partial(self.eager, *self.inputs(TINY)), rounds=10)
        row |= {"us": times, "ratio": times["minifuser"] / times["eager"], "host_us": host}
        return row if self.name == "mlp" else row | {"copy_us": timer.copy_microseconds(self.bytes)}


def trials(options):
    return [Trial(name, options) for name in CASES]


def describe(row):
    if "us" not in row:
        return f"{row['launches']} launches"
    copy = f", copy {row['copy_us']:.1f}" if "copy_us" in row else ""
    device = f"{row['us']['minifuser']:.1f}, eager {row['us']['eager']:.1f}{copy}"
    host = "{:.1f}, eager {:.1f}".format(*row["host_us"])
    return f"{row['ratio']:6.2f}  {row['launches']} launches; device {device}; host {host}"


def main():
    return harness.run(trials, describe, harness.parser(__doc__).parse_args())


if __name__ == "__main__":
    raise SystemExit(main())
