"""The benchmark programs, each as a fusion and as PyTorch code, and the shapes that they are timed at."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

import minifuser as mf

f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
EPS = 1e-5


class Program(NamedTuple):
    inputs: Callable  # (maker, *shape) -> tensors
    fused: Callable
    pytorch: Callable


@dataclass(frozen=True)
class Maker:
    dtype: torch.dtype
    device: str

    def __call__(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def labels(self, rows, classes):
        return torch.randint(classes, (rows,), device=self.device)


def wide(x):
    """Half types to fp32. It leaves the fp64 of a reference run alone."""
    return x if x.dtype == torch.float64 else x.to(f32)


def statistics(x, dim=-1):
    variance, mean = torch.var_mean(x.float(), dim, correction=0, keepdim=True)
    return mean, (variance + EPS).rsqrt()


def norm_gradients(ops, dy, x, mean, rstd, weight, dim, over):
    """The gradients of a norm over `dim`, spelled out with `ops`: torch or minifuser."""
    normalized = (wide(x) - mean) * rstd
    grad = wide(dy) * weight
    dx = (grad - ops.mean(grad, dim, True) - normalized * ops.mean(grad * normalized, dim, True)) * rstd
    return (
        dx.to(x.dtype),
        ops.sum(wide(dy) * normalized, over).to(x.dtype),
        ops.sum(wide(dy), over).to(x.dtype),
    )


def add_rms(ops, x, residual, weight):
    h = x + residual
    return h, (wide(h) * ops.rsqrt(ops.mean(wide(h) ** 2, -1, True) + EPS) * wide(weight)).to(x.dtype)


def rms_backward(ops, dy, x, rstd, weight):
    normalized, grad = wide(x) * rstd, wide(dy) * wide(weight)
    dx = (grad - normalized * ops.mean(grad * normalized, -1, True)) * rstd
    return dx.to(x.dtype), ops.sum(wide(dy) * normalized, 0).to(x.dtype)


def channels_first(ops, x, weight, bias):
    u = ops.mean(x, 1, True)
    s = ops.mean(ops.pow(x - u, 2), 1, True)
    return weight[:, None, None] * ((x - u) / ops.sqrt(s + EPS)) + bias[:, None, None]


def channels_first_backward(ops, dy, x, mean, rstd, weight):
    return norm_gradients(ops, dy, x, mean, rstd, weight[:, None, None], 1, (0, 2, 3))


def modulated_backward(ops, dy, x, mean, rstd, scale):
    return norm_gradients(ops, dy, x, mean, rstd, 1 + wide(scale[:, None]), 2, 1)


def cross_entropy_backward(ops, x, lse, labels, grad):
    classes = mf.iota(x.shape[1]) if ops is mf else torch.arange(x.shape[1], device=x.device)
    chosen = (classes == labels[:, None]).to(lse.dtype)
    return ((ops.exp(wide(x) - lse[:, None]) - chosen) * grad[:, None]).to(x.dtype)


def swiglu_backward(ops, dy, gate, up):
    s = ops.sigmoid(gate)
    return dy * up * s * (1 + gate * (1 - s)), dy * gate * s


def rotary(ops, q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + ops.cat([-q[..., half:], q[..., :half]], -1) * sin


def spelled_out(inputs, formula):
    return Program(inputs, lambda *args: formula(mf, *args), lambda *args: formula(torch, *args))


def backward_inputs(new, *shape, dim=-1):
    x = new(*shape)
    return [new(*shape), x, *statistics(x, dim), new(shape[dim])]


def cross_entropy_backward_inputs(new, rows, classes):
    x = new(rows, classes)
    return [x, x.float().logsumexp(1), new.labels(rows, classes), new(rows, dtype=f32)]


def batch_norm(layout):
    return Program(
        lambda new, *s: [layout(new(*s)), layout(new(*s)), new(s[1], dtype=f32), new(s[1], dtype=f32)],
        lambda x, y, w, b: y + mf.relu(mf.batch_norm(x, w, b, None, None, True).output),
        lambda x, y, w, b: y + F.relu(F.batch_norm(x, None, None, w, b, True)),
    )


def group_norm(layout):
    return Program(
        lambda new, *s: [layout(new(*s)), new(s[1]), new(s[1])],
        lambda x, w, b: mf.silu(mf.group_norm(x, 32, w, b).output),
        lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
    )


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


PROGRAMS = {
    "ln_fwd": Program(
        lambda new, *s: [new(*s), new(s[-1]), new(s[-1])],
        lambda x, w, b: mf.layer_norm(x, x.shape[-1:], w, b, EPS),
        lambda x, w, b: torch.native_layer_norm(x, x.shape[-1:], w, b, EPS),
    ),
    "ln_bwd": Program(
        lambda new, *s: [*backward_inputs(new, *s), new(s[-1])],
        lambda dy, x, *rest: mf.layer_norm_backward(dy, x, x.shape[-1:], *rest),
        lambda dy, x, *rest: torch.ops.aten.native_layer_norm_backward(
            dy, x, x.shape[-1:], *rest, [True] * 3
        ),
    ),
    "add_rms_fwd": spelled_out(lambda new, *s: [new(*s), new(*s), new(s[-1])], add_rms),
    "rms_bwd": spelled_out(
        lambda new, *s: [t for n, t in enumerate(backward_inputs(new, *s)) if n != 2], rms_backward
    ),
    "chfirst_ln_fwd": spelled_out(lambda new, *s: [new(*s), new(s[1]), new(s[1])], channels_first),
    "chfirst_ln_bwd": spelled_out(lambda new, *s: backward_inputs(new, *s, dim=1), channels_first_backward),
    "bn_relu_add": batch_norm(torch.Tensor.contiguous),
    "bn_relu_add_nhwc": batch_norm(channels_last),
    "gn_silu": group_norm(torch.Tensor.contiguous),
    "gn_silu_nhwc": group_norm(channels_last),
    "softmax": spelled_out(lambda new, *s: [new(*s)], lambda ops, x: ops.softmax(x, -1)),
    "cross_entropy": Program(
        lambda new, *s: [new(*s), new.labels(*s)],
        lambda x, labels: mf.cross_entropy(wide(x), labels, reduction="none").output,
        lambda x, labels: F.cross_entropy(wide(x), labels, reduction="none"),
    ),
    "bias_gelu": Program(
        lambda new, *s: [new(*s), new(s[-1])],
        lambda x, b: mf.gelu(x + b, "tanh"),
        lambda x, b: F.gelu(x + b, approximate="tanh"),
    ),
    "column_sum": spelled_out(lambda new, *s: [new(*s)], lambda ops, x: ops.sum(x, 0)),
    "transpose_add": spelled_out(
        lambda new, m, n: [new(m, n), new(n, m)], lambda ops, x, y: x + ops.transpose(y, 0, 1)
    ),
    "cross_entropy_bwd": spelled_out(cross_entropy_backward_inputs, cross_entropy_backward),
    "modulated_ln_bwd": spelled_out(
        lambda new, b, t, c: [*backward_inputs(new, b, t, c)[:4], new(b, 6 * c).chunk(6, 1)[1]],
        modulated_backward,
    ),
    "swiglu_bwd": spelled_out(lambda new, *s: [new(*s), new(*s), new(*s)], swiglu_backward),
    "rotary": spelled_out(
        lambda new, b, h, t, d: [new(b, t, h, d).transpose(1, 2), new(t, d), new(t, d)], rotary
    ),
}


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


class Workload(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def program(self):
        return PROGRAMS[self.name]

    def inputs(self, device="cuda"):
        return self.program.inputs(Maker(self.dtype, device), *self.shape)

    def fusion(self):
        with mf.FusionGuard(mf.Fusion()) as fusion:
            for example in self.inputs("meta"):
                fusion.addInput(mf.makeSymbolicTensor(example.ndim, example.dtype))
            for output in as_list(self.program.fused(*fusion.inputs)):
                fusion.addOutput(output)
        return fusion

    def __str__(self):
        return f"{self.name} {'x'.join(map(str, self.shape))} {str(self.dtype).removeprefix('torch.')}"


NORM_SHAPES = [
    ((20, 100, 35, 67), f32),
    ((4096, 1024), f32),
    ((4096, 1024), f16),
    ((16384, 768), bf16),
    ((16384, 4096), bf16),
    ((8192, 12288), bf16),
    ((2048, 65536), bf16),
    ((262144, 128), bf16),
    ((16384, 1023), bf16),
]

STANDARD = [
    *(Workload("ln_fwd", shape, dtype) for shape, dtype in NORM_SHAPES),
    *(Workload("ln_bwd", shape, dtype) for shape, dtype in NORM_SHAPES),
    Workload("add_rms_fwd", (16384, 4096), bf16),
    Workload("rms_bwd", (16384, 4096), bf16),
    Workload("chfirst_ln_fwd", (64, 96, 56, 56), f32),
    Workload("chfirst_ln_bwd", (64, 96, 56, 56), f32),
    Workload("bn_relu_add", (32, 256, 56, 56), f16),
    Workload("bn_relu_add_nhwc", (32, 256, 56, 56), f16),
    Workload("bn_relu_add_nhwc", (128, 512, 7, 7), f16),
    Workload("gn_silu", (8, 320, 64, 64), f16),
    Workload("gn_silu_nhwc", (8, 320, 64, 64), f16),
    Workload("softmax", (32768, 1024), bf16),
    Workload("softmax", (2048, 131072), bf16),
    Workload("cross_entropy", (4096, 50257), bf16),
    Workload("bias_gelu", (16384, 4096), bf16),
    Workload("column_sum", (65536, 1024), bf16),
    Workload("transpose_add", (8192, 4096), bf16),
    Workload("cross_entropy_bwd", (4096, 50257), bf16),
    Workload("modulated_ln_bwd", (8, 4096, 3072), bf16),
    Workload("swiglu_bwd", (4096, 11008), bf16),
    Workload("rotary", (4, 32, 4096, 128), bf16),
]

SMALL = [
    Workload(name, (rows, 4096), bf16) for name in ("ln_fwd", "add_rms_fwd", "softmax") for rows in (1, 8, 64)
]


def random_workloads(seed, count=100):
    """Widths are log-uniform from 8 to 131072, and half of them are rounded to a multiple of 8. One tensor
    holds 30 to 120 MB."""
    draw = random.Random(seed)
    workloads = []
    for _ in range(count):
        name, dtype = draw.choice(["ln_fwd", "ln_bwd", "softmax"]), draw.choice([f16, bf16, f32])
        width = round(2 ** draw.uniform(3, 17))
        width -= width % 8 * (draw.random() < 0.5)
        rows = math.ceil(30e6 * 4 ** draw.random() / (width * dtype.itemsize))
        workloads.append(Workload(name, (rows, width), dtype))
    return workloads


def add_selection_arguments(parser):
    parser.add_argument(
        "filter", nargs="*", help="keep the workloads whose description matches one of these regexes"
    )
    parser.add_argument("--suite", choices=["standard", "random", "small"], default="standard")
    parser.add_argument("--seed", type=int, default=0, help="of the random suite")


def selected(arguments):
    suite = {"standard": STANDARD, "small": SMALL}.get(arguments.suite) or random_workloads(arguments.seed)
    return [
        w for w in suite if not arguments.filter or any(re.search(each, str(w)) for each in arguments.filter)
    ]
