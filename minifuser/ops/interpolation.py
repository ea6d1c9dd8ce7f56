"""Resizes to any size, one dim at a time. They find their sources as torch's CUDA kernels do, in floats."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import SizeLike, as_size, convert, require
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops import resizes
from minifuser.ops.adaptive_pools import adaptive_avg_pool
from minifuser.ops.checks import check_choice, floating, tensor, widen
from minifuser.ops.pointwise import abs, ceil, clamp, fma, minimum, where
from minifuser.ops.runs import Runs, Tap, counter, either, exceeds, picked

NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in its element a result samples
LINEAR = {"linear": 1, "bilinear": 2, "trilinear": 3}
_UNIT = 1 << 24  # a factor is rounded up to a multiple of its reciprocal
_ROUNDING = 2**-21  # bounds the relative error of a place that was computed in fp32


class Resize(NamedTuple):
    """Along one dim, which counts from the end."""

    dim: int
    length: Size
    resized: Size
    factor: float | None  # if it was given, it decides where results sample, and else the sizes do
    align_corners: bool = False

    @property
    def whole_factor(self) -> int | None:
        factor, ratio = self.factor, sizes.divide_exactly(self.resized, self.length)
        if isinstance(self.resized * self.length, int) and factor not in (None, ratio):
            return None
        found = factor or ratio
        is_small = isinstance(found, int | float) and found in range(1, resizes.MAX_FACTOR + 1)
        return int(found) if is_small and isinstance(found, int | float) and not self.align_corners else None

    @property
    def spans(self) -> tuple[Size, Size]:
        """Of the source and of the result, that correspond."""
        return self.length - self.align_corners, self.resized - self.align_corners

    def step(self, dtype: torch.dtype) -> Value:
        """From one result's place in the source to the next's."""
        source, result = self.spans
        return primitives.cast(as_value(1 / self.factor) if self.factor else _ratio(source, result), dtype)

    def growth(self) -> Value:
        source, result = self.spans
        return as_value(self.factor) if self.factor else _ratio(result, source)

    def results_in(self, elements: int, slack: Size = 0) -> Size:
        """At most, for a stretch of the source. `slack` widens that by so many units of the result."""
        source, result = self.spans
        if self.factor:
            source, result = _UNIT, math.ceil(self.factor * _UNIT)
        source = sizes.call("max", source, 1)
        return sizes.call("max", 1, -(-(elements * result * _UNIT + slack * source) // (source * _UNIT)))


def _ratio(a: Size, b: Size) -> Value:
    """In fp64, from where it rounds to the quotient in fp32. With nothing to divide by, it is not used."""
    return as_value(a) / as_value(sizes.call("max", b, 1))


def resizes_of(
    x: Value, lengths: Shape, resized: Shape, factors: Sequence[float | None], align_corners: bool
) -> tuple[Value, list[Resize]]:
    found = []
    for n, (length, size) in enumerate(zip(lengths, resized, strict=True)):
        factor = None if align_corners or n >= len(factors) else factors[n] or None
        x = require(x, sizes.call("min", length, size), ">", 0, f"interpolate: each size of dim {n + 2}")
        if factor:
            most = length * math.ceil(factor * _UNIT + 0.5) // _UNIT
            x = require(x, size, "<=", most, f"interpolate: the size of dim {n + 2}, for its scale factor")
        found.append(Resize(n - len(lengths), length, size, factor, align_corners))
    return x, found


def _whole_factors(found: Sequence[Resize]) -> list[int] | None:
    factors = [factor for each in found if (factor := each.whole_factor)]
    return factors if len(factors) == len(found) else None


def _changed(found: Sequence[Resize]) -> list[Resize]:
    return [each for each in found if each.length != each.resized or each.factor not in (None, 1)]


def _differs(found: Sequence[Resize]) -> Size:
    """Where sizes stay as they are, torch may copy, whatever the factor."""
    growth = (each.resized - each.length for each in found)
    return exceeds(sizes.total(sizes.call("max", each, -each) for each in growth), 0)


def _nearest_source(resize: Resize, place: Value, offset: float, is_planar: bool) -> Value:
    middle = primitives.cast(place, torch.float32)
    scaled = (middle + offset if offset else middle) * resize.step(torch.float32)
    source = primitives.cast(scaled, torch.float32).to(torch.int32)
    return either(_differs([resize]), source, place) if is_planar and resize.factor else source


def nearest(x: Value, found: Sequence[Resize], offset: float) -> Value:
    if factors := _whole_factors(found):
        return resizes.nearest(x, factors)
    for each in _changed(found):
        x = picked(
            x, each.dim, _nearest_source(each, counter(each.resized, each.dim), offset, len(found) == 2)
        )
    return x


def nearest_backward(dy: Value, found: Sequence[Resize], offset: float) -> Value:
    if factors := _whole_factors(found):
        return resizes.nearest_backward(dy, factors)
    total = widen(floating(dy, "dy"))
    for each in _changed(found):
        total = _sums_of_copies(total, each, offset, len(found) == 2)
    return convert(total, dy.dtype)


def _sums_of_copies(dy: Value, resize: Resize, offset: float, is_planar: bool) -> Value:
    """A run has room for every way in which the copies' places can round."""
    own = counter(resize.length, resize.dim)
    earliest = own.to(torch.float32) * (resize.growth() * (1 - _ROUNDING)).to(torch.float32) - offset
    first = ceil(earliest).to(torch.int32)
    if is_planar and resize.factor:
        first = either(_differs([resize]), first, own)
    taps = resize.results_in(1, resize.resized * int(4 * _ROUNDING * _UNIT))
    runs = Runs.covering(resize.dim, first, taps, resize.resized)

    def term(tap: Tap, n: Operand) -> Value:
        source = _nearest_source(resize, runs.first + n, offset, is_planar)
        return where(minimum(source, resize.length - 1) == own, tap(dy), 0)

    return runs.reduce("sum", term, dy.ndim)


