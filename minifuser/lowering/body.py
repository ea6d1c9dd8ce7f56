"""The loop body of one kernel: scalar values over an iteration domain."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from minifuser.ir import dtypes, sizes
from minifuser.ir.combiners import COMBINERS, Combiner
from minifuser.ir.graph import topological
from minifuser.ir.sizes import Atom, Size
from minifuser.lowering.indexing import Axis, Mask, variables
from minifuser.specialize.signature import Buffer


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
    | store | a `Buffer`, written at `index` where `mask` holds | the value, then as for a load |
    | convert | | a value of another dtype |
    | narrow | a half dtype | a float32 |
    | reduce | a row of `COMBINERS` | its terms; the result is read through a field |
    | scan | a row of `COMBINERS` | its term; the running total is read through a field |
    | field | its name | a reduce or a scan |
    | a row of `ELEMENTWISE` | a cheaper form: "coarse"; for a div also "shared" or "count" | its operands |
    """

    op: str
    dtype: torch.dtype
    operands: tuple[Scalar, ...] = ()
    detail: Hashable = None
    index: Size = 0
    mask: Mask = ()
    over: frozenset[Axis] = frozenset()  # what a reduce or a scan runs over
    reverse: bool = False  # of a scan
    axes: frozenset[Axis] = field(init=False)

    def __post_init__(self) -> None:
        # A reduce or a scan lists the axes that it keeps in `index`, as its terms may not vary along all.
        own = {axis for axis in variables(self.index, *self.mask) if isinstance(axis, Axis)}
        axes = frozenset(own.union(*(x.axes for x in self.operands)))
        object.__setattr__(self, "axes", axes if self.op == "scan" else axes - self.over)

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.detail, Buffer)
        return self.detail

    @property
    def moves_bits(self) -> bool:
        """Whether it loads or stores an integer that is the bit pattern of an element of another type."""
        is_access = self.op in ("load", "store") and self.buffer.dtype in dtypes.DECODED
        return is_access and self.dtype == dtypes.bits_dtype(self.buffer.dtype)

    @property
    def combiner(self) -> Combiner:
        return COMBINERS[str(self.detail)]

    @property
    def place(self) -> Hashable:
        """Names an access, also after its operands have been rewritten."""
        return self.op, self.dtype, self.detail, self.index, self.mask

    @property
    def itemsize(self) -> int:
        """Of an access, in memory."""
        return (self.dtype if self.op == "random" else self.buffer.dtype).itemsize


@dataclass(frozen=True)
class Level:
    axes: tuple[Axis, ...]  # outermost first
    # Its points are the last digit of the last axis of the level around it, and no index names its own axis.
    folded: bool = False

    @property
    def extent(self) -> Size:
        return sizes.product(axis.extent for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Body:
    """A nest of levels, outermost first. They say who shares a total, not what is contiguous.

    | nest | for |
    |---|---|
    | rows, columns | most kernels |
    | groups, rows, columns | sums over some of the rows, as for a per-sample scale |
    | rows, a folded bundle, columns | totals that neighbouring rows share; see bundles.py, short_runs.py |

    A total runs over the columns, the bundle or both, and anything may use it. Any other reduction is
    trailing: it runs over the rows, with or without the groups, and is complete only when the kernel ends. A
    second kernel finishes it, and makes the stores that use it.
    """

    levels: tuple[Level, ...]
    stores: tuple[Scalar, ...]
    padding: Mask = ()  # holds at the columns that are real; see padding.py

    @staticmethod
    def over(*levels: Iterable[Axis], stores: tuple[Scalar, ...]) -> Body:
        """The rows and the columns are always there, even with no axes."""
        nest = [Level(tuple(axes)) for axes in levels]
        return Body((*(level for level in nest[:-2] if level.axes), *nest[-2:]), stores)

    @cached_property
    def _walked(self) -> list[tuple[Axis, ...]]:
        return [level.axes for level in self.levels if not level.folded]

    @cached_property
    def groups(self) -> tuple[Axis, ...]:
        return sum(self._walked[:-2], ())

    @cached_property
    def rows(self) -> tuple[Axis, ...]:
        return self._walked[-2]

    @cached_property
    def columns(self) -> tuple[Axis, ...]:
        return self._walked[-1]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return sum(self._walked, ())

    @cached_property
    def folded(self) -> tuple[Axis, ...]:
        return tuple(axis for level in self.levels if level.folded for axis in level.axes)

    @property
    def bundle(self) -> int:
        """The neighbouring rows that share totals, once the body is arranged."""
        count = Level(self.folded).extent
        assert isinstance(count, int)
        return count

    @property
    def extents(self) -> tuple[Size, ...]:
        """Groups, rows in each group, and columns."""
        return tuple(Level(axes).extent for axes in (self.groups, self.rows, self.columns))

    def with_axes(self, groups: Iterable[Axis], rows: Iterable[Axis], columns: Iterable[Axis]) -> Body:
        *outer, inner = Body.over(groups, rows, columns, stores=()).levels
        return Body((*outer, *(level for level in self.levels if level.folded), inner), self.stores)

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
    def totals(self) -> list[Scalar]:
        return [scalar for scalar in self.having("reduce") if scalar.over <= {*self.folded, *self.columns}]

    @cached_property
    def scans(self) -> list[Scalar]:
        """They all run along the columns, the same way."""
        return self.having("scan")

    @cached_property
    def trailing(self) -> list[Scalar]:
        return [scalar for scalar in self.having("reduce") if scalar not in self.totals]

    @cached_property
    def deferred(self) -> set[Scalar]:
        """The trailing reductions, and all that uses one."""
        found = set(self.trailing)
        for scalar in self.scalars:
            if not found.isdisjoint(scalar.operands):
                found.add(scalar)
        return found

    @cached_property
    def depths(self) -> dict[Scalar, int]:
        """How many totals must finish, one after the other, before each value is known."""
        depths: dict[Scalar, int] = {}
        for scalar in self.scalars:
            before = max((depths[operand] for operand in scalar.operands), default=0)
            depths[scalar] = before + (scalar in self.totals)
        return depths

    def runs_over_columns(self, reduction: Scalar) -> bool:
        return not reduction.over.isdisjoint(self.columns)

    def runs_over_bundle(self, reduction: Scalar) -> bool:
        return not reduction.over.isdisjoint(self.folded)

    def sums_all_groups(self, reduction: Scalar) -> bool:
        return not reduction.over.isdisjoint(self.groups)

    def per_row(self, scalar: Scalar) -> bool:
        return scalar.axes.isdisjoint(self.columns)

    def per_column(self, scalar: Scalar) -> bool:
        """Whether many rows share the value, as they do a weight."""
        return bool(self.rows) and not self.per_row(scalar) and scalar.axes.isdisjoint(self.rows)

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
