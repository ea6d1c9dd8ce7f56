"""Has a row wait in shared memory, in slots that each thread fills for itself."""

from dataclasses import replace

from minifuser.codegen.accesses import Transfer
from minifuser.codegen.draft import Draft
from minifuser.codegen.staging import own_slot, slot_pointers, staged_transfers
from minifuser.codegen.tree import Block, Call, Let, Statement, Wait, block, rewrite
from minifuser.codegen.work import EachItem, EachTile, FillStage, Load
from minifuser.scheduler.schedule import Shared, Spans


def hold_in_shared_memory(draft: Draft, statements: Block) -> Block:
    if not isinstance(draft.schedule.hold, Shared) or isinstance(draft.schedule.mover, Spans):
        return statements
    if not (staged := staged_transfers(draft, statements)):
        return statements
    copies = EachItem(next(iter(staged)).part, block(*(x.copy_to(own_slot(x)) for x in staged)))

    def take(each: Load) -> Statement:
        transfer = Transfer(draft, each.part, each.load)
        return (
            Let("const auto", transfer.pack, f"{own_slot(transfer)}.take()") if transfer in staged else each
        )

    def stage(tiles: EachTile) -> Block:
        staging = replace(
            tiles,
            enter=block(tiles.enter, Let("const int", "slot", "stage * ITEMS * THREADS + threadIdx.x")),
            fetch=block(tiles.fetch, FillStage((copies, Call("commit_copies()")))),
            work=block(Wait("wait_for_copies<STAGES - 1>()"), tiles.work),
        )
        return block(slot_pointers(draft, staged), staging)

    return rewrite(rewrite(statements, Load, take), EachTile, stage)
