"""Turns a cat that only rotates a dim into one slice that wraps around. That is one load in place of two, and
it can be undone at a store."""

from minifuser.ir.graph import Node
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.rewriting import like, rewrite


def wrap_rolls(graph: ConcreteGraph) -> ConcreteGraph:
    def change(old: Node, new: Node) -> Node:
        if old.op != "cat" or [piece.op for piece in old.operands] != ["take_slice"] * 2:
            return new
        (tail, head), dim = old.operands, old.attrs["dim"]
        source, start = head.operands[0], head.shape[dim]
        slices = [(x.operands[0], x.attrs["dim"], x.attrs["start"], x.attrs["step"]) for x in (tail, head)]
        if slices != [(source, dim, start, 1), (source, dim, 0, 1)] or source.shape != old.shape:
            return new
        if dim == [each for each in graph.layouts.dim_order(source) if source.shape[each] != 1][-1]:
            return new  # masks keep vectors, where a division would not
        operands = new.operands[0].operands
        return like(old, "take_slice", operands, old.shape, dim=dim, start=start, step=1, wraps=True)

    return rewrite(graph, change)
