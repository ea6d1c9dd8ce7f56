"""Splits a reduction in two, so that its first part can join a kernel that reduces only some of its axes.

A loss's sum over everything becomes a sum of row sums, and a sum over samples and pixels a sum of each
sample's sums.
"""

from collections.abc import Container, Iterator
from dataclasses import replace

from minifuser.ir.combiners import REDUCTIONS
from minifuser.ir.graph import Node, topological
from minifuser.ir.sizes import Shape
from minifuser.lowering.indexing import Axis
from minifuser.lowering.placement import Placement
from minifuser.specialize.concretize import ConcreteGraph

NEIGHBOURS = 8  # the reductions before and after one that it might share a kernel with


def split_reductions(graph: ConcreteGraph, kept: Container[Node]) -> ConcreteGraph | None:
    """The graph with all such splits, if there are any. Those of `kept` stay whole."""
    nodes = topological(graph.results)
    reductions = [node for node in nodes if node.op == "reduce"]
    if len(reductions) < 2 or all(node in kept for node in reductions):
        return None
    placement = Placement(nodes, lambda _: False, reductions[0].operands[0])
    for node in reductions:
        placement.extend(node.operands[0])
    if not (first_parts := dict(_first_parts(reductions, placement, kept))):
        return None
    new: dict[Node, Node] = {}
    for node in nodes:
        operands = tuple(new[operand] for operand in node.operands)
        if node in first_parts:
            new[node] = _in_two_parts(node, operands[0], placement, first_parts[node])
        else:
            new[node] = node if operands == node.operands else _like(node, node.op, operands, node.shape)
    for node in topological(new[result].operands[0] for result in graph.results):
        graph.layouts.infer(node)
    return replace(graph, results=[new[result] for result in graph.results])


def _first_parts(
    reductions: list[Node], placement: Placement, kept: Container[Node]
) -> Iterator[tuple[Node, set[Axis]]]:
    """Each with the axes that it has in common with the nearest reduction that lacks some of its own."""
    operands = [node.operands[0] for node in reductions]
    domains = [{a for dim in range(x.ndim) for a in placement.digits(x, dim)} for x in operands]
    overs = [{a for dim in x.attrs["dims"] for a in placement.digits(x.operands[0], dim)} for x in reductions]
    for n, node in enumerate(reductions):
        if node in kept or REDUCTIONS[node.label].gives_index:
            continue
        near = range(max(0, n - NEIGHBOURS), min(len(reductions), n + NEIGHBOURS + 1))
        for other in sorted(near, key=lambda other: abs(other - n)):
            if domains[other] == domains[n] and set() < (common := overs[n] & overs[other]) < overs[n]:
                yield node, common
                break


def _in_two_parts(node: Node, x: Node, placement: Placement, first: set[Axis]) -> Node:
    source, reduced = node.operands[0], node.attrs["dims"]
    digits = [(dim, axis) for dim in range(x.ndim) for axis in placement.digits(source, dim)]
    groups = {dim: tuple(n for n, digit in enumerate(digits) if digit[0] == dim) for dim, _ in digits}
    shape = tuple(axis.extent for _, axis in digits)
    x = _like(x, "reshape", (x,), shape, groups=tuple((own, (dim,)) for dim, own in groups.items()))
    for is_first in (True, False):
        dims = tuple(n for n, (dim, a) in enumerate(digits) if dim in reduced and (a in first) == is_first)
        shape = tuple(1 if n in dims else size for n, size in enumerate(shape))
        x = _like(node, "reduce", (x,), shape, function=node.label, dims=dims)
    kept = tuple(((dim,), own) for dim, own in groups.items() if dim not in reduced)
    return _like(node, "reshape", (x,), node.shape, groups=kept)


def _like(model: Node, op: str, operands: tuple[Node, ...], shape: Shape, **attrs: object) -> Node:
    """A node whose values are of the same type as the model's."""
    node = Node(op, operands, shape, model.dtype, attrs or model.attrs)
    node.fits = model.fits
    return node
