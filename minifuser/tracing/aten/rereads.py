"""Refines what the partitioner saves, by the bytes that the backward kernels read.

A min-cut counts a saved tensor once, and takes one that is in memory anyway for nearly free. But each lap of
a kernel reads it again. So a kernel gets its own copy of the ops behind a saved value wherever that moves
fewer bytes, as when a norm's gradient finds a ReLU's mask from the input that it reads anyway.

The copy gives the very bits that would have been saved: it starts from tensors that both passes see alike, no
value on the way is rounded in either pass, and the last is rounded in both.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch._functorch.partitioners import NodeInfo, must_recompute
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from minifuser.ir.dtypes import compute_dtype
from minifuser.scheduler.traffic import weigh
from minifuser.tracing.aten.edits import insert
from minifuser.tracing.aten.fallbacks import classify
from minifuser.tracing.aten.nodes import (
    ROUNDED,
    UNROUNDED,
    aten,
    bases,
    byte_count,
    example,
    first_operand,
    is_view,
    results,
    traced,
    written_memory,
)
from minifuser.tracing.aten.recipes import bytes_read, cone, is_pointwise, recipe
from minifuser.tracing.aten.rules import prims
from minifuser.tracing.aten.stages import Stage, find_forward_stores, find_stages

MAX_GROWTH = 1 / 64  # of a value's bytes: what its copy may add to the saved ones, such as a bias
MIN_SHARE = 1 / 16  # of a kernel's largest tensor; the ops of a statistic might be repeated for each element
_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def spare_rereads(
    graph: Graph, info: NodeInfo, saved: list[Node], on_cpu: bool, may_grow: bool
) -> list[Node]:
    """Edits the joint graph, and returns what to save now. That still lists values that nothing reads."""
    fusable = classify(graph, on_cpu)[0]
    base = bases(graph)
    for node in dict.fromkeys(base[x] for x in saved):
        if (
            node.target is aten._softmax.default
            and node in fusable
            and traced(node).ndim
            and all(map(example, traced(node).shape))  # a maximum needs elements
        ):
            fusable.update(_spell_out_softmax(node))
    return _Refiner(graph, info, saved, fusable, MAX_GROWTH * may_grow).run()


def _spell_out_softmax(node: Node) -> list[Node]:
    """Given the statistics of its rows, a softmax is pointwise."""
    x, dims, dtype = first_operand(node), [node.args[1]], traced(node).dtype
    wide = insert(node, prims.convert_element_type.default, x, compute_dtype(dtype))
    top = insert(node, aten.amax.default, wide, dims, True)
    shifted = insert(node, aten.sub.Tensor, wide, top)
    weights = insert(node, aten.exp.default, shifted)
    total = insert(node, aten.sum.dim_IntList, weights, dims, True)
    share = insert(node, aten.reciprocal.default, total)
    product = insert(node, aten.mul.Tensor, weights, share)
    narrow = insert(node, prims.convert_element_type.default, product, dtype)
    node.target, node.args = aten.clone.default, (narrow,)
    node.kwargs = {"memory_format": torch.contiguous_format}
    return [wide, top, shifted, weights, total, share, product, narrow]


class _Refiner:
    def __init__(
        self, graph: Graph, info: NodeInfo, saved: list[Node], fusable: set[Node], growth: float
    ) -> None:
        self.graph, self.growth, self.saved = graph, growth, dict.fromkeys(saved)
        self.memory = bases(graph)
        self.written = written_memory(graph, self.memory)
        self.returned = {self.memory[x] for x in graph.output_node().all_input_nodes}
        in_pytorch, awaited = find_forward_stores(graph, info, fusable)
        self.in_memory = self._memories(in_pytorch) | self.returned  # whether it is saved or not
        self.awaited = self._memories(awaited)
        self.pinned = {self.memory[x] for x in graph.nodes if x.meta.get("recompute") in _SAVING}
        self.starts = self.in_memory | self.pinned | {self.memory[x] for x in saved}  # no copy goes past them

        stages = find_stages(graph, info, fusable)
        staged = {node for stage in stages for node in stage.depths}
        self.steps = set(filter(is_pointwise, fusable - staged))
        gradients = {x for x in info.required_bw_nodes if x.op != "output"}
        backward, read = cone(gradients, self.saved.__contains__)
        self.held = self._memories(read)
        # What is still read once every stage has its copy.
        others = backward - staged - self.steps
        operands = gradients.union(*(x.all_input_nodes for x in others)) - staged
        self.fixed = self._memories(cone(operands, lambda x: x in self.saved or x not in self.steps)[1])
        self.laps = {stage: self._laps(stage) for stage in stages}
        self.costly = Counter[Stage]()  # the steps that copies have added

    def _memories(self, nodes: Iterable[Node]) -> set[Node]:
        return {self.memory[node] for node in nodes}

    def _laps(self, stage: Stage) -> list[set[Node]]:
        return list(map(self._memories, stage.laps(self.steps, self.saved)))

    def run(self) -> list[Node]:
        """The last value goes first, since its copy may read an earlier one."""
        for value in reversed(list(self.graph.nodes)):
            if value in self.held and value in self.steps and value not in self.pinned:
                self._refine(value)
        return list(self.saved)

    def _refine(self, value: Node) -> None:
        def is_source(node: Node) -> bool:
            return node not in self.steps or (node is not value and node in self.starts)

        readers = [stage for stage, laps in self.laps.items() if any(value in lap for lap in laps)]
        largest = max(
            (byte_count(x) for stage in readers for lap in self.laps[stage] for x in lap), default=0
        )
        if not readers or byte_count(value) < MIN_SHARE * largest:
            return
        steps, sources = cone([value], is_source)
        if not all(map(self._can_save, sources)):
            return
        computed = {x for x in steps if not is_view(x)}
        operands = {operand for x in computed for operand in x.all_input_nodes}
        reads = bytes_read((x for x in operands if self.memory[x] not in computed), self.memory)
        added = self._memories(filter(results, sources)) - self.held
        needs = recipe(value, steps, reads)._replace(writes=sum(map(byte_count, added - self.in_memory)))

        def pays(stages: list[Stage], is_dropped: bool) -> bool:
            size = byte_count(value)
            freed = size * (is_dropped and value not in self.returned)
            laps = [lap for stage in stages for lap in self.laps[stage] if value in lap]
            total = needs._replace(costly=needs.costly + max(self.costly[stage] for stage in stages))
            fits = sum(map(byte_count, added)) <= freed + self.growth * size
            is_written = not is_dropped or value in self.in_memory or value in self.awaited
            return fits and weigh(size, total, laps, is_written).recomputing_pays()

        if value not in self.fixed and pays(readers, is_dropped=True):
            self.held.remove(value)
        elif not (readers := [stage for stage in readers if pays([stage], is_dropped=False)]):
            return
        value.meta[ROUNDED] = True
        for node in computed - {value}:
            node.meta[UNROUNDED] = True
        self._save(sources)
        for stage in readers:
            self._give_copy(stage, value, steps)
            self.laps[stage] = self._laps(stage)
            self.costly[stage] += needs.costly

    def _can_save(self, source: Node) -> bool:
        if self.memory[source] in self.written:
            return False
        is_plain = isinstance(traced(source), torch.Tensor | torch.SymInt) and not is_view(source)
        return source in self.saved or (is_plain and not must_recompute(source))

    def _save(self, sources: set[Node]) -> None:
        """They take the place of their saved views, so that a kernel sees one tensor where there is one."""
        views = [x for x in self.saved if x not in sources and self.memory[x] in sources]
        for view in views:
            _, leaves = cone([view], lambda x: not is_view(x) or x not in self.steps)
            if all(map(self._can_save, leaves)):
                del self.saved[view]
                sources = sources | leaves
        self.saved.update(dict.fromkeys(sorted(x for x in sources if x.op != "get_attr")))
        self.held |= self._memories(sources)

    def _give_copy(self, stage: Stage, value: Node, steps: set[Node]) -> None:
        """Also of what lies between `value` and the stage, since others may share that."""

        def is_end(node: Node) -> bool:
            is_saved = node in self.saved and self.memory[node] is not value
            return node is value or is_saved or node not in self.steps

        between, _ = cone([x for node in stage.depths for x in node.all_input_nodes], is_end)
        copies: dict[Node, Node] = {}
        for node in sorted(steps | between):
            if node in steps or any(x in copies for x in node.all_input_nodes):
                with self.graph.inserting_after(node):
                    copy = copies[node] = self.graph.node_copy(node, lambda x: copies.get(x, x))
                copy.meta.pop("partitioner_tag", None)
                self.memory[copy] = self.memory[first_operand(copy)] if is_view(copy) else copy
                self.steps.add(copy)
        for node in stage.depths:
            for operand in filter(copies.__contains__, node.all_input_nodes):
                node.replace_input_with(operand, copies[operand])
