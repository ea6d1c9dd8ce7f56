"""Ops whose indices are data. An index out of range stops the kernel, as a device assert does in torch."""

from collections.abc import Sequence

import torch

from minifuser.errors import GraphError
from minifuser.ir import primitives
from minifuser.ir.primitives import wrap_dim
from minifuser.ir.value import Value
from minifuser.ops.checks import integral, tensor
from minifuser.ops.pointwise import where


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else primitives.reshape(x, (1,))


def gather(x: Value, dim: int, index: Value) -> Value:
    x, index = tensor(x, "gather: x"), integral(index, "gather: index")
    dim, source, picks = wrap_dim(dim, x.ndim, "gather: dim"), at_least_1d(x), at_least_1d(index)
    for d, (size, limit) in enumerate(zip(picks.shape, source.shape, strict=False)):
        if d != dim:
            picks = primitives.require(picks, size, "<=", limit, f"gather: index: the size of dim {d}")
    result = primitives.gather(source, picks, dim)
    return result if index.ndim else primitives.reshape(result, ())


def take(x: Value, dim: int, index: Value) -> Value:
    """`x` with the dims of `index` in place of `dim`. It merges no dims, so any strides of `index` fuse."""
    before, after, picks = x.shape[:dim], x.shape[dim + 1 :], at_least_1d(index)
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
    result = take(at_least_1d(x), wrap_dim(dim, x.ndim, "index_select: dim"), at_least_1d(index))
    return result if x.ndim else primitives.reshape(result, ())


def embedding(index: Value, weight: Value) -> Value:
    """The rows of `weight`, as `torch.nn.functional.embedding`."""
    index, weight = integral(index, "embedding: index"), tensor(weight, "embedding: weight")
    if weight.ndim != 2:
        raise GraphError(f"embedding: weight: expected 2 dims, got {weight.ndim}")
    return take(weight, 0, index)


def flatten_indices(
    x: Value, indices: Sequence[Value | None], op: str
) -> tuple[tuple[int, ...], int, int, Value]:
    """For `x[indices]`: an order of the dims in which the indexed ones are neighbours, the first and the last
    of those, and one index into them all."""
    given = {
        dim: integral(index, f"{op}: an index") for dim, index in enumerate(indices) if index is not None
    }
    if not given or len(indices) > x.ndim:
        raise GraphError(
            f"{op}: expected 1 to {x.ndim} indices, got {len(indices)} of which {len(given)} index"
        )
    if any(index.dtype not in (torch.int64, torch.int32) for index in given.values()):
        raise GraphError(f"{op}: an index is a mask")
    first, order = min(given), tuple(range(x.ndim))
    if max(given) - first >= len(given):  # as in NumPy, indexed dims that lie apart come first
        first, order = 0, (*given, *(dim for dim in order if dim not in given))
    flat: Value | None = None
    for dim, index in given.items():
        index = where(index < 0, index + x.shape[dim], index).to(torch.int64)
        if len(given) > 1:
            index = take(primitives.iota(x.shape[dim]), 0, index)  # the index itself, if it is in range
        flat = index if flat is None else flat * x.shape[dim] + index
    assert flat is not None
    return order, first, first + len(given) - 1, flat
