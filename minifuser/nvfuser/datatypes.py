"""nvFuser's types, and its rule for the common type of operands."""

from enum import Enum, auto
from functools import reduce

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, primitives
from minifuser.ir.value import Value
from minifuser.nvfuser.missing import COMPLEX, FP4, refuse


class DataType(Enum):
    Double = auto()
    Float = auto()
    Half = auto()
    BFloat16 = auto()
    Float8_e4m3fn = auto()
    Float8_e5m2 = auto()
    Float8_e8m0fnu = auto()
    Float4_e2m1fn = auto()
    Float4_e2m1fn_x2 = auto()
    Int = auto()
    Index = auto()
    Int32 = auto()
    UInt64 = auto()  # only the random state of attention has it
    Bool = auto()
    ComplexFloat = auto()
    ComplexDouble = auto()
    Null = auto()  # an op then picks the type


DATA_TYPES = {
    torch.float64: DataType.Double,
    torch.float32: DataType.Float,
    torch.float16: DataType.Half,
    torch.bfloat16: DataType.BFloat16,
    torch.float8_e4m3fn: DataType.Float8_e4m3fn,
    torch.float8_e5m2: DataType.Float8_e5m2,
    torch.float8_e8m0fnu: DataType.Float8_e8m0fnu,
    torch.float4_e2m1fn_x2: DataType.Float4_e2m1fn_x2,
    torch.int64: DataType.Int,
    torch.int32: DataType.Int32,
    torch.uint64: DataType.UInt64,
    torch.bool: DataType.Bool,
    torch.complex64: DataType.ComplexFloat,
    torch.complex128: DataType.ComplexDouble,
}
_TORCH_TYPES = {ours: theirs for theirs, ours in DATA_TYPES.items()} | {DataType.Index: torch.int64}
_MISSING = {
    DataType.ComplexFloat: COMPLEX,
    DataType.ComplexDouble: COMPLEX,
    DataType.Float4_e2m1fn: FP4,
    DataType.Float4_e2m1fn_x2: FP4,
}


def torch_type(dtype: DataType) -> torch.dtype:
    if dtype in _MISSING:
        refuse(str(dtype), _MISSING[dtype])
    if dtype is DataType.Null:
        raise GraphError("dtype: expected a type, got DataType.Null")
    return _TORCH_TYPES[dtype]


def level(dtype: torch.dtype) -> int:
    return "bif".index(dtypes.kind(dtype))


def _wider(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a != b and a in dtypes.NARROW_FLOATS and b in dtypes.NARROW_FLOATS:
        return torch.float32
    return max(a, b, key=lambda dtype: (level(dtype), dtype.itemsize))


def common_type(*operands: Value) -> torch.dtype:
    """As in torch, 0-d tensors and then scalars count only if they are of a higher kind. But a scalar then
    brings its own type, so an Int tensor times 0.5 is a Double tensor. Beside any other type, a scalar of a
    half type counts as a Float."""
    if len({x.dtype for x in operands}) == 1:
        return operands[0].dtype
    groups = (
        [x.dtype for x in operands if x.ndim],
        [x.dtype for x in operands if not x.ndim and not x.is_number],
        [dtypes.compute_dtype(x.dtype) for x in operands if x.is_number],
    )
    return max((reduce(_wider, group) for group in groups if group), key=level)


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """`x` as `dtype`. Every half value of a definition comes from here or from an input, so none holds more
    digits than its type."""
    if dtypes.check_dtype(dtype) in dtypes.NARROW_FLOATS:
        return primitives.cast(x, dtype)
    return primitives.convert(x, dtype)


def typed_like(result: Value, *operands: Value) -> Value:
    """Arithmetic among scalars gives a scalar."""
    return primitives.as_number(result) if all(x.is_number for x in operands) else result
