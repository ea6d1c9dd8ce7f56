"""Windows that are not evenly spaced. Along one dim, each element of a result reads a run of its source, and
computes where that starts. Dims count from the end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import require, take_slice, with_size
from minifuser.ir.sizes import Size
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops.creation import positions
from minifuser.ops.pointwise import add, clamp, maximum, minimum, where
from minifuser.ops.reductions import drop_dims, reduce_dims

MAX_LENGTH = 1 << 30  # places are counted in int32, and a reflection doubles one
MAX_WRITTEN_OUT = 24  # loads of one element; a longer run is a reduction

_PAIRWISE: dict[str, Callable[[Value, Value], Value]] = {"sum": add, "amax": maximum, "amin": minimum}

Tap: TypeAlias = Callable[[Value], Value]  # brings one element of each run into place


def counter(length: Size, dim: int) -> Value:
    """0, 1, ... along `dim`."""
    return positions(length, 0, -dim).to(torch.int32)


def exceeds(size: Size, bound: Size) -> Size:
    """1 or 0. A call's sizes make it a constant."""
    return sizes.call("min", 1, sizes.call("max", 0, size - bound))


def either(flag: Size, x: Value, other: Value) -> Value:
    """`x` if the flag from `exceeds` is set. A kernel has the code of only one."""
    if isinstance(flag, int):
        return x if flag else other
    return where(as_value(flag) > 0, x, other)


def _within(index: Value, length: Size) -> Value:
    return clamp(index, 0, length - 1)


def _gathered(x: Value, dim: int, index: Value) -> Value:
    longest = sizes.call("max", x.shape[dim], index.shape[dim])
    x = require(x, longest, "<=", MAX_LENGTH, f"the size of dim {dim}, to pad, pool or resize along it")
    shape = with_size(x.shape, x.ndim + dim, index.shape[dim])
    return primitives.gather(x, primitives.expand(index, shape), x.ndim + dim)


def picked(x: Value, dim: int, index: Value) -> Value:
    """The elements along `dim` at `index`, which broadcasts over the other dims, or at the nearer end."""
    return _gathered(x, dim, _within(index, x.shape[dim]))


@dataclass(frozen=True)
class Runs:
    dim: int
    first: Value  # of each, in the source
    taps: Size
    loads: Size = 1  # that a tap takes, if the source has taps of its own along other dims

    @staticmethod
    def covering(dim: int, first: Value, taps: Size, length: Size) -> "Runs":
        """Those that would hang over an end of the source are moved inside it."""
        taps = sizes.call("min", taps, length)
        return Runs(dim, _within(first, length - taps + 1), taps)

    def reduce(self, function: str, term: Callable[[Tap, Operand], Value], ndim: int) -> Value:
        """The "sum", "amax" or "amin" of a term for each tap, which gets the tap and its number."""
        if (is_long := exceeds(self.taps * self.loads, MAX_WRITTEN_OUT)) == 1:
            return self._as_reduction(function, term, ndim)
        total = term(self.tap(0), 0)
        for n in range(1, self.taps if isinstance(self.taps, int) else MAX_WRITTEN_OUT):
            total = either(exceeds(self.taps, n), _PAIRWISE[function](total, term(self.tap(n), n)), total)
        return total if is_long == 0 else either(is_long, self._as_reduction(function, term, ndim), total)

    def tap(self, n: int) -> Tap:
        """All taps share one index, and so one check."""

        def tap(x: Value) -> Value:
            start, starts = sizes.call("min", n, self.taps - 1), x.shape[self.dim] - self.taps + 1
            return _gathered(take_slice(x, x.ndim + self.dim, start, starts, 1), self.dim, self.first)

        return tap

    def _as_reduction(self, function: str, term: Callable[[Tap, Operand], Value], ndim: int) -> Value:
        numbers = counter(self.taps, -1 - ndim)

        def taps(x: Value) -> Value:
            index = self.first + numbers
            return picked(primitives.expand(x, (self.taps, *x.shape)), self.dim, index)

        return drop_dims(reduce_dims(function, term(taps, numbers), [0]), [0])
