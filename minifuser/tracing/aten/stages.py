"""An estimate, from a joint graph, of what the forward pass stores and of the backward pass's kernels."""

from collections.abc import Container
from dataclasses import dataclass, field

from torch._functorch.partitioners import NodeInfo
from torch.fx import Graph, Node

from minifuser.tracing.aten.nodes import SEED, reads_elements, writes
from minifuser.tracing.aten.recipes import cone, is_pointwise


@dataclass(eq=False)
class Stage:
    """The fusable work on gradients that waits for the same PyTorch op."""

    depths: dict[Node, int] = field(default_factory=dict)  # the reductions that each node waits for in turn

    def laps(self, steps: Container[Node], saved: Container[Node]) -> list[set[Node]]:
        """What it reads at each depth. `steps` are the nodes that are computed wherever they are needed."""
        operands: dict[int, list[Node]] = {}
        for node, depth in self.depths.items():
            if not is_pointwise(node) or any(user not in self.depths for user in node.users):
                operands.setdefault(depth, []).extend(node.all_input_nodes)

        def is_read(node: Node) -> bool:
            return not is_pointwise(node) if node in self.depths else node in saved or node not in steps

        return [cone(roots, is_read)[1] for roots in operands.values()]


def find_stages(graph: Graph, info: NodeInfo, fusable: Container[Node]) -> list[Stage]:
    tangents = {x for x in info.required_bw_nodes if x.op == "placeholder"} - set(info.inputs)
    places = dict.fromkeys(tangents, (0, 0))  # the PyTorch op that a gradient waits for, and its depth
    stages: dict[int, Stage] = {}
    for position, node in enumerate(graph.nodes):
        if before := [places[x] for x in node.all_input_nodes if x in places]:
            start, depth = max(before) if node in fusable else (position, 0)
            if node in fusable:
                stages.setdefault(start, Stage()).depths[node] = depth
                depth += not is_pointwise(node)
            places[node] = start, depth
    return list(stages.values())


def find_forward_stores(
    graph: Graph, info: NodeInfo, fusable: Container[Node]
) -> tuple[set[Node], set[Node]]:
    """The values that are in memory for PyTorch's sake; and those that are likely to be, since a reader waits
    for a later op of PyTorch's."""
    in_pytorch, awaited = {x for x in graph.nodes if x not in fusable}, set[Node]()
    forward, _ = cone(filter(info.is_required_fw, graph.nodes), lambda _: False)
    ready: dict[Node, int] = {}
    for position, node in enumerate(sorted(forward)):
        operands = node.all_input_nodes
        launches = bool(operands) and node not in fusable and reads_elements(node) and SEED not in node.meta
        ready[node] = position if launches else max((ready[x] for x in operands), default=0)
        awaited.update(x for x in operands if ready[x] < ready[node])
        if launches or writes(node):
            in_pytorch.update(operands)
    return in_pytorch, awaited
