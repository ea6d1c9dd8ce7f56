"""Takes a block through pieces of rows. It posts its sums of each piece, and finishes the piece some rounds
later, by when the other blocks' sums have arrived. Meanwhile the piece waits in shared memory."""

from dataclasses import replace

from minifuser.codegen.draft import Draft
from minifuser.codegen.tree import (
    Assign,
    Barrier,
    Block,
    Comment,
    For,
    If,
    Let,
    Scope,
    Wait,
    block,
    find,
    rewrite,
)
from minifuser.codegen.work import EachItem, EachTile, Exchange, Fetch, FillStage, RunLap
from minifuser.scheduler.schedule import Lagged

_PIECES = "p.tiles * p.blocks"


def lag_behind(draft: Draft, statements: Block) -> Block:
    if not isinstance(draft.schedule.walk, Lagged):
        return statements

    def walk(tiles: EachTile) -> Block:
        def at(piece: str, stage: str, *body: Block) -> Block:
            return block(
                Let("const index_t", "piece", piece),
                Let("const index_t", "tile", "unsigned(piece) / blocks"),
                Let("const index_t", "rank", "piece - tile * blocks"),
                Let("const int", "stage", stage),
                tiles.enter,
                *body,
            )

        copies, fetches = block(find(tiles.fetch, FillStage)), block(find(tiles.fetch, Fetch))
        first, second = _halves(tiles.work)
        late = f"current - {Lagged.ROUNDS} * grid"
        round_ = block(
            Scope(at("current + grid", "(newest + 1) % STAGES", copies)),
            If(f"current < {_PIECES}", at("current", "newest", fetches, first)),
            If(f"{late} >= 0", at(late, "(newest + 2) % STAGES", fetches, second)),
            Assign("newest", "(newest + 1) % STAGES"),
        )
        return block(
            Let("constexpr int", "step", "0"),
            Let("const index_t", "grid", "gridDim.x"),
            Scope(at("blockIdx.x", "0", copies)),
            Barrier(f"clear_letters(p.scratch, (long long){_PIECES} * {draft.letter_bytes})"),
            Let("int", "newest", "0"),
            Comment(),
            For("index_t", "current", "blockIdx.x", f"{late} < {_PIECES}", "current += grid", round_),
        )

    return rewrite(statements, EachTile, walk)


def _halves(work: Block) -> tuple[Block, Block]:
    """The work up to the one exchange, and from there on. Both compute the earlier values of the row."""
    (end,) = (n + 1 for n, each in enumerate(work) if isinstance(each, RunLap) and find(each.body, Exchange))
    before = rewrite(work[:end], Wait, lambda each: replace(each, text="wait_for_copies<1>()"))
    again = rewrite(rewrite(work[:end], Wait, lambda _: ()), EachItem, lambda _: ())

    def half(statements: Block, helper: str, letters: str) -> Block:
        return rewrite(
            statements,
            Exchange,
            lambda x: Barrier(f"{helper}(lap{x.number}, team, lane, turn, p.scratch, {letters})"),
        )

    return half(before, "post_totals", "piece"), half(again, "await_totals", "piece - rank, blocks") + work[
        end:
    ]
