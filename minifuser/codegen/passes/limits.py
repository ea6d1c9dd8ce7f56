"""Ends the steps along a row at its limit, from which all its terms are 0."""

from dataclasses import replace

from minifuser.codegen.draft import Draft
from minifuser.codegen.tree import Block, For, rewrite
from minifuser.lowering.limits import row_limit


def stop_at_limit(draft: Draft, statements: Block) -> Block:
    if (limit := row_limit(draft.body)) is None or draft.code.varies_with_k(limit):
        return statements
    is_before = f"step * (index_t)(blocks * ITEMS * LANES * VECTOR) < {draft.code.value(limit, '')}"

    def shorten(loop: For) -> For:
        return replace(loop, condition=f"{loop.condition} && {is_before}") if loop.name == "step" else loop

    return rewrite(statements, For, shorten)
