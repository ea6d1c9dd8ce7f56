"""Which loads go through shared memory, for the passes that put them there."""

from collections import Counter

from minifuser.codegen.accesses import Transfer, stage_pointers
from minifuser.codegen.draft import Draft
from minifuser.codegen.tree import Block, Statement, find
from minifuser.codegen.work import Load
from minifuser.scheduler.resources import staged_loads


def staged_transfers(draft: Draft, statements: Block, fewest_laps: int = 1) -> dict[Transfer, int]:
    """Those that the schedule has room for, each with its bytes for one item; the widest runs first, so that
    all start aligned."""
    room = staged_loads(draft.traits, draft.schedule) if draft.schedule.stages else {}
    laps = Counter(
        Transfer(draft, x.part, x.load) for x in find(statements, Load) if x.part.hold is draft.schedule.hold
    )
    found = [x for x, count in laps.items() if count >= fewest_laps and draft.accesses[x.access] in room]
    found.sort(key=lambda x: -x.part.patches[x.access].run * x.access.itemsize)
    return {x: room[draft.accesses[x.access]] for x in found}


def slot_pointers(draft: Draft, staged: dict[Transfer, int]) -> list[Statement]:
    """Each thread has slots of its own, so it waits only for its own copies."""
    return stage_pointers(draft, {x: (f"Slot<{x.pack_type}>", size) for x, size in staged.items()})


def own_slot(transfer: Transfer) -> str:
    return f"{transfer.staged}[slot + i * THREADS]"
