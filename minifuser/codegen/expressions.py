"""Indices and scalars as C++ expressions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from minifuser.codegen.parameters import C_TYPES, Parameters
from minifuser.codegen.tree import Block, Let
from minifuser.ir import dtypes
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.sizes import Atom, Call, Size
from minifuser.ir.table import Table
from minifuser.lowering import indexing
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.gathers import is_clamped
from minifuser.lowering.indexing import Axis, Variable

_INFIX = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-({0})"}
_E4M3_LIMITS = {"maximum": -448.0, "minimum": 448.0}


def literal(value: object, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    assert isinstance(value, int | float)
    if not dtype.is_floating_point:
        return f"({C_TYPES[dtype]}){int(value)}" if value > -(2**63) else "(-9223372036854775807ll - 1)"
    if math.isfinite(value):
        return repr(float(value)) if dtype == torch.float64 else f"{float(value):#.9g}f"
    bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 if value > 0 else 0xFF800000
    return f"{C_TYPES[dtype]}(bit_cast<float>({bits:#x}u))"


def _by_count(division: Scalar) -> bool:
    """Whether it divides a float32 by a size."""
    divisor = division.operands[1]
    is_size = divisor.op == "convert" and divisor.operands[0].op == "index" and not divisor.axes
    return (is_size or division.detail == "count") and division.dtype == torch.float32


def _before_e4m3_clamp(x: Scalar) -> Scalar | None:
    """The operand, if `x` is one clamped to the range of e4m3."""
    limits = dict(_E4M3_LIMITS)
    while x.op in limits and x.operands[1].op == "constant" and x.operands[1].detail == limits[x.op]:
        del limits[x.op]
        x = x.operands[0]
    return None if limits else x


class Expressions:
    """`k` and `j` count along a thread's vector of rows and of columns. An expression is written for a
    place in the kernel, given as the string of those two loops that are open there."""

    def __init__(self, body: Body, parameters: Parameters, row_vector: int) -> None:
        self.body = body
        self.parameters = parameters
        self.row_axis = body.rows[-1] if row_vector > 1 else None
        self.names = {x: f"{x.op}_{n}" for n, x in enumerate(x for x in body.scalars if x.op != "constant")}
        self._checked = {x.detail: x for x in body.having("checked")}
        self._axis_names: dict[Atom, str] = {}
        for name, axes in (("group", body.groups), ("row", body.rows), ("col", body.columns)):
            self._axis_names |= {axis: name + str(n) * (len(axes) > 1) for n, axis in enumerate(axes)}

    def group_axes(self) -> Block:
        return self._split("group", self.body.groups)

    def row_axes(self) -> Block:
        return self._split("row", self.body.rows)

    def column_axes(self) -> Block:
        return self._split("col", self.body.columns)

    def _split(self, name: str, axes: Sequence[Axis]) -> Block:
        """Takes the flat position `name` apart."""
        statements, rest = [], name
        for n in range(len(axes) - 1, 0, -1):
            above = f"{name}0" if n == 1 else f"{name}_above{n}"
            extent = self.parameters.size(axes[n].extent)
            statements.append(Let("const index_t", above, self.parameters.quotient(rest, axes[n].extent)))
            statements.append(Let("const index_t", f"{name}{n}", f"{rest} - {above} * {extent}"))
            rest = above
        return tuple(statements)

    def varies_with_k(self, scalar: Scalar) -> bool:
        return self.row_axis in scalar.axes

    def value(self, scalar: Scalar, loops: str) -> str:
        """A scalar that has been computed."""
        if scalar.op == "constant":
            return literal(scalar.detail, scalar.dtype)
        if self.body.per_row(scalar) and self.varies_with_k(scalar):
            return f"{self.names[scalar]}[{'k' if 'k' in loops else 0}]"
        return self.names[scalar]

    def index(self, expr: Size, loops: str) -> str:
        form = indexing.linear_form(expr)
        start = form.pop(None, 0)
        named = [(self._atom(atom, loops), scale) for atom, scale in form.items() if atom is not None]
        parts = [
            name if scale == 1 else f"{name} * {self.parameters.size(scale)}"
            for name, scale in sorted(named, key=lambda term: (term[1] == 1, term[0]))
        ]
        if start != 0 or not parts:
            parts.append(self.parameters.size(start))
        return " + ".join(parts).replace("+ -", "- ")

    def _atom(self, atom: Atom, loops: str) -> str:
        if isinstance(atom, Call):
            return self.parameters.quotient(self.index(atom.args[0], loops), atom.args[1])
        if atom not in self._axis_names:
            return self.value(self._checked[atom], loops)
        for counter, axes in (("k", self.body.rows), ("j", self.body.columns)):
            if counter in loops and atom is axes[-1]:
                return f"({self._axis_names[atom]} + {counter})"
        return self._axis_names[atom]

    def conditions(self, scalar: Scalar, loops: str) -> list[str]:
        return [f"{self.index(entry, loops)} >= 0" for entry in scalar.mask]

    def is_first(self, axes: Sequence[Variable], store: Scalar) -> list[str]:
        """Conditions that pick one of the threads that hold the same element of `store`."""
        return [f"{self._axis_names[axis]} == 0" for axis in axes if axis not in store.axes]

    def address(self, access: Scalar, loops: str) -> str:
        pointer = self.parameters.pointer(access.buffer)
        return pointer if access.index == 0 else f"{pointer} + ({self.index(access.index, loops)})"

    def type_of(self, scalar: Scalar) -> str:
        return "index_t" if scalar.op == "checked" else C_TYPES[scalar.dtype]

    def stored(self, store: Scalar, loops: str) -> tuple[str, str]:
        """The type and the expression of what `store` encodes."""
        if store.buffer.dtype == torch.float8_e4m3fn and (unclamped := _before_e4m3_clamp(store.operands[0])):
            return "Saturated", self.value(unclamped, loops)
        return C_TYPES[store.dtype], self.value(store.operands[0], loops)

    def compute(self, scalar: Scalar, loops: str, live: Sequence[str]) -> str:
        """`live` are the conditions under which this thread's element exists."""
        operands = [self.value(operand, loops) for operand in scalar.operands]
        guard = " && ".join([*live, *self.conditions(scalar, loops)])
        return SPELLINGS[scalar.op](_Use(self, scalar, operands, loops, guard))


