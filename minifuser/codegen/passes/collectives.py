"""Gives each reduction its accumulators. A team exchanges its totals after each lap, then the rows of a
bundle do, and a block leaves its trailing sums in global memory after its last tile."""

from dataclasses import replace

from minifuser.codegen.draft import Draft, Part
from minifuser.codegen.elements import accumulators
from minifuser.codegen.tree import (
    Assign,
    Barrier,
    Block,
    Call,
    Comment,
    Let,
    Statement,
    block,
    find,
    rewrite,
    unrolled,
)
from minifuser.codegen.work import EachItem, EachTile, Exchange, RunLap, ShareTotals
from minifuser.scheduler.resources import has_owners
from minifuser.scheduler.schedule import Cluster, Grid, OneBlock

# The helpers of team.cuh: without owners, and with them.
_EXCHANGES = {
    OneBlock: ("team_reduce<InBlock>", "owners_reduce"),
    Cluster: ("team_reduce<InCluster>", "owners_cluster_reduce"),
    Grid: ("grid_reduce", "owners_grid_reduce"),
}


def accumulate_totals(draft: Draft, statements: Block) -> Block:
    def exchange(lap: RunLap) -> RunLap:
        if not draft.totals(draft.vectors.laps[lap.number]):
            return lap
        start = accumulators(f"Lap{lap.number}", f"lap{lap.number}", "[ROW_VECTOR]")
        return replace(lap, body=block(start, lap.body, Exchange(lap.number)))

    def prepare(tiles: EachTile) -> Block:
        is_cluster = isinstance(draft.schedule.blocks, Cluster)
        opening = [Barrier("open_cluster_barriers(shared_memory())")] * is_cluster
        return Let("int", "turn", "0"), replace(tiles, once=block(tiles.once, opening))

    return rewrite(rewrite(statements, RunLap, exchange), EachTile, prepare)


def wait_at_exchanges(draft: Draft, statements: Block) -> Block:
    s = draft.schedule
    helper = _EXCHANGES[type(s.blocks)][has_owners(draft.traits, s)]

    def call(each: Exchange) -> Barrier:
        arguments = f"lap{each.number}, team, lane, turn"
        if isinstance(s.blocks, Grid):
            arguments += f", p.scratch + {each.number * draft.letter_bytes}ll * gridDim.x, blocks"
        return Barrier(f"{helper}({arguments})")

    return rewrite(statements, Exchange, call)


def share_in_bundles(draft: Draft, statements: Block) -> Block:
    if draft.traits.bundle == 1:
        return statements

    def share(each: ShareTotals) -> Block:
        state, lap, k = f"bundle{each.number}", draft.vectors.laps[each.number], draft.k
        terms: list[Statement] = []
        for total in lap.shared:
            own = f"{state}[{k}].{draft.names[total]}"
            if total in lap.sinks:
                terms.append(Assign(own, f"lap{each.number}[{k}].{draft.names[total]}"))
            else:
                values = ", ".join(draft.code.value(x, k.strip("0")) for x in total.operands)
                terms.append(Call(f"add_one({own}, {values})"))
        return block(
            accumulators(state.title(), state, "[ROW_VECTOR]"),
            unrolled("k", draft.schedule.row_vector, block(terms)),
            Barrier(f"bundle_reduce({state}, team, lane, bundle_turn)"),
        )

    statements = rewrite(statements, ShareTotals, share)
    return rewrite(statements, EachTile, lambda tiles: (Let("int", "bundle_turn", "0"), tiles))


def write_trailing_sums(draft: Draft, statements: Block) -> Block:
    if not draft.body.trailing:
        return statements
    vectors, *edges = parts = list(dict.fromkeys(each.part for each in find(statements, EachItem)))
    start = block(
        *(accumulators("ColumnSums", f"{x.prefix}column_sums", f"[{x.items}][{x.vector}]") for x in parts)
    )
    partials = "reinterpret_cast<ColumnSums*>(p.scratch) + (long long)(blockIdx.x / blocks) * p.width"
    end = block(
        Comment(),
        Call("release_next_kernel()"),
        Let("ColumnSums*", "partials", partials),
        Barrier("__syncthreads()"),
        (_leave_singly(draft, part) for part in edges),
        Barrier(
            f"write_partials(partials, column_sums, team, lane, {vectors.start}, {vectors.end}, p.width)"
        ),
    )
    return rewrite(statements, EachTile, lambda tiles: block(replace(tiles, once=tiles.once + start), end))


def _leave_singly(draft: Draft, part: Part) -> EachItem:
    sums = f"{part.prefix}column_sums[i][0]"
    if draft.schedule.teams > 1:
        return EachItem(part, (Assign("team_sum<ColumnSums>(team, col)", sums),), masked=False)
    return EachItem(part, (Call(f"write_state(partials + col, {sums})"),), masked=False)
