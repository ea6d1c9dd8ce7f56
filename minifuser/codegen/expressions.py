"""Indices and scalars as C++ expressions."""

import math
from collections.abc import Mapping, Sequence

import torch

from minifuser.codegen.parameters import C_TYPES, Parameters
from minifuser.codegen.tree import Block, Let
from minifuser.ir import dtypes
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.sizes import Atom, Call, Size
from minifuser.lowering import indexing
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.indexing import Axis, Variable

_INFIX = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-({0})"}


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

    def compute(self, scalar: Scalar, loops: str, live: Sequence[str]) -> str:
        """`live` are the conditions under which this thread's element exists."""
        operands = [self.value(operand, loops) for operand in scalar.operands]
        guard = " && ".join([*live, *self.conditions(scalar, loops)])
        match scalar.op:
            case "argument":
                return self.parameters.scalar(scalar.detail)
            case "index":
                return self.index(scalar.index, loops)
            case "inside":
                return " && ".join(self.conditions(scalar, loops))
            case "checked":
                return f"checked_index({operands[0]}, {self.index(scalar.index, loops)}, {guard or 'true'})"
            case "after":
                return operands[0]
            case "load":
                loaded = f"load_one({self.address(scalar, loops)})"
                return f"{guard} ? {loaded} : 0" if guard else loaded
            case "random":
                return f"draw_one({operands[0]}, {self.index(scalar.index, loops)})"
            case "div" if self.varies_with_k(scalar) and self.body.per_row(scalar) and _by_count(scalar):
                return f"divide_by_count({operands[0]}, {operands[1]})"
            case "sigmoid" if scalar.detail == "coarse":
                return f"coarse_sigmoid({operands[0]})"
            case "narrow":
                assert isinstance(scalar.detail, torch.dtype)
                return f"round_to<{C_TYPES[scalar.detail]}>({operands[0]})"
            case "convert":  # as in torch, a float wraps into a small integer by way of a large one
                wraps = dtypes.kind(scalar.dtype) == "i" and scalar.dtype.itemsize < 4
                return f"(long long){operands[0]}" if wraps else operands[0]
        spellings: Mapping[str, str] = _INFIX if scalar.dtype.is_floating_point else {}
        spelling = spellings.get(scalar.op) or ELEMENTWISE[scalar.op].cuda
        return spelling.format(*operands, f="f" * (scalar.dtype == torch.float32))
