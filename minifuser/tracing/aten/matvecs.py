"""Spells the product of one row and a weight, as in decoding, as a reduction. It only streams the weight,
so it needs no tensor cores; and products of the same row fuse with each other and with what follows."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from minifuser.tracing.aten.edits import insert
from minifuser.tracing.aten.fallbacks import is_fusable_tensor
from minifuser.tracing.aten.nodes import (
    ROUNDED,
    aten,
    has_fixed_sizes,
    is_view,
    results,
    same_elements,
    static,
    traced,
    typical,
    viewed,
)
from minifuser.tracing.aten.rules import POINTWISE, find_rule

MIN_SIDE = 256  # of the weight; a smaller one leaves most of the device idle, whoever multiplies it

_CONVERT = torch.ops.prims.convert_element_type.default
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def spell_matvecs(graph: Graph, on_cpu: bool) -> None:
    held: dict[Node, Node] = {}
    products = [x for x in graph.nodes if _is_matvec(x, on_cpu)]
    spread = _spread(graph) if products else {}
    # One that modulates a larger tensor would come between that tensor's norm and its statistics.
    for node in [x for x in products if spread[x] <= typical(traced(x).numel())]:
        arguments: Any = node.args
        *bias, row, weight = arguments
        if viewed(row) not in held or not same_elements(traced(held[viewed(row)]), traced(row)):
            # PyTorch makes this view, so the row is stored, and not computed again for each result.
            held[viewed(row)] = insert(node, aten.narrow.default, row, 0, 0, 1)
        factors = insert(node, aten.t.default, weight), held[viewed(row)]
        terms = insert(node, aten.mul.Tensor, *(insert(node, _CONVERT, x, torch.float32) for x in factors))
        total = insert(node, aten.unsqueeze.default, insert(node, aten.sum.dim_IntList, terms, [1]), 0)
        for each in bias:
            total = insert(node, aten.add.Tensor, total, each)
        result = insert(node, _CONVERT, total, traced(node).dtype)
        result.meta |= node.meta | {ROUNDED: True}
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _spread(graph: Graph) -> dict[Node, int]:
    """For each node, the most elements that views and pointwise ops make of it."""
    found: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        onward = (
            x
            for x in node.users
            if is_view(x) or x.target is operator.getitem or find_rule(x.target, POINTWISE)
        )
        own = (typical(x.numel()) for x in results(node))
        found[node] = max([*own, *map(found.__getitem__, onward)], default=0)
    return found


def _is_matvec(node: Node, on_cpu: bool) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    arguments: Any = node.args
    if not all(has_fixed_sizes(x) and is_fusable_tensor(traced(x), on_cpu) for x in arguments):
        return False
    row, weight = map(traced, arguments[-2:])
    # Tracing lets mixed dtypes and too large a bias through. PyTorch's own op then refuses them.
    is_valid = all(traced(x).dtype == row.dtype for x in arguments)
    is_one_row = static(row.shape[0]) == 1 and traced(node).shape[:-1] == row.shape[:1]
    has_contiguous_rows = static(weight.stride(0)) == 1 == static(row.stride(1))
    is_large = all((static(size) or 0) >= MIN_SIDE for size in weight.shape)
    return is_valid and is_one_row and row.dtype in _DTYPES and has_contiguous_rows and is_large
