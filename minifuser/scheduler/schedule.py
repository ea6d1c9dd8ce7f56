"""`Schedule`: how one kernel is laid over the GPU. Every legal schedule gives the right answer.

It is a `Split` for each level of the body that has a choice, and one of each kind of `Choice`. A choice has
only the settings that make sense for it, and states its own rules. docs/glossary.md has the words.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from minifuser.lowering.arrange import Access
from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.problem import Problem, Traits
from minifuser.specialize.signature import VECTOR_BYTES

Rules: TypeAlias = dict[str, bool]  # each as a sentence, and whether it holds


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@dataclass(frozen=True)
class Choice:
    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        return {}


@dataclass(frozen=True)
class Blocks(Choice):
    """Those that share a row's totals."""


@dataclass(frozen=True)
class OneBlock(Blocks):
    pass


@dataclass(frozen=True)
class Cluster(Blocks):
    """They exchange through distributed shared memory."""

    cluster: int

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        fits = 1 < self.cluster <= device.max_cluster
        return {"a cluster fits the device and shares a reduction": fits and problem.traits.exchanges > 0}


@dataclass(frozen=True)
class Grid(Blocks):
    """A slice of a cooperative grid, which exchanges through global memory."""

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        if isinstance(s.walk, Lagged):
            return {}
        rereads = isinstance(s.hold, Reread) and isinstance(s.walk, Once)
        return {
            "a grid shares a reduction, and rereads its one row": rereads and problem.traits.exchanges > 0,
            "a grid that exchanges is resident": problem.rows <= device.sms * s.tile_rows(problem.traits),
        }


def cluster_of(count: int) -> Blocks:
    return Cluster(count) if count > 1 else OneBlock()


@dataclass(frozen=True)
class Walk(Choice):
    """How the blocks get through the rows."""


@dataclass(frozen=True)
class Once(Walk):
    """A block for each tile."""


@dataclass(frozen=True)
class Tabled(Once):
    """One launch serves many calls, whose parameters are in a table."""

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        return {"the calls of a table share no scratch memory": s.blocks != Grid()}


@dataclass(frozen=True)
class Resident(Walk):
    """As many blocks as fit walk the tiles, with `prefetch` of them on their way to shared memory."""

    prefetch: int = 0

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        return {"a prefetched row waits in shared memory": not self.prefetch or isinstance(s.hold, Shared)}


