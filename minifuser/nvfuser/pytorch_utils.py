"""The helpers that scripts import from nvFuser's module of this name."""

import functools
import gc
import unittest
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from minifuser.errors import GraphError
from minifuser.nvfuser.datatypes import DATA_TYPES, DataType

__all__ = ["python_scalar_to_nvfuser_dtype", "retry_on_oom_or_skip_test", "torch_dtype_to_nvfuser_dtype"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

_NUMBERS: dict[object, torch.dtype] = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """It also takes the type of a Python number."""
    if (found := _NUMBERS.get(dtype, dtype)) not in DATA_TYPES:
        raise GraphError(f"dtype: DataType has no member for {dtype}")
    return DATA_TYPES[found]


def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))


def retry_on_oom_or_skip_test(func: Callable[_P, _R]) -> Callable[_P, _R]:
    """A test that runs out of GPU memory gets a second try on an emptied cache, and is then skipped."""

    @functools.wraps(func)
    def with_second_try(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for _ in range(2):
            try:
                return func(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            gc.collect()
            torch.cuda.empty_cache()
        raise unittest.SkipTest(reason)

    return with_second_try
