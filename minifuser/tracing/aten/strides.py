"""The strides that code outside the graph's own ops may count on."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from minifuser.tracing.aten.edits import insert
from minifuser.tracing.aten.nodes import (
    aten,
    dim_order,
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


def saved_layouts(graph: Graph, in_pytorch: Sequence[Node]) -> dict[Node, tuple[Any, list[int]]]:
    """The strides, if they are fixed, and the order of each saved tensor that PyTorch's ops read, and that a
    saved-tensor hook may have made contiguous. Their views were traced for the layout that was saved."""
    inputs = graph.find_nodes(op="placeholder")
    saved = [x for x in inputs if not x.name.startswith("tangents") and isinstance(traced(x), torch.Tensor)]
    read = {x for node in in_pytorch for x in node.all_input_nodes}
    found = {}
    for node in saved if any(x.name.startswith("tangents") for x in inputs) else ():
        if node in read and is_strided(fake := traced(node)) and not _is_contiguous(fake):
            strides = tuple(map(static, fake.stride()))
            if None not in strides or is_dense(fake):
                found[node] = None if None in strides else strides, dim_order(fake)
    return found


def restore_layout(x: torch.Tensor, strides: tuple[int, ...] | None, order: list[int]) -> torch.Tensor:
    if x.stride() == strides or x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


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
