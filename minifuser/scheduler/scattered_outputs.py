"""Has the producers of a cat, a roll or a flip write straight into the output that it ends in.

Each becomes a result of its own, with a `path`: the views and cats, innermost first, that take its elements
to their places.
"""

from collections.abc import Iterator

from minifuser.ir import sizes
from minifuser.ir.graph import Node
from minifuser.lowering.places import Path
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.rewriting import like, with_results
from minifuser.specialize.simplify import MAX_CAT_PIECES

RUN_BYTES = 32  # what lies together in the output must be whole sectors
MAX_STEPS = 24  # from an output; a cat divides what is left among its pieces


def scatter_outputs(graph: ConcreteGraph) -> ConcreteGraph | None:
    results = []
    for result in graph.results:
        buffer = result.attrs["buffer"]
        pieces = list(_pieces(graph, result.operands[0], buffer.dtype.itemsize, MAX_STEPS))
        if buffer.role == "output" and pieces[0][1] and len(pieces) <= MAX_CAT_PIECES:
            results += [like(result, "output", [x], x.shape, buffer=buffer, path=path) for x, path in pieces]
        else:
            results.append(result)
    return None if results == graph.results else with_results(graph, results)


def _pieces(graph: ConcreteGraph, node: Node, itemsize: int, steps: int) -> Iterator[tuple[Node, Path]]:
    """A path ends at the last step that placement could not follow by itself."""
    if steps and _reorders(node) and all(_has_long_runs(graph, node, x, itemsize) for x in node.operands):
        for position, operand in enumerate(node.operands):
            for piece, path in _pieces(graph, operand, itemsize, (steps - 1) // len(node.operands)):
                yield piece, (*path, (node, position))
    elif steps and node.op in ("permute", "reshape", "cast", "convert"):
        for piece, path in _pieces(graph, node.operands[0], itemsize, steps - 1):
            if not path:
                yield node, ()
            elif node.op in ("cast", "convert"):
                yield like(node, node.op, [piece], piece.shape), path
            else:
                yield piece, (*path, (node, 0))
    else:
        yield node, ()


def _reorders(node: Node) -> bool:
    """Whether it has each element of its operands once, and not in step with them."""
    is_whole_slice = node.op == "take_slice" and node.shape == node.operands[0].shape
    return node.op == "cat" or (is_whole_slice and (node.attrs["step"] == -1 or "wraps" in node.attrs))


def _has_long_runs(graph: ConcreteGraph, node: Node, piece: Node, itemsize: int) -> bool:
    order = graph.layouts.dim_order(node)
    inner = order[order.index(node.attrs["dim"]) + (node.op != "cat") :]
    return graph.facts.divides(RUN_BYTES, sizes.product(piece.shape[dim] for dim in inner) * itemsize)
