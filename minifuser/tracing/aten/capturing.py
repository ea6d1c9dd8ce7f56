"""Reads from an ATen graph, before it is planned, what CUDA graphs must know about it."""

from collections.abc import Container
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from minifuser.runtime.recording import Capture
from minifuser.tracing.aten import nodes
from minifuser.tracing.aten.nodes import aten, op_name, results


def describe_capture(kind: str, module: GraphModule) -> Capture:
    """Call it while AOTAutograd compiles `module`, its "inference", "forward" or "backward" graph."""
    graph = module.graph
    base, inputs = nodes.bases(graph), graph.find_nodes(op="placeholder")
    written = {base[target] for node in graph.nodes for target in nodes.written_operands(node)}
    addressed = {
        base[x] for node in graph.nodes if "as_strided" in op_name(node) for x in node.all_input_nodes
    }
    seeds = {seed for node in graph.nodes for seed in _host_seeds(node)}
    inner = (node for x in module.modules() if isinstance(x, GraphModule) for node in x.graph.nodes)
    obstacle = next(filter(None, map(_obstacle, inner)), None)
    devices = {x.device for node in graph.nodes for x in results(node) if x.is_cuda}
    if len(devices) != 1:
        obstacle = "it uses several GPUs" if devices else "it has no CUDA tensor"
    elif any(x.is_cpu for node in written for x in results(node)):
        obstacle = "it writes to a tensor on the CPU"
    metadata = TracingContext.get().fw_metadata if kind == "forward" else None

    def positions(found: Container[object]) -> tuple[int, ...]:
        return tuple(position for position, x in enumerate(inputs) if x in found)

    outputs: Any = graph.output_node().args[0]
    first_saved = metadata.num_forward if metadata else None
    saved_seeds = tuple(n for n, x in enumerate(outputs) if _is_seed(x))
    return Capture(
        obstacle, positions(written), positions(addressed), positions(seeds), first_saved, saved_seeds
    )


def _obstacle(node: Node) -> str | None:
    """Waits for the GPU are found by running the graph."""
    if node.op != "call_function":
        return None
    name = op_name(node)
    if torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()):
        return f"{name} is tagged as unsafe for them"
    if name == "with_effects" or "rng_state" in name or "resize" in name or name == "aten.set_":
        return f"{name} has an effect on the host"
    return f"{name} works on the CPU" if _works_on_host(node) else None


def _works_on_host(node: Node) -> bool:
    """Arithmetic on the numbers that a recording is keyed by has the same result each time."""
    if not (on_host := [x for x in results(node) if x.is_cpu]):
        return False
    source = nodes.first_operand(node) if op_name(node) == "getitem" else node
    if "attention" in op_name(source):  # its seeds
        return False
    reads_device = any(x.is_cuda for operand in node.all_input_nodes for x in results(operand))
    return reads_device or nodes.is_draw(node) or not nodes.is_builtin(node) or any(x.ndim for x in on_host)


def _is_seed(x: object) -> bool:
    if not isinstance(x, Node) or op_name(x) != "getitem" or x.args[1] not in (2, 3):
        return False
    return nodes.first_operand(x).target is aten._scaled_dot_product_efficient_attention.default


def _host_seeds(node: Node) -> list[object]:
    """This op reads them on the GPU during a capture, and otherwise on the CPU."""
    if node.target is aten._scaled_dot_product_efficient_attention_backward.default and node.args[9]:
        return list(node.args[7:9])
    return []