@dataclass(frozen=True)
class Lagged(Walk):
    """For rows too large for a cluster. The blocks of a resident grid take pieces of rows in turn. Each
    fetches one piece, sums the one before, and finishes the one that it summed `ROUNDS` earlier."""

    ROUNDS: ClassVar[int] = 2  # with one, a row that straddles two rounds holds up the second

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        traits, pieces = problem.traits, -(-problem.width // max(1, s.block_columns))
        layout = s.blocks, s.hold, s.mover, s.row_vector, s.fastest
        return {
            "pieces run along a row, and wait in shared memory": s.items > 0
            and layout == (Grid(), Shared(), Aligned(), 1, "columns"),
            "a lagging piece waits for one exchange": traits.summing_laps[s.online] == 1,
            "all of a row is summed before a piece waits": pieces
            <= self.ROUNDS * s.blocks_per_sm * device.sms,
        }


@dataclass(frozen=True)
class Hold(Choice):
    """Where a row waits between laps."""

    def stages(self, walk: Walk) -> int:
        """How many times a thread's items fit the shared memory that it takes."""
        return 0

    def candidates(self, traits: Traits) -> tuple[Access, ...]:
        """The loads that those stages are for."""
        return ()


@dataclass(frozen=True)
class Held(Hold):
    hoist: bool = False  # values that all rows share are loaded once, into registers

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        covers = s.blocks == Grid() or s.items == s.items_to_cover(problem.width)
        return {"the items of a held row just cover it": covers}


@dataclass(frozen=True)
class Registers(Held):
    pass


@dataclass(frozen=True)
class Shared(Held):
    def stages(self, walk: Walk) -> int:
        if isinstance(walk, Lagged):
            return 2 + walk.ROUNDS
        return 1 + (walk.prefetch if isinstance(walk, Resident) else 0)

    def candidates(self, traits: Traits) -> tuple[Access, ...]:
        return traits.stageable


@dataclass(frozen=True)
class Reread(Hold):
    """Each lap reads the row again, in steps. The first `kept_steps` of them wait in shared memory, and with
    `warm` the next is on its way to the L2 cache."""

    kept_steps: int = 0
    warm: bool = False

    def stages(self, walk: Walk) -> int:
        return self.kept_steps

    def candidates(self, traits: Traits) -> tuple[Access, ...]:
        return traits.revisited


@dataclass(frozen=True)
class Streamed(Hold):
    """Nothing waits, since nothing is reduced. Each block takes one step along its rows."""

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        is_pointwise = not problem.traits.exchanges
        return {"only pointwise work is streamed, and once": is_pointwise and isinstance(s.walk, Once)}


@dataclass(frozen=True)
class Mover(Choice):
    """How elements get to the threads, whatever the width of a row."""

    def item_step(self) -> int:
        return 1

    def vectors_in(self, width: int, vector: int) -> int:
        return -(-width // vector)


@dataclass(frozen=True)
class Aligned(Mover):
    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        return {"vectors divide the innermost columns": problem.traits.column_divisor % s.vector == 0}


@dataclass(frozen=True)
class Shifted(Mover):
    """For odd widths: vectors start at a row's first aligned address, and its two edges move singly."""

    def vectors_in(self, width: int, vector: int) -> int:
        return width // vector

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        has_vectors = s.row_vector == 1 and s.vector in (2, 4, 8, 16)
        return {
            "only evenly spaced, contiguous rows can be shifted": problem.traits.shiftable and has_vectors
        }


@dataclass(frozen=True)
class Spans(Mover):
    """For narrow, odd widths: a block moves a tile through shared memory as one run of aligned vectors."""

    def item_step(self) -> int:
        return 4  # its items are single elements, so an exact count would take a kernel for each width

    def rules(self, s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
        traits = problem.traits
        narrowest = min((access.itemsize for access in traits.span_loads + traits.span_stores), default=1)
        is_aligned = s.teams * traits.column_divisor * narrowest % VECTOR_BYTES == 0
        is_local = isinstance(s.hold, Shared) and isinstance(s.blocks, OneBlock)
        return {
            "a span is dense, and starts at an aligned address": bool(traits.span_loads) and is_aligned,
            "a span waits in one block's shared memory": is_local,
            "a span has a row for each team": s.tile_rows(traits) == s.teams,
            "a span is taken an element at a time": (s.vector, s.row_vector, s.fastest) == (1, 1, "columns"),
        }


class Split(NamedTuple):
    """How one level is divided."""

    threads: int = 1  # in a block
    items: int = 1  # the vectors that a thread takes at a time
    vector: int = 1  # the neighbours that it moves together
    blocks: Blocks = OneBlock()


class Schedule(NamedTuple):
    """`splits` are for the rows and the columns. Any other level has no choice: a block takes its rows from
    one group, or whole bundles."""

    splits: tuple[Split, Split] = (Split(), Split())
    fastest: Literal["columns", "rows"] = "columns"  # the level along which neighbouring threads lie
    walk: Walk = Once()
    hold: Hold = Registers()
    mover: Mover = Aligned()
    online: bool = False  # see lowering/online.py
    blocks_per_sm: int = 0  # caps registers so that this many fit; a resident grid has no more

    def split(
        self,
        *,
        lanes: int | None = None,
        teams: int | None = None,
        items: int | None = None,
        vector: int | None = None,
        row_vector: int | None = None,
        blocks: Blocks | None = None,
    ) -> Schedule:
        """This schedule, with the parts of its splits that are given."""
        rows, columns = self.splits
        rows = Split(teams or rows.threads, rows.items, row_vector or rows.vector, rows.blocks)
        items = columns.items if items is None else items  # a shifted row may have none
        columns = Split(lanes or columns.threads, items, vector or columns.vector, blocks or columns.blocks)
        return Schedule((rows, columns), *self[1:])

    def covering(self, width: int) -> Schedule:
        return self.split(items=self.items_to_cover(width))

    @property
    def choices(self) -> tuple[Choice, ...]:
        return self.blocks, self.walk, self.hold, self.mover

    @property
    def teams(self) -> int:
        return self.splits[0].threads

    @property
    def row_vector(self) -> int:
        return self.splits[0].vector

    @property
    def lanes(self) -> int:
        return self.splits[1].threads

    @property
    def items(self) -> int:
        return self.splits[1].items

    @property
    def vector(self) -> int:
        return self.splits[1].vector

    @property
    def blocks(self) -> Blocks:
        return self.splits[1].blocks

    @property
    def cluster(self) -> int:
        blocks = self.splits[1].blocks
        return blocks.cluster if isinstance(blocks, Cluster) else 1

    @property
    def across_rows(self) -> bool:
        return self.fastest == "rows"

    @property
    def stages(self) -> int:
        return self.hold.stages(self.walk)

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def slots(self) -> int:
        """The rows that a block has room for."""
        return self.teams * self.row_vector

    def tile_rows(self, traits: Traits) -> int:
        """Those that it takes: whole bundles. Any further teams are idle, and only fill a warp."""
        return self.slots - self.slots % math.lcm(traits.bundle, self.row_vector)

    @property
    def block_columns(self) -> int:
        return self.lanes * self.items * self.vector

    @property
    def lanes_in_warp(self) -> int:
        if not self.across_rows:
            return min(self.lanes, WARP)
        return 1 if WARP % self.teams else min(self.lanes, WARP // self.teams)

    @property
    def warps(self) -> int:
        """That a team has in one block."""
        return self.lanes // self.lanes_in_warp

    @property
    def paired_lanes(self) -> bool:
        """Whether two lanes of a team sit side by side, so that a transposed store fills its sectors.
        Lanes that shuffle cannot, and a held tile is slower so."""
        transposes = self.across_rows and self.vector > 1
        return (
            transposes and not isinstance(self.hold, Held) and self.lanes_in_warp == 1 and self.lanes % 2 == 0
        )

    @property
    def edges(self) -> int:
        """The single elements of a shifted row that a thread may have to take."""
        return -(-2 * (self.vector - 1) // self.lanes) if isinstance(self.mover, Shifted) else 0

    def vectors_in(self, width: int) -> int:
        return self.mover.vectors_in(width, self.vector)

    def items_to_cover(self, width: int) -> int:
        return round_up(-(-self.vectors_in(width) // (self.lanes * self.cluster)), self.mover.item_step())

    def settings(self) -> dict[str, object]:
        """All that it says, flat and by name."""
        found = {name: getattr(self, name) for name in ("lanes", "teams", "items", "vector", "row_vector")}
        found["fastest"] = self.fastest
        for kind, choice in zip(("blocks", "walk", "hold", "mover"), self.choices, strict=True):
            found |= {kind: type(choice).__name__.lower(), **vars(choice)}
        return found | {"online": self.online, "blocks_per_sm": self.blocks_per_sm}

    def __str__(self) -> str:
        usual = {**Schedule().settings(), "lanes": None, "teams": None, "items": None}
        shown = {name: value for name, value in self.settings().items() if value != usual.get(name, 0)}
        shown.pop("blocks" if "cluster" in shown else "", None)
        return " ".join(name if value is True else f"{name}={value}" for name, value in shown.items())
