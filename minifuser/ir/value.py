"""`Value`, the symbolic tensor that users hold, with broadcasting, promotion and Python's operators."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, sizes, views
from minifuser.ir.dtypes import Number
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.graph import Node
from minifuser.ir.sizes import Expr, Shape, Size
from minifuser.ir.subscript import subscript


def _operator(function: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return apply(function, other, self) if reflected else apply(function, self, other)

    return method


class Value(Node):
    """A symbolic tensor or scalar. Its `shape` holds ints and symbolic sizes."""

    is_number = False  # promotes like a Python number, not like a 0-d tensor

    def to(self, dtype: torch.dtype) -> Value:
        """An explicit cast. Unlike the ops around it, it rounds to a half type."""
        if dtypes.check_dtype(dtype) == self.dtype and not self.is_number:
            return self
        return cast(self, dtype=dtype)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits as another type. If its size differs, the last dim shrinks or grows."""
        if isinstance(dtype, int | Expr | list | tuple):
            raise GraphError(f"view: expected a dtype, got {dtype!r}: for a shape, use mf.reshape")
        if dtypes.check_dtype(dtype) == self.dtype:
            return convert(self, dtype)
        return from_bits(_regroup(to_bits(self), dtypes.bits_dtype(dtype)), dtype)

    def __getitem__(self, key: Any) -> Value:
        return subscript(self, key)

    def __bool__(self) -> NoReturn:
        raise GraphError("a symbolic value has no truth value: use mf.where")

    def __iter__(self) -> NoReturn:
        raise GraphError("a symbolic value cannot be iterated: use mf.split or mf.select")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("bitwise_not", self)

    __hash__ = Node.__hash__
    __array_ufunc__ = None  # so that `numpy_scalar * value` comes here
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]


Operand: TypeAlias = Value | Number | Expr


def number(op: str, dtype: torch.dtype, operands: Sequence[Value] = (), /, **attrs: Any) -> Value:
    value = Value(op, operands, (), dtype, attrs)
    value.is_number = True
    return value


def constant(value: Number) -> Value:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise GraphError(f"the constant {value} does not fit int64")
    return number("constant", dtypes.number_dtype(value), value=value)


def size_value(size: Size) -> Value:
    return number("size_value", torch.int64, size=size)


def iota(length: Size) -> Value:
    """0, 1, ... in int64."""
    return Value("iota", (), views.check_shape("iota", [length]), torch.int64, {"length": length})


def as_value(operand: object, name: str = "operand") -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Expr):
        return size_value(operand)
    if isinstance(operand, bool):
        return constant(operand)
    if isinstance(operand, numbers.Integral):
        return constant(int(operand))
    if isinstance(operand, numbers.Real):
        return constant(float(operand))
    advice = "; declare it with makeSymbolicTensor and pass it as an input" * isinstance(
        operand, torch.Tensor
    )
    raise GraphError(f"{name}: expected a symbolic value or a number, got {type(operand).__name__}{advice}")


def cast(x: Value, dtype: torch.dtype) -> Value:
    return Value("cast", (x,), x.shape, dtype, {"dtype": dtype})


def convert(x: Value, dtype: torch.dtype) -> Value:
    """A change of dtype that promotion asks for. To a half type it does not round."""
    if x.dtype == dtype and not x.is_number:
        return x
    return Value("convert", (x,), x.shape, dtype, {"dtype": dtype})


def result_type(*values: Value) -> torch.dtype:
    return dtypes.promote(
        (value.dtype for value in values if value.ndim),
        (value.dtype for value in values if not value.ndim and not value.is_number),
        (value.dtype for value in values if value.is_number),
    )


def broadcast_shapes(name: str, shapes: Sequence[Shape]) -> Shape:
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        column = [shape[dim] for shape in shapes if len(shape) >= -dim]
        if len({size for size in column if isinstance(size, int)} - {1}) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise GraphError(f"{name}: the shapes {listed} do not broadcast")
        result.append(sizes.broadcast(column))
    return tuple(result)


def elementwise(*operands: Value, function: str) -> Value:
    """The primitive. Its operands already have their common type."""
    row = ELEMENTWISE[function]
    dtype = torch.bool if row.rule is Rule.COMPARE else row.gives or operands[-1].dtype
    shape = broadcast_shapes(function, [operand.shape for operand in operands])
    return Value("elementwise", operands, shape, dtype, {"function": function})


def to_bits(x: Value) -> Value:
    """Those of a half value are those of its rounded value."""
    if dtypes.kind(x.dtype) == "i":
        return convert(x, dtypes.bits_dtype(x.dtype))
    return elementwise(x, function=f"{dtypes.short_name(x.dtype)}_to_bits")


def from_bits(bits: Value, dtype: torch.dtype) -> Value:
    if dtypes.kind(dtype) == "i":
        return convert(bits, dtype)
    return elementwise(bits, function=f"{dtypes.short_name(dtype)}_from_bits")


def _regroup(bits: Value, dtype: torch.dtype) -> Value:
    """The bytes of each row, little-endian, as integers of another size."""
    old, new = bits.dtype.itemsize, dtype.itemsize
    if old == new:
        return bits
    if not bits.ndim:
        raise GraphError(f"view: a 0-d tensor cannot go from elements of {old} bytes to elements of {new}")
    *rows, width = bits.shape
    if new < old:
        parts = views.reshape(bits, (*bits.shape, 1)) >> convert(iota(old // new) * (8 * new), bits.dtype)
        return views.reshape(convert(parts, dtype), (*rows, width * (old // new)))
    count = new // old
    bits = views.require(bits, width % count, "==", 0, f"view: the size of the last dim, modulo {count}")
    wide = convert(views.reshape(bits, (*rows, width // count, count)), dtype) & (1 << 8 * old) - 1
    return reduce(operator.or_, (wide[..., n] << 8 * old * n for n in range(count)))


def as_number(x: Value) -> Value:
    """A 0-d value that promotes like a Python number."""
    return number("as_number", x.dtype, (x,))


def apply(function: str, *arguments: Operand) -> Value:
    """A row of `ELEMENTWISE`, with torch's promotion. Arithmetic among numbers gives a number, in double."""
    row = ELEMENTWISE[function]
    values = [as_value(argument, f"an operand of {function}") for argument in arguments]
    condition = [values.pop(0)] if row.rule is Rule.SELECT else []
    if condition and condition[0].dtype != torch.bool:
        raise GraphError(f"{function}: expected a bool condition, got {condition[0].dtype}")
    only_numbers = all(value.is_number for value in condition + values)
    dtype = result_type(*values)
    if row.rule is Rule.FLOAT and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if only_numbers and dtype.is_floating_point:
        dtype = torch.float64
    if dtypes.kind(dtype) not in row.kinds:
        raise GraphError(f"{function} does not take {dtype}")
    if row.rule is Rule.COMPARE:  # both sides are rounded, so that a value equals its stored copy
        promoted = [cast(x, dtype) if dtype in dtypes.NARROW_FLOATS else convert(x, dtype) for x in values]
    elif row.selects:  # what is placed in a half tensor is rounded; what enters arithmetic is not
        promoted = [x.to(dtype) for x in values]
    else:
        promoted = [convert(x, dtype) for x in values]
    result = elementwise(*condition, *promoted, function=function)
    return as_number(result) if only_numbers else result
