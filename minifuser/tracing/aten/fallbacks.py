"""Which ops run in PyTorch, and why."""

import operator
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from minifuser.errors import GraphError
from minifuser.ir import dtypes
from minifuser.tracing.aten import nodes
from minifuser.tracing.aten.nodes import NUMBERS, SEED, aten, first_operand, op_name, results, traced
from minifuser.tracing.aten.random_rules import SEEDED
from minifuser.tracing.aten.rules import find_rule
from minifuser.tracing.aten.scatter_rules import IN_PLACE, SCATTERS, beats_pytorch
from minifuser.tracing.aten.strides import visible_gaps
from minifuser.tracing.aten.translate import translate

# The families that strict mode allows, by the names of their ops.
_BY_DESIGN = {
    "matrix products": r"^aten\.(\w*mm(_v2)?|(add)?mv|v?dot)$",
    "convolutions": r"conv(olution|_|\d)",
    "attention ops": r"^aten\.\w*attention",
    "pooling ops": r"pool",
    "cubic and antialiased resizes, and blends of integers,": r"upsample",
    "sums of many overlapping windows": r"\.(col2im|unfold_backward)$",
    "scans": r"\.(log)?cum|scan$",
    "sorts": r"\.(sort|topk|kthvalue|(nan)?median|searchsorted)$",
    "scatters": r"\.((as_strided_)?scatter|(_unsafe)?_?index_(add|copy|fill|put|reduce)|put_?$)"
    r"|\.embedding_dense_backward",
    "foreach ops": r"\._foreach_|\._fused_(adam|sgd|adagrad)",
    "branches, loops and nested regions": r"^(cond|while_loop\w*|invoke_subgraph)$",
    "chunked losses": r"\.token_chunks$",
    "collectives": r"c10d|_dtensor",
    "random ops that a checkpoint replays": r"rng_state$",
}
# They compute no elements.
_BOOKKEEPING = re.compile(r"\.((new_)?empty|sym_|_assert|_functional_assert|_local_scalar_dense)")
MAX_FUSED_PIECES = 6  # of a large cat: a kernel tests every piece for each element
MAX_SMALL_PIECES = 128  # PyTorch joins that many in one launch, where we take several
MAX_LONE_SCAN = 1 << 14  # elements, that one block scans in about the time of a launch
FLEX_ATTENTION = "only Inductor has a kernel for it, and PyTorch builds the whole matrix of scores"


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    by_design: bool  # strict mode allows it


def is_fusable_tensor(tensor: torch.Tensor, on_cpu: bool) -> bool:
    return _refuse_tensor(tensor, on_cpu) is None


def can_fuse(node: Node, on_cpu: bool) -> bool:
    return _refuse(node, on_cpu) is None


def uses_gpu(graph: Graph) -> bool:
    return any(x.is_cuda for node in graph.nodes for x in results(node))


def classify(
    graph: Graph, on_cpu: bool, batch_invariant: bool = False
) -> tuple[set[Node], dict[Node, Fallback]]:
    """The nodes that can fuse, and those that compute in PyTorch. The rest are views and bookkeeping."""
    has_gpu, with_gaps = uses_gpu(graph), visible_gaps(graph)
    # A fusion can write only to a tensor that it is passed. With the other views of that memory passed too,
    # the steps of a loop over a tensor's slices share a kernel.
    base = nodes.bases(graph)
    targets = (
        first_operand(x) for x in graph.nodes if x.target is aten.copy_.default or x.target in IN_PLACE
    )
    written_in_part = {base[target] for target in targets if nodes.is_view(target)}
    fusable: set[Node] = set()
    fallbacks: dict[Node, Fallback] = {}
    for node in graph.nodes:
        if node.op != "call_function" or isinstance(traced(node), NUMBERS) or SEED in node.meta:
            continue
        if base[node] in written_in_part and nodes.is_view(node):
            continue
        if _regroups_bytes(node) and base[node] not in fusable:  # free in PyTorch, but shifts in a kernel
            continue
        if node.target is operator.getitem:
            if first_operand(node) in fusable:
                fusable.add(node)
            continue
        reason = _refuse(node, on_cpu and not has_gpu)
        name = op_name(node)
        if reason is None and node in with_gaps and not nodes.writes(node):
            fallbacks[node] = Fallback(name, "its result has gaps in memory, which others can see", True)
        elif reason is None and _joins_many(node):
            fallbacks[node] = Fallback(name, "PyTorch joins many pieces faster", True)
        elif reason is None and not batch_invariant and _scans_one_long_row(node):
            fallbacks[node] = Fallback(name, "PyTorch spreads one long scan over the whole GPU", True)
        elif reason is None and find_rule(node.target, SCATTERS) and not beats_pytorch(node):
            fallbacks[node] = Fallback(
                name, "PyTorch is faster at this size than a scatter in a fixed order", True
            )
        elif reason is None:
            fusable.add(node)
        elif family := next((each for each, names in _BY_DESIGN.items() if re.search(names, name)), None):
            fallbacks[node] = Fallback(name, f"{family} are left to PyTorch by design", True)
        elif not (nodes.is_view(node) or _BOOKKEEPING.search(name) or (has_gpu and _is_host_scalar(node))):
            fallbacks[node] = Fallback(name, reason, False)
    return fusable, fallbacks


def _regroups_bytes(node: Node) -> bool:
    return node.target is aten.view.dtype and traced(node).itemsize != traced(first_operand(node)).itemsize


def _joins_many(node: Node) -> bool:
    pieces: Any = node.args[0] if node.target in (aten.cat.default, aten.stack.default) else ()
    is_large = nodes.byte_count(node) >= nodes.LAUNCH_BYTES
    return len(pieces) > (MAX_FUSED_PIECES if is_large else MAX_SMALL_PIECES)


def _scans_one_long_row(node: Node) -> bool:
    if not re.search(_BY_DESIGN["scans"], op_name(node)) or not (x := results(node)[0]).ndim:
        return False
    dim: Any = node.args[1]
    return nodes.typical(x.numel()) == nodes.typical(x.shape[dim]) > MAX_LONE_SCAN


def _tensors(node: Node) -> list[torch.Tensor]:
    return [x for each in (node, *node.all_input_nodes) for x in results(each)]


def _is_host_scalar(node: Node) -> bool:
    """Dynamo passes a float that varies as a 0-d CPU tensor."""
    return all(x.is_cpu and not x.ndim for x in _tensors(node))


def _refuse(node: Node, on_cpu: bool) -> str | None:
    if op_name(node).startswith("flex_attention"):
        return FLEX_ATTENTION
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
    if node.meta.get("unbacked_bindings"):
        return "the size of its result depends on data"
    if node.target is aten.copy_.default:
        if node.users:
            return "its result is read"
    elif node.target in IN_PLACE and (node.users or nodes.viewed(first_operand(node)).op != "placeholder"):
        return "it does not write to an input"
    elif node.target in SEEDED and node.kwargs.get("generator") is not None:
        return "it draws from a generator of its own"
    elif find_rule(node.target) is None:
        return "minifuser has no rule for it"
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
    if not nodes.is_strided(tensor):
        return "a tensor is sparse or nested"
    if tensor.dtype not in dtypes.SUPPORTED:
        return f"minifuser has no {tensor.dtype}"
    return None
