"""The second kernel of a body with trailing sums. It adds the blocks' partial sums in a fixed order, and
makes the stores that use them."""

from minifuser.codegen.draft import Draft
from minifuser.codegen.elements import define
from minifuser.codegen.tree import Assign, Block, Call, If, Let, Return, Statement, block
from minifuser.ir.graph import topological
from minifuser.scheduler.geometry import FINISH_THREADS


def finish_sums(draft: Draft) -> Block:
    over_all_groups, in_each_group = (_stores(draft, all_groups) for all_groups in (True, False))
    columns = f"({FINISH_THREADS} / p.all_slices)"
    first_blocks = block(
        Let("const index_t", "col", f"blockIdx.x * {columns} + threadIdx.x % {columns}"),
        _total("col < p.width ? p.chunks * p.groups : 0", "p.all_slices"),
        If(f"threadIdx.x < {columns} && col < p.width", draft.code.column_axes() + over_all_groups),
        Return(),
    )
    return block(
        Let("const ColumnSums*", "partials", "reinterpret_cast<const ColumnSums*>(p.scratch)"),
        Call("wait_for_previous_kernel()"),
        Let("const int", "for_all_groups", f"(p.width - 1) / {columns} + 1"),
        [If("blockIdx.x < for_all_groups", first_blocks)] * bool(over_all_groups),
        Let("const int", "columns", f"{FINISH_THREADS} / p.slices"),
        Let("const int", "for_a_group", "(p.width + columns - 1) / columns"),
        Let("const unsigned", "block", "blockIdx.x" + " - for_all_groups" * bool(over_all_groups)),
        Let("const index_t", "group", "block / for_a_group"),
        Let("const index_t", "col", "block % for_a_group * columns + threadIdx.x % columns"),
        Assign("partials", "partials + (long long)group * p.chunks * p.width"),
        _total("col < p.width ? p.chunks : 0", "p.slices"),
        If(
            "threadIdx.x < columns && col < p.width",
            draft.code.group_axes() + draft.code.column_axes() + in_each_group,
        ),
    )


def _total(count: str, slices: str) -> Let:
    return Let(
        "const ColumnSums", "total", f"finish_column(partials + col, {count}, p.width, {slices})", True
    )


def _stores(draft: Draft, all_groups: bool) -> Block:
    """What one thread does with the finished sums of one column: those of a group, or those of all."""
    body, code = draft.body, draft.code
    late = (store for store in body.stores if store in body.deferred)
    stores = [x for x in late if (bool(body.groups) and x.axes.isdisjoint(body.groups)) == all_groups]
    values: list[Statement] = []
    for x in topological(stores, lambda x: x.op == "reduce"):
        if x.op == "field":
            values.append(define(draft, x, f"total.{draft.names[x.operands[0]]}.{x.detail}"))
        elif x.op == "store":
            values.append(define(draft, x, code.value(x.operands[0], "")))
        elif x.op not in ("constant", "reduce"):
            values.append(define(draft, x, code.compute(x, "", [])))
    # All loads come first, since a store may be to an input.
    return block(values, (Call(f"store<1>({code.address(x, '')}, &{draft.names[x]})") for x in stores))
