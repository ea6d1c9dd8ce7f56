"""Cuts a concrete graph into kernels.

Results, reductions and scans are the roots. Each, in order, joins an earlier kernel if lowering takes the two
together, or else starts a new one. The pointwise values that a root needs are computed again in its kernel,
unless storing them moves fewer bytes. Kernels are bounded in size, so planning is near linear.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from minifuser.errors import CompileError
from minifuser.ir import dtypes, sizes
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.graph import Node, topological
from minifuser.ir.sizes import Size
from minifuser.lowering.inplace import can_write_in_place
from minifuser.lowering.refusal import Refusal
from minifuser.scheduler import cuts
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.overlaps import ROOTS, overlapped_values
from minifuser.scheduler.regrouping import join_neighbours, write_later
from minifuser.scheduler.segments import (
    UNRELATED,
    Lowering,
    Segment,
    SegmentBuilder,
    broadcast_later,
    footprint,
)
from minifuser.scheduler.traffic import Recipe, weigh
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.layout import dense_strides
from minifuser.specialize.signature import Buffer
from minifuser.specialize.simplify import VIEWS, is_exact

MAX_CANDIDATES = 4  # the earlier kernels that a root tries
SMALL_ELEMENTS = 1 << 20  # a kernel with fewer takes about as long as its launch
LAUNCH_BYTES = 4 << 20  # that memory could move in the time of a launch


def segment(
    graph: ConcreteGraph,
    device: DeviceModel,
    lower: Lowering,
    regroupings: Iterable[Callable[[ConcreteGraph], ConcreteGraph | None]],
) -> tuple[ConcreteGraph, list[Segment]]:
    """`lower` gives the body that stores some nodes and loads others, or raises `Refusal`. A regrouping may
    offer another graph with the same results. The cheapest comes back, with its segments."""

    def cut(graph: ConcreteGraph) -> list[Segment]:
        build = SegmentBuilder(graph, device, lower, broadcast_later(graph), set(overlapped_values(graph)))
        return _Segmenter(graph, build).run()

    segments = cut(graph)
    for regroup in regroupings:
        if offered := regroup(graph):
            with suppress(CompileError):
                if not graph.facts.less(_cost(segments), _cost(other := cut(offered))):
                    graph, segments = offered, other
    return graph, segments


def _cost(segments: list[Segment]) -> Size:
    return sizes.total(x.bytes_read + x.bytes_written + x.launches * LAUNCH_BYTES for x in segments)


@dataclass
class _Segmenter:
    graph: ConcreteGraph
    build: SegmentBuilder
    segments: list[Segment] = field(default_factory=list)
    buffers: dict[Node, Buffer] = field(default_factory=dict)
    owner: dict[Node, int] = field(default_factory=dict)  # the segment that stores a node
    seen_by: dict[Node, set[int]] = field(default_factory=dict)  # those that compute or load it
    refused: set[tuple[Node, Segment]] = field(default_factory=set)  # stores that a segment cannot add
    newly_seen: list[Node] = field(default_factory=list)

    def run(self) -> list[Segment]:
        results = self.graph.results
        try:
            self.segments.append(self.build({node: self._buffer(node) for node in results}, {}))
        except Refusal:
            self._place_in_order(topological(results))
            for improve in (join_neighbours, write_later):
                self.segments = improve(self.segments, self.build)
        self._protect_inputs()
        return self._without_dead_stores()

    def _buffer(self, node: Node) -> Buffer:
        if node not in self.buffers:
            self.buffers[node] = node.attrs["buffer"] if node.op == "output" else self._temporary(node)
        return self.buffers[node]

    def _temporary(self, node: Node) -> Buffer:
        # A half value that has not been rounded may not even fit its type.
        dtype = node.dtype if is_exact(node) else dtypes.compute_dtype(node.dtype)
        strides = dense_strides(node.shape, self.graph.layouts.dim_order(node))
        return Buffer("keys" if node.op == "argsort" else "temporary", 0, dtype, node.shape, strides)

    def _cone(self, root: Node) -> list[Node]:
        return topological([root], self.owner.__contains__)

    def _place_in_order(self, nodes: list[Node]) -> None:
        """An output that no kernel has to do with yet waits for the one that computes its value anyway."""
        consumed = {operand for node in nodes if node.op != "output" for operand in node.operands}
        waiting: dict[Node, list[Node]] = {}
        order = {node: position for position, node in enumerate(nodes)}
        unrelated: set[Node] = set()  # spares a chain of waiting outputs from walking it once for each
        for root in (node for node in nodes if node.op in ROOTS or node in self.build.overlapped):
            value = root.operands[0]
            may_wait = root.op == "output" and value in consumed and value not in self.seen_by
            cone = topological([root], lambda x: x in unrelated or x in self.owner) if may_wait else []
            if may_wait and not any(node.shape and node in self.seen_by for node in cone):
                waiting.setdefault(value, []).append(root)
                unrelated.update(cone)
            else:
                self._place(root)
            while self.newly_seen:
                ready = [output for value in self.newly_seen for output in waiting.pop(value, ())]
                self.newly_seen.clear()
                unrelated.clear()
                for output in sorted(ready, key=order.__getitem__):
                    self._place(output)
        assert not waiting

    def _related(self, root: Node) -> set[int]:
        """The segments that compute or load a tensor that `root` needs."""
        return {index for node in self._cone(root) if node.shape for index in self.seen_by.get(node, ())}

    def _place(self, root: Node, reason: str = "", may_join: bool = True) -> None:
        pending = [(root, reason)]
        while pending:
            node, reason = pending[-1]
            try:
                if node not in self.owner:
                    (self._join_or_start if may_join else self._start)(node, reason)
                pending.pop()
            except Refusal as refusal:  # even alone it does not lower, so parts of it become roots
                before = len(self.owner)
                for piece, repeats_work in cuts.pieces(node, self.owner):
                    self._place(piece, str(refusal), may_join=not repeats_work)
                if len(self.owner) == before:
                    if (middle := cuts.middle(node, self.owner)) is None:
                        raise CompileError(f"{_name(node)} does not lower, even alone") from refusal
                    pending.append((middle, str(refusal)))

    def _join_or_start(self, root: Node, reason: str) -> None:
        related = self._related(root)
        self._store_what_pays(root, before=max(related, default=0))
        needs = [self.owner[node] for node in self._cone(root) if node in self.owner]
        last = len(self.segments) - 1
        if last >= 0 and last not in related and self._can_ride_along(root, self.segments[last]):
            related.add(last)
        candidates = sorted((i for i in related.union(needs) if i >= max(needs, default=0)), reverse=True)
        for index in candidates[:MAX_CANDIDATES]:
            try:
                return self._extend(index, root)
            except Refusal as refusal:
                reason = reason or f"{_name(root)}: {refusal}"
        return self._start(root, reason)

    def _can_ride_along(self, root: Node, last: Segment) -> bool:
        """Small work saves a launch in any kernel that it lines up with."""
        if not (root.shape and last.body.axes):
            return True
        alike = (x.operands[0].shape for x in last.targets if x.op == "reduce" and x.shape == root.shape)
        shape = root.operands[0].shape
        return shape in alike and self.graph.facts.less(sizes.product(shape), SMALL_ELEMENTS)

    def _start(self, root: Node, reason: str) -> None:
        self._store_what_pays(root, before=len(self.segments))
        started = self.build({root: self._buffer(root)}, self._sources(root, len(self.segments)))
        started.reason = reason or UNRELATED * bool(self.segments)
        self.segments.append(started)
        self._record(len(self.segments) - 1, root)

    def _sources(self, root: Node, index: int) -> dict[Node, Buffer]:
        return {node: self.buffers[node] for node in self._cone(root) if self.owner.get(node, index) < index}

    def _extend(self, index: int, root: Node) -> None:
        old = self.segments[index]
        sources = self._sources(root, index) | old.sources
        self.segments[index] = replace(
            self.build(old.targets | {root: self._buffer(root)}, sources), reason=old.reason
        )
        self._record(index, root)

    def _record(self, index: int, root: Node) -> None:
        for node in self._cone(root):
            if node not in self.seen_by:
                self.newly_seen.append(node)
            self.seen_by.setdefault(node, set()).add(index)
        self.owner[root] = index

    def _store_what_pays(self, root: Node, before: int) -> None:
        """Has segments up to `before` store the values that are cheaper to load than to compute again."""
        stack, visited = list(root.operands), set()
        while stack:
            node = stack.pop()
            if node in visited or node in self.owner or not node.operands:
                continue
            visited.add(node)
            home = min(self.seen_by.get(node, ()), default=before)
            if home >= before or node.op in VIEWS or not self._try_storing(node, home):
                stack.extend(node.operands)

    def _try_storing(self, node: Node, home: int) -> bool:
        if (node, self.segments[home]) in self.refused:
            return False
        outputs = (
            buffer
            for target, buffer in self.segments[home].targets.items()
            if target.op == "output" and target.operands[0] is node and "path" not in target.attrs
        )
        # A rounded copy will not do: all readers of a value must see the same bits.
        returned = next((b for b in outputs if b.role == "output" and is_exact(node)), None)
        cone = self._cone(node)
        loaded = [
            self.buffers[x] if x in self.owner else x.attrs["buffer"]
            for x in cone
            if x in self.owner or x.op == "input"
        ]
        costly = sum(
            x.op == "elementwise" and ELEMENTWISE[x.label].costly and x.shape == node.shape for x in cone
        )
        recipe = Recipe({buffer: footprint(buffer) for buffer in loaded}, len(cone), costly)
        traffic = weigh(footprint(returned or self._temporary(node)), recipe, in_memory=bool(returned))
        if not traffic.storing_pays(self.graph.facts.less):  # a near tie goes to what needs no memory
            return False
        if returned:
            self.buffers[node], self.owner[node] = returned, home
            return True
        try:
            self._extend(home, node)
        except Refusal:
            self.refused.add((node, self.segments[home]))
            return False
        return True

    def _protect_inputs(self) -> None:
        """An update that some read might see goes to a temporary, and is copied in at the end."""
        copies = []
        last_reader = {x.buffer: n for n, each in enumerate(self.segments) for x in each.body.having("load")}
        writer = {node: n for n, each in enumerate(self.segments) for node in each.targets}
        for update in self.graph.results:
            target = update.attrs["buffer"]
            if target.role != "input":
                continue
            index = writer[update]
            old = self.segments[index]
            if (
                last_reader.get(target, index) <= index
                and target.position not in self.graph.overlapping
                and can_write_in_place(old.body, target)
            ):
                continue
            targets, waiting = {x: buffer for x, buffer in old.targets.items() if x is not update}, []
            for x, dtype in zip(update.operands, (target.dtype, torch.int64), strict=False):
                detour = Buffer("temporary", 0, dtype, x.shape, dense_strides(x.shape, range(x.ndim)))
                targets[Node("output", [x], x.shape, x.dtype, {})] = detour
                waiting.append(Node("input", (), x.shape, x.dtype, {"buffer": detour}))
                self.graph.layouts.infer(waiting[-1])
            self.segments[index] = replace(self.build(targets, old.sources), reason=old.reason)
            copy = self.build({Node("output", waiting, update.shape, update.dtype, update.attrs): target}, {})
            copies.append(
                replace(copy, reason=f"input {target.position} can be written only once all have read it")
            )
        self.segments += copies

    def _without_dead_stores(self) -> list[Segment]:
        loaded: set[Buffer] = set()
        alive = []
        for each in reversed(self.segments):
            stores = tuple(x for x in each.body.stores if x.buffer.role != "temporary" or x.buffer in loaded)
            if stores:
                alive.append(replace(each, body=replace(each.body, stores=stores)))
                loaded.update(load.buffer for load in alive[-1].body.having("load"))
        return alive[::-1]


def _name(root: Node) -> str:
    if root.op != "output":
        return root.label + (f" over dims {list(root.attrs['dims'])}" if root.op == "reduce" else "")
    buffer = root.attrs["buffer"]
    return f"{'output' if buffer.role == 'output' else 'the update of input'} {buffer.position}"
