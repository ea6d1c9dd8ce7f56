"""Softmax, log-softmax and their gradients."""

import torch

from minifuser.ir.primitives import convert, wrap_dim
from minifuser.ir.value import Value
from minifuser.ops.checks import apply_for, floating, shaped_float, widen, wrap_dims
from minifuser.ops.pointwise import exp, fma, log, reciprocal
from minifuser.ops.reductions import cast_to_float, reduce_dims


def _row(x: Value, dim: int, op: str) -> tuple[int, ...]:
    return wrap_dims(wrap_dim(dim, x.ndim, f"{op}: dim"), x.ndim, op)


def softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = cast_to_float(x, dtype, "softmax")
    row, wide = _row(x, dim, "softmax"), widen(x)
    weights = apply_for(x.dtype, "exp", wide - reduce_dims("amax", wide, row))
    return convert(weights * reciprocal(reduce_dims("sum", weights, row)), x.dtype)


def log_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = cast_to_float(x, dtype, "log_softmax")
    row, wide = _row(x, dim, "log_softmax"), widen(x)
    shifted = wide - reduce_dims("amax", wide, row)
    return convert(shifted - log(reduce_dims("sum", exp(shifted), row)), x.dtype)


def softmax_backward(dy: Value, output: Value, dim: int) -> Value:
    """`output` is the result of the forward pass."""
    output = floating(output, "softmax_backward: output")
    row, y = _row(output, dim, "softmax_backward"), widen(output)
    dy = shaped_float(dy, y.shape, y.dtype, "softmax_backward: dy")
    return convert(y * (dy - reduce_dims("sum", dy * y, row)), output.dtype)


def log_softmax_backward(dy: Value, output: Value, dim: int) -> Value:
    """`output` is the result of the forward pass."""
    output = floating(output, "log_softmax_backward: output")
    row, y = _row(output, dim, "log_softmax_backward"), widen(output)
    dy = shaped_float(dy, y.shape, y.dtype, "log_softmax_backward: dy")
    probabilities = apply_for(output.dtype, "exp", y)
    return convert(fma(-probabilities, reduce_dims("sum", dy, row), dy), output.dtype)
