"""Passes over `_foreach_*` ops. The main one unrolls chains of them, so that each tensor's chain fuses.

That pays if the tensors are enough for a batch. It also pays if PyTorch would run some op tensor by tensor,
as it does where operands differ in shape. A lone pointwise one stays with PyTorch, which moves no more bytes.
"""

import operator
import re
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from minifuser.tracing.aten.edits import erase_unused, insert_traced
from minifuser.tracing.aten.fallbacks import is_fusable_tensor
from minifuser.tracing.aten.nodes import (
    aten,
    first_operand,
    has_fixed_sizes,
    is_view,
    op_name,
    results,
    traced,
)
from minifuser.tracing.aten.regions import MIN_ALIKE
from minifuser.tracing.aten.rules import POINTWISE, find_rule

_PREFIX = "aten._foreach_"
_NORM = aten._foreach_norm.Scalar
_WITH_A_NUMBER = {"maximum": "clamp_min", "minimum": "clamp_max"}  # torch.maximum takes none


def restore_lerps(graph: Graph) -> None:
    """Dynamo spells `_foreach_lerp_` as `a + (b - a) * weight`, which moves nearly three times the bytes."""
    for node in list(graph.nodes):
        step, weight = _scaled_list(node)
        difference = _list_op(step, aten._foreach_sub.List)
        if difference is None or difference.args[1] != node.args[0] or not isinstance(weight, float):
            continue
        is_floating = all(x.is_floating_point() for x in results(difference))
        if is_floating and _was_lerp(difference) and not _launches_for_each_tensor(difference):
            node.target, node.args = aten._foreach_lerp.Scalar, (node.args[0], difference.args[0], weight)
            erase_unused(node.graph)


def _was_lerp(node: Node) -> bool:
    """The same arithmetic from a user stays, as it differs at infinities. Only the line of source tells."""
    line = (node.stack_trace or "").rpartition('File "')[2].partition("\n")[2]
    return set(re.findall(r"\b_foreach_\w+", line)) == {"_foreach_lerp_"}


def _scaled_list(node: Node) -> tuple[Any, Any]:
    """What `node` adds to its first operand, as a list and a number. The form depends on torch's version."""
    args: Any = node.args
    if node.target is aten._foreach_add.List and not node.kwargs:
        if product := _list_op(args[1], aten._foreach_mul.Scalar):
            return product.args[0], product.args[1]
    elif node.target is aten._foreach_addcmul.Scalar and len(args) == 3 and not node.kwargs:
        weights = {x.args[1] if x.target is aten.full_like.default else None for x in args[1]}
        return args[2], weights.pop() if len(weights) == 1 else None
    return [], None


def _list_op(items: Any, op: Any) -> Node | None:
    """The call of `op` whose results are `items`, in order."""
    if not items or any(x.target is not operator.getitem for x in items):
        return None
    source = first_operand(items[0])
    is_whole = [x.args for x in items] == [(source, n) for n in range(len(results(source)))]
    return source if source.target is op and is_whole and not source.kwargs else None


def unroll_foreach(graph: Graph, on_cpu: bool) -> None:
    candidates = {node for node in graph.nodes if _can_unroll(node, on_cpu)}
    chain = [
        node for node in candidates if _launches_for_each_tensor(node) or _starts_batch(node, candidates)
    ]
    chosen = set(chain)
    for node in chain:
        producers = (first_operand(x) for x in node.all_input_nodes if x.target is operator.getitem)
        consumers = (user for item in node.users for user in item.users)
        found = candidates.intersection([*producers, *consumers]) - chosen
        chain += found
        chosen |= found
    for node in [node for node in graph.nodes if node in chosen]:
        _unroll(node)


def _starts_batch(node: Node, candidates: set[Node]) -> bool:
    if node.target is _NORM:
        return len(results(node)) >= MIN_ALIKE and all(map(has_fixed_sizes, node.all_input_nodes))
    is_many = sum(x.ndim > 0 for x in results(node)) >= MIN_ALIKE and has_fixed_sizes(node)
    return is_many and any(user in candidates for item in node.users for user in item.users)


def _can_unroll(node: Node, on_cpu: bool) -> bool:
    name = op_name(node)
    single = getattr(aten, name.removeprefix(_PREFIX), None) if name.startswith(_PREFIX) else None
    if not (find_rule(single, POINTWISE) or node.target is _NORM):
        return False
    tensors = [x for each in (node, *node.all_input_nodes) for x in results(each)]
    if not results(node) or not all(is_fusable_tensor(x, on_cpu) for x in tensors):
        return False
    if name.endswith(("addcmul", "addcdiv")) and any(isinstance(x, Node) for x in node.args[3:]):
        return False  # its factors are the elements of a tensor
    # All of a kernel's threads read a step count, so that kernel could not also update it.
    counts = (item for item in node.users if not traced(item).ndim)
    return not any(user.target is aten.copy_.default for item in counts for user in item.users)


def _launches_for_each_tensor(node: Node) -> bool:
    lists = [x for x in node.args if isinstance(x, list) and x and isinstance(x[0], Node) and results(x[0])]
    for operands in zip(*lists, strict=True):
        layouts = {(str(x.shape), x.dtype) for x in map(traced, operands)}
        if len(layouts) > 1 or any(find_rule(x.target) and not is_view(x) for x in operands):
            return True
    return False


def _unroll(node: Node) -> None:
    for item in list(node.users):
        position: Any = item.args[1]
        name, kwargs = op_name(node).removeprefix(_PREFIX), dict(node.kwargs)
        args = [x[position] if isinstance(x, list) else x for x in node.args]
        if name in ("addcmul", "addcdiv") and len(args) > 3:
            kwargs["value"] = args.pop()
        if node.target is _NORM:
            name, kwargs = "linalg_vector_norm", kwargs | dict(zip(["dtype"], args[2:], strict=False))
            del args[2:]
        elif not (isinstance(args[-1], Node) and results(args[-1])):
            name = _WITH_A_NUMBER.get(name, name)
        overload = torch._C._jit_resolve_packet(
            f"aten::{name}", *map_arg(args, traced), **map_arg(kwargs, traced)
        )
        op = getattr(getattr(aten, name), overload)
        item.replace_all_uses_with(insert_traced(node, traced(item), op, *args, **kwargs))
        node.graph.erase_node(item)
    node.graph.erase_node(node)
