"""The first pass: the plain loop nest of a body, in which each load stands where its value is needed."""

from minifuser.codegen.draft import Draft
from minifuser.codegen.elements import lap_work, row_loads, row_stores, row_values
from minifuser.codegen.tree import Block, Comment, Let, block, guarded
from minifuser.codegen.work import EachTile, Fetch, RunLap, ShareTotals
from minifuser.scheduler.schedule import Grid, Schedule, Streamed


def build_nest(draft: Draft, _: Block) -> Block:
    work: Block = ()
    for number, lap in enumerate(draft.vectors.laps):
        work += block(Comment(), row_values(draft, lap.row_values))
        if lap.sinks:
            work += (RunLap(number, lap_work(draft, draft.vectors, number)),)
        if lap.shared:
            work += (ShareTotals(number),)
    work += guarded(["row_live", "lane == 0", "rank == 0"], row_stores(draft))
    row, is_live = "(tile * TEAMS + team) * ROW_VECTOR", "row < p.rows"
    if draft.schedule.tile_rows(draft.traits) < draft.schedule.slots:
        row, is_live = "tile * TILE_ROWS + team * ROW_VECTOR", f"team * ROW_VECTOR < TILE_ROWS && {is_live}"
    enter = block(
        Let("const index_t", "row", row), Let("const bool", "row_live", is_live), draft.code.row_axes()
    )
    fetch = [Fetch(draft.vectors, loads)] if (loads := row_loads(draft)) else []
    return block(_thread(draft.schedule), _block(draft), EachTile(enter, block(fetch), (), work))


def _thread(s: Schedule) -> Block:
    if s.paired_lanes:
        team, lane = "threadIdx.x / 2 % TEAMS", "threadIdx.x / (2 * TEAMS) * 2 + threadIdx.x % 2"
    elif s.across_rows:
        team, lane = "threadIdx.x % TEAMS", "threadIdx.x / TEAMS"
    else:
        team, lane = "threadIdx.x / LANES", "threadIdx.x % LANES"
    return Let("const int", "team", team), Let("const int", "lane", lane)


def _block(draft: Draft) -> Block:
    """Its place in the grid: its `rank` among the `blocks` that share a row, its `chunk` of tiles, its
    `group`."""
    s, body = draft.schedule, draft.body
    is_open_ended = isinstance(s.blocks, Grid) or isinstance(s.hold, Streamed)
    rank, chunk = "blockIdx.x % blocks", "blockIdx.x / blocks" + " % p.chunks" * bool(body.groups)
    if is_open_ended and not body.rows:
        rank, chunk = "blockIdx.x", "0"
    return block(
        Let("const unsigned", "blocks", "p.blocks" if is_open_ended else "CLUSTER"),
        Let("const index_t", "rank", rank),
        Let("const index_t", "chunk", chunk),
        Let("const index_t", "group", "blockIdx.x / blocks / p.chunks"),
        draft.code.group_axes(),
    )
