"""Changes a concrete graph whose layouts are known."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from minifuser.ir.graph import Node, topological
from minifuser.ir.sizes import Shape
from minifuser.specialize.concretize import ConcreteGraph


def like(model: Node, op: str, operands: Sequence[Node], shape: Shape, **attrs: object) -> Node:
    """A node whose values are of the same kind as the model's. With no `attrs`, it has the model's."""
    node = Node(op, operands, shape, model.dtype, attrs or model.attrs)
    node.fits = model.fits
    return node


def with_results(graph: ConcreteGraph, results: list[Node]) -> ConcreteGraph:
    for node in topological(result.operands[0] for result in results):
        graph.layouts.infer(node)
    return replace(graph, results=results)


def rewrite(graph: ConcreteGraph, change: Callable[[Node, Node], Node]) -> ConcreteGraph:
    """`change` gets each node, and the same with its operands changed already."""
    new: dict[Node, Node] = {}
    for node in topological(graph.results):
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = change(
            node, node if operands == node.operands else like(node, node.op, operands, node.shape)
        )
    results = [new[result] for result in graph.results]
    return graph if results == graph.results else with_results(graph, results)
