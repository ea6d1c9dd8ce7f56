"""Elementwise ops. A row has our op, and the rule that takes the operands' common type to the op's own."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir import dtypes
from minifuser.ir.primitives import convert
from minifuser.ir.value import Value
from minifuser.nvfuser.arguments import Operand, Scalar, Type
from minifuser.nvfuser.datatypes import common_type, rounded, typed_like
from minifuser.nvfuser.leaves import in_torch, marked, on_host, stored

Rule: TypeAlias = Callable[[torch.dtype], torch.dtype | None]  # None, for a type that the op does not take
Row: TypeAlias = tuple[Callable[..., Value], Rule]


def kept(dtype: torch.dtype) -> torch.dtype:
    return dtype


def widened(dtype: torch.dtype) -> torch.dtype:
    return dtypes.compute_dtype(dtype)


def floating(dtype: torch.dtype) -> torch.dtype:
    return widened(dtype) if dtype.is_floating_point else torch.float32


def kept_floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def integer(dtype: torch.dtype) -> torch.dtype | None:
    return dtype if dtypes.kind(dtype) == "i" else None


def full_precision(dtype: torch.dtype) -> torch.dtype | None:
    return dtype if dtype in (torch.float32, torch.float64) else None


def _apply(name: str, function: Callable[..., Value], rule: Rule, *operands: Value) -> Value:
    common = dtypes.check_dtype(common_type(*operands))
    if (dtype := rule(common)) is None:
        raise GraphError(f"{name} does not take {common}")
    result = function(*(convert(x, widened(dtype)) for x in operands))
    return typed_like(result if dtype == widened(dtype) else rounded(result, dtype), *operands)


def _erfcinv(x: Value) -> Value:
    """`1 - x` loses the digits of a tail. There, Newton's method on log(erfc) refines the asymptote."""
    tail = ops.minimum(x, 2 - x)
    depth = -ops.log(tail)
    root = ops.sqrt(depth - 0.5 * ops.log(math.pi * depth))
    for _ in range(3):
        reached = ops.log(ops.erfc(root))
        step = (reached + depth) * ops.exp(root * root + reached) * (math.sqrt(math.pi) / 2)
        root = ops.where(ops.isfinite(step), root + step, root)
    return ops.where((tail > 0) & (tail < 0.125), ops.copysign(root, 1 - x), ops.erfinv(1 - x))


def _nextafter(x: Value, target: Value) -> Value:
    bits = x.view(dtypes.bits_dtype(x.dtype))
    moved = ops.where((target > x) == (x > 0), bits + 1, bits - 1).view(x.dtype)
    limits = torch.finfo(x.dtype)
    moved = ops.where(x == 0, ops.copysign(limits.tiny * limits.eps, target), moved)
    return ops.where(ops.isnan(x) | ops.isnan(target), math.nan, ops.where(x == target, target, moved))


def _logical_right_shift(x: Value, count: Value) -> Value:
    """After one step with the sign cleared, an arithmetic shift brings in zeros."""
    return ops.where(count == 0, x, ((x >> 1) & torch.iinfo(x.dtype).max) >> (count - 1))


def _div(x: Value, other: Value) -> Value:
    return ops.div(x, other, rounding_mode=None if x.dtype.is_floating_point else "trunc")


def _lerp(x: Value, end: Value, weight: Value) -> Value:
    return ops.lerp(x, end, weight) if x.dtype.is_floating_point else x + weight * (end - x)


def _rows(rule: Rule, names: str) -> dict[str, Row]:
    return {name: (getattr(ops, name), rule) for name in names.split()}


