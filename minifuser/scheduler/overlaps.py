"""Finds the values that overlapping slices, such as a pool's taps, would compute too often."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.graph import Node, topological
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.simplify import VIEWS

MAX_REPEATED_OPS = 48  # for each element: they take about as long as storing it and loading it again
MAX_REPEATED_WINDOWS = 5  # the same, for a value that has taps of its own
MAX_REPEATED_TAP_OPS = 128  # the same, for one whose taps are along other dims than those that gather it
MAX_GATHERED_LOADS = 36  # for each element; the taps along several dims multiply
COSTLY_OPS = 6  # that an exponential or a division counts as
MIN_OVERLAP = 1.5  # the times that slices must cover a value
TAP_SHARE = 0.6  # of a dim, that a slice spans at least if it is a tap

_MOVES = (*VIEWS, "cat", "convert")
ROOTS = ("reduce", "scan", "argsort", "output")


@dataclass(frozen=True)
class _Demand:
    """How often each element of a value is computed, for one element of a root."""

    by_slices: float = 0  # these add up
    by_others: float = 0  # these share
    dims: frozenset[int] = frozenset()  # of the taps above it, from the end

    @property
    def times(self) -> float:
        return self.by_slices + self.by_others

    def __add__(self, other: "_Demand") -> "_Demand":
        by_others = max(self.by_others, other.by_others)
        return _Demand(self.by_slices + other.by_slices, by_others, self.dims | other.dims)


def overlapped_values(graph: ConcreteGraph) -> list[Node]:
    """Those to store. A window's taps along its dims stay together, but two windows on one dim do not."""
    nodes = topological(graph.results)
    gathers = _computed_gathers(nodes)
    shares = {node: _share(graph, node) for node in nodes if node.op == "take_slice" or node in gathers}
    taps = {x: x.attrs["dim"] - x.ndim for x in shares if x in gathers or _spans(graph, x, shares[x])}
    if len(taps) < 2 and not gathers:
        return []
    last_tap: dict[Node, tuple[int, int]] = {}  # below each: its position and its dim, or zeros
    for position, node in enumerate(nodes):
        below = (last_tap[x] for x in node.operands if node.op not in ROOTS)
        last_tap[node] = (position, taps[node]) if node in taps else max(below, default=(0, 0))

    stored, demands, crowded = [], defaultdict[Node, _Demand](_Demand), _crowded(nodes, gathers)
    gathered = set(gathers.values())
    for node in reversed(nodes):
        demand = demands[node]
        if node.op in ("elementwise", "cast"):
            is_enlarged = node in gathered and (demand.times - 1) * _ops(node) > MAX_REPEATED_TAP_OPS
            stored += [node] * (
                node in crowded or is_enlarged or _is_too_often(node, demand, last_tap[node][1])
            )
        if node.op in ROOTS or node in stored[-1:]:
            demand = _Demand(0, 1)
        if node in shares:
            demand = _Demand(demand.times * shares[node], 0, demand.dims | {taps.get(node, 0)} - {0})
        elif node.op not in _MOVES:
            demand = _Demand(0, demand.times, demand.dims)
        for operand in node.operands[: 1 if node in gathers else None]:
            demands[operand] += demand
    return stored


def _computed_gathers(nodes: list[Node]) -> dict[Node, Node]:
    """Those whose index is not data, as in a resize; each with the value that it is a tap of."""
    data, found = set[Node](), {}
    for node in nodes:
        if node.op in ("input", "random") or not data.isdisjoint(node.operands):
            data.add(node)
        if node.op == "gather" and node in data and node.operands[1] not in data:
            found[node] = node.operands[0]
            while found[node].op in (*VIEWS, "convert"):
                found[node] = found[node].operands[0]
    return found


def _crowded(nodes: list[Node], gathers: dict[Node, Node]) -> set[Node]:
    """The values whose taps, times their own, are more loads than a kernel should hold."""
    taps, found = Counter(gathers.values()), set[Node]()
    loads: dict[Node, dict[Node, int]] = {}  # of the nearest gathers below each
    for node in nodes if gathers else ():
        below = {} if node.op in ROOTS else {g: n for x in node.operands for g, n in loads[x].items()}
        count = sum(below.values())
        loads[node] = {node: max(count, 1)} if node in gathers else below
        if count > 1 and taps[node] > 1 and count * taps[node] > MAX_GATHERED_LOADS:
            found.add(node)
            loads[node] = {}
    return found


def _is_too_often(node: Node, demand: _Demand, dim_below: int) -> bool:
    if demand.by_slices < MIN_OVERLAP or not demand.dims:
        return False
    if dim_below:
        return dim_below in demand.dims and demand.times > MAX_REPEATED_WINDOWS
    return (demand.times - 1) * _ops(node) > MAX_REPEATED_OPS


def _share(graph: ConcreteGraph, piece: Node) -> float:
    """Sizes are not guarded: any cut gives the same bits."""
    own, whole = (graph.facts.example(x.shape[piece.attrs["dim"]]) for x in (piece, piece.operands[0]))
    return own / max(whole, 1)


def _spans(graph: ConcreteGraph, piece: Node, share: float) -> bool:
    return share * abs(graph.facts.example(piece.attrs["step"])) >= TAP_SHARE


def _ops(node: Node) -> int:
    """Those on tensors of its size."""
    cone = topological([node], lambda x: x.op in ROOTS or x.op == "expand")
    ops = (ELEMENTWISE[x.label] for x in cone if x.op == "elementwise" and x.shape == node.shape)
    return sum(COSTLY_OPS if op.costly else 1 for op in ops)
