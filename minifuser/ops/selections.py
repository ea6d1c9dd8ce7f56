"""Ops that find places in an order."""

from typing import NamedTuple

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes
from minifuser.ir.primitives import convert, gather, require
from minifuser.ir.value import Operand, Value, result_type
from minifuser.ops.checks import axis, tensor
from minifuser.ops.creation import full, positions
from minifuser.ops.gathers import take
from minifuser.ops.joins import cat
from minifuser.ops.pointwise import bitwise_left_shift, bitwise_right_shift, isnan, minimum, where
from minifuser.ops.reductions import reduce_dims
from minifuser.ops.twins import differentiated_as
from minifuser.ops.views import view

MAX_K = 8  # each takes a lap over the row
MAX_WIDTH = 1 << 15  # a position shares a word with a half value
_ORDERED = (torch.float16, torch.bfloat16, torch.float32, torch.int32)


class TopK(NamedTuple):
    values: Value
    indices: Value


def _flipped(bits: Value) -> Value:
    """A float's bits to an integer of the same order, and back."""
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """As `torch.topk`. The result is always sorted, and equal values come in the order of their indices."""
    x = tensor(x, "topk: x")
    dim = axis(x, dim, "topk")
    if not (isinstance(k, int) and 0 < k <= MAX_K):
        raise GraphError(f"topk: k: expected an int from 1 to {MAX_K}, got {k!r}")
    if x.dtype not in _ORDERED:
        raise GraphError(f"topk: x: expected one of {', '.join(map(str, _ORDERED))}; got {x.dtype}")
    x = require(x, x.shape[dim], ">=", k, f"topk: the size of dim {dim}")
    x = require(x, x.shape[dim], "<=", MAX_WIDTH, f"topk: the size of dim {dim}")

    # A key has a value's rank in its upper half, and its position in the lower. So no two are equal.
    bits, half = dtypes.bits_dtype(x.dtype), 8 * x.dtype.itemsize
    wide = torch.int32 if x.dtype.itemsize == 2 else torch.int64
    rank = where(isnan(x), torch.iinfo(bits).max, _flipped(view(x, bits))) if x.dtype != bits else x
    places = (MAX_WIDTH - positions(x.shape[dim], dim, x.ndim)).to(wide)
    keys = bitwise_left_shift((rank if largest else ~rank).to(wide), half) | places
    found = [reduce_dims("amax", keys, [dim])]
    while len(found) < k:
        # With wraparound, the last key found becomes the lowest, and the one below it the highest.
        shift = found[-1] ^ torch.iinfo(wide).min
        found.append(reduce_dims("amax", keys - shift, [dim]) + shift)

    best = cat(found, dim)
    rank = bitwise_right_shift(best, half).to(bits)
    rank = rank if largest else ~rank
    indices = MAX_WIDTH - (best & (2 * MAX_WIDTH - 1))
    values = view(_flipped(rank), x.dtype) if x.dtype != bits else rank
    return TopK(differentiated_as(values, gather(x, indices, dim)), indices.to(torch.int64))


def bucketize(x: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    """As `torch.bucketize`, by a binary search that is written out."""
    x, boundaries = tensor(x, "bucketize: x"), tensor(boundaries, "bucketize: boundaries")
    if boundaries.ndim != 1 or not isinstance(count := boundaries.shape[0], int):
        raise GraphError(
            f"bucketize: boundaries: expected 1 dim of a fixed size, got {list(boundaries.shape)}"
        )
    dtype = result_type(x, boundaries)
    low, high = (full(x.shape, end, torch.int32) for end in (0, count))
    for _ in range(count.bit_length()):
        middle = low + bitwise_right_shift(high - low, 1)
        boundary = take(boundaries, 0, minimum(middle, count - 1)).to(dtype)
        goes_left = (boundary > x.to(dtype) if right else boundary >= x.to(dtype)) | (low == high)
        low, high = where(goes_left, low, middle + 1), where(goes_left, middle, high)
    return convert(low, torch.int32 if out_int32 else torch.int64)
