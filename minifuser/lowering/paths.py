"""A quick estimate of how much nested cats multiply the work of lowering."""

from collections.abc import Mapping

from minifuser.ir.graph import Node


def count_paths(node: Node, known: Mapping[Node, int]) -> int:
    """The ways down from `node` through cats, each of which computes its pieces under masks of their own.
    An operand that is not in `known` is loaded."""
    below = [known.get(operand, 1) for operand in node.operands]
    return sum(below) if node.op == "cat" else max(below, default=1)
