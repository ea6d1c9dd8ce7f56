"""The supported dtypes, and torch's rules of promotion."""

from collections.abc import Iterable
from functools import reduce
from typing import TypeAlias

import torch

from minifuser.errors import GraphError

Number: TypeAlias = bool | int | float

SIGNED_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
NARROW_FLOATS = (*SIGNED_NARROW_FLOATS, torch.float8_e8m0fnu)  # which has no zero either
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
SUPPORTED = (torch.float64, torch.float32, *NARROW_FLOATS, *INTEGERS, torch.bool)
DECODED = (*NARROW_FLOATS, torch.bool)  # a register holds the value, and that may have several patterns


def check_dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in SUPPORTED:
        raise GraphError(f"dtype: expected one of {', '.join(map(str, SUPPORTED))}; got {dtype!r}")
    return dtype


def kind(dtype: torch.dtype) -> str:
    """'b' for bool, 'i' for integers and 'f' for floats."""
    return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel holds values of `dtype`."""
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def bits_dtype(dtype: torch.dtype) -> torch.dtype:
    """The integer type of the same size."""
    return {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number_dtype(number: Number) -> torch.dtype:
    return (
        torch.bool if isinstance(number, bool) else torch.int64 if isinstance(number, int) else torch.float64
    )


def promote(
    tensors: Iterable[torch.dtype], zero_dim: Iterable[torch.dtype], numbers: Iterable[torch.dtype]
) -> torch.dtype:
    """`torch.result_type`: each later class of operands counts only if it is of a higher kind."""
    defaults = {"b": torch.bool, "i": torch.int64, "f": torch.get_default_dtype()}
    result: torch.dtype | None = None
    for dtypes in (list(tensors), list(zero_dim), [defaults[kind(dtype)] for dtype in numbers]):
        if not dtypes:
            continue
        try:
            common = reduce(torch.promote_types, dtypes)
        except RuntimeError as error:
            raise GraphError(f"{' and '.join(map(str, dtypes))} have no common type: cast first") from error
        if result is None or "bif".index(kind(common)) > "bif".index(kind(result)):
            result = common
    assert result is not None
    return result
