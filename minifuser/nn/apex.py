"""The two bare kernels of the first version of apex's fast layer norm, on rows x cols. They are for use
inside an `autograd.Function`, and are not differentiable themselves."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from minifuser import ops
from minifuser.errors import InputError
from minifuser.ir.dtypes import compute_dtype
from minifuser.ir.fusion import Fusion, FusionGuard, makeScalar, makeSymbolicTensor
from minifuser.ir.value import Value
from minifuser.nn.eligibility import can_fuse, in_pytorch
from minifuser.nn.symbolic import is_symbolic, record_call
from minifuser.options import Options, default
from minifuser.runtime.executor import Executor

Run: TypeAlias = Callable[[Sequence[Any]], list[Tensor]]


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`(y, mu, rsigma)`. The statistics have shape [rows], and are fp32 unless `x` is fp64."""
    if is_symbolic(x, gamma, beta, epsilon):
        return record_call(ln_fwd, x, gamma, beta, epsilon)
    _, cols = _rows_and_cols("ln_fwd", x)
    _check("ln_fwd: gamma", gamma, (cols,))
    _check("ln_fwd: beta", beta, (cols,))
    if not epsilon >= 0:
        raise InputError(f"ln_fwd: epsilon: expected a number of at least 0, got {epsilon}")
    if not can_fuse(x, gamma, beta):
        return in_pytorch(_torch_forward, x, gamma, beta, epsilon)
    y, mu, rsigma = _forward(default.options, x.dtype, gamma.dtype, beta.dtype)([x, gamma, beta, epsilon])
    return y, mu, rsigma


def ln_bwd(dy: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`(dx, dgamma, dbeta)`. The last two have the dtype of `gamma`."""
    if is_symbolic(dy, x, mu, rsigma, gamma):
        return record_call(ln_bwd, dy, x, mu, rsigma, gamma)
    rows, cols = _rows_and_cols("ln_bwd", x)
    _check("ln_bwd: dy", dy, (rows, cols))
    _check("ln_bwd: mu", mu, (rows,))
    _check("ln_bwd: rsigma", rsigma, (rows,))
    _check("ln_bwd: gamma", gamma, (cols,))
    if not (can_fuse(dy, x, gamma) and can_fuse(x, mu, rsigma)):
        return in_pytorch(_torch_backward, dy, x, mu, rsigma, gamma)
    run = _backward(default.options, dy.dtype, x.dtype, mu.dtype, rsigma.dtype, gamma.dtype)
    dx, dgamma, dbeta = run([dy, x, mu, rsigma, gamma])
    return dx, dgamma, dbeta


def _rows_and_cols(op: str, x: Tensor) -> torch.Size:
    _check(f"{op}: x", x, None)
    if x.ndim != 2:
        raise InputError(f"{op}: x: expected rows x cols, got shape {list(x.shape)}")
    return x.shape


def _check(name: str, tensor: Tensor, shape: tuple[int, ...] | None) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InputError(f"{name}: expected a floating-point tensor, got {given}")
    if shape is not None and tensor.shape != shape:
        raise InputError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")


def _declare(fusion: Fusion, ranks: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> list[Value]:
    for rank, dtype in zip(ranks, dtypes, strict=True):
        fusion.addInput(makeSymbolicTensor(rank, dtype))
    return list(fusion.inputs)


@cache
def _forward(options: Options, *dtypes: torch.dtype) -> Run:
    with FusionGuard(Fusion()) as fusion:
        x, gamma, beta = _declare(fusion, (2, 1, 1), dtypes)
        fusion.addInput(epsilon := makeScalar())
    y, mu, rsigma = ops.layer_norm(x, x.shape[1:], gamma, beta, epsilon)
    fusion.addOutput(y, (0, 1))
    fusion.addOutput(mu[:, 0])
    fusion.addOutput(rsigma[:, 0])
    return Executor(fusion, options).run


@cache
def _backward(options: Options, *dtypes: torch.dtype) -> Run:
    with FusionGuard(Fusion()) as fusion:
        dy, x, mu, rsigma, gamma = _declare(fusion, (2, 2, 1, 1, 1), dtypes)
    for gradient in ops.layer_norm_backward(dy, x, x.shape[1:], mu[:, None], rsigma[:, None], gamma, gamma):
        assert gradient is not None
        fusion.addOutput(gradient, range(gradient.ndim))
    return Executor(fusion, options).run


def _torch_forward(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    wide = compute_dtype(x.dtype)
    y, mu, rsigma = torch.native_layer_norm(x.to(wide), x.shape[1:], gamma.to(wide), beta.to(wide), epsilon)
    return y.to(x.dtype), mu[:, 0], rsigma[:, 0]


def _torch_backward(
    dy: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dy, rows, mu, rsigma, weight = (
        t.to(compute_dtype(x.dtype)).contiguous() for t in (dy, x, mu, rsigma, gamma)
    )
    dx, dgamma, dbeta = torch.ops.aten.native_layer_norm_backward(
        dy, rows, x.shape[1:], mu[:, None], rsigma[:, None], weight, weight, [True] * 3
    )
    return dx.to(x.dtype), dgamma.to(gamma.dtype), dbeta.to(gamma.dtype)
