"""Which dims of a node run in step with which dims of its operands."""

from collections.abc import Iterator
from typing import TypeAlias

from minifuser.ir.graph import Node

Dims: TypeAlias = tuple[int, ...]
Link: TypeAlias = tuple[Dims, Node, Dims]  # dims of the node, an operand, dims of that operand


def links(node: Node) -> Iterator[Link]:
    """Dims of size 1 have no links. Only a reshape links several dims at once."""
    for position, operand in enumerate(node.operands):
        if node.op == "reshape":
            yield from ((target, operand, source) for target, source in node.attrs["groups"])
            continue
        shift = node.ndim - operand.ndim
        for dim, size in enumerate(operand.shape):
            own = node.attrs["dims"].index(dim) if node.op == "permute" else dim + shift
            if size == 1 or node.shape[own] == 1:
                continue
            if node.op in ("take_slice", "cat") and dim == node.attrs["dim"]:
                continue
            if node.op == "gather" and not position and (dim == node.attrs["dim"] or size != node.shape[dim]):
                continue
            yield (own,), operand, (dim,)
