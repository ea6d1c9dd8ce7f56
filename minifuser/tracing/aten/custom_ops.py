"""Custom ops that write to their operands. Tracing wraps each in a call that first copies those."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._ops import OpOverload
from torch.fx import Node

from minifuser.tracing.aten.edits import insert, insert_traced
from minifuser.tracing.aten.nodes import NUMBERS, aten, first_operand, static, traced

_VIEWS = {
    auto_functionalize.AliasViewInfo: aten.alias.default,
    auto_functionalize.AsStridedViewInfo: aten.as_strided.default,
    auto_functionalize.NotView: aten.alias.default,
    auto_functionalize.SliceViewInfo: aten.slice.Tensor,
}


def is_custom_update(node: Node) -> bool:
    is_wrapper = node.target is torch.ops.higher_order.auto_functionalized_v2
    return is_wrapper and isinstance(node.args[0], OpOverload)


def other_arguments(wrapper: Node) -> dict[str, Any]:
    """All but the tensors that the op writes, or writes views of."""
    return {name: x for name, x in wrapper.kwargs.items() if name != "_all_bases"}


def call_directly(wrapper: Node, targets: Sequence[Node]) -> Node:
    """Adds a call that writes to `targets`, and gives the op's own results to their users. The caller does
    the same for the updated tensors, which are the wrapper's last results."""
    op: Any = wrapper.args[0]
    kwargs = other_arguments(wrapper)
    names, types = auto_functionalize.get_mutable_args(op)

    def view(description: Any) -> Any:
        if not isinstance(description, auto_functionalize.ViewInfo):
            return description and list(map(view, description))
        position, *arguments = vars(description).values()
        found = insert(wrapper, _VIEWS[type(description)], targets[position], *arguments)
        if found.target is aten.as_strided.default:
            _count_from_base(found)
        return found

    written = auto_functionalize.read_view_information_from_args(names, types, kwargs, [])
    kwargs |= {name: view(description) for name, description in written.items()}
    returned, is_tuple = traced(wrapper)[: -len(targets)], len(op._schema.returns) > 1
    call = insert_traced(wrapper, returned if is_tuple else returned[0], op, **kwargs)
    for item in [x for x in wrapper.users if x.args[1] in range(len(returned))]:
        if is_tuple:
            item.replace_input_with(wrapper, call)
        else:
            item.replace_all_uses_with(call)
            wrapper.graph.erase_node(item)
    return call


def _count_from_base(view: Node) -> None:
    """Dynamo does not guard offsets, and a layer's cache is often a slice of the model's."""
    base, offset = first_operand(view), view.args[3]
    traced_start = static(traced(base).storage_offset())
    if traced_start is None or _is_measured(offset):
        return
    start = insert_traced(view, traced_start, aten.sym_storage_offset.default, base)
    shift = insert_traced(view, 0, operator.sub, start, traced_start)
    view.update_arg(3, insert(view, operator.add, offset, shift))


def _is_measured(offset: Any) -> bool:
    """Whether the graph reads it from a tensor at each call."""
    if not isinstance(offset, Node) or not isinstance(traced(offset), NUMBERS):
        return False
    return offset.target is aten.sym_storage_offset.default or any(map(_is_measured, offset.all_input_nodes))
