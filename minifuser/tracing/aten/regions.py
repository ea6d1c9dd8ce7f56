"""Orders an ATen graph into steps: ops that PyTorch runs, and regions that one fusion computes.

PyTorch's ops keep their order. Fusable ops wait until one of those needs their result; the region that then
computes it also takes the nearby work on the same tensors. A region stores only what cannot be computed again
with less traffic, and no second copy for a view. The segmenter cuts a region into kernels.

No work moves across a barrier: an effect, or a write that later nodes read back from memory.
"""

import bisect
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Graph, Node

from minifuser.ir.dtypes import NARROW_FLOATS
from minifuser.scheduler.traffic import weigh
from minifuser.tracing.aten.nodes import (
    ROUNDED,
    SAVED,
    UNROUNDED,
    aten,
    bases,
    byte_count,
    first_operand,
    has_fixed_sizes,
    is_check,
    is_effect,
    is_view,
    misplaced_dims,
    moving_dims,
    reads_elements,
    results,
    traced,
    writes,
    written_memory,
)
from minifuser.tracing.aten.recipes import bytes_read, cone, is_pointwise, recipe

LOOKAHEAD = 4  # PyTorch ops that work may move ahead of: a linear layer's backward pass fits
MAX_HELD = 4  # a value stops waiting once it keeps this many times its own bytes alive
MAX_HELD_INSTEAD = 9 / 8  # of a value's bytes, by not storing it: room for a bias beside a tensor of its size
MIN_ALIKE = 6  # pieces of work that are worth a batch
SMALL_CAST_BYTES = 64 << 10  # of a result that may be made early though nothing saves it
MAX_WAITING_CASTS = 128 << 20  # bytes read and written: by then, one more launch costs little
MAX_JOINT_UPDATES = 16  # of inputs; more would not fit one kernel, so each gets a region, and like ones share

_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    outputs: list[Node]
    device: torch.device
    # Those that are read back from memory elsewhere. All readers of a half value must see the same bits.
    rounded: set[Node]
    batch: int | None = None  # see batches.py

    @cached_property
    def operands(self) -> list[Node]:
        """What it reads from outside."""
        inside = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes if x not in inside))

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *filter(writes, self.nodes)]


def plan_steps(graph: Graph, fusable: set[Node], computing: Iterable[Node]) -> list[Node | Region]:
    """`computing` are the other nodes that launch kernels."""
    return _Planner(graph, fusable, computing).run()


