"""Enlargements by whole factors, along the last dims. A result's element at `q * factor + phase` comes from
the input's at `q`, and in a blend also from one of its neighbours."""

from collections.abc import Sequence

import torch

from minifuser.ir import primitives
from minifuser.ir.primitives import convert, take_slice
from minifuser.ir.value import Value
from minifuser.ops.checks import widen
from minifuser.ops.pointwise import abs, where
from minifuser.ops.reductions import drop_dims, reduce_dims
from minifuser.ops.runs import counter
from minifuser.ops.windows import Window, padded, window_sums

MAX_FACTOR = 16  # up to here, torch's rounded reciprocal of a factor picks the same elements
MAX_WRITTEN_OUT = 2  # the phases of a larger factor are summed by a reduction


def _with_phase(x: Value, dim: int) -> Value:
    position = x.ndim + dim + 1
    return primitives.reshape(x, (*x.shape[:position], 1, *x.shape[position:]))


def _merged(x: Value, dim: int, factor: int) -> Value:
    """`dim` is that of the phases, and comes after that of their count."""
    position = x.ndim + dim
    x = primitives.expand(x, primitives.with_size(x.shape, position, factor))
    return primitives.reshape(
        x, (*x.shape[: position - 1], x.shape[position - 1] * factor, *x.shape[position + 1 :])
    )


def nearest(x: Value, factors: Sequence[int]) -> Value:
    for dim, factor in enumerate(factors, -len(factors)):
        x = _merged(_with_phase(x, dim), dim, factor)
    return x


def nearest_backward(dy: Value, factors: Sequence[int]) -> Value:
    windows = [Window(dim, factor, factor) for dim, factor in enumerate(factors, -len(factors))]
    return convert(window_sums(widen(dy), windows), dy.dtype)


def _neighbour(x: Value, dim: int, step: int, at_the_end: Value) -> Value:
    """The element `step` further on, which is 1 or -1."""
    length = x.shape[dim]
    moved = take_slice(
        padded(x, dim, int(step < 0), int(step > 0), 0), x.ndim + dim, int(step > 0), length, 1
    )
    return where(counter(length, dim) == (length - 1 if step > 0 else 0), at_the_end, moved)


def _offsets(factor: int, dim: int, dtype: torch.dtype) -> Value:
    """From the middle of an input element to that of each phase."""
    return (counter(factor, dim).to(dtype) + (1 - factor) / 2) / factor


def linear_backward(dy: Value, factors: Sequence[int]) -> Value:
    """As with `align_corners=False`."""
    total = widen(dy)
    for dim, factor in enumerate(factors, -len(factors)):
        if factor > 1:
            to_before, to_own, to_after = _shares(total, dim, factor)
            total = (
                to_own + _neighbour(to_before, dim, 1, to_after) + _neighbour(to_after, dim, -1, to_before)
            )
    return convert(total, dy.dtype)


def _shares(dy: Value, dim: int, factor: int) -> tuple[Value, Value, Value]:
    """What the phases of each element give to the one before it, to itself and to the one after it."""
    position, length = dy.ndim + dim, dy.shape[dim] // factor
    if factor <= MAX_WRITTEN_OUT:
        first, second = (take_slice(dy, position, phase, length, factor) for phase in range(factor))
        return first * 0.25, (first + second) * 0.75, second * 0.25
    phases = primitives.reshape(dy, (*dy.shape[:position], length, factor, *dy.shape[position + 1 :]))
    offset = _offsets(factor, dim, dy.dtype)
    lent = phases * abs(offset)
    terms = where(offset < 0, lent, 0), phases * (1 - abs(offset)), where(offset > 0, lent, 0)
    before, own, after = (drop_dims(reduce_dims("sum", x, [position + 1]), [position + 1]) for x in terms)
    return before, own, after
