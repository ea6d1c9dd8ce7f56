"""Moves a whole tile through shared memory as one aligned run, where each team then finds its elements."""

from dataclasses import replace

from minifuser.codegen.accesses import Transfer, stage_pointers, transfers
from minifuser.codegen.draft import Draft
from minifuser.codegen.parameters import C_TYPES
from minifuser.codegen.staging import staged_transfers
from minifuser.codegen.tree import (
    Barrier,
    Block,
    Call,
    Comment,
    CopyAsync,
    Let,
    Statement,
    Wait,
    block,
    rewrite,
)
from minifuser.codegen.work import EachItem, EachTile, Fetch, FillStage, Load, RunLap, Store
from minifuser.scheduler.device import WARP
from minifuser.scheduler.resources import staged_stores
from minifuser.scheduler.schedule import Spans

_ENTER = (
    Comment("A team past the end repeats the last row, so that a lap that only adds needs no mask."),
    Let("const bool", "row_live", "tile * TEAMS + team < p.rows"),
    Let("const index_t", "row", "row_live ? tile * TEAMS + team : p.rows - 1"),
    Let("const int", "in_span", "(row - tile * TEAMS) * p.width"),
)
_LOCATE = (
    Let("const int", "slot", "stage * ITEMS * THREADS"),
    Let("const index_t", "rows_left", "p.rows - tile * TEAMS"),
    Let("const index_t", "span_start", "rows_left > 0 ? tile * TEAMS * p.width : 0"),
    Let("const int", "span_count", "(rows_left < 0 ? 0 : rows_left < TEAMS ? rows_left : TEAMS) * p.width"),
)


def move_spans(draft: Draft, statements: Block) -> Block:
    if not isinstance(draft.schedule.mover, Spans):
        return statements
    loads, room = staged_transfers(draft, statements), staged_stores(draft.traits, draft.schedule)
    stores = [
        x for x in transfers(draft, draft.vectors, draft.body.stores) if draft.accesses[x.access] in room
    ]

    def take(each: Load) -> Statement:
        x = Transfer(draft, each.part, each.load)
        return (
            Let("const auto", x.pack, f"take_from_span({x.staged} + slot + in_span + col)")
            if x in loads
            else each
        )

    def put(each: Store) -> Statement:
        x = Transfer(draft, each.part, each.store)
        return Call(f"put_in_span({x.staged} + in_span + col, {x.name})") if x in stores else each

    def span(x: Transfer) -> str:
        return f"{draft.parameters.pointer(x.access.buffer)} + span_start, span_count"

    def stage(tiles: EachTile) -> Block:
        copies = block(CopyAsync(f"fetch_span({x.staged} + slot, {span(x)})") for x in loads)
        flushes = block(Call(f"flush_span({x.staged}, {span(x)})") for x in stores)
        barrier = Barrier("__syncthreads()")
        staging = replace(
            tiles,
            enter=block(_ENTER, draft.code.row_axes(), _LOCATE),
            fetch=block(tiles.fetch, FillStage(block(copies, Call("commit_copies()")))),
            once=rewrite(tiles.once, Fetch, lambda each: replace(each, masked=False)),
            work=block(Wait("wait_for_copies<STAGES - 1>()"), barrier, tiles.work, barrier, flushes),
        )
        elements = {x: (C_TYPES[x.access.buffer.dtype], x.access.itemsize) for x in (*loads, *stores)}
        return block(stage_pointers(draft, elements), staging)

    statements = rewrite(rewrite(statements, Load, take), Store, put)
    statements = rewrite(statements, RunLap, lambda lap: _unmasked_if_harmless(draft, lap))
    if draft.schedule.lanes < WARP:
        statements = rewrite(
            statements, Let, lambda x: replace(x, value="spaced_team(p.width)") if x.name == "team" else x
        )
    return rewrite(statements, EachTile, stage)


def _unmasked_if_harmless(draft: Draft, run: RunLap) -> RunLap:
    """If all it does is add to its row's totals: it writes nothing, and cannot fail on an index."""
    lap = draft.vectors.laps[run.number]
    if len(draft.totals(lap)) < len(lap.sinks) or any(x.op == "checked" for x in lap.values):
        return run
    return replace(run, body=rewrite(run.body, EachItem, lambda each: replace(each, masked=False)))
