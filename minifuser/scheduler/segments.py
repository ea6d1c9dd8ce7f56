"""A segment: the part of a graph that one kernel computes, if the device has room for it."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from minifuser.ir import sizes
from minifuser.ir.graph import Node, topological
from minifuser.ir.sizes import Shape, Size
from minifuser.lowering.arrange import MAX_ROW_VECTOR, MAX_TEAMS
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.bundles import scatters_stores
from minifuser.lowering.indexing import linear_form
from minifuser.lowering.refusal import Refusal
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.heuristics.column_sums import column_sum_capacity
from minifuser.scheduler.problem import state_bytes
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.facts import Facts
from minifuser.specialize.signature import Buffer

MIN_ROWS_PER_GROUP = 8  # with fewer, partial sums are about as large as what they sum
QUICK_BUNDLE = 1 << 15  # elements, that a block reads in about the time of a launch
UNRELATED = "it shares no tensor with an earlier kernel"

Lowering: TypeAlias = Callable[[ConcreteGraph, Mapping[Node, Buffer], Mapping[Node, Buffer]], Body]
_Spread: TypeAlias = Mapping[Scalar, set[Shape]]


@dataclass(eq=False)
class Segment:
    targets: dict[Node, Buffer]
    sources: dict[Node, Buffer]  # what it loads of earlier segments' targets
    nodes: list[Node]  # what it computes
    body: Body
    reason: str = ""  # why it is not part of an earlier segment

    @property
    def launches(self) -> int:
        return 2 if self.body.trailing else 1

    @property
    def bytes_read(self) -> Size:
        """With each tensor counted once."""
        return sizes.total(map(footprint, dict.fromkeys(load.buffer for load in self.body.having("load"))))

    @property
    def bytes_written(self) -> Size:
        alive = {store.buffer for store in self.body.stores}
        return sizes.total(
            sizes.product(x.shape) * b.dtype.itemsize for x, b in self.targets.items() if b in alive
        )


def footprint(buffer: Buffer) -> Size:
    """Its distinct bytes."""
    moving = (size for size, stride in zip(buffer.shape, buffer.strides, strict=True) if stride != 0)
    return sizes.product(moving) * buffer.dtype.itemsize


def broadcast_later(graph: ConcreteGraph) -> dict[Node, set[Shape]]:
    """The values that are spread over larger tensors before anything reduces them, with their shapes."""
    found: dict[Node, set[Shape]] = {}
    for node in reversed(topological(graph.results)):
        grows = node.op in ("elementwise", "expand")
        for operand in () if node.op == "reduce" else node.operands:
            if grows and operand.shape != node.shape:
                found.setdefault(operand, set()).add(node.shape)
            if node in found:
                found.setdefault(operand, set()).update(found[node])
    return found


@dataclass(frozen=True)
class SegmentBuilder:
    graph: ConcreteGraph
    device: DeviceModel
    lower: Lowering
    spread: Mapping[Node, set[Shape]]  # see `broadcast_later`
    overlapped: Container[Node]  # see `overlapped_values`

    def __call__(self, targets: dict[Node, Buffer], sources: dict[Node, Buffer]) -> Segment:
        """Raises `Refusal` if that is no kernel, or a poor one."""
        if not targets:
            return Segment({}, {}, [], Body.over((), (), stores=()))
        reached = topological(targets, sources.__contains__)
        computed = [node for node in reached if node not in sources]
        if self.overlapped and _slices_any(computed, self.overlapped):
            raise Refusal("its overlapping slices would compute each element of a value many times")
        body = self.lower(self.graph, targets, sources)
        stores = zip(targets, body.stores, strict=True)
        spread = {store: self.spread[node] for node, store in stores if node in self.spread}
        if body.trailing:
            _check_trailing(body, spread, self.graph.facts, self.device)
        if body.folded:
            _check_bundle(body, spread, self.graph.facts, self.device)
        if body.totals and scatters_stores(body, self.graph.facts):
            raise Refusal("it lies in memory in another order than the rows that the kernel reduces")
        loaded = {node: sources[node] for node in reached if node in sources}
        return Segment(targets, loaded, computed, body)


def _slices_any(nodes: list[Node], values: Container[Node]) -> bool:
    """Whether one of `nodes`, which are in order, slices what comes from one that is among `values`."""
    derived: set[Node] = set()
    for node in nodes:
        if node in values or not derived.isdisjoint(node.operands):
            derived.add(node)
    return any(node.op == "take_slice" for node in derived)


def _check_trailing(body: Body, spread: _Spread, facts: Facts, device: DeviceModel) -> None:
    _, rows, width = body.extents
    if not body.deferred.isdisjoint(spread):
        raise Refusal("it reduces other axes, and the kernel that uses it can compute it for free")
    if facts.less(column_sum_capacity(state_bytes(body.trailing), device), width):
        raise Refusal("its sums over rows are too wide to stay on chip")
    if body.groups and facts.less(rows, MIN_ROWS_PER_GROUP):
        raise Refusal("its partial sums would move more bytes than reading the input again")


def _check_bundle(body: Body, spread: _Spread, facts: Facts, device: DeviceModel) -> None:
    """A block must take whole bundles, which is worth it only if that saves reading their rows again."""
    (_, rows, width), size, most = body.extents, body.folded[0].extent, MAX_TEAMS

    def is_shared(stores: Iterable[Scalar]) -> bool:
        return any(map(body.runs_over_bundle, topological(stores)))

    def is_large(store: Scalar) -> bool:
        shapes = sorted(spread.get(store, ()), key=str)  # so that the guards are the same in each process
        return not body.per_row(store) or any(facts.less(rows, sizes.product(shape)) for shape in shapes)

    if not is_shared(filter(is_large, body.stores)):
        if not is_shared(spread):
            raise Refusal("it reduces other axes than the kernel does, and no large tensor needs the result")
        if facts.less(rows, size * device.sms) and facts.less(QUICK_BUNDLE, size * width):
            raise Refusal("so few blocks would take all the rows, that a launch of its own is quicker")
    along_rows = [linear_form(x.index).get(body.rows[-1]) == 1 for x in body.large_accesses]
    if facts.less(most, size) and any(along_rows):  # a thread that transposes has room for few rows
        most *= facts.alignment([size], MAX_ROW_VECTOR if all(along_rows) else 2)
    if facts.less(min(most, device.shared_bytes // (4 * state_bytes(body.totals))), size):
        raise Refusal("too many rows would have to share a total")
