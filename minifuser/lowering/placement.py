"""Lays the tensors of a group over one iteration domain.

The dims of one tensor, the anchor, become the axes, and spread to other tensors along `links`. Where a
tensor is reached in two ways the first wins. That is safe, because a placement only proposes indices:
`lower` derives each operand's index afresh, and refuses where the two disagree and it matters.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from minifuser.ir import sizes
from minifuser.ir.graph import Node
from minifuser.ir.sizes import Size
from minifuser.lowering.indexing import Axis
from minifuser.specialize.links import Dims, links

Digits: TypeAlias = tuple[Axis, ...]  # the axes that make up one dim, outermost first


class Placement:
    def __init__(self, nodes: Iterable[Node], is_leaf: Callable[[Node], bool], anchor: Node) -> None:
        self._anchor = anchor
        self._placed: dict[tuple[Node, int], Digits] = {}
        self._splits: dict[Axis, Digits] = {}
        self._edges: dict[tuple[Node, int], list[tuple[Dims, Node, Dims]]] = defaultdict(list)
        for node in nodes:
            for own, operand, theirs in () if is_leaf(node) else links(node):
                for dim in own:
                    self._edges[node, dim].append((own, operand, theirs))
                for dim in theirs:
                    self._edges[operand, dim].append((theirs, node, own))
        self.extend(anchor)

    def extend(self, node: Node) -> None:
        """Gives new axes to the dims of `node` that have none."""
        free = (dim for dim, size in enumerate(node.shape) if size != 1 and (node, dim) not in self._placed)
        self._spread(node, {dim: (Axis(node.shape[dim]),) for dim in free})

    @property
    def axes(self) -> list[Axis]:
        return [axis for dim in range(self._anchor.ndim) for axis in self.digits(self._anchor, dim)]

    def digits(self, node: Node, dim: int) -> Digits:
        return self._finest(self._placed.get((node, dim), ()))

    def complete(self, node: Node) -> bool:
        """Whether each element of `node` has a point of the domain to itself. A dim that no link reached
        takes a dim of the anchor that is free and whose size has the same form."""
        for dim in reversed(range(node.ndim)):
            if node.shape[dim] == 1 or (node, dim) in self._placed:
                continue
            taken = {axis for other in range(node.ndim) for axis in self.digits(node, other)}
            offers = (
                self.digits(self._anchor, d)
                for d, size in enumerate(self._anchor.shape)
                if size == node.shape[dim]
            )
            free = [digits for digits in offers if taken.isdisjoint(digits)]
            if not free:
                return False
            self._spread(node, {dim: free[-1]})
        used = [axis for dim in range(node.ndim) for axis in self.digits(node, dim)]
        return len(used) == len(set(used))

    def _finest(self, digits: Digits) -> Digits:
        while self._splits and any(axis in self._splits for axis in digits):
            digits = tuple(part for axis in digits for part in self._splits.get(axis, (axis,)))
        return digits

    def _spread(self, start: Node, seeds: dict[int, Digits]) -> None:
        placed = self._placed
        placed.update({(start, dim): digits for dim, digits in seeds.items()})
        queue = deque((start, dim) for dim in seeds)
        while queue:
            key = queue.popleft()
            for own, other, theirs in self._edges[key]:
                if len(own) == 1 == len(theirs):
                    if (other, theirs[0]) not in placed:
                        placed[other, theirs[0]] = placed[key]
                        queue.append((other, theirs[0]))
                elif all((key[0], d) in placed for d in own) and not any(
                    (other, d) in placed for d in theirs
                ):
                    digits = [axis for dim in own for axis in self.digits(key[0], dim)]
                    regrouped = self._regroup(digits, [other.shape[dim] for dim in theirs])
                    placed.update({(other, dim): part for dim, part in zip(theirs, regrouped, strict=False)})
                    queue.extend((other, dim) for dim in theirs if regrouped)

    def _regroup(self, digits: list[Axis], shape: Sequence[Size]) -> list[Digits]:
        """`digits` dealt out to the dims of `shape`, split where need be; or nothing, as for 6x4 to 4x6."""
        if len(set(digits)) < len(digits):
            return []
        dealt = []
        for size in shape[:-1]:
            taken = []
            while size != 1:
                if not digits:
                    return []
                axis = digits.pop(0)
                if (left := sizes.divide_exactly(size, axis.extent)) is not None:
                    size = left
                elif (inner := sizes.divide_exactly(axis.extent, size)) is not None:
                    self._splits[axis] = (Axis(size), Axis(inner))
                    digits.insert(0, self._splits[axis][1])
                    axis, size = self._splits[axis][0], 1
                else:
                    return []
                taken.append(axis)
            dealt.append(tuple(taken))
        return [*dealt, tuple(digits)]
