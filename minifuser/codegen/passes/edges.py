"""Shifts a row's vectors to its first aligned address, and gives the elements outside them a part of their
own."""

from dataclasses import replace

from minifuser.codegen.draft import Draft, Part
from minifuser.codegen.elements import lap_work
from minifuser.codegen.tree import Block, Comment, Let, block, guarded, rewrite, unrolled
from minifuser.codegen.work import EachItem, EachStep, EachTile, Load, RunLap
from minifuser.lowering.laps import split_laps
from minifuser.scheduler.resources import Patch
from minifuser.scheduler.schedule import Registers, Shifted


class _Edges(Part):
    def each_item(self, draft: Draft, body: Block, live: list[str]) -> Block:
        item = block(
            Let("const int", "edge", "i * LANES + lane"),
            Let("const index_t", "col", "edge < head ? edge : end + edge - head"),
            guarded([*live, "rank == 0", "col < p.width"], body),
        )
        return unrolled("i", self.items, item)


def split_edges(draft: Draft, statements: Block) -> Block:
    if not isinstance(draft.schedule.mover, Shifted):
        return statements
    assert draft.arrangement.phase is not None
    first, pitch = map(draft.parameters.size, draft.arrangement.phase)
    row = "group * p.rows + " * bool(draft.body.groups) + "chunk * TILE_ROWS + team"
    bounds = (
        Comment("Whole vectors cover the columns from `head` to `end`, the same for all the rows of a team."),
        Let("const int", "head", f"-(unsigned({first}) + unsigned({row}) * unsigned({pitch})) % VECTOR"),
        Let("const index_t", "end", "p.width - unsigned(p.width - head) % VECTOR"),
    )
    vectors = replace(draft.vectors, start="head", end="end")
    singles = {x: Patch(1, 1, 1, False, x.itemsize) for x in draft.accesses}
    edges = _Edges("edge_", "EDGES", 1, Registers(hoist=True), split_laps(draft.body, carry=True), singles)
    statements = rewrite(statements, EachItem, lambda each: replace(each, part=vectors))
    statements = rewrite(statements, EachStep, lambda each: replace(each, part=vectors))
    statements = rewrite(statements, Load, lambda each: replace(each, part=vectors))
    statements = rewrite(
        statements, RunLap, lambda lap: replace(lap, body=lap.body + lap_work(draft, edges, lap.number))
    )
    return rewrite(statements, EachTile, lambda tiles: block(bounds, tiles))
