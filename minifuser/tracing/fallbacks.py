"""Which ops run in PyTorch, and why."""

import operator
import re
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from minifuser.errors import GraphError
from minifuser.ir import dtypes
from minifuser.tracing import nodes
from minifuser.tracing.nodes import NUMBERS, aten, example, first_operand, op_name, results, traced
from minifuser.tracing.rules import find_rule
from minifuser.tracing.translate import translate

# The families that strict mode allows, by the names of their ops.
_BY_DESIGN = {
    "matrix products": r"^aten\.(\w*mm(_v2)?|(add)?mv|v?dot)$",
    "convolutions": r"conv(olution|_|\d)",
    "attention ops": r"^aten\.\w*attention",
    "pooling ops": r"pool",
    "resizes with gradients": r"upsample",
    "scans": r"\.(log)?cum|scan$",
    "sorts": r"\.(sort|topk|kthvalue|(nan)?median|searchsorted)$",
    "scatters": r"\.((as_strided_)?scatter|(_unsafe_)?index_(add|put|reduce)|put$|embedding_dense_backward)",
    "foreach ops": r"\._foreach_|\._fused_(adam|sgd|adagrad)",
    "collectives": r"c10d|_dtensor",
    "random ops that a checkpoint replays": r"rng_state$",
}
# They compute no elements.
_BOOKKEEPING = re.compile(r"\.((new_)?empty|sym_|_assert|_functional_assert|_local_scalar_dense)")


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    by_design: bool  # strict mode allows it


def is_fusable_tensor(tensor: torch.Tensor, on_cpu: bool) -> bool:
    return _refuse_tensor(tensor, on_cpu) is None


def classify(graph: Graph, on_cpu: bool) -> tuple[set[Node], dict[Node, Fallback]]:
    """The nodes that can fuse, and those that compute in PyTorch. The rest are views and bookkeeping."""
    has_gpu = any(x.is_cuda for node in graph.nodes for x in results(node))
    sees_strides = any("as_strided" in op_name(node) for node in graph.nodes)
    fusable: set[Node] = set()
    fallbacks: dict[Node, Fallback] = {}
    for node in graph.nodes:
        if node.op != "call_function" or isinstance(traced(node), NUMBERS):
            continue
        if node.target is operator.getitem:
            if first_operand(node) in fusable:
                fusable.add(node)
            continue
        reason = _refuse(node, on_cpu and not has_gpu, sees_strides)
        name = op_name(node)
        if reason is None:
            fusable.add(node)
        elif family := next((each for each, names in _BY_DESIGN.items() if re.search(names, name)), None):
            fallbacks[node] = Fallback(name, f"{family} are left to PyTorch by design", True)
        elif not (nodes.is_view(node) or _BOOKKEEPING.search(name) or (has_gpu and _is_host_scalar(node))):
            fallbacks[node] = Fallback(name, reason, False)
    return fusable, fallbacks


def _tensors(node: Node) -> list[torch.Tensor]:
    return [x for each in (node, *node.all_input_nodes) for x in results(each)]


def _is_host_scalar(node: Node) -> bool:
    """Dynamo passes a float that varies as a 0-d CPU tensor."""
    return all(x.is_cpu and not x.ndim for x in _tensors(node))


def _refuse(node: Node, on_cpu: bool, sees_strides: bool) -> str | None:
    operands = [traced(operand) for operand in node.all_input_nodes]
    if not results(node) or not all(isinstance(x, (torch.Tensor, *NUMBERS)) for x in operands):
        return "it takes or gives something other than tensors and numbers"
    device = results(node)[0].device
    for tensor in _tensors(node):
        is_scalar = tensor.is_cpu and not tensor.ndim and device.type != "cpu"
        if reason := _refuse_tensor(tensor, on_cpu or is_scalar):
            return reason
        if tensor.device != device and not is_scalar:
            return f"it copies from {tensor.device} to {device}"
    if node.target is aten.copy_.default:
        if first_operand(node).op != "placeholder" or node.users:
            return "it writes to a tensor that is not an input, or its result is read"
    elif find_rule(node.target) is None:
        return "minifuser has no rule for it"
    has_gaps = (not nodes.is_dense(x) or nodes.static(x.storage_offset()) != 0 for x in results(node))
    if sees_strides and not nodes.is_view(node) and any(has_gaps):
        return "its result has gaps in memory, which as_strided may read"
    try:
        translate([node, *(user for user in node.users if user.target is operator.getitem)])
    except GraphError as error:
        return str(error)
    return None


def _refuse_tensor(tensor: torch.Tensor, on_cpu: bool) -> str | None:
    if tensor.is_cpu and not on_cpu:
        return "its tensors are on the CPU: move them to a GPU, or use mf.emulate()"
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"its tensors are on {tensor.device}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a tensor is sparse or nested"
    if tensor.dtype not in dtypes.SUPPORTED:
        return f"minifuser has no {tensor.dtype}"
    if any(example(size) is None for size in (*tensor.shape, *tensor.stride())):
        return "a size depends on data"
    return None
