"""Pools to a given size, one dim at a time. Their windows may differ in length, and overlap."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from minifuser.errors import GraphError
from minifuser.ir import sizes
from minifuser.ir.primitives import SizeLike, as_size, convert, gather, require, reshape
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops import windows
from minifuser.ops.checks import floating, widen
from minifuser.ops.pointwise import div, isnan, where
from minifuser.ops.runs import MAX_WRITTEN_OUT, Runs, Tap, counter, either, exceeds
from minifuser.ops.twins import differentiated_as
from minifuser.ops.views import flatten

_NO_PLACE = torch.iinfo(torch.int32).max


class _Parts(NamedTuple):
    """A dim cut into windows. With the two sizes swapped, these are the windows that hold each element."""

    runs: Runs
    start: Value
    end: Value

    def inside(self, n: Operand, x: Value, otherwise: float) -> Value:
        """`x` where a window holds its tap `n`. None lacks more than one, which is the first or the last."""
        holds = (self.start - self.runs.first <= n) & (self.end - self.runs.first > n)
        is_inner = exceeds(self.runs.taps, n + 1) if isinstance(n, int) and n > 0 else 0
        return either(is_inner, x, where(holds, x, otherwise))


def _bounds(number: Value, length: Size, count: Size) -> tuple[Value, Value]:
    """Where the window of each number starts and ends."""
    overflows = exceeds((length + 1) * count, _NO_PLACE)

    def bound(extra: Size) -> Value:
        wide, narrow = (
            div(n * length + extra, count, rounding_mode="trunc") for n in (number.to(torch.int64), number)
        )
        return either(overflows, wide.to(torch.int32), narrow)

    return bound(0), bound(length + count - 1)


def _parts(dim: int, length: Size, count: Size) -> _Parts:
    if isinstance(length, int) and isinstance(count, int):
        taps: Size = -((math.gcd(length, count) - length) // count) + 1
    else:
        taps = length // count + sizes.call("min", 2, length % count)
    start, end = _bounds(counter(count, dim), length, count)
    return _Parts(Runs.covering(dim, start, taps, length), start, end)


def _nested_parts(shape: Shape, counts: Shape) -> Iterator[_Parts]:
    """Only a loop can follow written-out taps in one kernel, so long windows come last. Else the innermost
    dim comes first, so that each step of a loop reads neighbouring elements."""
    loads: Size = 1
    each_dim = (_parts(dim, shape[dim], counts[dim]) for dim in range(-1, -1 - len(counts), -1))
    for parts in sorted(each_dim, key=lambda x: exceeds(x.runs.taps, MAX_WRITTEN_OUT) == 1):
        yield parts._replace(runs=replace(parts.runs, loads=loads))
        loads *= parts.runs.taps


def _means(x: Value, parts: _Parts) -> Value:
    dim, total = parts.runs.dim, parts.runs.reduce("sum", lambda tap, n: parts.inside(n, tap(x), 0), x.ndim)
    return total * _share(parts.start, parts.end, x.shape[dim], total.shape[dim], x.dtype)


def _shared_out(dy: Value, dim: int, length: Size) -> Value:
    parts = _parts(dim, count := dy.shape[dim], length)

    def term(tap: Tap, n: Operand) -> Value:
        share = _share(*_bounds(parts.runs.first + n, length, count), length, count, dy.dtype)
        return parts.inside(n, tap(dy) * share, 0)

    return parts.runs.reduce("sum", term, dy.ndim)


def _share(start: Value, end: Value, length: Size, count: Size, dtype: torch.dtype) -> Value:
    """Of one element of a window. There are two lengths at most, so no element need divide."""
    least = as_value(-(-length // count))
    return where(end - start > least, (1 / (least + 1)).to(dtype), (1 / least).to(dtype))


def _even_windows(shape: Shape, counts: Shape) -> list[windows.Window] | None:
    found = []
    for dim, count in enumerate(counts, -len(counts)):
        if not (isinstance(length := shape[dim], int) and isinstance(count, int) and length % count == 0):
            return None
        found.append(windows.Window(dim, length // count, length // count))
    return found


def _checked(op: str, x: Value, counts: Shape) -> Value:
    x = floating(x, f"{op}: x")
    if x.ndim - len(counts) not in (1, 2):
        raise GraphError(f"{op}: x: expected {len(counts) + 1} or {len(counts) + 2} dims, got {x.ndim}")
    for dim, count in enumerate(counts, -len(counts)):
        x = require(x, x.shape[dim], ">", 0, f"{op}: the size of dim {dim}")
        x = require(x, count, ">", 0, f"{op}: output_size")
    return x


def adaptive_avg_pool(op: str, x: Value, counts: Shape) -> Value:
    x = _checked(op, x, counts)
    if even := _even_windows(x.shape, counts):
        return windows.avg_pool(op, x, even, True, None)
    mean = widen(x)
    for parts in _nested_parts(x.shape, counts):
        mean = _means(mean, parts)
    return convert(mean, x.dtype)


def adaptive_avg_pool_backward(dy: Value, lengths: Shape) -> Value:
    dy = _checked("adaptive_avg_pool_backward", dy, lengths)
    if even := _even_windows(lengths, dy.shape[-len(lengths) :]):
        return windows.avg_pool_backward(dy, lengths, even, True, None)
    total = widen(dy)
    for dim, length in enumerate(lengths, -len(lengths)):
        total = _shared_out(total, dim, length)
    return convert(total, dy.dtype)


def adaptive_max_pool(op: str, x: Value, counts: Shape) -> tuple[Value, Value]:
    """The maxima, and their places in the flattened dims. As in torch, that is the first of equals, but the
    last NaN: the least key, if that of a NaN is its place inverted."""
    x = _checked(op, x, counts)
    x = require(x, sizes.product(x.shape[-len(counts) :]), "<", _NO_PLACE, f"{op}: the elements of a channel")
    place = counter(x.shape[-len(counts)], -len(counts))
    for dim in range(1 - len(counts), 0):
        place = place * x.shape[dim] + counter(x.shape[dim], dim)
    top, key = x, where(isnan(x), ~place, place)
    for parts in _nested_parts(x.shape, counts):
        top, key = _maxima(top, key, parts)
    return top, where(key < 0, ~key, key).to(torch.int64)


def _maxima(x: Value, key: Value, parts: _Parts) -> tuple[Value, Value]:
    top = parts.runs.reduce("amax", lambda tap, n: parts.inside(n, tap(x), -math.inf), x.ndim)
    top = convert(top, x.dtype)

    def candidate(tap: Tap, n: Operand) -> Value:
        return parts.inside(n, where(tap(x) < top, _NO_PLACE, tap(key)), _NO_PLACE)

    return top, parts.runs.reduce("amin", candidate, x.ndim)


def adaptive_max_pool_backward(dy: Value, places: Value, lengths: Shape) -> Value:
    dy = _checked("adaptive_max_pool_backward", dy, lengths)
    total, places = widen(dy), places.to(torch.int32)
    for dim, length in enumerate(lengths, -len(lengths)):
        inner = sizes.product(lengths[len(lengths) + dim + 1 :])
        total, places = _routed(total, places, _parts(dim, dy.shape[dim], length).runs, length, inner)
    return convert(total, dy.dtype)


def _routed(dy: Value, places: Value, runs: Runs, length: Size, inner: Size) -> tuple[Value, Value]:
    """Takes each window's gradient to its maximum along one dim, and gives the place within the `inner`
    elements that remain. Windows that meet there have the same maximum."""

    def arriving(tap: Tap, value: Value | None, otherwise: int) -> Value:
        rest = tap(places) - counter(length, runs.dim) * inner
        return where((rest >= 0) & (rest < inner), rest if value is None else tap(value), otherwise)

    return (
        runs.reduce("sum", lambda tap, _: arriving(tap, dy, 0), dy.ndim),
        runs.reduce("amax", lambda tap, _: arriving(tap, None, -1), dy.ndim),
    )


def _op(kind: str, rank: int) -> Callable[..., Value]:
    def op(x: Value, output_size: SizeLike | Sequence[SizeLike | None]) -> Value:
        x = floating(x, f"{name}: x")
        given = output_size if isinstance(output_size, Sequence) else [output_size] * rank
        if len(given) != rank:
            raise GraphError(f"{name}: output_size: expected {rank} sizes, got {output_size!r}")
        counts = tuple(
            x.shape[dim] if size is None and x.ndim > rank else as_size(size, f"{name}: output_size")
            for dim, size in enumerate(given, -rank)
        )
        if kind == "avg":
            return adaptive_avg_pool(name, x, counts)
        maxima, places = adaptive_max_pool(name, x, counts)
        picked = gather(flatten(x, -rank), flatten(places, -rank), x.ndim - rank)
        return differentiated_as(maxima, reshape(picked, maxima.shape))

    name = op.__name__ = op.__qualname__ = f"adaptive_{kind}_pool{rank}d"
    op.__doc__ = f"As `torch.nn.functional.{name}`."
    return op


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (_op("avg", rank) for rank in (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (_op("max", rank) for rank in (1, 2, 3))
