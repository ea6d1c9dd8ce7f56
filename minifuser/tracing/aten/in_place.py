"""Writes in place where eager does.

Tracing turns an update into an op that makes a new tensor, and copies that into the input at the end. For one
row of a large cache that is two passes over all of it. Here an update goes back to its target's memory, if
the graph owns that memory and nothing reads its old contents later.

A **version** is a tensor of the functional graph together with its views. A **window** is the view that a
`slice_scatter` or its like replaces.
"""

import operator
import re
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from minifuser.tracing.aten.custom_ops import call_directly, is_custom_update, other_arguments
from minifuser.tracing.aten.edits import fake_call, insert, insert_traced, replace, views_over
from minifuser.tracing.aten.fallbacks import is_fusable_tensor
from minifuser.tracing.aten.nodes import (
    LAUNCH_BYTES,
    SAVED,
    aten,
    bases,
    byte_count,
    first_operand,
    is_builtin,
    is_view,
    op_name,
    reading,
    reads_elements,
    results,
    same_elements,
    static,
    tensor_bytes,
    traced,
)
from minifuser.tracing.aten.rules import find_rule
from minifuser.tracing.aten.scatter_rules import IN_PLACE, SCATTERS, beats_pytorch, written_bytes

MAX_FUSED_UPDATES = 8  # of one tensor in a row: each makes a kernel choose among more pieces
MAX_FUSED_LARGE_UPDATES = 2

_WINDOWS: dict[Any, OpOverload] = {
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}
# These would copy their first operand. Any other op goes in place only to save a copy back into its target.
_PARTIAL_WRITES = re.compile(r"\.(_foreach_|(_unsafe_)?index_|(masked_)?scatter|put$)")


def write_in_place(graph: Graph) -> None:
    if any(map(update_targets, graph.nodes)):
        _Rewriter(graph).run()


def update_targets(node: Node) -> list[Node]:
    """The tensors of which `node` gives updated copies."""
    if is_custom_update(node):
        found: Any = node.kwargs["_all_bases"]
    else:
        found = node.args[0] if node.target in _WINDOWS or _in_place_form(node) else []
    return [found] if isinstance(found, Node) else list(found)


def _in_place_form(node: Node) -> OpOverload | None:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view or op is aten.copy.default:
        return None
    if _may_fuse(node) and not _PARTIAL_WRITES.search(op_name(node)):
        return None
    name = op._opname.removeprefix("_unsafe_").removesuffix("_functional")
    twin = getattr(getattr(aten, f"{name}_", None), op._overloadname, None)
    if twin is None or torch.Tag.inplace_view in twin.tags:
        return None
    names = [[argument.name for argument in each._schema.arguments] for each in (op, twin)]
    return twin if names[0] == names[1] else None


def _may_fuse(node: Node) -> bool:
    return bool(find_rule(node.target)) and all(is_fusable_tensor(x, on_cpu=True) for x in results(node))


def _new_versions(node: Node) -> list[Node | None]:
    """One for each target; None if nothing uses it."""
    if isinstance(traced(node), Tensor):
        return [node]
    items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    count = len(traced(node))
    return [items.get(position) for position in range(count - len(update_targets(node)), count)]


