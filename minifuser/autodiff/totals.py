"""The reverse rules of reductions and scans. Each takes the result's gradient and the node."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch

from minifuser.autodiff.moves import scattered
from minifuser.ir import primitives
from minifuser.ir.primitives import convert, expand, permute, reshape, scan, take_slice, with_size
from minifuser.ir.table import Table
from minifuser.ir.value import Value
from minifuser.ops.creation import full
from minifuser.ops.pointwise import exp, log, reciprocal, where
from minifuser.ops.reductions import count, reduce_dims
from minifuser.ops.scans import place_of_extreme
from minifuser.ops.views import flip

# A running product's derivatives are exact at rows with any number of zeros up to this order.
EXACT_ORDER = 2

TotalRule: TypeAlias = Callable[[Value, Value], Value | None]


def _backwards(function: str, x: Value, dim: int) -> Value:
    return flip(scan(flip(x, dim), function, dim), dim)


def _again(node: Value) -> Value:
    """An extreme that is not saved. A tracer may compute the operand again with other roundings, and then no
    element would equal the saved one."""
    return Value(node.op, node.operands, node.shape, node.dtype, node.attrs)


def _extreme(g: Value, node: Value) -> Value:
    """Equal extremes share the gradient."""
    is_extreme = convert(node.operands[0] == _again(node), g.dtype)
    return g * reciprocal(reduce_dims("sum", is_extreme, node.attrs["dims"])) * is_extreme


def _product_before(x: Value, dim: int) -> Value:
    shifted = primitives.cat(full(with_size(x.shape, dim, 1), 1, x.dtype), x, dim=dim)
    return scan(take_slice(shifted, dim, 0, x.shape[dim], 1), "cumprod", dim)


def _prod(g: Value, node: Value) -> Value:
    """The product of the others, with no division by what may be a zero."""
    x, dims = node.operands[0], node.attrs["dims"]
    order = (*(dim for dim in range(x.ndim) if dim not in dims), *dims)
    moved, last = permute(x, order), x.ndim - len(dims)
    rows = reshape(moved, (*moved.shape[:last], count(x, dims)))
    others = _product_before(rows, last) * flip(_product_before(flip(rows, last), last), last)
    return g * permute(reshape(others, moved.shape), tuple(map(order.index, range(x.ndim))))


def _cumprod(g: Value, node: Value) -> Value:
    """The first zeros of a row each get the products that leave them out. For a later one those are 0."""
    x, dim = node.operands[0], node.attrs["dim"]
    is_zero = x == 0
    zeros_so_far = scan(convert(is_zero, torch.int32), "cumsum", dim)
    result = where(is_zero, 0, _backwards("cumsum", g * node, dim) / where(is_zero, 1, x))
    for number in range(1, EXACT_ORDER + 1):
        is_left_out = is_zero & (zeros_so_far == number)
        terms = where(zeros_so_far >= number, g * scan(where(is_left_out, 1, x), "cumprod", dim), 0)
        result = where(is_left_out, reduce_dims("sum", terms, [dim]), result)
    return result


def _running_extreme(g: Value, node: Value) -> Value:
    x, dim = node.operands[0], node.attrs["dim"]
    return scattered(g, place_of_extreme(x, _again(node), dim), dim, x.shape)


def _logcumsumexp(g: Value, node: Value) -> Value:
    """Each sign of `g` is summed as logarithms. Both parts get a floor, which cancels."""
    x, dim = node.operands[0], node.attrs["dim"]
    floor = math.sqrt(torch.finfo(g.dtype).tiny)
    positive, negative = (
        exp(x + _backwards("logcumsumexp", log(part + floor) - node, dim))
        for part in (where(g < 0, 0, g), where(g < 0, -g, 0))
    )
    return positive - negative


def _mean(g: Value, node: Value) -> Value:
    x = node.operands[0]
    return expand(g / count(x, node.attrs["dims"]), x.shape)


TOTALS: Table[TotalRule] = Table(
    "TOTALS",
    **dict.fromkeys(("argmax", "argmin"), lambda *_: None),
    **dict.fromkeys(("amax", "amin"), _extreme),
    **dict.fromkeys(("cummax", "cummin"), _running_extreme),
    sum=lambda g, node: expand(g, node.operands[0].shape),
    mean=_mean,
    prod=_prod,
    cumsum=lambda g, node: _backwards("cumsum", g, node.attrs["dim"]),
    cumprod=_cumprod,
    logcumsumexp=_logcumsumexp,
)
