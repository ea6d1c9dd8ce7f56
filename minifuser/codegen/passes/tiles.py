"""Takes a block through its tiles."""

from minifuser.codegen.accesses import declare_fetched, fill_fetched, transfers
from minifuser.codegen.draft import Draft
from minifuser.codegen.tree import (
    Assign,
    Block,
    Call,
    Comment,
    For,
    Let,
    Scope,
    block,
    find,
    rewrite,
    unrolled,
)
from minifuser.codegen.work import EachTile, Fetch, FillStage
from minifuser.scheduler.schedule import Resident


def prefetch(draft: Draft, statements: Block) -> Block:
    """A tile's copies to shared memory start `STAGES - 1` tiles early. Its loads into registers start one
    tile early, or each tile would wait a whole trip to memory for them."""
    is_prefetching = isinstance(draft.schedule.walk, Resident) and draft.schedule.walk.prefetch

    def pipeline(tiles: EachTile) -> EachTile:
        fetches, copies = find(tiles.fetch, Fetch), block(find(tiles.fetch, FillStage))
        loads = block(*(fill_fetched(draft, each, "next_") for each in fetches))

        def at(tile: str, stage: str, body: Block) -> Block:
            return block(
                Let("const index_t", "tile", tile), Let("const int", "stage", stage), tiles.enter, body
            )

        first_copies = at("chunk + ahead * p.chunks", "ahead", copies)
        start = block(
            *(declare_fetched(draft, each, "next_") for each in fetches),
            Scope(at("chunk", "0", loads)),
            For("int", "ahead", "0", "ahead < STAGES - 1", "++ahead", first_copies),
            Let("int", "oldest", "0"),
        )
        enter = block(
            *(_take_over(draft, each) for each in fetches),
            Scope(at("current + p.chunks", "0", loads)),
            Scope(at("current + (STAGES - 1) * p.chunks", "oldest == 0 ? STAGES - 1 : oldest - 1", copies)),
            at("current", "oldest", ()),
        )
        advance = Assign("oldest", "oldest == STAGES - 1 ? 0 : oldest + 1")
        return EachTile(enter, (), start + tiles.once, block(tiles.work, advance), "current")

    return rewrite(statements, EachTile, pipeline) if is_prefetching else statements


def _take_over(draft: Draft, fetch: Fetch) -> Block:
    loads = transfers(draft, fetch.part, fetch.loads)
    if loads[0].is_of_row:
        return block(Let("const auto", x.pack, x.own_pack("next_")) for x in loads)
    copies = block(Assign(x.own_pack(), x.own_pack("next_")) for x in loads)
    return declare_fetched(draft, fetch) + unrolled("i", fetch.part.items, copies)


def walk_tiles(draft: Draft, statements: Block) -> Block:
    def walk(tiles: EachTile) -> Block:
        start = Let("constexpr int", "stage", "0"), Call("wait_for_previous_kernel()")
        if not isinstance(draft.schedule.walk, Resident):
            return block(
                start, Let("const index_t", "tile", "chunk"), tiles.enter, tiles.fetch, tiles.once, tiles.work
            )
        tile, body = tiles.counter, tiles.enter + tiles.fetch + tiles.work
        return block(
            start,
            tiles.once,
            Comment(),
            For("index_t", tile, "chunk", f"{tile} < p.tiles", f"{tile} += p.chunks", body),
        )

    return rewrite(statements, EachTile, walk)
