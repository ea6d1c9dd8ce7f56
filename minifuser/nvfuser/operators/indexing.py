"""Ops that pick, place and join elements."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.value import Value
from minifuser.nvfuser.arguments import Flag, Int, Operand, Scalar, Scalars, Tensor, Tensors
from minifuser.nvfuser.datatypes import common_type, level, rounded
from minifuser.nvfuser.leaves import in_torch, marked, size_of
from minifuser.nvfuser.operators.views import shape_of, squeeze
from minifuser.ops.checks import axis, integral, widen
from minifuser.ops.creation import positions
from minifuser.ops.gathers import take


def pad(arg: Tensor, pad_widths: Scalars, value: Operand | None = None) -> Value:
    if value is not None and level(value.dtype) > level(arg.dtype):
        raise GraphError(f"pad: value: expected one that {arg.dtype} can hold, got a {value.dtype}")
    return marked(ops.pad(arg, shape_of(pad_widths), value=value), is_padded=True)


def cat(tensors: Tensors, dim: Int = 0, manual_padding: Flag = False) -> Value:
    """With `manual_padding`, each piece is already in its place among zeros, as nvFuser prints a cat."""
    if not (manual_padding and tensors):
        return ops.cat(tensors, dim)
    if not all(piece.attrs.get("is_padded") for piece in tensors):
        raise GraphError("cat: with manual_padding, each tensor must be the result of pad")
    return rounded(reduce(ops.add, map(widen, tensors)), common_type(*tensors))


def _whole(index: Value) -> Value:
    """Thunder's cross entropy indexes with labels that `where` has made floats."""
    return primitives.convert(index, torch.int64) if index.dtype.is_floating_point else index


def select(arg: Tensor, index: Operand, dim: Int) -> Value:
    if index.is_number:
        return ops.select(arg, dim, size_of(index))
    if index.ndim:
        raise GraphError(f"select: index: expected a scalar or a 0-d tensor, got {index.ndim} dims")
    return take(arg, axis(arg, dim, "select"), integral(index, "select: index"))


def index_select(arg: Tensor, index: Tensor, dim: Int) -> Value:
    """nvFuser prints `index` with the rank of `arg`, and a size of 1 in each other dim."""
    if index.ndim == arg.ndim > 1:
        others = [n for n in range(arg.ndim) if n != axis(arg, dim, "index_select")]
        index = squeeze(index, others) if all(index.shape[n] == 1 for n in others) else index
    return ops.index_select(arg, dim, _whole(index))


def gather(arg: Tensor, index: Tensor, dim: Int) -> Value:
    return ops.gather(arg, dim, _whole(index))


def take_along_axis(arg: Tensor, index: Tensor, dim: Int) -> Value:
    """Unlike in `gather`, the other dims broadcast."""
    dim = axis(arg, dim, "take_along_axis")
    if index.ndim != arg.ndim:
        raise GraphError(f"take_along_axis: index: expected {arg.ndim} dims, got {index.ndim}")
    shape = tuple(map(sizes.broadcast, zip(arg.shape, index.shape, strict=True)))
    arg, index = (primitives.expand(x, primitives.with_size(shape, dim, x.shape[dim])) for x in (arg, index))
    return gather(arg, index, dim)


def scatter(arg: Tensor, index: Tensor, src: Operand, dim: Int) -> Value:
    return ops.scatter(arg, dim, _whole(index), rounded(src, arg.dtype))


def triu(arg: Tensor, diagonal: Int = 0) -> Value:
    if arg.ndim < 2:
        raise GraphError(f"triu: expected at least 2 dims, got {arg.ndim}")
    row, column = (positions(arg.shape[dim], dim, arg.ndim) for dim in (arg.ndim - 2, arg.ndim - 1))
    return ops.where(column - row >= diagonal, arg, ops.full((), 0, arg.dtype))


def embedding_fwd(
    input: Tensor,
    weight: Tensor,
    padding_idx: Scalar | None = None,
    max_norm: Scalar | None = None,
    norm_type: Scalar | None = None,
    scale_grad_by_freq: Scalar | None = None,
    sparse: Scalar | None = None,
) -> Value:
    """With `max_norm`, torch rescales the rows of `weight` in place. The other options concern gradients."""
    if max_norm is None:
        return ops.embedding(input, weight)

    def renormalised(
        index: torch.Tensor, table: torch.Tensor, limit: float, order: float | None
    ) -> torch.Tensor:
        return torch.nn.functional.embedding(index, table, None, limit, 2.0 if order is None else order)

    return in_torch(renormalised, [input, weight, max_norm, norm_type], (input.ndim + 1, weight.dtype))[0]


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op
    for op in (pad, cat, select, index_select, gather, take_along_axis, scatter, triu, embedding_fwd)
}
