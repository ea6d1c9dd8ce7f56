"""Tensors that are computed from nothing: constants, counts and random numbers. Also dropout."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, primitives
from minifuser.ir.primitives import SizeLike, as_size, convert
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value, apply, as_value, result_type
from minifuser.ops.checks import as_shape, floating, scalar, tensor, widen, with_shape
from minifuser.ops.pointwise import reciprocal, where

Draw: TypeAlias = Callable[[Shape], Value]  # uniform numbers


class DropoutResult(NamedTuple):
    output: Value
    mask: Value  # true where the input was kept


def full(shape: Sequence[SizeLike], fill_value: Operand, dtype: torch.dtype | None = None) -> Value:
    value = as_value(fill_value, "full: fill_value")
    dtype = dtype or result_type(value)
    return primitives.expand(
        scalar(value.to(dtype), "full: fill_value", dtype), as_shape(shape, "full: shape")
    )


def iota(length: SizeLike, start: Operand = 0, step: Operand = 1, dtype: torch.dtype = torch.int64) -> Value:
    """`start + step * i`, for i from 0 to `length - 1`."""
    result = primitives.iota(as_size(length, "iota: length"))
    given = (as_value(start, "iota: start"), as_value(step, "iota: step"))
    if any(value.dtype.is_floating_point for value in given):
        result = convert(result, torch.float64)
    if isinstance(step, Value) or step != 1:
        result = result * scalar(step, "iota: step", result.dtype)
    if isinstance(start, Value) or start != 0:
        result = result + scalar(start, "iota: start", result.dtype)
    return result.to(dtype)


def positions(length: Size, dim: int, ndim: int) -> Value:
    """0, 1, ... along `dim` of a tensor of rank `ndim`."""
    return primitives.reshape(primitives.iota(length), primitives.with_size((1,) * ndim, dim, length))


def _float_dtype(dtype: torch.dtype | None, op: str) -> torch.dtype:
    dtype = dtypes.check_dtype(dtype or torch.get_default_dtype())
    if not dtype.is_floating_point:
        raise GraphError(f"{op}: dtype: expected a floating-point type, got {dtype}")
    return dtype


def rand(shape: Sequence[SizeLike], dtype: torch.dtype | None = None) -> Value:
    """Uniform on [0, 1), from 24 random bits."""
    return rand_from(primitives.random, shape, dtype)


def rand_from(draw: Draw, shape: Sequence[SizeLike], dtype: torch.dtype | None) -> Value:
    dtype = _float_dtype(dtype, "rand")
    uniform = draw(as_shape(shape, "rand: shape")).to(dtype)
    return where(uniform < 1, uniform, 0) if dtype in dtypes.NARROW_FLOATS else uniform  # it may round up


def randn(shape: Sequence[SizeLike], dtype: torch.dtype | None = None) -> Value:
    """Standard normal, from 24 random bits, so at most 5.42 from 0."""
    return randn_from(primitives.random, shape, dtype)


def randn_from(draw: Draw, shape: Sequence[SizeLike], dtype: torch.dtype | None) -> Value:
    centred = (2 * draw(as_shape(shape, "randn: shape")) - 1) + 2.0**-24  # exact, and never -1, 0 or 1
    return convert(math.sqrt(2) * apply("erfinv", centred), _float_dtype(dtype, "randn"))


def dropout(x: Value, p: Operand = 0.5, training: bool = True) -> DropoutResult:
    """Zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`."""
    return dropout_from(primitives.random, x, p, training)


def dropout_from(draw: Draw, x: Value, p: Operand, training: bool) -> DropoutResult:
    x = floating(x, "dropout: x")
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise GraphError(f"dropout: p: expected a probability from 0 to 1, got {p}")
    if not training or (isinstance(p, int | float) and p == 0):
        return DropoutResult(x, full(x.shape, True))
    mask = draw(x.shape) >= scalar(p, "dropout: p", torch.float32)
    kept = scalar(1 - as_value(p), "dropout: p", dtypes.compute_dtype(x.dtype))
    return DropoutResult(_scale_kept(x, mask, reciprocal(kept)), mask)


def dropout_backward(dy: Value, mask: Value, scale: Operand) -> Value:
    """As in ATen and nvFuser, `scale` is `1 / (1 - p)`."""
    dy, mask = floating(dy, "dropout_backward: dy"), tensor(mask, "dropout_backward: mask")
    mask = convert(with_shape(mask, dy.shape, "dropout_backward: mask"), torch.bool)
    return _scale_kept(dy, mask, scalar(scale, "dropout_backward: scale", dtypes.compute_dtype(dy.dtype)))


def _scale_kept(x: Value, mask: Value, scale: Value) -> Value:
    """A product, so that a dropped NaN stays NaN as in eager."""
    return convert(widen(x) * where(mask, scale, 0), x.dtype)
