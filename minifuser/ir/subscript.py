"""Python's slicing rules, in terms of the primitives."""

from typing import Any, TypeAlias

from minifuser.errors import GraphError
from minifuser.ir import sizes, views
from minifuser.ir.graph import Node
from minifuser.ir.sizes import Size
from minifuser.ir.views import N, as_size

SizeLike: TypeAlias = Size | Node

_OPEN_END = 2**63 - 1  # how ATen spells an omitted end


def slice_bounds(size: Size, start: SizeLike | None, end: SizeLike | None, step: int) -> tuple[Size, Size]:
    """The first index and the length of `start:end:step` on an axis of `size`."""
    if not isinstance(step, int) or step < 1:
        raise GraphError(f"step: expected a positive int, got {step!r}")

    def clamp(bound: Size) -> Size:
        if bound in (0, size):
            return bound
        if bound == _OPEN_END:
            return size
        return sizes.call("min", sizes.call("max", sizes.wrap(bound, size), 0), size)

    first = 0 if start is None else clamp(as_size(start, "start"))
    last = size if end is None else clamp(as_size(end, "end"))
    span = last - first if first == 0 or last == size else sizes.call("max", last - first, 0)
    return first, sizes.floordiv(span + (step - 1), step)


def slice_dim(x: N, dim: int, start: SizeLike | None, end: SizeLike | None, step: int) -> N:
    first, length = slice_bounds(x.shape[dim], start, end, step)
    return views.take_slice(x, dim, first, length, step)


def checked_index(x: N, index: SizeLike, size: Size, dim: int) -> tuple[N, Size]:
    """`x`, for calls in which `index` lies on an axis of `size`; and `index`, counted from the start."""
    position = as_size(index, "index")
    x = views.require(x, position, "<", size, f"the index into dim {dim}")
    x = views.require(x, position, ">=", -size, f"the index into dim {dim}")
    return x, sizes.wrap(position, size)


def select_dim(x: N, dim: int, index: SizeLike) -> N:
    x, position = checked_index(x, index, x.shape[dim], dim)
    picked = views.take_slice(x, dim, position, 1, 1)
    return views.reshape(picked, x.shape[:dim] + x.shape[dim + 1 :])


def subscript(x: N, key: Any) -> N:
    """`x[key]`, for ints, slices, `None` and `...`."""
    entries = key if isinstance(key, tuple) else (key,)
    named = sum(entry is not None and entry is not ... for entry in entries)
    if named > x.ndim or sum(entry is ... for entry in entries) > 1:
        raise GraphError(f"too many indices for a tensor of rank {x.ndim}")
    skipped, dim = x.ndim - named, 0
    for entry in entries:
        if entry is ...:
            dim += skipped
        elif entry is None:
            x, dim = views.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:])), dim + 1
        elif isinstance(entry, slice):
            x, dim = (
                slice_dim(x, dim, entry.start, entry.stop, 1 if entry.step is None else entry.step),
                dim + 1,
            )
        else:
            x = select_dim(x, dim, entry)
    return x
