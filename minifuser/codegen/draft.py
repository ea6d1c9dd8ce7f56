"""What all the passes over one kernel share."""

from __future__ import annotations

from dataclasses import dataclass

from minifuser.codegen.expressions import Expressions
from minifuser.codegen.parameters import Parameters
from minifuser.codegen.tree import Block, Let, block, guarded, unrolled
from minifuser.lowering.arrange import Access, Arrangement
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.laps import Lap, split_laps
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.resources import Patch, letter_bytes, patch_of
from minifuser.scheduler.schedule import Aligned, Grid, Held, Hold, Once, Registers, Schedule, Spans


@dataclass(frozen=True, eq=False)
class Part:
    """A thread's share of a row: its vectors, and in a shifted row also single elements at the edges."""

    prefix: str  # of its arrays
    items: str  # their count
    vector: int
    hold: Hold
    laps: list[Lap]
    patches: dict[Scalar, Patch]
    start: str = "0"  # the columns that a team's vectors cover
    end: str = "p.width"

    def each_item(self, draft: Draft, body: Block, live: list[str]) -> Block:
        """`body` for each item `i` that lies inside the row, with its column. `live` are the row's
        conditions."""
        s, inside = draft.schedule, f"col < {self.end}"
        if draft.body.scans and s.across_rows:  # a thread scans neighbouring columns by itself
            step = "" if isinstance(self.hold, Held) else "step * LANES + "
            column = f"(({step}lane) * ITEMS + i) * VECTOR"
        elif isinstance(self.hold, Held) and s.blocks != Grid():
            column, last = "((i * CLUSTER + rank) * LANES + lane) * VECTOR", s.mover.item_step()
            if s.items > last:  # it just covers the row
                inside = f"(i < ITEMS - {last} || {inside})"
        else:
            column = "(((step * blocks + rank) * ITEMS + i) * LANES + lane) * VECTOR"
        position = Let("const index_t", "col", f"{column} + {self.start}".removesuffix(" + 0"))
        # One test around all the items lets the compiler interleave them, at a price in registers.
        is_plain = (type(s.hold), s.walk, s.mover) == (Registers, Once(), Aligned()) and s.vector > 1
        outer, inner = (live, []) if is_plain or s.mover == Spans() else ([], live)
        item = block(position, draft.code.column_axes())
        if padding := draft.body.padding:
            after, before = (draft.code.index(entry, "") for entry in padding)
            real = f"not_negative<1>({after}) & not_negative<-1>({before}) & (1 << VECTOR) - 1"
            item, inside = block(item, Let("const unsigned", "real", real)), f"{inside} && real"
        item += guarded([*inner, inside], body)
        return guarded(outer, unrolled("i", self.items, item))


class Draft:
    """`body` is the arrangement's, or its online form."""

    def __init__(self, arrangement: Arrangement, body: Body, traits: Traits, schedule: Schedule) -> None:
        self.arrangement, self.body, self.traits, self.schedule = arrangement, body, traits, schedule
        self.letter_bytes = letter_bytes(traits, schedule)
        self.parameters = Parameters(body, arrangement.wide_index, bool(self.letter_bytes or body.trailing))
        self.code = Expressions(body, self.parameters, schedule.row_vector)
        self.names = self.code.names
        self.accesses: dict[Scalar, Access] = {
            x: arrangement.accesses[x.place] for x in body.having("load", "random", "store")
        }
        in_spans = schedule.mover == Spans()
        laps = split_laps(body, carry=isinstance(schedule.hold, Registers) or in_spans, carry_loads=in_spans)
        patches = {x: patch_of(access, schedule) for x, access in self.accesses.items()}
        self.vectors = Part("", "ITEMS", schedule.vector, schedule.hold, laps, patches)
        self.k = "k" if schedule.row_vector > 1 else "0"  # the row, among those of a vector

    def loops(self, part: Part) -> str:
        """Those that are open around the work on one element."""
        return "k" * (self.schedule.row_vector > 1) + "j" * (part.vector > 1)

    def totals(self, lap: Lap) -> list[Scalar]:
        """The reductions that are complete after it."""
        return [x for x in lap.sinks if x in self.body.totals]
