"""A graph of Dynamo's on meta tensors, as it would be on the CPU. On the meta device itself nothing fuses,
and PyTorch picks other ops: attention, for one, is spelled out."""

import contextlib
import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import fake_tensor_tls
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from minifuser.tracing.dynamo.updates import example


@contextlib.contextmanager
def taking_meta_constants() -> Iterator[None]:
    """While Dynamo traces, `torch.tensor(..., device="meta")` gives a real tensor, which fake ones refuse."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def uses_meta(module: GraphModule) -> bool:
    return any(isinstance(x, Tensor) and x.is_meta for x in map(example, module.graph.nodes))


def on_cpu(module: GraphModule, inputs: Sequence[Any]) -> tuple[GraphModule, list[Any]]:
    """The inputs are fake tensors, which have no memory either. Those that the graph holds join them."""
    moved, inputs = _with_cpu_devices(module), list(inputs)
    graph = moved.graph
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(held := operator.attrgetter(node.target)(module), Tensor):
            with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
                node.replace_all_uses_with(graph.placeholder(f"held_{node.name}"))
            graph.erase_node(node)
            inputs.append(held)
    return GraphModule(moved, graph), [_fake(x) if isinstance(x, Tensor) and x.is_meta else x for x in inputs]


def _with_cpu_devices(module: GraphModule) -> GraphModule:
    moved = GraphModule(module, copy.deepcopy(module.graph))
    moved.meta = dict(module.meta)
    for node in moved.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _on_cpu)
        if node.op == "get_attr" and isinstance(body := getattr(module, node.target, None), GraphModule):
            setattr(moved, node.target, _with_cpu_devices(body))
    moved.recompile()
    return moved


def _on_cpu(x: Any) -> Any:
    is_meta = x.type == "meta" if isinstance(x, torch.device) else not isinstance(x, Node) and x == "meta"
    return torch.device("cpu") if is_meta else x


def _fake(x: Tensor) -> Tensor:
    mode: Any = TracingContext.get().fake_mode
    with mode, torch.enable_grad():
        memory = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="cpu")
        fake = memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        fake.requires_grad_(x.requires_grad)
        if not x.is_leaf:  # it may be written in place
            fake = torch._C._functions.DelayedError("a traced input has no history", 1)(fake)
    return fake