def _linear_source(resize: Resize, place: Value) -> Value:
    step = resize.step(place.dtype)
    return place * step if resize.align_corners else clamp(fma(place + 0.5, step, -0.5), 0)


def _unless_copied(result: Value, x: Value, found: Sequence[Resize]) -> Value:
    if not any(each.factor for each in found) or (differs := _differs(found)) == 1:
        return result
    copy = x
    for each in found:  # it has the result's shape in either case
        copy = picked(copy, each.dim, counter(result.shape[each.dim], each.dim))
    return either(differs, result, copy)


def linear(x: Value, found: Sequence[Resize]) -> Value:
    x = floating(x, "interpolate: x")
    blend = widen(x)
    for each in reversed(_changed(found)):
        source = _linear_source(each, counter(each.resized, each.dim).to(blend.dtype))
        below = source.to(torch.int32)
        weight = source - below.to(blend.dtype)
        runs = Runs.covering(each.dim, below, 2, each.length)
        lower, upper = runs.tap(0)(blend), runs.tap(1)(blend)
        blend = fma(upper, weight, where(below > runs.first, upper, lower) * (1 - weight))
    return _unless_copied(convert(blend, x.dtype), x, found)


def linear_backward(dy: Value, found: Sequence[Resize]) -> Value:
    if len(found) < 3 and (factors := _whole_factors(found)):  # in three dims one kernel would have 64 taps
        return resizes.linear_backward(dy, factors)
    total = widen(dy)
    for each in _changed(found):
        total = _weighted_sums(total, each)
    return _unless_copied(convert(total, dy.dtype), dy, found)


def _weighted_sums(dy: Value, resize: Resize) -> Value:
    """Over the results that sample within one element. Where rounding decides that, the weight is no larger
    than the error of the others."""
    own, middle = counter(resize.length, resize.dim).to(dy.dtype), 0.5 * (not resize.align_corners)
    first = ceil(fma(own + (middle - 1), resize.growth().to(dy.dtype), -middle)).to(torch.int32)
    runs = Runs.covering(resize.dim, first, resize.results_in(2), resize.resized)
    start = runs.first.to(dy.dtype)

    def term(tap: Tap, n: Operand) -> Value:
        weight = 1 - abs(minimum(_linear_source(resize, start + n), resize.length - 1) - own)
        return where(weight > 0, tap(dy) * weight, 0)

    return runs.reduce("sum", term, dy.ndim)


def _scaled(length: Size, factor: float) -> Size:
    """`int(length * factor)`, where the product rounds to 53 bits as in Python."""
    if isinstance(length, int):
        return int(length * factor)
    top, bottom = Fraction(factor).as_integer_ratio()
    if top < _UNIT:
        return length * top // bottom
    above = length * top // bottom + 1
    binade = 1 + sizes.total(exceeds(above, 1 << bit) * (1 << bit) for bit in range(31))
    return (length * top * 2**54 + binade * bottom) // (bottom * 2**54)


def interpolate(
    x: Value,
    size: SizeLike | Sequence[SizeLike] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Value:
    """As `torch.nn.functional.interpolate`."""
    x = tensor(x, "interpolate: x")
    check_choice(mode, [*NEAREST, *LINEAR, "area"], "interpolate: mode")
    lengths, given = x.shape[2:], scale_factor if size is None else size
    if len(lengths) not in (ranks := [LINEAR[mode]] if mode in LINEAR else [1, 2, 3]):
        expected = " or ".join(str(rank + 2) for rank in ranks)
        raise GraphError(f"interpolate: x: expected {expected} dims for mode {mode!r}, got {x.ndim}")
    if align_corners is not None and mode not in LINEAR:
        raise GraphError(f"interpolate: align_corners: expected None for mode {mode!r}")
    listed = list(given) if isinstance(given, Sequence) else [given] * len(lengths)
    if (size is None) == (scale_factor is None) or len(listed) != len(lengths):
        raise GraphError(f"interpolate: expected either size or scale_factor, for {len(lengths)} dims")
    factors = [
        float(each)
        for each in listed
        if size is None and isinstance(each, int | float) and 0 < each < math.inf
    ]
    if size is not None:
        resized = tuple(as_size(each, "interpolate: size") for each in listed)
    elif len(factors) == len(lengths):
        resized = tuple(map(_scaled, lengths, factors))
    else:
        raise GraphError(f"interpolate: scale_factor: expected positive numbers, got {scale_factor!r}")
    if mode == "area":
        return adaptive_avg_pool("interpolate", x, resized)
    x, found = resizes_of(x, lengths, resized, () if recompute_scale_factor else factors, bool(align_corners))
    return linear(x, found) if mode in LINEAR else nearest(x, found, NEAREST[mode])
