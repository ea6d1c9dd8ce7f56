"""Nodes, and the order in which to visit them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar

import torch

from minifuser.ir.sizes import Shape


class Node:
    """One primitive applied to operands. `op` names a function of `primitives`, and `attrs` holds the
    rest of its arguments. Nodes are never changed once they are in a graph."""

    fits: frozenset[torch.dtype] = frozenset()  # the half types known to hold its values with no rounding

    def __init__(
        self, op: str, operands: Sequence[Self], shape: Shape, dtype: torch.dtype, attrs: dict[str, Any]
    ) -> None:
        self.op = op
        self.operands: tuple[Self, ...] = tuple(operands)
        self.shape = shape
        self.dtype = dtype
        self.attrs = attrs

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def label(self) -> str:
        """The op as a user would name it."""
        return str(self.attrs.get("function", self.op))

    def __repr__(self) -> str:
        return f"<{self.label} {list(self.shape)} {self.dtype}>"


class _HasOperands(Protocol):
    @property
    def operands(self) -> Sequence[Self]: ...


_N = TypeVar("_N", bound=_HasOperands)


def topological(roots: Iterable[_N], is_leaf: Callable[[_N], bool] = lambda _: False) -> list[_N]:
    """All that `roots` need, operands first. Iterative, since graphs outgrow the recursion limit."""
    order: list[_N] = []
    seen: set[_N] = set()
    path: list[tuple[_N, Iterator[_N]]] = []  # each node being visited, and its remaining siblings
    pending = iter(roots)
    while True:
        for node in pending:
            if node not in seen:
                seen.add(node)
                if node.operands and not is_leaf(node):
                    path.append((node, pending))
                    pending = iter(node.operands)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, pending = path.pop()
            order.append(node)
