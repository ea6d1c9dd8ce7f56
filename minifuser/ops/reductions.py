"""Reductions over any set of dims."""

import math
from collections.abc import Callable, Sequence

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, primitives, sizes
from minifuser.ir.primitives import convert, wrap_dim
from minifuser.ir.sizes import Size
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops import pointwise
from minifuser.ops.checks import Dims, floating, tensor, widen, wrap_dims
from minifuser.ops.twins import differentiated_as


def accumulating(x: Value) -> Value:
    """In the type that its totals have."""
    is_small_integer = not x.dtype.is_floating_point and x.dtype != torch.int64
    return convert(x, torch.int32) if is_small_integer else widen(x)


def reduce_dims(function: str, x: Value, dims: Sequence[int]) -> Value:
    """Keeps the dims. No dims means no reduction."""
    x = accumulating(x)
    return primitives.reduce(x, function, tuple(dims)) if dims else x


def count(x: Value, dims: Sequence[int]) -> Size:
    return sizes.product(x.shape[dim] for dim in dims)


def average(x: Value, dims: Sequence[int]) -> Value:
    return reduce_dims("sum", x, dims) / count(x, dims)


def center_of(x: Value, dims: Sequence[int]) -> Value:
    """The mean that a variance is measured from. Unlike `average`, it is exact where `x` is constant."""
    return reduce_dims("mean", x, dims)


def drop_dims(x: Value, dims: Sequence[int]) -> Value:
    """`x` without `dims`, which have size 1."""
    shape = tuple(size for dim, size in enumerate(x.shape) if dim not in dims)
    return primitives.reshape(x, shape) if dims else x


def _dims(x: Value, dim: Dims | None, op: str) -> tuple[int, ...]:
    """As in torch, both `None` and `[]` stand for every dim."""
    return (() if dim is None else wrap_dims(dim, x.ndim, f"{op}: dim")) or tuple(range(x.ndim))


