"""Running totals along a dim. Their order of additions is fixed, but it is a tree, not a chain."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from minifuser.ir import primitives
from minifuser.ir.primitives import convert, wrap_dim
from minifuser.ir.value import Value
from minifuser.ops.checks import floating, tensor
from minifuser.ops.creation import full, positions
from minifuser.ops.pointwise import isnan, where
from minifuser.ops.reductions import accumulating


class RunningExtreme(NamedTuple):
    values: Value
    indices: Value


def _scan(function: str, x: Value, dim: int, op: str) -> Value:
    dim = wrap_dim(dim, x.ndim, f"{op}: dim")
    return convert(primitives.scan(accumulating(x), function, dim), x.dtype) if x.ndim else x


def _promoted(x: Value, dtype: torch.dtype | None, op: str) -> Value:
    x = tensor(x, f"{op}: x")
    return x.to(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))


def cumsum(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    return _scan("cumsum", _promoted(x, dtype, "cumsum"), dim, "cumsum")


def cumprod(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    return _scan("cumprod", _promoted(x, dtype, "cumprod"), dim, "cumprod")


def logcumsumexp(x: Value, dim: int) -> Value:
    return _scan("logcumsumexp", floating(x, "logcumsumexp: x"), dim, "logcumsumexp")


def place_of_extreme(x: Value, extremes: Value, dim: int) -> Value:
    place = positions(x.shape[dim], dim, x.ndim)
    return primitives.scan(where((x == extremes) | isnan(x), place, 0), "cummax", dim)


def _running_extreme(function: str) -> Callable[[Value, int], RunningExtreme]:
    def op(x: Value, dim: int) -> RunningExtreme:
        x = tensor(x, f"{function}: x")
        values = _scan(function, x, dim, function)
        if not x.ndim:
            return RunningExtreme(values, full((), 0, torch.int64))
        return RunningExtreme(values, place_of_extreme(x, values, dim % x.ndim))

    op.__name__, op.__qualname__ = function, function
    op.__doc__ = f"As `torch.{function}`: an index is that of the last of equals, or of the last NaN."
    return op


cummax, cummin = map(_running_extreme, ("cummax", "cummin"))
