"""Splits a reduction in two, so that its first part can join a kernel that reduces only some of its axes.

A loss's sum over everything becomes a sum of row sums, and a sum over samples and pixels a sum of each
sample's sums.
"""

from collections.abc import Container, Iterator

from minifuser.ir.combiners import REDUCTIONS
from minifuser.ir.graph import Node, topological
from minifuser.lowering.indexing import Axis
from minifuser.lowering.placement import Placement
from minifuser.scheduler.segments import broadcast_later
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.rewriting import like, rewrite

NEIGHBOURS = 8  # the reductions before and after one that it might share a kernel with


def split_reductions(graph: ConcreteGraph) -> ConcreteGraph | None:
    """The graph with all such splits, if there are any. A total that a larger tensor uses stays whole."""
    nodes = topological(graph.results)
    reductions = [node for node in nodes if node.op == "reduce"]
    if len({(node.operands[0].shape, node.shape) for node in reductions}) < 2:
        return None
    kept = broadcast_later(graph)
    placement = Placement(nodes, lambda _: False, reductions[0].operands[0])
    for node in reductions:
        placement.extend(node.operands[0])
    if not (first_parts := dict(_first_parts(reductions, placement, kept))):
        return None

    def change(old: Node, new: Node) -> Node:
        return _in_two_parts(old, new.operands[0], placement, first_parts[old]) if old in first_parts else new

    return rewrite(graph, change)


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
    x = like(x, "reshape", (x,), shape, groups=tuple((own, (dim,)) for dim, own in groups.items()))
    for is_first in (True, False):
        dims = tuple(n for n, (dim, a) in enumerate(digits) if dim in reduced and (a in first) == is_first)
        shape = tuple(1 if n in dims else size for n, size in enumerate(shape))
        x = like(node, "reduce", (x,), shape, function=node.label, dims=dims)
    kept = tuple(((dim,), own) for dim, own in groups.items() if dim not in reduced)
    return like(node, "reshape", (x,), node.shape, groups=kept)
