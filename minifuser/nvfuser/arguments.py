"""The kinds of argument that ops take. An op annotates each parameter with one, which holds its check.

A check gives the argument as it is recorded, and raises `TypeError` for one of another kind.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn, TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir.value import Value, as_value
from minifuser.nvfuser.datatypes import DataType
from minifuser.nvfuser.missing import COMPLEX, refuse
from minifuser.nvfuser.record import Fusion, TensorView, Val

Check: TypeAlias = Callable[[Fusion, Any, str], Any]  # of an argument, with its name for errors


def _mistyped(name: str, expected: str, given: object) -> NoReturn:
    raise TypeError(f"{name}: expected {expected}, got {type(given).__name__}")


def check_operand(fusion: Fusion, given: Any, name: str) -> Val:
    if isinstance(given, Val):
        if given.fusion is not fusion:
            raise GraphError(f"{name}: {given.name} belongs to another definition")
        return given
    if isinstance(given, numbers.Real):
        return Val(fusion, as_value(given), None)
    if isinstance(given, numbers.Complex):
        refuse(name, COMPLEX)
    _mistyped(name, "a tensor or a scalar of this definition, or a number", given)


def check_tensor(fusion: Fusion, given: Any, name: str) -> Val:
    if not isinstance(given, TensorView):
        _mistyped(name, "a tensor of this definition", given)
    return check_operand(fusion, given, name)


def check_scalar(fusion: Fusion, given: Any, name: str) -> Val:
    if isinstance(given, TensorView):
        _mistyped(name, "a scalar", given)
    return check_operand(fusion, given, name)


def check_int(_: Fusion, given: Any, name: str) -> int:
    if not isinstance(given, numbers.Integral) or not -(2**63) <= int(given) < 2**63:
        _mistyped(name, "an int that fits int64", given)
    return int(given)


def check_flag(_: Fusion, given: Any, name: str) -> bool:
    if not isinstance(given, numbers.Integral):  # printed scripts have 0 and 1
        _mistyped(name, "a bool", given)
    return bool(given)


def check_type(_: Fusion, given: Any, name: str) -> DataType:
    if not isinstance(given, DataType):
        _mistyped(name, "a DataType", given)
    return given


def each(check: Check) -> Check:
    def check_list(fusion: Fusion, given: Any, name: str) -> list[Any]:
        if not isinstance(given, list | tuple | range):
            _mistyped(name, "a list", given)
        return [check(fusion, item, name) for item in given]

    return check_list


# An op gets a `Value` for a handle or a number, and a torch dtype for a `DataType`: None for `Null`.
Operand: TypeAlias = Annotated[Value, check_operand]
Tensor: TypeAlias = Annotated[Value, check_tensor]
Scalar: TypeAlias = Annotated[Value, check_scalar]
Tensors: TypeAlias = Annotated[Sequence[Value], each(check_tensor)]
Scalars: TypeAlias = Annotated[Sequence[Value], each(check_scalar)]
Int: TypeAlias = Annotated[int, check_int]
Ints: TypeAlias = Annotated[Sequence[int], each(check_int)]
Flag: TypeAlias = Annotated[bool, check_flag]
Flags: TypeAlias = Annotated[Sequence[bool], each(check_flag)]
Type: TypeAlias = Annotated[torch.dtype, check_type]