class _Planner:
    def __init__(self, graph: Graph, fusable: set[Node], computing: Iterable[Node]) -> None:
        self.fusable = fusable
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.launches = sorted(self.position[node] for node in computing)
        self.memory = bases(graph)
        self.barriers = [self.position[node] for node in graph.nodes if self._is_barrier(node)]
        self.checks = [self.position[node] for node in graph.nodes if is_check(node)]
        self.views: dict[Node, Node] = {}  # those that are never stored themselves, each with its base
        self.readers: dict[Node, list[Node]] = {}  # of each memory
        for node in graph.nodes:
            if node in fusable and is_view(node) and not self._can_replace_its_base(node):
                self.views[node] = self._base(first_operand(node))
            elif not is_view(node) and reads_elements(node):
                for operand in node.all_input_nodes:
                    self.readers.setdefault(self.memory[operand], []).append(node)
        self.returned = {self.memory[node] for node in graph.output_node().all_input_nodes}
        self.written = written_memory(graph, self.memory)
        # The values that PyTorch reads, directly or through views.
        self.wanted = {self._base(node) for node in fusable if not fusable.issuperset(node.users)}
        casts = [node for node in graph.nodes if self._is_cast(node)]
        self.weight_casts = {
            x
            for x in casts
            if (source := self.memory[first_operand(x)]).op == "placeholder" and source not in self.written
            if self._base(first_operand(x)) is source
            if x in self.returned or 0 < byte_count(x) <= SMALL_CAST_BYTES
        }
        late = [
            x for x in casts if self.readers.get(x) == [graph.output_node()] and x not in self.weight_casts
        ]
        self.late_casts = set(late if len(late) >= MIN_ALIKE else ())
        self.steps: list[Node | Region] = []
        self.stored: set[Node] = set()  # has a tensor or a number at run time
        self.computed: set[Node] = set()  # was part of a region, stored or not
        self.ready_after: dict[Node, int] = {}  # the last PyTorch op that it waits for
        for node in graph.nodes:
            operands = node.all_input_nodes
            if node.op in ("placeholder", "get_attr") or self._is_early_number(node):
                self._run_in_torch(node)
            waits = (
                [self.ready_after.get(x, -1) for x in operands] if node in fusable else [self.position[node]]
            )
            self.ready_after[node] = -1 if node in self.stored else max(waits, default=-1)

    def _is_barrier(self, node: Node) -> bool:
        """Nothing reads the copy into an input that ends a graph, so that may come early."""
        is_last = node.target is aten.copy_.default and first_operand(node).op == "placeholder"
        return is_effect(node) and not (is_last and node in self.fusable)

    def _can_replace_its_base(self, view: Node) -> bool:
        """If nothing else reads the base, and only the order of dims or those of size 1 change, then a region
        can store the view directly. That saves a call of PyTorch."""
        base = first_operand(view)
        if base not in self.fusable or base in self.views or len(base.users) + len(view.all_input_nodes) > 2:
            return False
        before, after = traced(base), traced(view)
        if (
            not isinstance(before, torch.Tensor)
            or not isinstance(after, torch.Tensor)
            or misplaced_dims(after)
        ):
            return False
        return moving_dims(before) == moving_dims(after)

    def _is_early_number(self, node: Node) -> bool:
        """Arithmetic on sizes goes first, so that no region waits for it."""
        return not reads_elements(node) and self.stored >= {*node.all_input_nodes}

    def run(self) -> list[Node | Region]:
        fresh: list[Node] = []  # fusable nodes since the last PyTorch op
        waiting: list[Node] = []
        for node, now in self.position.items():
            if node in self.fusable:
                fresh.append(node)
            is_barrier = self._is_barrier(node)
            if (node in self.fusable and not is_barrier) or node in self.stored:
                continue
            needed = [] if node in self.fusable else [self._base(x) for x in node.all_input_nodes]
            if node.target is not operator.getitem:
                live = [self._base(x) for x in fresh if writes(x) or self._is_used_from(x, now)]
                needed += filter(self._holds_too_much, live)
                waiting, fresh = [x for x in waiting + live if x not in self.computed], []
            if node.op == "output":
                self._flush_updates_apart([x for x in waiting if writes(x)], now)
            if node.op == "output" or is_barrier:
                needed += waiting
            if needed := [x for x in needed if x not in self.stored and not self._is_finished(x)]:
                returned = [x for x in waiting if self.memory[x] in self.returned and x not in self.computed]
                self._flush(needed + self._early_casts(needed, now) + self._unless_waiting(returned), now)
            if node not in self.fusable:
                self._run_in_torch(node)
        return self.steps

    def _is_cast(self, node: Node) -> bool:
        """Of a whole tensor in memory, for PyTorch alone."""
        if node not in self.fusable or node.target not in _CASTS or not has_fixed_sizes(node):
            return False
        source = self._base(first_operand(node))
        return source not in self.fusable and self.fusable.isdisjoint(self.readers.get(node, ()))

    def _early_casts(self, needed: list[Node], now: int) -> list[Node]:
        """The first cast of a weight takes the others along, for one launch."""
        if self.weight_casts.isdisjoint(self.memory[x] for x in needed):
            return []
        end = min(self._next(self.barriers, now), self._next(self.checks, now))
        early = sorted(
            (x for x in self.weight_casts if self.position[x] < end), key=self.position.__getitem__
        )
        self.weight_casts.difference_update(early)
        return [x for x in early if x not in self.computed] if len(early) >= MIN_ALIKE else []

    def _unless_waiting(self, returned: list[Node]) -> list[Node]:
        """The casts of weights' gradients wait for each other, for one launch."""
        casts = self.late_casts.intersection(self.memory[x] for x in returned)
        if sum(byte_count(x) + byte_count(first_operand(x)) for x in casts) >= MAX_WAITING_CASTS:
            return returned
        return [x for x in returned if self.memory[x] not in casts]

    def _flush_updates_apart(self, updates: list[Node], now: int) -> None:
        """The one whose value comes last goes first, and takes along those that it computes on the way."""
        if len(updates) > MAX_JOINT_UPDATES:
            for update in sorted(updates, key=lambda x: -self.position[x.all_input_nodes[-1]]):
                if self._can_write(update, cone([update], self.stored.__contains__)[0], now):
                    self._flush([update], now)

    def _base(self, node: Node) -> Node:
        return self.views.get(node, node)

    def _is_finished(self, node: Node) -> bool:
        return node in self.computed and node not in self.wanted

    def _is_used_from(self, node: Node, now: int) -> bool:
        return any(self.position[user] >= now for user in node.users)

    def _from_memory(self, node: Node) -> tuple[set[Node], dict[Node, int]]:
        """The cone of `node` down to stored values and views of them, and the bytes that it reads of each."""
        inner, leaves = cone([node], lambda x: self._base(x) in self.stored)
        return inner, bytes_read(leaves, self.memory)

    def _holds_too_much(self, node: Node) -> bool:
        if node in self.stored or node in self.computed or writes(node):
            return False
        return sum(self._from_memory(node)[1].values()) > MAX_HELD * byte_count(node)

    def _should_store(self, node: Node) -> bool:
        """Of a value that later regions need. The readers that wait for one PyTorch op share a kernel."""
        inner, reads = self._from_memory(node)
        if not all(map(is_pointwise, inner)) or not self.written.isdisjoint(reads):
            return True
        if UNROUNDED in node.meta and any(x.dtype in NARROW_FLOATS for x in results(node)):
            return False
        readers = [x for x in self.readers.get(self.memory[node], ()) if x not in self.computed]
        laps: dict[int, set[Node]] = {}
        for reader in readers:
            laps.setdefault(self.ready_after[reader], set()).update(
                self.memory[x] for x in reader.all_input_nodes
            )
        end = max((self.position[x] for x in readers), default=0)
        held = sum(count for x, count in reads.items() if self.position[self.readers[x][-1]] < end)
        traffic = weigh(byte_count(node), recipe(node, inner, reads), list(laps.values()))
        return held > MAX_HELD_INSTEAD * byte_count(node) or not traffic.recomputing_pays()

    def _flush(self, needed: list[Node], now: int) -> None:
        by_device: dict[torch.device, list[Node]] = {}
        for node in needed:
            by_device.setdefault(self._device(node), []).append(node)
        for device, roots in by_device.items():
            members, leaves = cone(roots, self.stored.__contains__)
            neighbours = self._neighbours(members | leaves, device, now)
            members |= cone(neighbours, self.stored.__contains__)[0]
            members |= self._parts(members)
            members |= {x for node in members for x in node.users if self._can_write(x, members, now)}
            self._add_region(sorted(members, key=self.position.__getitem__), device)

    def _parts(self, members: set[Node]) -> set[Node]:
        """What must be computed with `members`: the items of a tuple, and views that replace their base."""
        found, stack = set[Node](), list(members)
        while stack:
            for user in stack.pop().users:
                is_part = (user.target is operator.getitem or is_view(user)) and user in self.fusable
                if is_part and not any(user in each for each in (self.views, self.stored, members, found)):
                    found.add(user)
                    stack.append(user)
        return found

    def _device(self, node: Node) -> torch.device:
        return (results(node) or results(first_operand(node)))[0].device

    def _next(self, positions: list[int], now: int, skipped: int = 0) -> int:
        index = bisect.bisect_left(positions, now) + skipped
        return positions[index] if index < len(positions) else len(self.position)

    def _neighbours(self, known: set[Node], device: torch.device, now: int) -> list[Node]:
        """The results that can be computed now from the same tensors, and must be computed soon."""
        horizon = min(self._next(self.barriers, now), self._next(self.launches, now, LOOKAHEAD))
        stack, seen, found = [node for node in known if results(node)], set(known), []
        while stack:
            for user in stack.pop().users:
                if user in seen or user not in self.fusable or user in self.stored or writes(user):
                    continue
                if self.ready_after[user] < now and self.position[user] < horizon:
                    seen.add(user)
                    stack.append(user)
                    shrinks = 2 * byte_count(user) < max(map(byte_count, user.all_input_nodes))
                    is_result = user in self.wanted or (shrinks and not is_view(user))
                    if is_result and user not in self.computed and self._device(user) == device:
                        found.append(user)
        return found

    def _can_write(self, update: Node, members: set[Node], now: int) -> bool:
        """Whether an update of an input can join its value's region: nothing reads the old value later."""
        if update not in self.fusable or update.target is not aten.copy_.default or update in self.computed:
            return False

        def is_done(node: Node) -> bool:
            return node is update or node in members or node in self.computed or node in self.stored

        return (
            (update.args[1] in members or update in members)
            and self.position[update] < min(self._next(self.barriers, now), self._next(self.checks, now))
            and all(map(is_done, self.readers[self.memory[first_operand(update)]]))
        )

    def _add_region(self, members: list[Node], device: torch.device) -> None:
        self.computed.update(members)
        used_later = {self._base(node) for node in members if not self.computed.issuperset(node.users)}
        outputs, rounded = [], {node for node in members if SAVED in node.meta or ROUNDED in node.meta}
        for node in members:
            if node in self.wanted or (node in used_later and self._should_store(node)):
                self.stored.add(node)
                outputs.append(node)
                readers = self.readers.get(self.memory[node], ())
                if any(x in self.fusable and x not in self.computed for x in readers):
                    rounded.add(self.memory[node])
            elif node in used_later:
                rounded.update(self._from_memory(node)[1])  # it will come again from the stored copies
        if outputs or any(map(writes, members)):
            self.steps.append(Region(members, outputs, device, rounded))

    def _run_in_torch(self, node: Node) -> None:
        """Also the views that it reads, with the other pieces of a split."""
        views, _ = cone([node], self.stored.__contains__)
        views |= {
            x for view in views if view in self.fusable for x in view.users if x.target is operator.getitem
        }
        self.steps += sorted(views, key=self.position.__getitem__)
        self.stored |= views