def _finish(result: Value, dims: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Value:
    return convert(result if keepdim else drop_dims(result, dims), dtype)


def _not_empty(x: Value, dims: Sequence[int], op: str) -> Value:
    for dim in dims:
        x = primitives.require(x, x.shape[dim], ">", 0, f"{op}: the size of dim {dim}")
    return x


def _accumulate(op: str, x: Value, dim: Dims | None, keepdim: bool, dtype: torch.dtype | None) -> Value:
    x = tensor(x, f"{op}: x")
    x = x.to(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    dims = _dims(x, dim, op)
    return _finish(reduce_dims(op, x, dims), dims, keepdim, x.dtype)


def sum(
    x: Value, dim: Dims | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return _accumulate("sum", x, dim, keepdim, dtype)


def prod(
    x: Value, dim: Dims | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return _accumulate("prod", x, dim, keepdim, dtype)


def cast_to_float(x: Value, dtype: torch.dtype | None, op: str) -> Value:
    """The `dtype` argument of an op on floats: it casts the input."""
    return floating(x if dtype is None else tensor(x, f"{op}: x").to(dtype), f"{op}: x")


def mean(
    x: Value, dim: Dims | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    x = cast_to_float(x, dtype, "mean")
    dims = _dims(x, dim, "mean")
    return _finish(average(x, dims), dims, keepdim, x.dtype)


def _extreme(op: str, x: Value, dim: Dims | None, keepdim: bool) -> Value:
    x = tensor(x, f"{op}: x")
    dims = _dims(x, dim, op)
    return _finish(reduce_dims(op, _not_empty(x, dims, op), dims), dims, keepdim, x.dtype)


def amax(x: Value, dim: Dims | None = None, keepdim: bool = False) -> Value:
    return _extreme("amax", x, dim, keepdim)


def amin(x: Value, dim: Dims | None = None, keepdim: bool = False) -> Value:
    return _extreme("amin", x, dim, keepdim)


def _position(op: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    x = tensor(x, f"{op}: x")
    dims = _dims(x, None if dim is None else wrap_dim(dim, x.ndim, f"{op}: dim"), op)
    if not dims:
        return tensor(0, op)
    return _finish(reduce_dims(op, _not_empty(x, dims, op), dims), dims, keepdim, torch.int64)


def argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first position of the largest value, or of a NaN."""
    return _position("argmax", x, dim, keepdim)


def argmin(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first position of the smallest value, or of a NaN."""
    return _position("argmin", x, dim, keepdim)


def _quantify(op: str, x: Value, dim: Dims | None, keepdim: bool) -> Value:
    x = tensor(x, f"{op}: x")
    dims = tuple(range(x.ndim)) if dim is None else wrap_dims(dim, x.ndim, f"{op}: dim")
    truth = convert(x, torch.bool)
    found = reduce_dims("prod", truth, dims) != 0 if op == "all" else reduce_dims("prod", ~truth, dims) == 0
    return _finish(found, dims, keepdim, torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def any(x: Value, dim: Dims | None = None, keepdim: bool = False) -> Value:
    return _quantify("any", x, dim, keepdim)


def all(x: Value, dim: Dims | None = None, keepdim: bool = False) -> Value:
    return _quantify("all", x, dim, keepdim)


def _flat_at_zero(function: Callable[[Value], Value], x: Value) -> Value:
    """`function(x)`. Where x is 0 its gradient is 0, as in torch, and not infinite."""
    is_zero = x == 0
    return differentiated_as(
        function(x), pointwise.where(is_zero, 0, function(pointwise.where(is_zero, 1, x)))
    )


def _moments(
    op: str, x: Value, dim: Dims | None, correction: Operand, keepdim: bool
) -> tuple[Value, Value, torch.dtype]:
    """The variance and the mean, still widened, and the dtype of the result."""
    x = floating(x, f"{op}: x")
    dims, wide = _dims(x, dim, op), widen(x)
    center = center_of(wide, dims)
    deviation = wide - center
    freedom = pointwise.maximum(count(x, dims) - as_value(correction, f"{op}: correction"), 0)
    variance = reduce_dims("sum", deviation * deviation, dims) / freedom
    return _finish(variance, dims, keepdim, wide.dtype), _finish(center, dims, keepdim, wide.dtype), x.dtype


def var(x: Value, dim: Dims | None = None, *, correction: Operand = 1, keepdim: bool = False) -> Value:
    variance, _, dtype = _moments("var", x, dim, correction, keepdim)
    return convert(variance, dtype)


def std(x: Value, dim: Dims | None = None, *, correction: Operand = 1, keepdim: bool = False) -> Value:
    variance, _, dtype = _moments("std", x, dim, correction, keepdim)
    return convert(_flat_at_zero(pointwise.sqrt, variance), dtype)


def var_mean(
    x: Value, dim: Dims | None = None, *, correction: Operand = 1, keepdim: bool = False
) -> tuple[Value, Value]:
    variance, center, dtype = _moments("var_mean", x, dim, correction, keepdim)
    return convert(variance, dtype), convert(center, dtype)


def logsumexp(x: Value, dim: Dims | None, keepdim: bool = False) -> Value:
    x = tensor(x, "logsumexp: x")
    dtype = x.dtype if x.dtype.is_floating_point else torch.get_default_dtype()
    dims, wide = _dims(x, dim, "logsumexp"), convert(x, dtypes.compute_dtype(dtype))
    largest = reduce_dims("amax", wide, dims)
    shift = pointwise.where(pointwise.isinf(largest), 0, largest)  # inf - inf would be NaN
    total = reduce_dims("sum", pointwise.exp(wide - shift), dims)
    return _finish(pointwise.log(total) + shift, dims, keepdim, dtype)


def vector_norm(
    x: Value,
    ord: float = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    """As `torch.linalg.vector_norm`."""
    if not isinstance(ord, int | float):
        raise GraphError(f"vector_norm: ord: expected a Python number, got {ord!r}")
    x = cast_to_float(x, dtype, "vector_norm")
    dims = _dims(x, dim, "vector_norm")
    wide = widen(_not_empty(x, dims, "vector_norm") if ord < 0 or ord == math.inf else x)
    if math.isinf(ord):
        norm = reduce_dims("amax" if ord > 0 else "amin", abs(wide), dims)
    elif ord == 0:
        norm = reduce_dims("sum", convert(wide != 0, torch.int64), dims)
    else:
        powers = wide**ord if ord == 2 else _flat_at_zero(lambda y: abs(y) ** ord, wide)
        norm = _flat_at_zero(lambda total: total ** (1 / ord), reduce_dims("sum", powers, dims))
        # The power of a single element may overflow, and is not needed. Only one branch reaches a kernel.
        is_single = as_value(sizes.call("min", 2, count(x, dims))) == 1
        norm = pointwise.where(is_single, reduce_dims("sum", abs(wide), dims), norm)
    return _finish(norm, dims, keepdim, x.dtype)
