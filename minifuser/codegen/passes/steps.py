"""Has each lap read a row that is not held, a step at a time. All of a step's loads start before its work."""

from dataclasses import replace

from minifuser.codegen.accesses import Transfer
from minifuser.codegen.draft import Draft
from minifuser.codegen.staging import own_slot, slot_pointers, staged_transfers
from minifuser.codegen.tree import Assign, Block, Call, Comment, For, If, Let, Scope, block, find, rewrite
from minifuser.codegen.work import EachItem, EachStep, EachTile, Load, RunLap
from minifuser.scheduler.problem import is_stageable
from minifuser.scheduler.schedule import Grid, Held, Reread, Streamed


def read_in_steps(draft: Draft, statements: Block) -> Block:
    if isinstance(draft.schedule.hold, Held):
        return statements
    staged = staged_transfers(draft, statements, fewest_laps=2)
    loads = {lap.number: _loads(draft, lap) for lap in find(statements, RunLap)}

    order = list(loads)  # a lap that only shares totals reads nothing

    def is_new(load: Transfer, number: int) -> bool:
        return not any(load in loads[earlier] for earlier in loads if earlier < number)

    def step_through(lap: RunLap) -> RunLap:
        def one_step(work: EachStep) -> Block:
            if isinstance(work.part.hold, Held):
                return (work,)
            kept = {x: is_new(x, lap.number) for x in loads[lap.number] if x in staged}
            backwards = turn % 2 == 1 if work.reverse is None else work.reverse
            warming = _warm_ahead(draft, turn, backwards, loads[lap.number])
            return _each_step(draft, work, backwards, _step(draft, work, loads[lap.number], kept, warming))

        turn = order.index(lap.number)
        upcoming = [x for number in order[turn + 1 : turn + 2] for x in loads[number] if is_new(x, number)]
        steps = rewrite(lap.body, EachStep, one_step)
        return replace(lap, body=steps + _warm_next_lap(draft, turn + 1, upcoming))

    statements = rewrite(statements, RunLap, step_through)
    return rewrite(statements, EachTile, lambda tiles: block(slot_pointers(draft, staged), tiles))


def _loads(draft: Draft, lap: RunLap) -> list[Transfer]:
    read = (x for x in find(lap.body, Load) if not isinstance(x.part.hold, Held))
    return list(dict.fromkeys(Transfer(draft, x.part, x.load) for x in read))


def _step(
    draft: Draft, work: EachStep, loads: list[Transfer], kept: dict[Transfer, bool], warming: Block
) -> Block:
    """`kept` are the loads whose first steps wait in shared memory, each with whether this lap puts them
    there."""

    def fill(x: Transfer) -> Block:
        if kept.get(x, True):
            return x.fill(x.own_pack())
        return (If("step < STAGES", (Assign(x.own_pack(), f"{own_slot(x)}.take()"),), x.fill(x.own_pack())),)

    keep = (If("step < STAGES", (Call(f"{own_slot(x)}.keep({x.own_pack()})"),)) for x in kept if kept[x])
    body = rewrite(work.body, Load, lambda each: Transfer(draft, each.part, each.load).take_own_pack())
    first = find(body, EachItem)[0]
    return block(
        Let("const index_t", "slot", "step * ITEMS * THREADS + threadIdx.x"),
        (x.declare_packs() for x in loads),
        EachItem(work.part, block(*map(fill, loads))),
        warming,
        (replace(first, body=block(keep, first.body)) if each is first else each for each in body),
    )


def _each_step(draft: Draft, work: EachStep, backwards: bool, step: Block) -> Block:
    if isinstance(draft.schedule.hold, Streamed):
        return block(Let("constexpr int", "step", "0"), step)
    if not backwards:
        return (For("index_t", "step", "0", "step < p.steps", "++step", step),)
    why = Comment("Backwards, since the end of the row is what is still in the L2 cache.")
    return block(
        [why] * (not work.reverse), For("index_t", "step", "p.steps - 1", "step >= 0", "--step", step)
    )


def _warm_step(draft: Draft, step: str, loads: list[Transfer]) -> Block:
    """Asks the L2 cache for its large loads. That hides most of their latency, and takes no registers."""

    def request(x: Transfer) -> Block:
        return x.each_run(lambda loops: (Call(f"warm_cache({x.address(loops)})"),))

    large = [x for x in loads if is_stageable(draft.body, x.access)]
    requests = [EachItem(large[0].part, block(*map(request, large)))] if large else []
    return (Scope(block(Let("const index_t", "step", step), requests)),)


def _warm_ahead(draft: Draft, turn: int, backwards: bool, loads: list[Transfer]) -> Block:
    hold = draft.schedule.hold
    if not (isinstance(hold, Reread) and hold.warm):
        return ()
    ahead = Let("const index_t", "ahead", f"step {'+-'[backwards]} 1")
    is_wanted = "ahead >= STAGES" if turn else "ahead >= 0" if backwards else "ahead < p.steps"
    return ahead, If(is_wanted, _warm_step(draft, "ahead", loads))


def _warm_next_lap(draft: Draft, turn: int, loads: list[Transfer]) -> Block:
    """`loads` are those that no earlier lap has made."""
    if not isinstance(draft.schedule.blocks, Grid):
        return ()
    why = Comment("Memory is idle while the grid waits, so it fetches the first step of the next lap.")
    return why, *_warm_step(draft, "p.steps - 1" if turn % 2 else "0", loads)
