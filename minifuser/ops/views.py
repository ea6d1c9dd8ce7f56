"""Ops that only move elements. Inside a kernel they are index arithmetic, and copy nothing."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes, subscript
from minifuser.ir.primitives import SizeLike, require, take_slice, wrap_dim
from minifuser.ir.sizes import Size
from minifuser.ir.value import Value
from minifuser.ops.checks import Dims, as_shape, axis, tensor, wrap_dims
from minifuser.ops.reductions import drop_dims


def reshape(x: Value, shape: Sequence[SizeLike]) -> Value:
    """One size may be -1, for what is left."""
    x, wanted = tensor(x, "reshape: x"), as_shape(shape, "reshape: shape")
    if wanted.count(-1) > 1:
        raise GraphError(f"reshape: shape: expected at most one -1, got {list(wanted)}")
    if -1 in wanted:
        total, others = sizes.product(x.shape), sizes.product(size for size in wanted if size != -1)
        if sizes.divide_exactly(total, others) is None:
            x = require(x, others, ">", 0, "reshape: the product of the sizes beside -1")
        wanted = primitives.with_size(wanted, wanted.index(-1), sizes.floordiv(total, others))
    return primitives.reshape(x, wanted)


def view(x: Value, dtype: torch.dtype) -> Value:
    """`x.view(dtype)`: the same bits as another type."""
    return tensor(x, "view: x").view(dtype)


def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    x = tensor(x, "flatten: x")
    first, last = (
        wrap_dim(start_dim, x.ndim, "flatten: start_dim"),
        wrap_dim(end_dim, x.ndim, "flatten: end_dim"),
    )
    if first > last:
        raise GraphError(f"flatten: expected start_dim no later than end_dim, got {start_dim} and {end_dim}")
    merged = sizes.product(x.shape[first : last + 1])
    return primitives.reshape(x, (*x.shape[:first], merged, *x.shape[last + 1 :]))


def permute(x: Value, dims: Sequence[int]) -> Value:
    x = tensor(x, "permute: x")
    if not isinstance(dims, Sequence):
        raise GraphError(f"permute: dims: expected a list of dims, got {dims!r}")
    return primitives.permute(x, tuple(wrap_dim(dim, x.ndim, "permute: dims") for dim in dims))


def transpose(x: Value, dim0: int, dim1: int) -> Value:
    x = tensor(x, "transpose: x")
    a, b = wrap_dim(dim0, x.ndim, "transpose: dim0"), wrap_dim(dim1, x.ndim, "transpose: dim1")
    return primitives.permute(x, tuple({a: b, b: a}.get(dim, dim) for dim in range(x.ndim)))


def expand(x: Value, shape: Sequence[SizeLike]) -> Value:
    """A size of -1 keeps that of `x`."""
    x, wanted = tensor(x, "expand: x"), as_shape(shape, "expand: shape")
    added = len(wanted) - x.ndim
    kept = (
        x.shape[dim - added] if size == -1 and dim >= added >= 0 else size for dim, size in enumerate(wanted)
    )
    return primitives.expand(x, tuple(kept))


def squeeze(x: Value, dim: Dims | None = None) -> Value:
    """The rank cannot depend on the call. So a symbolic size stays unless `dim` names it, and then it
    must be 1."""
    x = tensor(x, "squeeze: x")
    named = () if dim is None else wrap_dims(dim, x.ndim, "squeeze: dim")
    symbolic = [d for d in named if not isinstance(x.shape[d], int)]
    for d in symbolic:
        x = require(x, x.shape[d], "==", 1, f"squeeze: the size of dim {d}")
    return drop_dims(x, symbolic + [d for d in (range(x.ndim) if dim is None else named) if x.shape[d] == 1])


def unsqueeze(x: Value, dim: int) -> Value:
    x = tensor(x, "unsqueeze: x")
    dim = wrap_dim(dim, x.ndim + 1, "unsqueeze: dim")
    return primitives.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def slice(
    x: Value, dim: int = 0, start: SizeLike | None = None, end: SizeLike | None = None, step: int = 1
) -> Value:
    """`start:end:step` along `dim`."""
    x = tensor(x, "slice: x")
    return subscript.slice_dim(x, axis(x, dim, "slice"), start, end, step)


def select(x: Value, dim: int, index: SizeLike) -> Value:
    x = tensor(x, "select: x")
    return subscript.select_dim(x, axis(x, dim, "select"), index)


def flip(x: Value, dims: Dims) -> Value:
    x = tensor(x, "flip: x")
    for dim in wrap_dims(dims, x.ndim, "flip: dims"):
        x = take_slice(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def split(x: Value, split_size_or_sections: int | Sequence[SizeLike], dim: int = 0) -> tuple[Value, ...]:
    """The number of pieces cannot depend on the call, so a symbolic size needs a list of sections."""
    x = tensor(x, "split: x")
    dim = axis(x, dim, "split")
    size, given = x.shape[dim], split_size_or_sections
    if isinstance(given, Sequence):
        sections = as_shape(given, "split: sections")
        x = require(x, sum(sections, start=0), "==", size, "split: the sum of the sections")
        return _pieces(x, dim, sections)
    if not isinstance(size, int):
        raise GraphError(f"split: dim {dim} has a symbolic size: pass a list of sections, or use chunk")
    if not isinstance(given, int) or given < min(size, 1):
        raise GraphError(f"split: split_size: expected a positive int, got {given!r}")
    return _pieces(x, dim, [min(given, size - start) for start in range(0, size, given)] if size else [0])


def chunk(x: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    """A symbolic size must give `chunks` pieces. (Torch gives fewer for some, such as 6 into 4.)"""
    x = tensor(x, "chunk: x")
    dim = axis(x, dim, "chunk")
    if not isinstance(chunks, int) or chunks < 1:
        raise GraphError(f"chunk: chunks: expected a positive int, got {chunks!r}")
    size = x.shape[dim]
    length = (size + chunks - 1) // chunks
    if isinstance(length, int) and length:
        return split(x, length, dim)
    leading = length * (chunks - 1)
    least = leading + sizes.call("min", size, 1)
    x = require(x, size, ">=", least, f"chunk: the size of dim {dim}, to give {chunks} pieces")
    return _pieces(x, dim, [length] * (chunks - 1) + [size - leading])


def _pieces(x: Value, dim: int, lengths: Sequence[Size]) -> tuple[Value, ...]:
    starts = accumulate(lengths, initial=0)
    return tuple(take_slice(x, dim, start, length, 1) for start, length in zip(starts, lengths, strict=False))
