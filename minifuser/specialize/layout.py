"""The order in memory that a computed tensor inherits from the inputs."""

from collections.abc import Sequence
from typing import TypeAlias

from minifuser.ir.graph import Node
from minifuser.ir.sizes import Shape, Size
from minifuser.specialize.links import links

# Dims with smaller ranks lie further out in memory. A dim that no input decides has no rank.
Ranks: TypeAlias = dict[int, tuple[int, ...]]


class Layouts:
    def __init__(self) -> None:
        self._ranks: dict[Node, Ranks] = {}

    def declare(self, node: Node, order: Sequence[int]) -> None:
        self._ranks[node] = {dim: (rank,) for rank, dim in enumerate(order)}

    def infer(self, node: Node) -> None:
        """Follows the first of the operands that rank the most dims. Operands come first."""
        if node in self._ranks:
            return
        offers: dict[Node, Ranks] = {operand: {} for operand in node.operands}
        for own, operand, theirs in links(node):
            if (rank := self._ranks[operand].get(theirs[-1])) is not None:
                offers[operand].update({dim: (*rank, part) for part, dim in enumerate(own)})
        resamples = node.op == "gather" and not self._ranks[node.operands[1]]  # no input decides its index
        if node.op in ("take_slice", "cat") or resamples:
            dim = node.attrs["dim"]
            for operand, offer in offers.items():
                if dim in self._ranks[operand] and node.shape[dim] != 1:
                    offer[dim] = self._ranks[operand][dim]
        best = max(offers.values(), key=len, default={})
        self.declare(node, sorted(best, key=best.__getitem__))

    def dim_order(self, node: Node) -> tuple[int, ...]:
        """Outermost first. Dims with no rank stay where they are."""
        ranks = self._ranks[node]
        ranked = iter(sorted(ranks, key=ranks.__getitem__))
        return tuple(next(ranked) if dim in ranks else dim for dim in range(node.ndim))


def dense_strides(shape: Shape, dim_order: Sequence[int]) -> Shape:
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for dim in reversed(dim_order):
        strides[dim] = stride
        stride = stride * (shape[dim] or 1)
    return tuple(strides)
