"""Pools, as index arithmetic: a window's elements are strided slices, its taps.

A gradient gathers. An input element at `q * stride + phase` takes from the windows `q + shift`, for a few
fixed shifts, so it needs no atomics.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import convert, require, take_slice
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value
from minifuser.ops.checks import floating, widen
from minifuser.ops.creation import full
from minifuser.ops.joins import pad
from minifuser.ops.pointwise import add, clamp, isnan, logical_and, logical_or, maximum, where
from minifuser.ops.reductions import drop_dims, reduce_dims
from minifuser.ops.runs import counter
from minifuser.ops.twins import differentiated_as

MAX_TAPS = 32  # of a window; the code for each is written out
MAX_SUMMED_TAPS = 16  # a larger window that tiles its input is a reduction

Ints: TypeAlias = int | Sequence[int]


class Window(NamedTuple):
    """Along one dim, which counts from the end."""

    dim: int
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: Size) -> Size:
        """In ceil mode the last may hang over the padding, but it starts before that."""
        spare = length + 2 * self.padding - self.span
        if not self.ceil_mode:
            return spare // self.stride + 1
        last = sizes.call("min", spare + self.stride - 1, length + self.padding - 1)
        return last // self.stride + 1


def sliding_windows(
    op: str, rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Window]:
    def for_each_dim(given: Ints, name: str, least: int) -> list[int]:
        listed = list(given) if isinstance(given, Sequence) else [given]
        if len(listed) not in (1, rank) or not all(isinstance(n, int) and n >= least for n in listed):
            raise GraphError(f"{op}: {name}: expected 1 or {rank} ints of at least {least}, got {given!r}")
        return listed * (rank // len(listed))

    settings = zip(
        for_each_dim(size, "kernel_size", 1),
        for_each_dim(size if stride in (None, (), []) else stride or 0, "stride", 1),
        for_each_dim(padding, "padding", 0),
        for_each_dim(dilation, "dilation", 1),
        strict=True,
    )
    return [Window(dim, *each, ceil_mode) for dim, each in enumerate(settings, -rank)]


def windows_of(
    op: str, rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Window]:
    """Those of a pool, none of which lies wholly in the padding."""
    windows = sliding_windows(op, rank, size, stride, padding, dilation, ceil_mode)
    if any(2 * each.padding > each.size for each in windows):
        raise GraphError(f"{op}: padding: expected at most half of kernel_size {size!r}, got {padding!r}")
    return windows


def _checked(op: str, x: Value, windows: Sequence[Window], most_taps: float = MAX_TAPS) -> Value:
    x = floating(x, f"{op}: x")
    if x.ndim - len(windows) not in (1, 2):
        raise GraphError(f"{op}: x: expected {len(windows) + 1} or {len(windows) + 2} dims, got {x.ndim}")
    if (taps := math.prod(each.size for each in windows)) > most_taps:
        raise GraphError(f"{op}: kernel_size: expected at most {MAX_TAPS} elements, got {taps}")
    for each in windows:
        x = require(x, x.shape[each.dim], ">", 0, f"{op}: the size of dim {each.dim}")
        x = require(x, each.places(x.shape[each.dim]), ">", 0, f"{op}: the windows along dim {each.dim}")
    return x


def padded(x: Value, dim: int, before: Size, after: Size, fill: Operand) -> Value:
    return pad(x, [0, 0] * (-1 - dim) + [before, after], value=fill) if (before, after) != (0, 0) else x


def _taps(x: Value, window: Window, fill: Operand) -> list[Value]:
    dim, count = window.dim, window.places(x.shape[window.dim])
    x = padded(x, dim, window.padding, window.padding + (window.stride - 1) * window.ceil_mode, fill)
    return [
        take_slice(x, x.ndim + dim, n * window.dilation, count, window.stride) for n in range(window.size)
    ]


def _undilated(offset: Value, window: Window) -> Value:
    return offset // window.dilation if window.dilation > 1 else offset


def _starts(window: Window, length: Size) -> Value:
    return counter(window.places(length), window.dim) * window.stride - window.padding


def max_pool(op: str, x: Value, windows: Sequence[Window]) -> tuple[Value, Value]:
    """The maxima, and the number of each one's tap, in row-major order. As in torch, that is the first of
    equals, but the last NaN."""
    x = _checked(op, x, windows)
    top, tap, inner = x, None, 1
    for window in reversed(windows):
        values = _taps(top, window, -math.inf)
        earlier = [full((), 0, torch.int32)] * window.size if tap is None else _taps(tap, window, 0)
        # Padding never wins, not even over -inf.
        first: Operand = 0
        if window.padding:
            first = _undilated(window.dilation - 1 - _starts(window, x.shape[window.dim]), window)
        top, tap = values[0], earlier[0]
        for n in range(1, window.size):
            wins = (values[n] > top) | isnan(values[n])
            if window.padding > (n - 1) * window.dilation:
                wins = wins | (first == n)
            top = differentiated_as(maximum(top, values[n]), where(wins, values[n], top))
            tap = where(wins, earlier[n] + n * inner, tap)
        tap, inner = primitives.expand(tap, top.shape), inner * window.size
    assert tap is not None
    return top, tap.to(torch.uint8)


def max_pool_backward(dy: Value, taps: Value, shape: Shape, windows: Sequence[Window]) -> Value:
    def term(shifted: Callable[[Value], Value], numbers: list[Value]) -> Value:
        number = reduce(
            lambda outer, n: outer * windows[n].size + numbers[n], range(1, len(windows)), numbers[0]
        )
        return where(shifted(taps).to(torch.int32) == number, shifted(widen(dy)), 0)

    return convert(_gathered(term, shape, windows), dy.dtype)


def _tiles(windows: Sequence[Window]) -> bool:
    return all(each == Window(each.dim, each.size, each.size) for each in windows)


def is_few_taps(windows: Sequence[Window]) -> bool:
    """For an average's gradient, which takes one tap if the windows tile their input."""
    return _tiles(windows) or math.prod(each.size for each in windows) <= MAX_TAPS


