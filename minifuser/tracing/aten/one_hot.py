"""Gradients that are zero but for one element of each row, or a few. They compare positions with an index,
where PyTorch scatters into zeros."""

from collections.abc import MutableMapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.weak import WeakIdKeyDictionary

from minifuser import ops
from minifuser.ir.primitives import SizeLike, as_size, convert, with_size, wrap_dim
from minifuser.ir.value import Operand, Value
from minifuser.ops.checks import widen
from minifuser.ops.creation import positions
from minifuser.ops.gathers import take
from minifuser.tracing.aten.nodes import static

MAX_PICKS = 8  # of a row: a kernel tests every pick for each element
_MEAN = 1  # ATen's code for this reduction of a loss


class _Rows(NamedTuple):
    """Rows along `dim` that add up to `total`."""

    dim: int
    total: Value
    is_one_hot: bool = True


# The values whose rows need not be summed.
_KNOWN: MutableMapping[Value, _Rows] = WeakIdKeyDictionary()


def _zeros(dy: Tensor, dim: int, _index: Tensor, size: int) -> Tensor:
    return dy.new_zeros([*dy.shape[:dim], size, *dy.shape[dim + 1 :]])


@torch.library.custom_op("minifuser::scatter_picks", mutates_args=())
def _scatter_picks_in_pytorch(dy: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    return _zeros(dy, dim, index, size).scatter_add_(dim, index, dy)


_scatter_picks_in_pytorch.register_fake(_zeros)
SCATTER_PICKS = torch.ops.minifuser.scatter_picks.default


def gather_backward(dy: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Any:
    """Takes the place of PyTorch's while it traces, since only then is it known that every row has picks."""
    if sparse_grad or not 0 < index.ndim == x.ndim or (dy.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    dim %= x.ndim
    is_few = 0 < (static(index.shape[dim]) or 0) <= MAX_PICKS
    if is_few and all(guard_or_false(index.shape[d] == x.shape[d]) for d in range(x.ndim) if d != dim):
        return SCATTER_PICKS(dy, dim, index, x.shape[dim])
    return NotImplemented


def selection_backward(dy: Tensor, dim: int, index: Tensor, shape: Sequence[int], keepdim: bool) -> Any:
    """Of `topk`. The gradient of a single maximum fuses as it is."""
    is_few = keepdim and index.ndim and 1 < (static(index.shape[dim]) or 0) <= MAX_PICKS
    if is_few and not (dy.requires_grad and torch.is_grad_enabled()):
        return SCATTER_PICKS(dy, dim % index.ndim, index, shape[dim])
    return NotImplemented


def scatter_picks(dy: Value, dim: int, index: Value, size: SizeLike) -> Value:
    """As in the gradient of `x[indices]`, the indices are trusted: the forward pass has checked them."""
    count = index.shape[dim]
    assert isinstance(count, int)
    place = positions(as_size(size), dim, dy.ndim)
    picks = [ops.slice(widen(dy), dim, n, n + 1) for n in range(count)]
    spread = (ops.where(place == ops.slice(index, dim, n, n + 1), picks[n], 0) for n in range(count))
    gradient = convert(reduce(ops.add, spread), dy.dtype)
    _KNOWN[gradient] = _Rows(dim, reduce(ops.add, picks), is_one_hot=count == 1)
    return gradient


def nll_loss_backward(
    dy: Value, x: Value, target: Value, weight: Any, reduction: int, ignore_index: Operand, total: Value
) -> Value:
    dim = min(1, x.ndim - 1)
    label = ops.reshape(target, with_size(x.shape, dim, 1)).to(torch.int64)
    counts = label != ignore_index
    peak = -widen(ops.reshape(dy, label.shape) if dy.ndim == x.ndim - 1 > 0 else dy)
    if reduction == _MEAN:
        peak = peak / widen(total)
    if weight is not None:
        peak = peak * take(weight, 0, ops.where(counts, label, 0))
    peak = ops.where(counts, peak, 0)
    gradient = convert(ops.where(positions(x.shape[dim], dim, x.ndim) == label, peak, 0), x.dtype)
    _KNOWN[gradient] = _Rows(dim, peak)
    return gradient


def cast(x: Value, dtype: torch.dtype) -> Value:
    result = x.to(dtype)
    if (rows := _KNOWN.get(x)) and rows.is_one_hot and dtype.is_floating_point:
        _KNOWN.setdefault(result, _Rows(rows.dim, widen(rows.total.to(dtype))))
    return result


def log_softmax_backward(dy: Value, y: Value, dim: int, _dtype: torch.dtype) -> Value:
    if (rows := _KNOWN.get(dy)) and rows.dim == wrap_dim(dim, y.ndim):
        return widen(dy) - ops.exp(widen(y)) * rows.total  # with no sum, a row is read once
    return ops.log_softmax_backward(dy, widen(y), dim)
