"""The strides that code outside the graph's own ops may count on."""

import operator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from minifuser.tracing.aten.edits import insert
from minifuser.tracing.aten.nodes import (
    aten,
    bases,
    is_builtin,
    is_dense,
    is_strided,
    is_view,
    op_name,
    results,
    static,
    traced,
    written_operands,
)


def honour_layout_tags(graph: Graph) -> None:
    """Custom ops get the traced strides, which suits every tag but this one."""
    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload) and torch.Tag.needs_contiguous_strides in node.target.tags:
            _pass_contiguous(node)


def _pass_contiguous(node: Node) -> None:
    scattered = [
        x
        for x in node.all_input_nodes
        if isinstance(traced(x), torch.Tensor) and not _is_contiguous(traced(x))
    ]
    packed = {
        x: insert(node, aten.clone.default, x, memory_format=torch.contiguous_format) for x in scattered
    }
    after = node.next
    for operand in packed.keys() & written_operands(node):
        insert(after, aten.copy_.default, insert(after, aten.alias.default, operand), packed[operand])
    node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: packed.get(x, x))


def _is_contiguous(tensor: torch.Tensor) -> bool:
    dense = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if static(size) != 1 and not statically_known_true(stride == dense):
            return False
        dense *= size
    return True


def views_that_may_copy(graph: Graph) -> set[Node]:
    """The `view`s of a backward graph that nothing writes through. They were traced for the layouts that were
    saved, and a saved-tensor hook may hand back others."""
    if not any(x.name.startswith("tangents") for x in graph.find_nodes(op="placeholder")):
        return set()
    base = bases(graph)
    written = {base[target] for node in graph.nodes for target in written_operands(node)}
    return {
        x for x in graph.find_nodes(op="call_function", target=aten.view.default) if base[x] not in written
    }


def visible_gaps(graph: Graph) -> set[Node]:
    """The results that have gaps in memory, or an offset, where a caller, a custom op or `as_strided` would
    see them missing. A fusion's results are dense."""
    visible: set[Node] = set()
    found: set[Node] = set()
    sees_offsets = any("as_strided" in op_name(node) for node in graph.nodes)
    for node in reversed(graph.nodes):
        if is_view(node) or node.target is operator.getitem:
            passes_on = node in visible
        elif not is_builtin(node):
            passes_on = True
        else:
            tensors = list(filter(is_strided, results(node)))
            has_gaps = not all(map(is_dense, tensors))
            has_offset = any(static(x.storage_offset()) != 0 for x in tensors)
            passes_on = (has_gaps and node in visible) or (sees_offsets and (has_gaps or has_offset))
            if passes_on:
                found.add(node)
        if passes_on:
            visible.update(node.all_input_nodes[:1] if node in found else node.all_input_nodes)
    return found
