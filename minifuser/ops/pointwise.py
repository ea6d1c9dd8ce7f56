"""Elementwise ops, with torch's names and type promotion."""

import math
from collections.abc import Callable

import torch

from minifuser.errors import GraphError
from minifuser.ir.dtypes import NARROW_FLOATS
from minifuser.ir.primitives import convert
from minifuser.ir.value import Operand, Value, apply, as_value, result_type
from minifuser.ops.checks import check_choice, floating, promoted, scalar, tensor, widen
from minifuser.ops.twins import differentiated_as

_DIVISIONS = {None: "div", "trunc": "trunc_divide", "floor": "floor_divide"}


def _unary(function: str) -> Callable[[Operand], Value]:
    def op(x: Operand) -> Value:
        return apply(function, x)

    op.__name__, op.__qualname__, op.__doc__ = function, function, f"As `torch.{function}`."
    return op


def _binary(function: str) -> Callable[[Operand, Operand], Value]:
    def op(x: Operand, other: Operand) -> Value:
        return apply(function, x, other)

    op.__name__, op.__qualname__, op.__doc__ = function, function, f"As `torch.{function}`."
    return op


neg, abs, reciprocal = map(_unary, ("neg", "abs", "reciprocal"))
sqrt, rsqrt, exp, exp2, expm1 = map(_unary, ("sqrt", "rsqrt", "exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_unary, ("log", "log2", "log10", "log1p"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, erfc, sigmoid, bitwise_not = map(_unary, ("erf", "erfc", "sigmoid", "bitwise_not"))
erfinv, lgamma, digamma = map(_unary, ("erfinv", "lgamma", "digamma"))
mul, pow, floor_divide, remainder, fmod = map(_binary, ("mul", "pow", "floor_divide", "remainder", "fmod"))
maximum, minimum, copysign, atan2 = map(_binary, ("maximum", "minimum", "copysign", "atan2"))
eq, ne, lt, le, gt, ge = map(_binary, ("eq", "ne", "lt", "le", "gt", "ge"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
bitwise_left_shift, bitwise_right_shift = map(_binary, ("bitwise_left_shift", "bitwise_right_shift"))


def fma(x: Operand, factor: Operand, addend: Operand) -> Value:
    """`x * factor + addend` in floats, with one rounding. The compiler never contracts on its own."""
    return apply("fma", x, factor, addend)


def _factor(factor: Operand, dtype: torch.dtype, name: str) -> Value:
    """The `alpha` or `value` of an op, which takes no part in promotion."""
    if as_value(factor, name).dtype.is_floating_point and not dtype.is_floating_point:
        raise GraphError(f"{name}: expected an integer for {dtype} operands, got {factor!r}")
    return scalar(factor, name, dtype)


def _add_scaled(function: str, x: Operand, other: Operand, alpha: Operand) -> Value:
    if isinstance(alpha, int) and alpha == 1:
        return apply(function, x, other)
    dtype, (x, other) = promoted(function, x=x, other=other)
    return convert(apply(function, x, other * _factor(alpha, x.dtype, f"{function}: alpha")), dtype)


def add(x: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    """`x + alpha * other`."""
    return _add_scaled("add", x, other, alpha)


def sub(x: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    """`x - alpha * other`."""
    return _add_scaled("sub", x, other, alpha)


def div(x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    check_choice(rounding_mode, list(_DIVISIONS), "div: rounding_mode")
    return apply(_DIVISIONS[rounding_mode], x, other)


def addcmul(x: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Value:
    """`x + value * tensor1 * tensor2`."""
    dtype, (x, tensor1, tensor2) = promoted("addcmul", x=x, tensor1=tensor1, tensor2=tensor2)
    scaled = tensor1 * _factor(value, x.dtype, "addcmul: value")
    return convert(fma(scaled, tensor2, x) if dtype.is_floating_point else x + scaled * tensor2, dtype)


def addcdiv(x: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Value:
    """`x + value * tensor1 / tensor2`."""
    dtype, (x, tensor1, tensor2) = promoted("addcdiv", x=x, tensor1=tensor1, tensor2=tensor2)
    x = floating(x, "addcdiv: the operands")
    return convert(x + _factor(value, x.dtype, "addcdiv: value") * tensor1 / tensor2, dtype)


def lerp(x: Operand, end: Operand, weight: Operand) -> Value:
    """`x + weight * (end - x)`, measured from the nearer end so that both ends are exact."""
    dtype, (x, end, weight) = promoted("lerp", x=x, end=end, weight=weight)
    near_start = abs(floating(weight, "lerp: the operands")) < 0.5
    return convert(fma(where(near_start, weight, weight - 1), end - x, where(near_start, x, end)), dtype)


def square(x: Operand) -> Value:
    return pow(x, 2)


def sign(x: Value) -> Value:
    """-1, 0 or 1. As in torch, the sign of NaN is 0."""
    x = tensor(x, "sign: x")
    if x.dtype == torch.bool:
        return x
    return differentiated_as(convert(widen(x) > 0, x.dtype) - convert(widen(x) < 0, x.dtype), trunc(x))


def where(condition: Operand, x: Operand, other: Operand) -> Value:
    return apply("where", condition, x, other)


def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    """`value` where `mask` holds. The dtype stays that of `x`."""
    x = tensor(x, "masked_fill: x")
    value = as_value(value, "masked_fill: value").to(x.dtype)
    return where(mask, scalar(value, "masked_fill: value", x.dtype), x)


def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    if not bounds:
        raise GraphError("clamp: expected at least one of min and max, got neither")
    values = [as_value(operand, f"clamp: {name}") for name, operand in {"x": x, **bounds}.items()]
    dtype = result_type(*values)
    x, *limits = (widen(value.to(dtype)) for value in values)
    low, high = None if min is None else limits[0], None if max is None else limits[-1]
    result = x if low is None else maximum(x, low)
    result = result if high is None else minimum(result, high)
    if dtype.is_floating_point:
        result = differentiated_as(result, _clamp_by_cases(x, low, high))
    return convert(result, dtype)


def _clamp_by_cases(x: Value, low: Value | None, high: Value | None) -> Value:
    """As in torch, a value on a bound keeps all of the gradient, and a NaN gets none."""
    if low is not None and high is not None:
        outside = where((x > high) | (high < low), high, where((x < low) & (low < high), low, 0))
        return where((x >= low) & (x <= high), x, outside)
    if low is not None:
        return where(x >= low, x, where(x < low, low, 0))
    assert high is not None
    return where(x <= high, x, where(x > high, high, 0))


def _to_integer(function: str, x: Operand) -> Value:
    x = as_value(x, f"{function}: x")
    return apply(function, x) if x.dtype.is_floating_point or x.dtype == torch.bool else x


def floor(x: Operand) -> Value:
    return _to_integer("floor", x)


def ceil(x: Operand) -> Value:
    return _to_integer("ceil", x)


def trunc(x: Operand) -> Value:
    return _to_integer("trunc", x)


def round(x: Operand, *, decimals: int = 0) -> Value:
    """To the nearest multiple of `10**-decimals`; ties go to the even one."""
    if not decimals:
        return _to_integer("round", x)
    x = floating(x, "round: x")
    if decimals < 0:
        return convert(round(widen(x) / 10.0**-decimals) * 10.0**-decimals, x.dtype)
    return convert(round(widen(x) * 10.0**decimals) / 10.0**decimals, x.dtype)


def frac(x: Value) -> Value:
    x = floating(x, "frac: x")
    return x - trunc(x)


def _truth(x: Operand, op: str) -> Value:
    return convert(as_value(x, f"an operand of {op}"), torch.bool)


def logical_not(x: Operand) -> Value:
    return ~_truth(x, "logical_not")


def logical_and(x: Operand, other: Operand) -> Value:
    return _truth(x, "logical_and") & _truth(other, "logical_and")


def logical_or(x: Operand, other: Operand) -> Value:
    return _truth(x, "logical_or") | _truth(other, "logical_or")


def logical_xor(x: Operand, other: Operand) -> Value:
    return _truth(x, "logical_xor") ^ _truth(other, "logical_xor")


def _as_float(x: Operand, op: str) -> Value:
    """A type that can hold an infinity to compare with, which e4m3 and the integers cannot."""
    x = as_value(x, f"{op}: x")
    return convert(x, torch.float64 if x.dtype == torch.float64 else torch.float32)


def isnan(x: Operand) -> Value:
    x = as_value(x, "isnan: x")
    x = widen(x) if x.dtype in NARROW_FLOATS else x
    return x != x


def isinf(x: Operand) -> Value:
    return abs(_as_float(x, "isinf")) == math.inf


def isposinf(x: Operand) -> Value:
    return _as_float(x, "isposinf") == math.inf


def isneginf(x: Operand) -> Value:
    return _as_float(x, "isneginf") == -math.inf


def isfinite(x: Operand) -> Value:
    return abs(_as_float(x, "isfinite")) < math.inf


def signbit(x: Operand) -> Value:
    return copysign(1.0, _as_float(x, "signbit")) < 0


def nan_to_num(
    x: Value, nan: Operand | None = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Value:
    """By default the infinities become the largest finite values of the dtype."""
    x = tensor(x, "nan_to_num: x")
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    result = masked_fill(x, isnan(x), 0.0 if nan is None else nan)
    result = masked_fill(result, isposinf(x), limits.max if posinf is None else posinf)
    return masked_fill(result, isneginf(x), limits.min if neginf is None else neginf)
