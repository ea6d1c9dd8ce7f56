"""Checks and conversions that the ops share. `name` is how an error calls the argument."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, primitives
from minifuser.ir.primitives import SizeLike, as_size, convert, wrap_dim
from minifuser.ir.sizes import Shape
from minifuser.ir.value import Operand, Value, apply, as_value, result_type

Dims: TypeAlias = int | Sequence[int]


def tensor(x: object, name: str) -> Value:
    """A symbolic value. A number becomes a 0-d tensor, of the dtype that `torch.tensor` gives it."""
    value = as_value(x, name)
    return convert(value, result_type(value))


def floating(x: object, name: str) -> Value:
    value = tensor(x, name)
    if not value.dtype.is_floating_point:
        raise GraphError(f"{name}: expected a floating-point tensor, got {value.dtype}")
    return value


def integral(x: object, name: str) -> Value:
    value = tensor(x, name)
    if dtypes.kind(value.dtype) != "i":
        raise GraphError(f"{name}: expected an integer tensor, got {value.dtype}")
    return value


def scalar(x: object, name: str, dtype: torch.dtype) -> Value:
    """A number, a scalar input or a 0-d tensor, as `dtype`."""
    value = as_value(x, name)
    if value.ndim:
        raise GraphError(f"{name}: expected a number or a 0-d value, got shape {list(value.shape)}")
    return convert(value, dtype)


def widen(x: Value) -> Value:
    """Half types as fp32. The steps of a composite then stay fp32, wherever the graph is cut."""
    return convert(x, dtypes.compute_dtype(x.dtype))


def apply_for(dtype: torch.dtype, function: str, x: Value) -> Value:
    """A row of `ELEMENTWISE`: widened, and only as accurate as a result of `dtype` needs."""
    return widen(apply(function, convert(x, dtype)))


def promoted(op: str, **operands: Operand) -> tuple[torch.dtype, list[Value]]:
    """The common type of the operands, and each of them widened from it."""
    values = [as_value(operand, f"{op}: {name}") for name, operand in operands.items()]
    dtype = result_type(*values)
    return dtype, [convert(value, dtypes.compute_dtype(dtype)) for value in values]


def check_shape(result: Value, found: Shape, expected: Shape, name: str) -> Value:
    """`result`, for calls in which the argument's shape `found` is `expected`."""
    if len(found) != len(expected):
        raise GraphError(f"{name}: expected {len(expected)} dims, got {len(found)}")
    for dim, (size, wanted) in enumerate(zip(found, expected, strict=True)):
        result = primitives.require(result, size, "==", wanted, f"{name}: the size of dim {dim}")
    return result


def with_shape(x: Value, shape: Shape, name: str) -> Value:
    """`x`, which must have exactly `shape`: a size of 1 does not broadcast here."""
    x = check_shape(x, x.shape, shape, name)
    return x if x.shape == shape else primitives.expand(x, shape)


def shaped_float(x: object, shape: Shape, dtype: torch.dtype, name: str) -> Value:
    """A floating-point tensor of exactly `shape`, as `dtype`."""
    return convert(with_shape(floating(x, name), shape, name), dtype)


def as_shape(shape: Sequence[SizeLike], name: str) -> Shape:
    if not isinstance(shape, Sequence):
        raise GraphError(f"{name}: expected a list of sizes, got {shape!r}")
    return tuple(as_size(size, name) for size in shape)


def wrap_dims(dims: Dims, ndim: int, name: str) -> tuple[int, ...]:
    """Distinct dims, in order. Those of a 0-d tensor are checked, then dropped."""
    wrapped = [wrap_dim(dim, ndim, name) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if len(set(wrapped)) != len(wrapped):
        raise GraphError(f"{name}: expected each dim at most once, got {dims!r}")
    return tuple(sorted(wrapped)) if ndim else ()


def axis(x: Value, dim: int, op: str) -> int:
    """The dim of an op that needs a real axis."""
    if not x.ndim:
        raise GraphError(f"{op}: expected a tensor of at least 1 dim, got a 0-d one")
    return wrap_dim(dim, x.ndim, f"{op}: dim")


def check_choice(choice: object, choices: Sequence[object], name: str) -> None:
    if not isinstance(choice, str | None) or choice not in choices:
        raise GraphError(f"{name}: expected one of {', '.join(map(repr, choices))}; got {choice!r}")
