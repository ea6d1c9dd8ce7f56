"""Merges the nodes of a joint graph that compute the same, so that the backward pass saves one of them.

PyTorch's own pass also merges some random ops and `0.0` with `-0.0`, and leaves the views of a merged node
with traced memory that no longer exists.
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from minifuser.tracing.aten.edits import replace
from minifuser.tracing.aten.in_place import update_targets
from minifuser.tracing.aten.nodes import (
    NUMBERS,
    bases,
    first_operand,
    is_builtin,
    is_draw,
    is_effect,
    op_name,
    traced,
)


def merge_duplicates(graph: Graph) -> None:
    base = bases(graph)
    returned = {base[node] for node in graph.output_node().all_input_nodes}
    returned |= {first_operand(node) for node in returned if node.target is operator.getitem}
    seen: dict[tuple[Any, str], Node] = {}
    for node in graph.nodes:
        if is_effect(node):
            seen.clear()
        elif base[node] not in returned and _is_mergeable(node):
            # A node prints as its name, and numbers that are equal but of another sign or type print apart.
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                replace(node, first)


def _is_mergeable(node: Node) -> bool:
    if node.op != "call_function" or is_draw(node) or "empty" in op_name(node):
        return False
    result = traced(node)
    if isinstance(result, (Tensor, *NUMBERS)) and free_unbacked_symbols(result):
        return False
    if any(node in update_targets(user) for user in node.users):  # it would have to be copied first
        return False
    return isinstance(result, NUMBERS) or is_builtin(node)
