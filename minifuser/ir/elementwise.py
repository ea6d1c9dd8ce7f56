"""The elementwise primitives, one row each."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch

from minifuser.ir import dtypes


class Rule(Enum):
    """How the operands' dtypes decide the result's."""

    PROMOTE = auto()  # the common type
    FLOAT = auto()  # the common type, or the default float if that is not a float
    COMPARE = auto()  # computed in the common type; the result is bool
    SELECT = auto()  # a bool, then operands of the common type
    BITS = auto()  # between one type and the integer of its size; the row says which it `gives`


@dataclass(frozen=True)
class Elementwise:
    """`cuda` is a C++ expression. In it {0}, {1} and {2} are the operands, {f} is the suffix of libm's
    float functions, and any helper of codegen/templates/math.cuh may be called."""

    arity: int
    rule: Rule
    cuda: str
    reference: Callable[..., torch.Tensor]
    kinds: str = "bif"  # the common types that it takes, as in `dtypes.kind`
    costly: bool = False  # worth a register, rather than computing it again after a reduction
    selects: bool = False  # the result is one of its operands
    gives: torch.dtype | None = None  # the result's type, if that is not the operands'
    coarse: bool = False  # a half tensor gets the cheaper `coarse_<name>` of math.cuh instead


def _libm(
    name: str, reference: Callable[..., torch.Tensor], arity: int = 1, coarse: bool = False
) -> Elementwise:
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    return Elementwise(arity, Rule.FLOAT, f"{name}{{f}}({operands})", reference, costly=True, coarse=coarse)


def _infix(
    symbol: str, rule: Rule, reference: Callable[..., torch.Tensor], kinds: str = "bif"
) -> Elementwise:
    return Elementwise(2, rule, f"{{0}} {symbol} {{1}}", reference, kinds)


def _helper(
    name: str, arity: int, reference: Callable[..., torch.Tensor], kinds: str = "if", costly: bool = False
) -> Elementwise:
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    return Elementwise(arity, Rule.PROMOTE, f"{name}({operands})", reference, kinds, costly)


ELEMENTWISE: dict[str, Elementwise] = {
    "add": _helper("plus", 2, torch.add, "bif"),
    "sub": _helper("minus", 2, torch.sub),
    "mul": _helper("times", 2, torch.mul, "bif"),
    "fma": Elementwise(3, Rule.FLOAT, "fma{f}({0}, {1}, {2})", lambda a, b, c: a * b + c),
    "neg": _helper("negate", 1, torch.neg),
    "abs": _helper("magnitude", 1, torch.abs),
    "div": Elementwise(2, Rule.FLOAT, "{0} / {1}", torch.div, costly=True, coarse=True),
    "reciprocal": Elementwise(1, Rule.FLOAT, "1 / {0}", torch.reciprocal, costly=True),
    "floor_divide": _helper("floor_divide", 2, torch.floor_divide, costly=True),
    "trunc_divide": _helper(
        "trunc_divide", 2, lambda a, b: torch.div(a, b, rounding_mode="trunc"), costly=True
    ),
    "remainder": _helper("floor_remainder", 2, torch.remainder, costly=True),
    "fmod": _helper("trunc_remainder", 2, torch.fmod, costly=True),
    "pow": _helper("power", 2, torch.pow, costly=True),
    "maximum": Elementwise(2, Rule.PROMOTE, "maximum({0}, {1})", torch.maximum, selects=True),
    "minimum": Elementwise(2, Rule.PROMOTE, "minimum({0}, {1})", torch.minimum, selects=True),
    "eq": _infix("==", Rule.COMPARE, torch.eq),
    "ne": _infix("!=", Rule.COMPARE, torch.ne),
    "lt": _infix("<", Rule.COMPARE, torch.lt),
    "le": _infix("<=", Rule.COMPARE, torch.le),
    "gt": _infix(">", Rule.COMPARE, torch.gt),
    "ge": _infix(">=", Rule.COMPARE, torch.ge),
    "bitwise_and": _infix("&", Rule.PROMOTE, torch.bitwise_and, "bi"),
    "bitwise_or": _infix("|", Rule.PROMOTE, torch.bitwise_or, "bi"),
    "bitwise_xor": _infix("^", Rule.PROMOTE, torch.bitwise_xor, "bi"),
    "bitwise_not": _helper("invert", 1, torch.bitwise_not, "bi"),
    "bitwise_left_shift": _helper("shift_left", 2, torch.bitwise_left_shift, "i"),
    "bitwise_right_shift": _helper("shift_right", 2, torch.bitwise_right_shift, "i"),
    "where": Elementwise(3, Rule.SELECT, "choose({0}, {1}, {2})", torch.where, selects=True),
    "floor": Elementwise(1, Rule.PROMOTE, "floor{f}({0})", torch.floor, "f"),
    "ceil": Elementwise(1, Rule.PROMOTE, "ceil{f}({0})", torch.ceil, "f"),
    "trunc": Elementwise(1, Rule.PROMOTE, "trunc{f}({0})", torch.trunc, "f"),
    "round": Elementwise(1, Rule.PROMOTE, "rint{f}({0})", torch.round, "f"),
    "copysign": Elementwise(2, Rule.FLOAT, "copysign{f}({0}, {1})", torch.copysign),
    "sigmoid": Elementwise(1, Rule.FLOAT, "sigmoid({0})", torch.sigmoid, costly=True, coarse=True),
    "ndtr": Elementwise(1, Rule.FLOAT, "ndtr({0})", torch.special.ndtr, costly=True, coarse=True),
    "sqrt": _libm("sqrt", torch.sqrt),
    "rsqrt": _libm("rsqrt", torch.rsqrt),
    "exp": _libm("exp", torch.exp, coarse=True),
    "exp2": _libm("exp2", torch.exp2),
    "expm1": _libm("expm1", torch.expm1, coarse=True),
    "log": _libm("log", torch.log, coarse=True),
    "log2": _libm("log2", torch.log2),
    "log10": _libm("log10", torch.log10),
    "log1p": _libm("log1p", torch.log1p, coarse=True),
    "sin": _libm("sin", torch.sin),
    "cos": _libm("cos", torch.cos),
    "tan": _libm("tan", torch.tan),
    "asin": _libm("asin", torch.asin),
    "acos": _libm("acos", torch.acos),
    "atan": _libm("atan", torch.atan),
    "atan2": _libm("atan2", torch.atan2, arity=2),
    "sinh": _libm("sinh", torch.sinh),
    "cosh": _libm("cosh", torch.cosh),
    "tanh": _libm("tanh", torch.tanh, coarse=True),
    "asinh": _libm("asinh", torch.asinh),
    "acosh": _libm("acosh", torch.acosh),
    "atanh": _libm("atanh", torch.atanh),
    "erf": _libm("erf", torch.erf, coarse=True),
    "erfc": _libm("erfc", torch.erfc),
    "erfinv": _libm("erfinv", torch.erfinv),
    "lgamma": _libm("lgamma", torch.lgamma),
    "digamma": Elementwise(1, Rule.FLOAT, "digamma({0})", torch.digamma, costly=True),
}


def _bit_casts(dtype: torch.dtype, encode: str, decode: str) -> dict[str, Elementwise]:
    name, bits = dtypes.short_name(dtype), dtypes.bits_dtype(dtype)
    return {
        f"{name}_to_bits": Elementwise(1, Rule.BITS, encode, lambda x: x.to(dtype).view(bits), gives=bits),
        f"{name}_from_bits": Elementwise(1, Rule.BITS, decode, lambda x: x.view(dtype), gives=dtype),
    }


ELEMENTWISE |= _bit_casts(torch.float64, "bit_cast<long long>({0})", "bit_cast<double>({0})")
ELEMENTWISE |= _bit_casts(torch.float32, "bit_cast<int>({0})", "bit_cast<float>({0})")
ELEMENTWISE |= _bit_casts(torch.bool, "{0}", "{0} != 0")
for _dtype in dtypes.NARROW_FLOATS:
    _struct = dtypes.short_name(_dtype)
    ELEMENTWISE |= _bit_casts(_dtype, f"{_struct}::pair({{0}}, 0)", f"bit_cast<{_struct}>({{0}}).value()")