def _window(node: Node) -> Any:
    return fake_call(node.graph, _WINDOWS[node.target], node.args[0], *node.args[2:], **node.kwargs)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.version = bases(graph)
        self.moved_to: dict[Node, Node] = {}  # the versions that now live in the memory of another
        self.readers: dict[Node, list[Node]] = {}  # of each memory
        self.views: dict[tuple[Node, str], Node] = {}  # the first with each memory and layout
        self.repeats: dict[Node, list[Node]] = {}  # the later ones
        self.final_copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.updated_inputs = {first_operand(node) for node in self.final_copies}
        for node in graph.nodes:
            if not is_view(node) and reads_elements(node):
                read = node.all_input_nodes[node.target is aten.copy_.default :]
                for version in {self.version[x] for x in read}:
                    self.readers.setdefault(version, []).append(node)
        self.escaping, self.run_length = self._look_ahead()
        self.written: set[Node] = set()

    def _look_ahead(self) -> tuple[set[Node], dict[Node, int]]:
        """The versions that may not live in an input, as the caller takes them or a later one for a new
        tensor; and how many updates follow each version in a row."""
        last = {self.version[node.all_input_nodes[-1]] for node in self.final_copies}
        returned = {self.version[node] for node in self.graph.output_node().all_input_nodes}
        escaping = {version for version in returned if version not in last or SAVED in version.meta}
        run_length: dict[Node, int] = {}
        for node in reversed(self.graph.nodes):
            targets = update_targets(node)
            for target, new in zip(targets, _new_versions(node) if targets else [], strict=True):
                length = 1 + run_length.get(new or node, 0)
                run_length[self.version[target]] = max(length, run_length.get(self.version[target], 0))
                if new in escaping:
                    sources = node.all_input_nodes[:2] if node.target in _WINDOWS else [target]
                    escaping.update(self.version[x] for x in sources)
        return escaping, run_length

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if isinstance(node.target, OpOverload) and is_view(node) and isinstance(traced(node), Tensor):
                self._first_like(node)
            elif targets := update_targets(node):
                pairs = list(zip(targets, _new_versions(node), strict=True))
                if is_custom_update(node):
                    self._call_custom_op(node, pairs)
                elif node.target in _WINDOWS:
                    self._write_window(node)
                else:
                    self._call_in_place_form(node, pairs)
        for node in self.final_copies:
            target, value = first_operand(node), node.all_input_nodes[-1]
            if self._is_same_tensor(value, target, traced(target)):
                node.replace_all_uses_with(target)
                self.graph.erase_node(node)
        for node in self.graph.find_nodes(op="call_function", target=aten.copy.default):
            if not node.users:
                self.graph.erase_node(node)

    def _memory(self, node: Node) -> Node:
        version = self.version[node]
        return self.moved_to.get(version, version)

    def _memories_in(self, arguments: Any) -> set[Node]:
        found: set[Node] = set()
        torch.fx.map_arg(arguments, lambda node: found.add(self._memory(node)))
        return found

    def _is_same_tensor(self, node: Node, within: Node, layout: Tensor) -> bool:
        return self._memory(node) is self._memory(within) and same_elements(traced(node), layout)

    def _first_like(self, view: Node) -> Node:
        fake = traced(view)
        layout = str((fake.shape, fake.stride(), fake.storage_offset(), reading(fake)))
        first = self.views.setdefault((self._memory(view), layout), view)
        if first is not view:
            self.repeats.setdefault(first, []).append(view)
        return first

    def _write_window(self, node: Node) -> None:
        target, value, layout = first_operand(node), node.all_input_nodes[:2][-1], _window(node)
        if self._memory(value) is self._memory(target):
            if self._memory(target) in self.written and self._is_same_tensor(value, target, layout):
                self._move(node, target)  # the window has been updated in place
        elif self._may_overwrite(node, target, node) and self._pays(target, tensor_bytes(layout)):
            added = insert(node, _WINDOWS[node.target], target, *node.args[2:], **node.kwargs)
            self.version[added] = self.version[target]
            # A kernel writes in place only if it reads the old elements through the tensor that it writes.
            window = self._first_like(added)
            for repeat in self.repeats.pop(window, []):
                repeat.replace_all_uses_with(window)
            if value.target is aten.copy.default and not _may_fuse(value) and len(value.users) == 1:
                source: Any = value.args[1]
                value = value if self._memory(source) is self._memory(target) else source
            insert_traced(node, layout, aten.copy_.default, window, value)
            self._move(node, first_operand(node))

    def _pays(self, target: Node, written: int) -> bool:
        """For an update that could fuse with its neighbours instead."""
        memory = self._memory(target)
        if memory.op == "placeholder" or memory in self.written:
            return True
        most_fused = MAX_FUSED_LARGE_UPDATES if byte_count(target) >= LAUNCH_BYTES else MAX_FUSED_UPDATES
        if self.run_length[self.version[target]] > most_fused or not is_fusable_tensor(traced(target), True):
            return True
        producer = first_operand(memory) if memory.target is operator.getitem else memory
        spared = byte_count(target) - 2 * written
        return not find_rule(producer.target) and spared >= max(LAUNCH_BYTES, 2 * written)

    def _call_in_place_form(self, node: Node, pairs: list[tuple[Node, Node | None]]) -> None:
        memories = {self._memory(target) for target, _ in pairs}
        if len(memories) < len(pairs) or not all(self._may_overwrite(node, *pair) for pair in pairs):
            return
        is_input = any(memory.op == "placeholder" for memory in memories)
        is_copied_back = is_input or any(user.target in _WINDOWS for user in node.users)
        if not (is_copied_back or _PARTIAL_WRITES.search(op_name(node))):
            return
        # A list op may take an element twice, as in a square.
        others = [x for x in (*node.args[1:], *node.kwargs.values()) if len(pairs) == 1 or x != node.args[0]]
        if memories & self._memories_in(others):
            return
        if find_rule(node.target, SCATTERS) and self._fuses_better(node):
            return
        if node.target is aten._unsafe_index_put.default:
            insert_traced(node, None, aten._index_put_impl_.default, *node.args, **node.kwargs, unsafe=True)
        else:
            twin = _in_place_form(node)
            result = traced(first_operand(node)) if twin in IN_PLACE else None
            insert_traced(node, result, twin, *node.args, **node.kwargs)
        self._move_all(node, pairs)

    def _fuses_better(self, scatter: Node) -> bool:
        """A fused one writes all of its target. That pays if it is small, or has a user to fuse with."""
        target = first_operand(scatter)
        if not (_may_fuse(scatter) and beats_pytorch(scatter)):
            return False
        if (written := written_bytes(scatter)) >= max(byte_count(target), LAUNCH_BYTES):
            return True
        is_alone = byte_count(scatter) >= LAUNCH_BYTES and not any(find_rule(x.target) for x in scatter.users)
        return not is_alone and not self._pays(target, written)

    def _call_custom_op(self, node: Node, pairs: list[tuple[Node, Node | None]]) -> None:
        taken = self._memories_in(other_arguments(node))
        for position, (target, new) in enumerate(pairs):
            if self._memory(target) in taken or not self._may_overwrite(node, target, new):
                target = insert(node, aten.copy.default, target, target)
                pairs[position], self.version[target] = (target, new), target
            taken.add(self._memory(target))
        call = call_directly(node, [target for target, _ in pairs])
        self.version[call] = call
        self._move_all(node, pairs)

    def _may_overwrite(self, node: Node, target: Node, new: Node | None) -> bool:
        memory, old = self._memory(target), traced(target)
        if not isinstance(old, Tensor) or old.layout != torch.strided or not _has_distinct_elements(old):
            return False
        readers = self.readers.get(memory, [])
        if memory.op == "placeholder":
            is_ours = memory in self.updated_inputs and new not in self.escaping
        else:  # another library's op, such as a collective, may still be reading
            is_private = all(is_builtin(x) or is_custom_update(x) for x in readers)
            is_ours = is_builtin(memory) and is_private
        if not is_ours:
            return False
        later = (x for x in readers if self.position[x] > self.position[node])
        if not all(self._replaces_window_around(x, target) for x in later):
            return False
        return new is None or self._can_take_layout(new, target)

    def _replaces_window_around(self, reader: Node, target: Node) -> bool:
        """Then the reader takes nothing from `target`: it puts the updated view back into its base."""
        if reader.target not in _WINDOWS or self._memory(reader.all_input_nodes[:2][-1]) is self._memory(
            target
        ):
            return False
        window = _window(reader)
        while not (isinstance(traced(target), Tensor) and same_elements(traced(target), window)):
            if not is_view(target):
                return False
            target = first_operand(target)
        return True

    def _can_take_layout(self, new: Node, target: Node) -> bool:
        old, fresh = traced(target), traced(new)
        if (reading(old), str(old.shape)) != (reading(fresh), str(fresh.shape)):
            return False
        if same_elements(old, fresh) and byte_count(target) == byte_count(self._memory(target)):
            return True
        try:
            views = views_over(new, target)
        except (RuntimeError, ValueError):  # a view that needs the new tensor's strides
            return False
        users = [user for view in views for user in view.users]
        if any("as_strided" in op_name(x) or is_custom_update(x) for x in users):
            return same_elements(old, fresh)
        return self._memory(target).op == "placeholder" or all(
            is_view(x) or x.target in _WINDOWS for x in users
        )

    def _move_all(self, node: Node, pairs: list[tuple[Node, Node | None]]) -> None:
        for target, new in pairs:
            if new is not None:
                self._move(new, target, self.position[node])
        if pairs[0][1] is not node:
            self.graph.erase_node(node)

    def _move(self, new: Node, target: Node, now: int | None = None) -> None:
        """The version `new` is `target` from here on."""
        memory = self.moved_to[new] = self._memory(target)
        now = self.position[new] if now is None else now
        waiting = [x for x in self.readers.get(memory, []) if self.position[x] > now]
        self.readers[memory] = waiting + self.readers.get(new, [])
        self.written.add(memory)
        replace(new, target)


def _has_distinct_elements(tensor: Tensor) -> bool:
    return all(
        static(stride) != 0 or static(size) == 1
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
