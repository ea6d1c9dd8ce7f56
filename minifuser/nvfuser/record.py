"""What a script has called, and the handles that it holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minifuser.errors import GraphError
from minifuser.ir.value import Value
from minifuser.nvfuser.datatypes import DATA_TYPES, DataType
from minifuser.nvfuser.missing import FUSION_IR, MULTI_DEVICE, SCHEDULES, Missing, look_up, stand_ins

_MISSING_MEMBERS = stand_ins(
    {
        SCHEDULES: """axis cache_after cache_before inner_split merge outer_split reorder rfactor
            set_allocation_domain set_memory_type split swizzle""",
        MULTI_DEVICE: "set_device_mesh",
        FUSION_IR: """definition domain get_logical_domain get_loop_domain get_root_domain has_root uses
            print_kernel print_math vals""",
    }
)


@dataclass(eq=False)
class Statement:
    """A call of `fd.<function>`. Its arguments are handles, numbers, flags, types, None and lists of them."""

    function: str
    positional: Sequence[Any]
    keywords: dict[str, Any]
    results: Sequence[Val | None] = ()

    @property
    def operands(self) -> list[Statement]:
        arguments = (*self.positional, *self.keywords.values())
        items = [item for each in arguments for item in (each if isinstance(each, list) else [each])]
        return [item.statement for item in items if isinstance(item, Val) and item.statement]


class Val:
    """A scalar of a definition. With no statement, it is a Python number."""

    def __init__(self, fusion: Fusion, value: Value, statement: Statement | None) -> None:
        self.fusion, self.value, self.statement = fusion, value, statement
        self.name = fusion.new_name(self.is_tensor()) if statement else repr(value.attrs["value"])

    def is_tensor(self) -> bool:
        return not self.value.is_number

    def is_symbolic(self) -> bool:
        return self.statement is not None and self.value.op != "constant"

    def __getattr__(self, name: str) -> Missing:
        return look_up(_MISSING_MEMBERS, name, type(self).__name__)

    def __repr__(self) -> str:
        return f"<{self.name}: {DATA_TYPES[self.value.dtype].name} {list(self.value.shape)}>"


class TensorView(Val):
    """A tensor of a definition."""

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def dtype(self) -> DataType:
        return DATA_TYPES[self.value.dtype]

    def size(self, dim: int) -> Val:
        size: Val = self.fusion.call_op(self.fusion, "size", self, dim)
        return size

    def shape(self) -> list[Val]:
        return [self.size(dim) for dim in range(self.ndim)]


class Fusion:
    """The record of one `with` block."""

    def __init__(self, call_op: Callable[..., Any]) -> None:
        self.call_op = call_op
        self.is_open = True
        self.declared: list[Val] = []
        self.returned: list[Val] = []
        self.updates: dict[Val, Val] = {}  # the new value of each input that is written
        self._counts = {True: itertools.count(), False: itertools.count()}

    def inputs(self) -> list[Val]:
        return self.declared[:]

    def outputs(self) -> list[Val]:
        return self.returned[:]

    def new_name(self, is_tensor: bool) -> str:
        return f"{'tv' if is_tensor else 'c'}{next(self._counts[is_tensor])}"

    def require_open(self, name: str) -> None:
        if not self.is_open:
            raise GraphError(f"{name}: this definition is complete: call it inside the `with` block")

    def record(self, statement: Statement, values: Sequence[Value | None]) -> Sequence[Any]:
        """The handles of the statement's results."""
        self.require_open(statement.function)
        statement.results = [
            None if x is None else (Val if x.is_number else TensorView)(self, x, statement) for x in values
        ]
        return statement.results

    def __getattr__(self, name: str) -> Missing:
        return look_up(_MISSING_MEMBERS, name, "Fusion")
