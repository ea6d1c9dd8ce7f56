"""Graphs that switch CUDA streams or use events run in PyTorch, op by op.

AOTAutograd moves every update of an input to the end of the graph, past the events that should follow it, and
leaves it to the backend to put each op on its stream.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import GraphModule, Interpreter, Node

from minifuser.counters import counts

REASON = "the graph switches streams or uses events"


def _stream_index(node: Node) -> int | None:
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def uses_streams(module: GraphModule) -> bool:
    nodes = (node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    return any(_stream_index(x) is not None or str(x.target).startswith("streams.") for x in nodes)


def run_on_streams(module: GraphModule) -> Callable[..., Any]:
    switches = any(_stream_index(node) is not None for node in module.graph.nodes)

    def run(*inputs: Any) -> Any:
        counts.fallbacks += 1
        # Memory that is freed early may be reused on one stream while another still reads it.
        return _OnStreams(module, garbage_collect_values=False).run(*inputs) if switches else module(*inputs)

    return run


class _OnStreams(Interpreter):
    def run_node(self, node: Node) -> Any:
        if (index := _stream_index(node)) is None:
            return super().run_node(node)
        stream: torch.Stream = get_external_object_by_index(index)
        with stream:
            return super().run_node(node)