_UNARY: dict[str, Row] = {
    **_rows(kept, "abs bitwise_not ceil floor round sign trunc"),
    **_rows(widened, "neg isfinite isinf isnan isneginf isposinf logical_not signbit"),
    **_rows(floating, "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh sigmoid"),
    **_rows(floating, "erf erfc erfinv exp exp2 expm1 lgamma log log10 log1p log2 reciprocal rsqrt sqrt"),
    "erfcinv": (_erfcinv, floating),
    "frac": (lambda x: x - ops.trunc(x), kept),
    "isreal": (lambda x: ops.full(x.shape, True), widened),
    "real": (lambda x: x, kept),
    "relu": (lambda x: convert(ops.relu(x), x.dtype), kept),
    "silu": (ops.silu, kept_floating),
}
_BINARY: dict[str, Row] = {
    **_rows(widened, "add sub mul pow fmod remainder maximum minimum eq ne lt le gt ge"),
    **_rows(widened, "bitwise_and bitwise_or bitwise_xor logical_and logical_or"),
    **_rows(integer, "bitwise_left_shift bitwise_right_shift"),
    "atan2": (ops.atan2, floating),
    "div": (_div, widened),
    "logical_right_shift": (_logical_right_shift, integer),
    "mod": (ops.fmod, widened),
    "nextafter": (_nextafter, full_precision),
    "truediv": (ops.div, floating),
}


def _unary(name: str) -> Callable[[Value], Value]:
    def op(arg0: Operand) -> Value:
        return _apply(name, *_UNARY[name], arg0)

    return op


def _binary(name: str) -> Callable[[Value, Value], Value]:
    def op(arg0: Operand, arg1: Operand) -> Value:
        return _apply(name, *_BINARY[name], arg0, arg1)

    return op


def gcd(arg0: Operand, arg1: Operand) -> Value:
    """Its loop has no fixed length, so it is no op of a kernel."""
    if (dtype := integer(common_type(arg0, arg1))) is None:
        raise GraphError(f"gcd does not take {common_type(arg0, arg1)}")
    if arg0.is_number and arg1.is_number:
        return on_host(math.gcd, [arg0, arg1], dtype)
    return in_torch(
        torch.gcd, [convert(arg0, dtype), convert(arg1, dtype)], (max(arg0.ndim, arg1.ndim), dtype)
    )[0]


def lerp(arg0: Operand, arg1: Operand, arg2: Operand) -> Value:
    return _apply("lerp", _lerp, widened, arg0, arg1, arg2)


def addcmul(arg0: Operand, arg1: Operand, arg2: Operand, arg3: Scalar) -> Value:
    def function(x: Value, a: Value, b: Value) -> Value:
        return x + a * (b * convert(arg3, b.dtype))

    return _apply("addcmul", function, widened, arg0, arg1, arg2)


def where(arg0: Operand, arg1: Operand, arg2: Operand) -> Value:
    dtype = common_type(arg1, arg2)
    return typed_like(ops.where(arg0, rounded(arg1, dtype), rounded(arg2, dtype)), arg0, arg1, arg2)


def _replaced(x: Value, relation: str, bound: Value, replacement: Value) -> Value:
    """`replacement`, in the type of `x`, where `x` has `relation` to `bound`."""
    is_replaced = _apply(relation, *_BINARY[relation], x, bound)
    return typed_like(ops.where(is_replaced, rounded(replacement, x.dtype), convert(x, x.dtype)), x)


def clamp(arg0: Operand, arg1: Scalar | None, arg2: Scalar | None) -> Value:
    raised = arg0 if arg1 is None else _replaced(arg0, "lt", arg1, arg1)
    return raised if arg2 is None else _replaced(raised, "gt", arg2, arg2)


def threshold(arg0: Operand, arg1: Scalar, arg2: Scalar) -> Value:
    return _replaced(arg0, "le", arg1, arg2)


def cast(arg: Operand, dtype: Type) -> Value:
    return arg if arg.dtype == dtype else typed_like(rounded(arg, dtype), arg)


def set(arg0: Operand) -> Value:
    return arg0 if arg0.is_number else marked(arg0)


def segment_set(arg0: Operand) -> Value:
    return arg0 if arg0.is_number else stored(arg0)


OPS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _UNARY},
    **{name: _binary(name) for name in _BINARY},
    **{op.__name__: op for op in (gcd, lerp, addcmul, where, clamp, threshold, cast, set, segment_set)},
}