def _divisor(windows: Sequence[Window], shape: Shape, with_padding: bool, override: int | None) -> Operand:
    def elements(window: Window) -> Operand:
        if not window.ceil_mode and (with_padding or not window.padding):
            return window.size
        length, starts, margin = (
            shape[window.dim],
            _starts(window, shape[window.dim]),
            window.padding * with_padding,
        )
        return clamp(starts + window.size, None, length + margin) - clamp(starts, -margin)

    if override == 0:
        raise GraphError("divisor_override: expected a number other than 0")
    return override or reduce(operator.mul, map(elements, windows))


def avg_pool(op: str, x: Value, windows: Sequence[Window], with_padding: bool, override: int | None) -> Value:
    x = _checked(op, x, windows, math.inf if _tiles(windows) else MAX_TAPS)
    return convert(
        window_sums(widen(x), windows) / _divisor(windows, x.shape, with_padding, override), x.dtype
    )


def window_sums(x: Value, windows: Sequence[Window]) -> Value:
    if not _tiles(windows) or math.prod(each.size for each in windows) <= MAX_SUMMED_TAPS:
        return reduce(lambda total, window: reduce(add, _taps(total, window, 0)), reversed(windows), x)
    for each in windows:
        x = take_slice(x, x.ndim + each.dim, 0, each.places(x.shape[each.dim]) * each.size, 1)
    pairs = [size for each in windows for size in (x.shape[each.dim] // each.size, each.size)]
    x = primitives.reshape(x, (*x.shape[: -len(windows)], *pairs))
    inside = [x.ndim + 2 * each.dim + 1 for each in windows]
    return drop_dims(reduce_dims("sum", x, inside), inside)


def avg_pool_backward(
    dy: Value, shape: Shape, windows: Sequence[Window], with_padding: bool, override: int | None
) -> Value:
    if not is_few_taps(windows):
        raise GraphError(f"a window has more than {MAX_TAPS} elements")
    divisor = _divisor(windows, shape, with_padding, override)
    early, late = (divisor, 1) if isinstance(divisor, Value) else (1, divisor)
    share = widen(dy) / early
    return convert(_gathered(lambda shifted, _: shifted(share), shape, windows) / late, dy.dtype)


def _shifts(window: Window) -> Iterator[tuple[int, Value, Value | None]]:
    """Each with the tap that a phase is of that window, and where it is one at all, unless everywhere."""
    phase = counter(window.stride, 2 * window.dim + 1)
    for shift in range(
        -((window.span - 1 - window.padding) // window.stride), window.stride + window.padding
    ):
        start = shift * window.stride - window.padding
        covered = [r for r in range(window.stride) if r - start in range(0, window.span, window.dilation)]
        offset, is_tap = phase - start, None
        if len(covered) < window.stride:
            is_tap = reduce(logical_or, (phase == each for each in covered)) if covered else None
        if covered:
            yield shift, _undilated(offset, window), is_tap


def _gathered(
    term: Callable[[Callable[[Value], Value], list[Value]], Value], shape: Shape, windows: Sequence[Window]
) -> Value:
    """The sum of a term for each window that holds an input element. A term gets a function that brings a
    result's elements into place, and the element's tap along each dim."""
    rank = len(windows)
    counts = [-(-shape[each.dim] // each.stride) for each in windows]
    terms = []
    for choice in itertools.product(*map(_shifts, windows)):

        def shifted(x: Value, choice: Sequence[tuple[int, Value, Value | None]] = choice) -> Value:
            for window, count, (shift, _, _) in zip(windows, counts, choice, strict=True):
                x = padded(
                    x,
                    window.dim,
                    max(0, -shift),
                    sizes.call("max", count + shift - x.shape[window.dim], 0),
                    0,
                )
                x = take_slice(x, x.ndim + window.dim, max(0, shift), count, 1)
            return primitives.reshape(
                x, (*x.shape[:-rank], *(size for count in counts for size in (count, 1)))
            )

        value = term(shifted, [tap for _, tap, _ in choice])
        conditions = [is_tap for _, _, is_tap in choice if is_tap is not None]
        terms.append(where(reduce(logical_and, conditions), value, 0) if conditions else value)
    total = merge_phases(reduce(add, terms), counts, [each.stride for each in windows])
    for each in windows:
        total = take_slice(total, total.ndim + each.dim, 0, shape[each.dim], 1)
    return total


def merge_phases(x: Value, counts: Sequence[Size], strides: Sequence[int]) -> Value:
    """Its last dims come in pairs: of a count, and of the phases within a stride, which may be broadcast."""
    leading, pairs = x.shape[: -2 * len(counts)], list(zip(counts, strides, strict=True))
    x = primitives.expand(x, (*leading, *(size for pair in pairs for size in pair)))
    return primitives.reshape(x, (*leading, *(count * stride for count, stride in pairs)))


def _max_pool_op(rank: int) -> Callable[..., Value]:
    def op(
        x: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
    ) -> Value:
        return max_pool(name, x, windows_of(name, rank, kernel_size, stride, padding, dilation, ceil_mode))[0]

    name = op.__name__ = op.__qualname__ = f"max_pool{rank}d"
    op.__doc__ = f"As `torch.nn.functional.{name}`."
    return op


def _avg_pool_op(rank: int) -> Callable[..., Value]:
    def op(
        x: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        windows = windows_of(name, rank, kernel_size, stride, padding, 1, ceil_mode)
        return avg_pool(name, x, windows, count_include_pad, divisor_override)

    name = op.__name__ = op.__qualname__ = f"avg_pool{rank}d"
    op.__doc__ = f"As `torch.nn.functional.{name}`."
    return op


max_pool1d, max_pool2d, max_pool3d = map(_max_pool_op, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool_op, (1, 2, 3))
