"""Graphs that switch CUDA streams or use events run in PyTorch, op by op.

AOTAutograd moves every update of an input to the end of the graph, past the events that should follow it, and
leaves it to the backend to put each op on its stream.
"""

import warnings
from collections.abc import Callable
from typing import Any, cast

from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import GraphModule, Interpreter, Node

from minifuser.counters import counts
from minifuser.errors import FusionError
from minifuser.options import Options

REASON = "the graph switches streams or uses events"
_EVENT_METHODS = {"streams.record_event": "record", "streams.wait_event": "wait"}


def _stream_index(node: Node) -> int | None:
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def uses_streams(module: GraphModule) -> bool:
    nodes = (node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    return any(_stream_index(x) is not None or str(x.target).startswith("streams.") for x in nodes)


def run_on_streams(module: GraphModule, options: Options) -> Callable[..., Any]:
    if options.strict:
        raise FusionError(f"strict mode is on, and every op would run in PyTorch: {REASON}")
    warnings.warn(f"minifuser leaves a graph to PyTorch: {REASON}", stacklevel=1)

    def run(*inputs: Any) -> Any:
        counts.fallbacks += 1
        # Memory that is freed early may be reused on one stream while another still reads it.
        return _OnStreams(module, garbage_collect_values=False).run(*inputs)

    return run


class _OnStreams(Interpreter):
    def run_node(self, node: Node) -> Any:
        if method := _EVENT_METHODS.get(str(node.target).removesuffix(".default")):
            event, stream = map(get_external_object_by_index, cast(tuple[int, int], node.args))
            with stream:  # torch's own op fails on a torch.cuda.Event
                return getattr(event, method)()
        if (index := _stream_index(node)) is None:
            return super().run_node(node)
        with get_external_object_by_index(index):
            return super().run_node(node)
