"""Reductions, scans and orders. Half types are accumulated in fp32, and the result is rounded once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir import dtypes, sizes
from minifuser.ir.primitives import convert, wrap_dim
from minifuser.ir.value import Value
from minifuser.nvfuser.arguments import Flag, Int, Ints, Scalar, Tensor, Type
from minifuser.nvfuser.datatypes import rounded
from minifuser.nvfuser.leaves import constant_of, in_torch
from minifuser.ops.checks import widen
from minifuser.ops.selections import MAX_K, MAX_WIDTH

REDUCTIONS: dict[str, Callable[..., Value]] = {
    "sum": ops.sum,
    "prod": ops.prod,
    "max": ops.amax,
    "min": ops.amin,
}
_SCANS: dict[str, tuple[Callable[[Value, int], Value], Callable[[Value, Value], Value]]] = {
    "cumsum": (ops.cumsum, ops.add),
    "cumprod": (ops.cumprod, ops.mul),
    "cummax": (lambda x, dim: ops.cummax(x, dim).values, ops.maximum),
    "cummin": (lambda x, dim: ops.cummin(x, dim).values, ops.minimum),
}


def _some(dims: Sequence[int], x: Value, name: str) -> Sequence[int]:
    """Our ops would take no dims for all of them."""
    if x.ndim and not dims:
        raise GraphError(f"{name}: dims: expected at least one dim, got none")
    return dims


def _reduction(name: str) -> Callable[..., Value]:
    selects = name in ("max", "min")

    def op(arg: Tensor, dims: Ints | None = None, keepdim: Flag = False, dtype: Type | None = None) -> Value:
        if selects and dtype is not None:
            raise GraphError(f"{name}: dtype: expected DataType.Null, got {dtype}")
        x = arg if dtype is None else rounded(arg, dtype)
        result = REDUCTIONS[name](widen(x), None if dims is None else _some(dims, x, name), keepdim)
        return rounded(result, x.dtype if selects or dtype or x.dtype.is_floating_point else torch.int64)

    return op


def _as_float(x: Value) -> Value:
    return widen(x) if x.dtype.is_floating_point else convert(x, torch.float64)


def var_mean(arg: Tensor, dims: Ints, correction: Int = 1, keepdim: Flag = False) -> tuple[Value, Value]:
    return ops.var_mean(_as_float(arg), _some(dims, arg, "var_mean"), correction=correction, keepdim=keepdim)


def var(arg: Tensor, dims: Ints, correction: Int = 1, keepdim: Flag = False) -> Value:
    return var_mean(arg, _some(dims, arg, "var"), correction, keepdim)[0]


def welford(arg: Tensor, dims: Ints) -> tuple[Value, Value, Value]:
    """The mean, the sum of the squared deviations from it, and the count."""
    variance, mean = var_mean(arg, _some(dims, arg, "welford"), 0)
    count = sizes.product(arg.shape[dim] for dim in dims if arg.ndim)
    dtype = arg.dtype if arg.dtype.is_floating_point else mean.dtype
    return rounded(mean, dtype), rounded(variance * count, dtype), ops.full(mean.shape, count, torch.int64)


def _scan(name: str) -> Callable[..., Value]:
    scan, combine = _SCANS[name]

    def op(arg: Tensor, dim: Int, init: Scalar | None = None) -> Value:
        result = scan(widen(arg), dim)
        return rounded(result if init is None else combine(result, convert(init, result.dtype)), arg.dtype)

    return op


def topk(
    arg: Tensor, k: Scalar, dim: Int = -1, largest: Flag = True, sorted: Flag = False
) -> tuple[Value, Value]:
    """It is fused if the definition alone shows that our op takes it."""
    if dtypes.kind(k.dtype) != "i":
        raise GraphError(f"topk: k: expected an integer, got {k.dtype}")
    dim, count = wrap_dim(dim, arg.ndim, "topk: dim"), constant_of(k) or 0
    width = arg.shape[dim] if arg.ndim else None
    if 0 < count <= MAX_K and isinstance(width, int) and width <= MAX_WIDTH and arg.dtype.itemsize in (2, 4):
        return ops.topk(arg, count, dim, largest)
    values, indices = in_torch(
        lambda x, k: torch.topk(x, k, dim, largest, sorted),
        [arg, k],
        (arg.ndim, arg.dtype),
        (arg.ndim, torch.int64),
    )
    return values, indices


def argsort(arg: Tensor, dim: Int, descending: Flag = False, stable: Flag = False) -> Value:
    dim = wrap_dim(dim, arg.ndim, "argsort: dim")
    return in_torch(
        lambda x: torch.argsort(x, dim=dim, descending=descending, stable=stable),
        [arg],
        (arg.ndim, torch.int64),
    )[0]


OPS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in REDUCTIONS},
    **{name: _scan(name) for name in _SCANS},
    **{op.__name__: op for op in (var, var_mean, welford, topk, argsort)},
}
