"""Ops whose indices are data. An index out of range stops the kernel, as a device assert does in torch."""

from minifuser.errors import GraphError
from minifuser.ir import primitives
from minifuser.ir.primitives import with_size, wrap_dim
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops.checks import axis, integral, tensor, with_shape
from minifuser.ops.creation import positions
from minifuser.ops.pointwise import where


def _at_least_1d(x: Value) -> Value:
    return x if x.ndim else primitives.reshape(x, (1,))


def gather(x: Value, dim: int, index: Value) -> Value:
    x, index = tensor(x, "gather: x"), integral(index, "gather: index")
    dim, source, picks = wrap_dim(dim, x.ndim, "gather: dim"), _at_least_1d(x), _at_least_1d(index)
    for d, (size, limit) in enumerate(zip(picks.shape, source.shape, strict=False)):
        if d != dim:
            picks = primitives.require(picks, size, "<=", limit, f"gather: index: the size of dim {d}")
    result = primitives.gather(source, picks, dim)
    return result if index.ndim else primitives.reshape(result, ())


def take(x: Value, dim: int, index: Value) -> Value:
    """`x` with the dims of `index` in place of `dim`. It merges no dims, so any strides of `index` fuse."""
    before, after, picks = x.shape[:dim], x.shape[dim + 1 :], _at_least_1d(index)
    if picks.ndim > 1:
        x = primitives.reshape(x, (*before, *[1] * (picks.ndim - 1), *x.shape[dim:]))
        x = primitives.expand(x, (*before, *picks.shape[:-1], *x.shape[dim + picks.ndim - 1 :]))
    spread = primitives.reshape(picks, (*picks.shape, *[1] * len(after)))
    spread = primitives.expand(spread, (*before, *picks.shape, *after))
    result = primitives.gather(x, spread, dim + picks.ndim - 1)
    return result if index.ndim else primitives.reshape(result, before + after)


def index_select(x: Value, dim: int, index: Value) -> Value:
    x, index = tensor(x, "index_select: x"), integral(index, "index_select: index")
    if index.ndim > 1:
        raise GraphError(f"index_select: index: expected at most 1 dim, got {index.ndim}")
    result = take(_at_least_1d(x), wrap_dim(dim, x.ndim, "index_select: dim"), _at_least_1d(index))
    return result if x.ndim else primitives.reshape(result, ())


def embedding(index: Value, weight: Value) -> Value:
    """The rows of `weight`, as `torch.nn.functional.embedding`."""
    index, weight = integral(index, "embedding: index"), tensor(weight, "embedding: weight")
    if weight.ndim != 2:
        raise GraphError(f"embedding: weight: expected 2 dims, got {weight.ndim}")
    return take(weight, 0, index)


def scatter(x: Value, dim: int, index: Value, src: Operand) -> Value:
    """`torch.scatter` of one element a row: `index` has the shape of `x`, but size 1 along `dim`.
    `src` is a number, or has the shape of `index`."""
    x, src = tensor(x, "scatter: x"), as_value(src, "scatter: src")
    dim = axis(x, dim, "scatter")
    rows = with_size(x.shape, dim, 1)
    index = with_shape(integral(index, "scatter: index"), rows, "scatter: index")
    if src.ndim:
        src = with_shape(src, rows, "scatter: src")
    checked = take(primitives.iota(x.shape[dim]), 0, index)  # the index itself, if it is in range
    return where(positions(x.shape[dim], dim, x.ndim) == checked, src.to(x.dtype), x)
