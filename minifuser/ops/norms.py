"""Layer norm and RMS norm, which normalise over the last dims."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from minifuser.errors import GraphError
from minifuser.ir.primitives import SizeLike, convert
from minifuser.ir.sizes import Shape
from minifuser.ir.value import Operand, Value
from minifuser.ops.checks import check_shape, floating, scalar, shaped_float, widen
from minifuser.ops.pointwise import rsqrt
from minifuser.ops.reductions import average, center_of, drop_dims, reduce_dims


class NormResult(NamedTuple):
    output: Value
    mean: Value
    invstd: Value


class NormGradients(NamedTuple):
    """A gradient is `None` if it is masked off, or if its parameter is absent."""

    grad_input: Value | None
    grad_weight: Value | None
    grad_bias: Value | None


class RMSNormResult(NamedTuple):
    output: Value
    invstd: Value


class RMSNormGradients(NamedTuple):
    grad_input: Value | None
    grad_weight: Value | None


def inverse_std(variance: Value, eps: Operand, op: str) -> Value:
    if isinstance(eps, int | float) and not eps >= 0:
        raise GraphError(f"{op}: eps: expected a number of at least 0, got {eps}")
    return rsqrt(variance + scalar(eps, f"{op}: eps", variance.dtype))


def check_mask(output_mask: Sequence[bool], length: int, op: str) -> None:
    if not isinstance(output_mask, Sequence) or len(output_mask) != length:
        raise GraphError(f"{op}: output_mask: expected {length} bools, got {output_mask!r}")


def gradient_of(parameter: Value, gradient: Value, name: str) -> Value:
    """`gradient` in the dtype of `parameter`, which must have its shape."""
    parameter = floating(parameter, name)
    return convert(check_shape(gradient, parameter.shape, gradient.shape, name), parameter.dtype)


class _Rows:
    """An input, seen as rows over its last `len(norm_shape)` dims."""

    def __init__(self, op: str, x: Value, norm_shape: Sequence[SizeLike]) -> None:
        x = floating(x, f"{op}: x")
        if not isinstance(norm_shape, Sequence) or not 1 <= len(norm_shape) <= x.ndim:
            raise GraphError(f"{op}: norm_shape: expected a list of 1 to {x.ndim} sizes, got {norm_shape!r}")
        first = x.ndim - len(norm_shape)
        self.op, self.dtype, self.x = op, x.dtype, widen(x)
        self.outer, self.inner = range(first), range(first, x.ndim)
        self.parameter_shape = x.shape[first:]
        self.statistic_shape = x.shape[:first] + (1,) * len(norm_shape)

    def operand(self, value: Value, shape: Shape, name: str) -> Value:
        return shaped_float(value, shape, self.x.dtype, f"{self.op}: {name}")

    def weighted(self, value: Value, weight: Value | None) -> Value:
        return value if weight is None else value * self.operand(weight, self.parameter_shape, "weight")

    def parameter_gradient(self, terms: Value, parameter: Value | None, name: str) -> Value | None:
        if parameter is None:
            return None
        total = drop_dims(reduce_dims("sum", terms, self.outer), self.outer)
        return gradient_of(parameter, total, f"{self.op}: {name}")


def layer_norm(
    x: Value,
    norm_shape: Sequence[SizeLike],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Operand = 1e-5,
) -> NormResult:
    """Normalises over the last `len(norm_shape)` dims. The statistics keep them, and are never half."""
    rows = _Rows("layer_norm", x, norm_shape)
    mean = center_of(rows.x, rows.inner)
    centered = rows.x - mean
    invstd = inverse_std(average(centered * centered, rows.inner), eps, rows.op)
    output = rows.weighted(centered * invstd, weight)
    if bias is not None:
        output = output + rows.operand(bias, rows.parameter_shape, "bias")
    return NormResult(convert(output, rows.dtype), mean, invstd)


def layer_norm_backward(
    dy: Value,
    x: Value,
    norm_shape: Sequence[SizeLike],
    mean: Value,
    rstd: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    output_mask: Sequence[bool] = (True, True, True),
) -> NormGradients:
    """`mean` and `rstd` are the `.mean` and `.invstd` of the forward pass."""
    rows = _Rows("layer_norm_backward", x, norm_shape)
    check_mask(output_mask, 3, rows.op)
    dy = rows.operand(dy, rows.x.shape, "dy")
    rstd = rows.operand(rstd, rows.statistic_shape, "rstd")
    normalized = (rows.x - rows.operand(mean, rows.statistic_shape, "mean")) * rstd
    grad = rows.weighted(dy, weight)
    projected = grad - average(grad, rows.inner) - normalized * average(grad * normalized, rows.inner)
    return NormGradients(
        convert(projected * rstd, rows.dtype) if output_mask[0] else None,
        rows.parameter_gradient(dy * normalized, weight, "weight") if output_mask[1] else None,
        rows.parameter_gradient(dy, bias, "bias") if output_mask[2] else None,
    )


def rms_norm(
    x: Value, norm_shape: Sequence[SizeLike], weight: Value | None = None, eps: Operand | None = None
) -> RMSNormResult:
    """As in torch, `eps` defaults to the machine epsilon of the type that it computes in."""
    rows = _Rows("rms_norm", x, norm_shape)
    eps = torch.finfo(rows.x.dtype).eps if eps is None else eps
    invstd = inverse_std(average(rows.x * rows.x, rows.inner), eps, rows.op)
    return RMSNormResult(convert(rows.weighted(rows.x * invstd, weight), rows.dtype), invstd)


def rms_norm_backward(
    dy: Value,
    x: Value,
    norm_shape: Sequence[SizeLike],
    rstd: Value,
    weight: Value | None = None,
    output_mask: Sequence[bool] = (True, True),
) -> RMSNormGradients:
    """`rstd` is the `.invstd` of the forward pass."""
    rows = _Rows("rms_norm_backward", x, norm_shape)
    check_mask(output_mask, 2, rows.op)
    dy = rows.operand(dy, rows.x.shape, "dy")
    rstd = rows.operand(rstd, rows.statistic_shape, "rstd")
    normalized = rows.x * rstd
    grad = rows.weighted(dy, weight)
    projected = grad - normalized * average(grad * normalized, rows.inner)
    return RMSNormGradients(
        convert(projected * rstd, rows.dtype) if output_mask[0] else None,
        rows.parameter_gradient(dy * normalized, weight, "weight") if output_mask[1] else None,
    )
