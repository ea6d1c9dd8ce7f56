"""The derivatives of the elementwise primitives, with torch's conventions where there is none."""

import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeAlias

import torch

from minifuser.autodiff.cases import number_of
from minifuser.errors import GraphError
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.primitives import convert
from minifuser.ir.table import Table
from minifuser.ir.value import Value, apply
from minifuser.ops import pointwise as ops
from minifuser.ops.checks import apply_for
from minifuser.ops.pointwise import fma, where

_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)
_LOG_PEAK_DENSITY = -0.5 * math.log(2 * math.pi)


class NoDerivative(GraphError):
    """A gradient is needed that the primitives cannot spell."""


class Point(NamedTuple):
    """Where a derivative is taken. Half values are widened."""

    operands: list[Value]
    out: Value
    dtype: torch.dtype  # of the result, which says how accurate the derivative must be

    @property
    def x(self) -> Value:
        return self.operands[0]

    @property
    def y(self) -> Value:
        return self.operands[1]

    def exp(self, x: Value) -> Value:
        return apply_for(self.dtype, "exp", x)


# From the result's gradient to an operand's, before broadcast dims are summed. None stands for zeros.
Derivative: TypeAlias = Callable[[Value, Point], Value | None]


def _same(g: Value, _: Point) -> Value:
    return g


def _flat(_g: Value, _: Point) -> None:
    return None


def _is_shared(divisor: Value, result: Value) -> bool:
    """Whether many elements divide by each of its own, so that a reciprocal pays."""
    return sum(size != 1 for size in divisor.shape) < sum(size != 1 for size in result.shape)


def _dividend(g: Value, at: Point) -> Value:
    return g * ops.reciprocal(at.y) if _is_shared(at.y, at.out) else g / at.y


def _divisor(g: Value, at: Point) -> Value:
    if not _is_shared(at.y, at.out):
        return -(g * (at.out / at.y))
    inverse = ops.reciprocal(at.y)
    return -(g * (at.x * inverse) * inverse)


def _base(g: Value, at: Point) -> Value | None:
    if not isinstance(exponent := number_of(at.y), int | float):
        return where(at.y == 0, 0, g * (at.y * at.x ** (at.y - 1)))
    return None if exponent == 0 else g if exponent == 1 else g * exponent * at.x ** (exponent - 1)


def _exponent(g: Value, at: Point) -> Value:
    is_flat = (at.x == 0) & (at.y >= 0)
    return g * where(is_flat, 0, at.out * ops.log(where(is_flat, 1, at.x)))


def _winner(position: int, loses: str) -> Derivative:
    """Equal operands share the gradient."""

    def derivative(g: Value, at: Point) -> Value:
        own, other = at.operands[position], at.operands[1 - position]
        return where(apply(loses, own, other), 0, where(own == other, g * 0.5, g))

    return derivative


def _by_squared_radius(g: Value, at: Point) -> Value:
    squared = fma(at.x, at.x, at.y * at.y)
    return where(squared == 0, 0, g / where(squared == 0, 1, squared))


def _sign(x: Value) -> Value:
    return convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


def _with_sign(g: Value, at: Point) -> Value:
    return g * (_sign(at.x) * convert(where(ops.signbit(at.y), -1, 1), g.dtype))


def _trigamma(_g: Value, _: Point) -> NoReturn:
    raise NoDerivative("digamma has no gradient: its derivative, trigamma, is not an op of minifuser")


# A row has an entry for each operand. The rows that give or take no floats are empty.
DERIVATIVES: Table[tuple[Derivative, ...]] = Table(
    "DERIVATIVES",
    **{
        name: ()
        for name, row in ELEMENTWISE.items()
        if row.rule in (Rule.COMPARE, Rule.BITS) or "f" not in row.kinds
    },
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (_flat,)),
    **dict.fromkeys(("floor_divide", "trunc_divide"), (_flat, _flat)),
    add=(_same, _same),
    sub=(_same, lambda g, _: -g),
    mul=(lambda g, at: g * at.y, lambda g, at: g * at.x),
    fma=(lambda g, at: g * at.y, lambda g, at: g * at.x, _same),
    neg=(lambda g, _: -g,),
    abs=(lambda g, at: g * _sign(at.x),),
    div=(_dividend, _divisor),
    reciprocal=(lambda g, at: -(g * at.out * at.out),),
    remainder=(_same, lambda g, at: -(g * (at.x // at.y))),
    fmod=(_same, lambda g, at: -(g * apply("trunc_divide", at.x, at.y))),
    pow=(_base, _exponent),
    maximum=(_winner(0, "lt"), _winner(1, "lt")),
    minimum=(_winner(0, "gt"), _winner(1, "gt")),
    where=(_flat, lambda g, at: where(at.x, g, 0), lambda g, at: where(at.x, 0, g)),
    copysign=(_with_sign, _flat),
    sigmoid=(lambda g, at: g * (1 - at.out) * at.out,),
    ndtr=(lambda g, at: g * at.exp(fma(at.x * at.x, -0.5, _LOG_PEAK_DENSITY)),),
    sqrt=(lambda g, at: g * 0.5 * ops.reciprocal(at.out),),
    rsqrt=(lambda g, at: g * at.out * -0.5 * (at.out * at.out),),
    exp=(lambda g, at: g * at.out,),
    exp2=(lambda g, at: g * math.log(2) * at.out,),
    expm1=(lambda g, at: g * at.exp(at.x),),
    log=(lambda g, at: g / at.x,),
    log2=(lambda g, at: g / (at.x * math.log(2)),),
    log10=(lambda g, at: g / (at.x * math.log(10)),),
    log1p=(lambda g, at: g / (at.x + 1),),
    sin=(lambda g, at: g * ops.cos(at.x),),
    cos=(lambda g, at: -(g * ops.sin(at.x)),),
    tan=(lambda g, at: g * fma(at.out, at.out, 1),),
    asin=(lambda g, at: g * ops.rsqrt(fma(-at.x, at.x, 1)),),
    acos=(lambda g, at: -(g * ops.rsqrt(fma(-at.x, at.x, 1))),),
    atan=(lambda g, at: g / fma(at.x, at.x, 1),),
    atan2=(lambda g, at: _by_squared_radius(g, at) * at.y, lambda g, at: -(_by_squared_radius(g, at) * at.x)),
    sinh=(lambda g, at: g * ops.cosh(at.x),),
    cosh=(lambda g, at: g * ops.sinh(at.x),),
    tanh=(lambda g, at: g * fma(-at.out, at.out, 1),),
    asinh=(lambda g, at: g * ops.rsqrt(fma(at.x, at.x, 1)),),
    acosh=(lambda g, at: g * ops.rsqrt(fma(at.x, at.x, -1)),),
    atanh=(lambda g, at: g / fma(-at.x, at.x, 1),),
    erf=(lambda g, at: g * _TWO_BY_ROOT_PI * at.exp(-(at.x * at.x)),),
    erfc=(lambda g, at: g * -_TWO_BY_ROOT_PI * at.exp(-(at.x * at.x)),),
    erfinv=(lambda g, at: g * (1 / _TWO_BY_ROOT_PI) * ops.exp(at.out * at.out),),
    lgamma=(lambda g, at: g * ops.digamma(at.x),),
    digamma=(_trigamma,),
)
