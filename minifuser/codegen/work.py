"""The statements that say what is to be done, and leave open how. Passes move them, and then spell them
out."""

from dataclasses import dataclass

from minifuser.codegen.draft import Part
from minifuser.codegen.tree import Block, Statement
from minifuser.lowering.body import Scalar


@dataclass(frozen=True, eq=False)
class EachTile(Statement):
    """For each `tile` of this block. Its parts run in the order of these fields, but `once` may run first."""

    enter: Block  # finds the thread's row
    fetch: Block  # loads that need nothing else
    once: Block  # the same for every tile
    work: Block
    counter: str = "tile"


@dataclass(frozen=True, eq=False)
class RunLap(Statement):
    number: int
    body: Block


@dataclass(frozen=True, eq=False)
class EachStep(Statement):
    """The work on a part's items. If they do not hold the row, it runs for each step along it."""

    part: Part
    body: Block
    reverse: bool | None = None  # the way that its scans run; with none, any order will do


@dataclass(frozen=True, eq=False)
class Exchange(Statement):
    """Of the totals of the lap of this number, among all the threads of each team."""

    number: int


@dataclass(frozen=True, eq=False)
class ShareTotals(Statement):
    """Among the rows of each bundle, after the lap of this number."""

    number: int


@dataclass(frozen=True, eq=False)
class EachItem(Statement):
    part: Part
    body: Block
    masked: bool = True  # a team past the last row skips it


@dataclass(frozen=True, eq=False)
class Load(Statement):
    """The pack of one item, read where it is needed, unless a pass has it ready earlier."""

    part: Part
    load: Scalar


@dataclass(frozen=True, eq=False)
class Store(Statement):
    part: Part
    store: Scalar


@dataclass(frozen=True, eq=False)
class Fetch(Statement):
    """Loads of a whole tile, into registers: the packs of all the items, or else those of a row."""

    part: Part
    loads: tuple[Scalar, ...]
    masked: bool = True


@dataclass(frozen=True, eq=False)
class FillStage(Statement):
    """Copies a tile to the `stage` of shared memory."""

    body: Block
