"""What it takes to compute an ATen node again, in the terms of `scheduler.traffic`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from torch.fx import Node

from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.scheduler.traffic import MAX_COSTLY, Recipe
from minifuser.tracing.aten.nodes import byte_count, is_view, op_name, results, typical
from minifuser.tracing.aten.rules import POINTWISE, find_rule

_COSTLY = {name for name, row in ELEMENTWISE.items() if row.costly} | {"addcdiv", "gelu", "silu", "softplus"}
_SLOW = ("sin", "cos", "tan")  # each outlasts its load, all the more where it is broadcast


def cone(roots: Iterable[Node], is_leaf: Callable[[Node], bool]) -> tuple[set[Node], set[Node]]:
    """What `roots` need computed, and the leaves that it reads."""
    inner: set[Node] = set()
    leaves: set[Node] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if is_leaf(node):
            leaves.add(node)
        elif node not in inner:
            inner.add(node)
            stack += node.all_input_nodes
    return inner, leaves


def is_pointwise(node: Node) -> bool:
    return is_view(node) or find_rule(node.target, POINTWISE) is not None


def bytes_read(leaves: Iterable[Node], memory: Mapping[Node, Node]) -> dict[Node, int]:
    """Of each memory that `leaves` view."""
    viewed = Counter[Node]()
    for leaf in filter(results, leaves):
        viewed[memory[leaf]] += byte_count(leaf)
    return {base: min(count, byte_count(base)) for base, count in viewed.items()}


def recipe(value: Node, steps: Collection[Node], reads: Mapping[Node, int]) -> Recipe:
    return Recipe(reads, sum(not is_view(x) for x in steps), sum(_cost(x, value) for x in steps))


def _cost(step: Node, value: Node) -> int:
    name = op_name(step).removeprefix("aten.")
    if name in _SLOW:
        return MAX_COSTLY + 1
    is_product = name == "pow" and isinstance(step.args[1], int | float) and step.args[1] in (2, 3)
    is_costly = name in _COSTLY or name in ("gelu_backward", "silu_backward", "softplus_backward")
    return is_costly and not is_product and _elements(step) >= _elements(value)


def _elements(node: Node) -> int:
    return sum(typical(x.numel()) for x in results(node))
