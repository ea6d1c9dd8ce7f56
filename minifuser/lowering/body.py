"""The loop body of one kernel: scalar values over an iteration domain."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from minifuser.ir import sizes
from minifuser.ir.graph import topological
from minifuser.ir.sizes import Atom, Size
from minifuser.lowering.indexing import Axis, Mask, variables
from minifuser.lowering.signature import Buffer


@dataclass(frozen=True, eq=False)
class Scalar:
    """One value at each point of `axes`, held in `dtype`.

    | op | detail | operands |
    |---|---|---|
    | constant | the value | |
    | argument | the position of a scalar input | |
    | index, inside | | none: the value is `index`, or whether `mask` holds |
    | checked | the `Variable` by which indices refer to it | an integer that must be below `index` |
    | after | | a value, and a checked one that must be computed although the value may not use it |
    | load | a `Buffer`, read at `index` where `mask` holds | the checked values that those use |
    | random | | the seed, then as for a load; `index` is the counter |
    | store | a `Buffer`, written at `index` where `mask` holds | the value |
    | convert | | a value of another dtype |
    | narrow | a half dtype | a float32 |
    | reduce | an accumulator of accumulators.cuh | its terms; the result is read through a field |
    | field | its name | a reduce |
    | a row of `ELEMENTWISE` | "coarse" for a half tensor's sigmoid, "count" for a mean's div | its operands |
    """

    op: str
    dtype: torch.dtype
    operands: tuple[Scalar, ...] = ()
    detail: Hashable = None
    index: Size = 0
    mask: Mask = ()
    over: frozenset[Axis] = frozenset()  # what a reduce reduces
    axes: frozenset[Axis] = field(init=False)

    def __post_init__(self) -> None:
        # A reduce lists the axes that it keeps in `index`, as its terms may not vary along all of them.
        own = {axis for axis in variables(self.index, *self.mask) if isinstance(axis, Axis)}
        object.__setattr__(self, "axes", frozenset(own.union(*(x.axes for x in self.operands))) - self.over)

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.detail, Buffer)
        return self.detail

    @property
    def place(self) -> Hashable:
        """Names an access, also after its operands have been rewritten."""
        return self.op, self.detail, self.index, self.mask

    @property
    def itemsize(self) -> int:
        """Of an access, in memory."""
        return (self.dtype if self.op == "random" else self.buffer.dtype).itemsize


@dataclass(frozen=True, eq=False)
class Body:
    """A row is one point of the `grouped` and `kept` axes, and a column one point of the `reduced` axes.

    A row reduction is over exactly the `reduced` axes, and anything may use it. A column reduction is over
    the `kept` axes, with or without the `grouped` ones; it is complete only when the kernel ends, so a second
    kernel finishes it and makes the stores that use it. Each list of axes runs from outermost to innermost.
    """

    grouped: tuple[Axis, ...]
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    stores: tuple[Scalar, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.grouped + self.kept + self.reduced

    @property
    def extents(self) -> tuple[Size, ...]:
        """Groups, rows in each group, and columns."""
        return tuple(
            sizes.product(a.extent for a in axes) for axes in (self.grouped, self.kept, self.reduced)
        )

    @cached_property
    def scalars(self) -> list[Scalar]:
        return topological(self.stores)

    def having(self, *ops: str) -> list[Scalar]:
        return [scalar for scalar in self.scalars if scalar.op in ops]

    @cached_property
    def large_accesses(self) -> list[Scalar]:
        """Those that cover the most axes. They carry nearly all the traffic."""
        accesses = self.having("store") + self.having("load")
        most = max(len(access.axes) for access in accesses)
        return [access for access in accesses if len(access.axes) == most]

    @cached_property
    def row_reductions(self) -> list[Scalar]:
        return [scalar for scalar in self.having("reduce") if scalar.over == set(self.reduced)]

    @cached_property
    def column_reductions(self) -> list[Scalar]:
        return [scalar for scalar in self.having("reduce") if scalar.over != set(self.reduced)]

    @cached_property
    def deferred(self) -> set[Scalar]:
        """The column reductions, and all that uses one."""
        found = set(self.column_reductions)
        for scalar in self.scalars:
            if not found.isdisjoint(scalar.operands):
                found.add(scalar)
        return found

    @cached_property
    def depths(self) -> dict[Scalar, int]:
        """How many row reductions must finish, one after the other, before each value is known."""
        depths: dict[Scalar, int] = {}
        for scalar in self.scalars:
            before = max((depths[operand] for operand in scalar.operands), default=0)
            depths[scalar] = before + (scalar in self.row_reductions)
        return depths

    def sums_all_groups(self, reduction: Scalar) -> bool:
        return not reduction.over.isdisjoint(self.grouped)

    def per_row(self, scalar: Scalar) -> bool:
        return scalar.axes.isdisjoint(self.reduced)

    def per_column(self, scalar: Scalar) -> bool:
        """Whether many rows share the value, as they do a weight."""
        return bool(self.kept) and not self.per_row(scalar) and scalar.axes.isdisjoint(self.kept)

    def rewrite(self, change: Callable[[Scalar, Scalar], Scalar]) -> Body:
        """`change` gets each scalar, and a copy of it whose operands have been changed already."""
        new: dict[Scalar, Scalar] = {}
        for scalar in self.scalars:
            new[scalar] = change(scalar, replace(scalar, operands=tuple(new[x] for x in scalar.operands)))
        return replace(self, stores=tuple(new[store] for store in self.stores))

    def substitute(self, positions: Mapping[Atom, Size]) -> Body:
        """Its scalars in terms of other axes. The caller puts those in the lists."""

        def rename(expr: Size) -> Size:
            return sizes.substitute(expr, lambda atom: positions.get(atom, atom.expr))

        def change(_: Scalar, scalar: Scalar) -> Scalar:
            if scalar.index == 0 and not scalar.mask and not scalar.over:
                return scalar
            over = variables(*(rename(axis.expr) for axis in scalar.over))
            return replace(
                scalar,
                index=rename(scalar.index),
                mask=tuple(map(rename, scalar.mask)),
                over=frozenset(axis for axis in over if isinstance(axis, Axis)),
            )

        return self.rewrite(change)
