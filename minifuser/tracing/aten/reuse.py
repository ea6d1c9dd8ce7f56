"""Finds the large tensors that a region may overwrite with a result, since nothing reads them afterwards."""

import operator
from collections import Counter
from collections.abc import Collection, Hashable, Sequence

import torch
from torch.fx import Graph, Node

from minifuser.tracing.aten.nodes import (
    aten,
    bases,
    byte_count,
    is_builtin,
    is_dense,
    is_single,
    misplaced_dims,
    reading,
    results,
    same_elements,
    static,
    traced,
    written_operands,
)
from minifuser.tracing.aten.regions import Region

MIN_BYTES = 32 << 20  # a write in place costs the host more, so it is for kernels that outlast the host

# Any other op might return, or keep, a tensor that is still in use elsewhere.
_GIVE_FRESH_MEMORY = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward)


def find_reuse(graph: Graph, steps: Sequence[Node | Region], donated: Collection[Node]) -> dict[Node, Node]:
    """For outputs of regions, the input that each can be written to. The caller gives up `donated`."""
    memory = _memories(graph)
    owned = {memory[node] for node in donated}
    shared: set[Hashable] = set()
    last_reader: dict[Hashable, Node | Region] = {}
    for step in steps:
        read = [memory[x] for x in (step.operands if isinstance(step, Region) else step.all_input_nodes)]
        last_reader.update(dict.fromkeys(read, step))
        if isinstance(step, Region):
            owned.update(memory[node] for node in step.outputs)
        elif getattr(step.target, "overloadpacket", None) in _GIVE_FRESH_MEMORY:
            owned.update(memory[node] for node in (step, *step.users) if node is step or _is_item(node))
        elif step.op == "placeholder" and step not in donated:
            shared.add(memory[step])
        elif not is_builtin(step):
            shared.update(read)  # the graph's own results among them

    found: dict[Node, Node] = {}
    for region in (step for step in steps if isinstance(step, Region)):
        inputs = [node for node in region.operands if results(node)]
        uses = Counter(memory[node] for node in inputs)
        written = {memory[x] for node in region.nodes for x in written_operands(node)}
        dying = [
            node
            for node in inputs
            if memory[node] in owned and memory[node] not in shared and last_reader[memory[node]] is region
            if uses[memory[node]] == 1 and memory[node] not in written and byte_count(node) >= MIN_BYTES
            if not is_single(node)  # the regions of a batch may share it
        ]
        for output in (node for node in region.outputs if memory[node] not in shared):
            if (target := next((x for x in dying if _fits(traced(output), traced(x))), None)) is not None:
                dying.remove(target)
                found[output] = target
    return found


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem


def _memories(graph: Graph) -> dict[Node, Hashable]:
    """The graph says which nodes share memory. Only of its inputs does it take tracing's word."""
    inputs = {
        node: x.untyped_storage()._cdata
        for node in graph.find_nodes(op="placeholder")
        for x in results(node)
        if x.layout == torch.strided
    }
    return {node: inputs.get(base, base) for node, base in bases(graph).items()}


def _fits(result: torch.Tensor, target: torch.Tensor) -> bool:
    if (reading(result), result.device) != (reading(target), target.device) or not is_dense(target):
        return False
    if same_elements(result, target):
        return True
    counts = {static(x.numel()) for x in (result, target)}
    is_plain = len(counts) == 1 and None not in counts and static(target.storage_offset()) == 0
    return is_plain and result.is_contiguous() and target.is_contiguous() and not misplaced_dims(result)