class _Use(NamedTuple):
    """A scalar at the place where it is computed."""

    code: Expressions
    scalar: Scalar
    operands: list[str]
    loops: str
    guard: str

    def position(self) -> str:
        return self.code.index(self.scalar.index, self.loops)


def _load(x: _Use) -> str:
    address = x.code.address(x.scalar, x.loops)
    if x.scalar.moves_bits:
        address = f"reinterpret_cast<const {C_TYPES[x.scalar.dtype]}*>({address})"
    loaded = f"load_one({address})"
    return f"{x.guard} ? {loaded} : 0" if x.guard else loaded


def _checked(x: _Use) -> str:
    if is_clamped(x.scalar) and not x.code.parameters.wide_index:  # else its bound may have wrapped
        return x.operands[0]
    return f"checked_index({x.operands[0]}, {x.position()}, {x.guard or 'true'})"


def _convert(x: _Use) -> str:
    """As in torch, a float wraps into a small integer by way of a large one."""
    wraps = dtypes.kind(x.scalar.dtype) == "i" and x.scalar.dtype.itemsize < 4
    return "(long long)" * wraps + x.operands[0]


def _elementwise(x: _Use) -> str:
    code, scalar, op, dtype = x.code, x.scalar, x.scalar.op, x.scalar.dtype
    if scalar.detail == "coarse":
        return f"coarse_{op}({', '.join(x.operands)})"
    if op == "div" and code.varies_with_k(scalar) and code.body.per_row(scalar) and _by_count(scalar):
        return f"divide_by_count({', '.join(x.operands)})"
    if scalar.detail == "shared":
        return f"divide_by_shared({', '.join(x.operands)})"
    spelling = _INFIX[op] if op in _INFIX and dtype.is_floating_point else ELEMENTWISE[op].cuda
    return spelling.format(*x.operands, f="f" * (dtype == torch.float32))


# Constants are written where they are used. Reductions, their fields and stores are statements.
SPELLINGS: Table[Callable[[_Use], str]] = Table(
    "SPELLINGS",
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    argument=lambda x: x.code.parameters.scalar(x.scalar.detail),
    index=_Use.position,
    inside=lambda x: " && ".join(x.code.conditions(x.scalar, x.loops)),
    checked=_checked,
    after=lambda x: x.operands[0],
    load=_load,
    random=lambda x: f"draw_one({x.operands[0]}, {x.position()})",
    narrow=lambda x: f"round_to<{C_TYPES[cast(torch.dtype, x.scalar.detail)]}>({x.operands[0]})",
    convert=_convert,
)
