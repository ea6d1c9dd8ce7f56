"""Where views and cats take an element of their operand. Lowering follows them the other way."""

from collections.abc import Callable
from typing import TypeAlias

from minifuser.ir import sizes
from minifuser.ir.graph import Node
from minifuser.ir.primitives import with_size
from minifuser.ir.table import Table
from minifuser.lowering import indexing
from minifuser.lowering.indexing import Index
from minifuser.specialize.facts import Facts

Path: TypeAlias = tuple[tuple[Node, int], ...]  # nodes, each with the position of the operand


def place_along(path: Path, index: Index, facts: Facts) -> Index:
    for node, position in path:
        index = _PLACES[node.op](node, position, index, facts)
    return index


def _reshape(node: Node, _: int, index: Index, facts: Facts) -> Index:
    groups = [(theirs, own) for own, theirs in node.attrs["groups"]]
    return indexing.regroup(index, node.operands[0].shape, node.shape, groups, facts)


def _take_slice(node: Node, _: int, index: Index, facts: Facts) -> Index:
    dim, start = node.attrs["dim"], node.attrs["start"]
    if "wraps" not in node.attrs:
        return with_size(index, dim, start - index[dim])
    return with_size(
        index, dim, indexing.modulo(index[dim] + node.shape[dim] - start, node.shape[dim], facts)
    )


def _cat(node: Node, position: int, index: Index, _: Facts) -> Index:
    dim = node.attrs["dim"]
    return with_size(index, dim, index[dim] + sizes.total(x.shape[dim] for x in node.operands[:position]))


_PLACES: Table[Callable[[Node, int, Index, Facts], Index]] = Table(
    "_PLACES",
    permute=lambda node, _, index, __: tuple(index[dim] for dim in node.attrs["dims"]),
    reshape=_reshape,
    take_slice=_take_slice,
    cat=_cat,
)
