"""Where to cut a value that is too much for one kernel."""

from collections import Counter
from collections.abc import Container, Iterator

from minifuser.ir.graph import Node, topological
from minifuser.lowering.lower import MAX_BUFFERS, MAX_VALUES
from minifuser.lowering.paths import count_paths

PIECE_FILL = 0.75  # of a kernel; the op that takes a piece past it must still fit
PIECE_PATHS = 16


def _can_cut(node: Node, stored: Container[Node]) -> bool:
    return bool(node.operands) and node not in stored and node.op != "expand"


def _fill(values: int, loads: int) -> float:
    return max(values / MAX_VALUES, loads / MAX_BUFFERS)


def pieces(root: Node, stored: Container[Node]) -> Iterator[tuple[Node, bool]]:
    """In one sweep from the inputs, the values that about fill a kernel; and for each, whether it does so by
    repeating work. The caller adds each to `stored` before it takes the next."""
    sizes: dict[Node, tuple[int, int]] = {}  # upper bounds, as shared values count twice
    paths: dict[Node, int] = {}
    nodes = [node for node in topological([root], stored.__contains__) if node not in stored]
    uses = Counter(operand for node in nodes for operand in node.operands)
    for node in nodes[:-1]:
        below = [sizes.get(operand, (1, 1)) for operand in node.operands]
        values, loads = 1 + sum(v for v, _ in below), (node.op == "input") + sum(n for _, n in below)
        count = count_paths(node, paths)
        repeats = count >= PIECE_PATHS and uses[node] > 1  # paths multiply where a value is shared
        if repeats or _fill(values, loads) >= PIECE_FILL:
            cone = topological([node], stored.__contains__)
            values, loads = len(cone), sum(x in stored or x.op == "input" for x in cone)
            if (repeats or _fill(values, loads) >= PIECE_FILL) and _can_cut(node, stored):
                yield node, repeats
                continue
        sizes[node], paths[node] = (values, loads), count


def middle(root: Node, stored: Container[Node]) -> Node | None:
    """The value whose own cone is nearest to half of `root`'s, or to half of what a kernel holds."""
    cone = topological([root], stored.__contains__)
    members: dict[Node, int] = {}  # each cone as a bit set
    loads = 0
    for bit, node in enumerate(cone):
        members[node] = 1 << bit
        if node in stored or node.op == "input":
            loads |= members[node]
        for operand in () if node in stored else node.operands:
            members[node] |= members[operand]

    def fill(node: Node) -> float:
        return _fill(members[node].bit_count(), (members[node] & loads).bit_count())

    goal = min(fill(root), 1) / 2
    options = (node for node in cone[:-1] if _can_cut(node, stored))
    return min(options, key=lambda node: abs(fill(node) - goal), default=None)
