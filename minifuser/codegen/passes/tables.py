"""Has a block find its own call in a table of them."""

from dataclasses import replace

from minifuser.codegen.draft import Draft
from minifuser.codegen.tree import Block, Let, block, rewrite
from minifuser.scheduler.schedule import Tabled


def look_up_call(draft: Draft, statements: Block) -> Block:
    if not isinstance(draft.schedule.walk, Tabled):
        return statements
    return block(
        Let("const int", "call", "last_at_most(table.first_blocks, blockIdx.x)"),
        Let("const Params&", "p", "table.calls[call]"),
        Let("const unsigned", "own_block", "blockIdx.x - table.first_blocks[call]"),
        rewrite(statements, Let, lambda x: replace(x, value=x.value.replace("blockIdx.x", "own_block"))),
    )
