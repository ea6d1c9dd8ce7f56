"""Checks that Dynamo and AOTAutograd leave out. Both `jit` and the backend add them."""

import math
import operator
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GetItemSource
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import Guard, Source, TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves

from minifuser.counters import counts
from minifuser.runtime.inputs import PLAIN_TENSORS, byte_reach
from minifuser.tracing.dynamo.updates import example, memory_of

_Condition: TypeAlias = Callable[[Sequence[Any]], bool]

_VALUE_GUARDS = (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH, GuardBuilder.TYPE_MATCH)
_OF_INPUTS = (OutputType.alias_of_input, OutputType.is_input)
_ADDRESSING = ("as_strided", "storage_offset")  # in the names of the ops that count from a storage's start


def guard_equal_numbers() -> None:
    """Call it inside a Dynamo backend. Dynamo's guards compare with `==`, and this tells apart what that does
    not: 0.0 from -0.0, and `(1,)` from `(1.0,)`."""
    guards = TracingContext.get().guards_context.dynamo_guards
    for source in {x.originating_source: None for x in guards if x.inner_create_fn() in _VALUE_GUARDS}:
        install_guard(source.make_guard(_guard_number))


def _guard_number(builder: Any, guard: Guard) -> None:
    for source, value in _numbers(guard.originating_source, builder.get(guard)):
        part = source.make_guard(GuardBuilder.TYPE_MATCH)
        if source is not guard.originating_source:
            builder.TYPE_MATCH(part)
        if (isinstance(value, float) and value == 0) or isinstance(value, complex):
            description = [f"a zero in {source.name} has the sign that it has in {value!r}"]
            builder.get_guard_manager(part).add_lambda_guard(_same_signs(value), description, None)


def _numbers(source: Source, value: Any) -> Iterator[tuple[Source, Any]]:
    if type(value) is tuple:
        for position, item in enumerate(value):
            yield from _numbers(GetItemSource(source, position), item)
    elif isinstance(value, int | float | complex):
        yield source, value


def _same_signs(traced: float | complex) -> Callable[[Any], bool]:
    """Other values pass: a float that Dynamo has made an input of the graph may take any."""
    if isinstance(traced, complex):
        return lambda value: bool(value != traced) or repr(value) == repr(traced)
    sign = math.copysign(1, traced)
    return lambda value: bool(value != 0) or math.copysign(1, value) == sign


def held_tensors(module: GraphModule) -> list[Tensor]:
    """The tensors that Dynamo has put in its graph. AOTAutograd takes them for its first inputs."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return [tensor for _, tensor in named]


def guard_memory(
    compiled: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], *, traced_apart: bool = False
) -> Callable[..., Any]:
    """Call it inside a Dynamo backend, once AOTAutograd has made `compiled` from `module` and `inputs`, or,
    with `traced_apart`, from stand-ins that each start a storage of their own.

    The result runs `module` in PyTorch when the inputs lie in memory in a way that `compiled` is wrong for:
    a written one overlaps another, or an offset matters. It is `compiled` itself where neither can happen.
    """
    held = held_tensors(module)
    conditions = _memory_conditions(module, [*held, *inputs], len(held) if traced_apart else None)
    if not conditions:
        return compiled

    def run(*arguments: Any) -> Any:
        found = (*held, *arguments) if held else arguments
        for holds in conditions:
            if not holds(found):
                counts.fallbacks += 1
                return module(*arguments)
        return compiled(*arguments)

    return run


def _memory_conditions(module: GraphModule, traced: list[Any], first_apart: int | None) -> list[_Condition]:
    metadata: Any = TracingContext.get().fw_metadata
    tensors = [n for n, x in enumerate(traced) if type(x) in PLAIN_TENSORS and x.layout == torch.strided]
    has_backward = any(x.requires_grad for x in metadata.output_info) or any(
        x.requires_grad and x.mutates_data and not x.mutations_under_no_grad_or_inference_mode
        for x in metadata.input_info
    )
    sources = module.graph.find_nodes(op="placeholder")
    given = {memory_of(node) for node in (*sources, *module.graph.find_nodes(op="get_attr"))} - {None}
    returned = tree_leaves(module.graph.output_node().args)
    if len(metadata.input_info) != len(traced):  # it has merged inputs that overlap, at their traced places
        if has_backward or not given.isdisjoint(map(memory_of, returned)):
            return [_never]  # it would take views from the merged tensor, and not from the input
        places = _places(traced, tensors)
        return [lambda found: _places(found, tensors) == places]
    as_traced = [n for n in tensors if first_apart is None or n < first_apart]
    offsets = dict.fromkeys(tensors, 0) | {n: traced[n].storage_offset() for n in as_traced}
    written = {n for n in tensors if (x := metadata.input_info[n]).mutates_data or x.mutates_metadata}
    changed = {memory_of(sources[n - len(traced)]) for n in written if len(traced) - n <= len(sources)} - {
        None
    }
    for node, output in zip(returned, metadata.output_info, strict=False):
        if memory_of(node) in changed and output.output_type not in _OF_INPUTS:
            return [_never]  # a piece from `chunk` or the like, which it would cut from a copy
    conditions: list[_Condition] = []
    if has_backward and written:
        conditions.append(lambda found: _count_versions_alone(found, written, tensors))
    # A view of a written input is made with the offset and strides that it has in a new tensor.
    as_new = written & {
        x.base_idx for x in metadata.output_info if x.output_type is OutputType.alias_of_input
    }
    if _addresses_storage(module):
        as_new = written
        conditions.append(lambda found: all(found[n].storage_offset() == offsets[n] for n in tensors))
    if as_new:
        conditions.append(lambda found: all(not offsets[n] and _is_like_new(found[n]) for n in as_new))
    if written and len(tensors) > 1:
        # AOTAutograd has proved these disjoint, such as the columns of one matrix, if they share a storage.
        proved = [
            group
            for group in _overlaps(traced, as_traced, written)
            if len({traced[n].untyped_storage()._cdata for n, *_ in group}) == 1
        ]

        def are_apart(found: Sequence[Any]) -> bool:
            return all(group in proved for group in _overlaps(found, tensors, written))

        examples = list(map(example, sources))
        is_static = not has_free_symbols([x for x in examples if isinstance(x, Tensor)])
        conditions.append(_by_addresses(are_apart, tensors, written) if is_static else are_apart)
    return conditions


def _never(_: Sequence[Any]) -> bool:
    return False


def _count_versions_alone(found: Sequence[Any], written: Set[int], tensors: Sequence[int]) -> bool:
    """Updates are made last, so autograd would refuse a saved view of the same base."""
    bases = [id(base) for n in written if (base := found[n]._base) is not None]
    if not bases:
        return True
    others = [id(found[n]._base) for n in tensors if n not in written]
    return set(bases).isdisjoint(others)


def _by_addresses(holds: _Condition, tensors: Sequence[int], written: Set[int]) -> _Condition:
    """An optimizer or a decoder passes hundreds of tensors, mostly at the addresses of its last step. If only
    some that are read have moved, they need only keep off the written ones."""
    pick, passed = operator.itemgetter(*tensors), (list[int](), list[int](), list[int]())

    def holds_again(found: Sequence[Any]) -> bool:
        nonlocal passed
        addresses, (last, starts, ends) = [*map(Tensor.data_ptr, pick(found))], passed
        if addresses == last:
            return True
        moved = [*compress(zip(tensors, addresses, strict=True), map(operator.ne, addresses, last))]
        if last and all(
            n not in written and bisect_right(ends, at) == bisect_left(starts, at + byte_reach(found[n]))
            for n, at in moved
        ):
            return True
        if not holds(found):
            return False
        spans = [(found[n].data_ptr(), byte_reach(found[n])) for n in written]
        passed = addresses, sorted(at for at, _ in spans), sorted(map(sum, spans))
        return True

    return holds_again


def _addresses_storage(module: GraphModule) -> bool:
    graphs = [x.graph for x in module.modules() if isinstance(x, GraphModule)]
    names = {str(node.target) for graph in graphs for node in graph.nodes if node.op.startswith("call")}
    return any(word in name for name in names for word in _ADDRESSING)


def _is_like_new(x: Tensor) -> bool:
    return x.storage_offset() == 0 and (x.is_contiguous() or byte_reach(x) == x.nbytes)


def _places(inputs: Sequence[Any], tensors: Sequence[int]) -> list[Any]:
    """Where in its storage each tensor lies, of those that share one."""
    sharers = defaultdict(list)
    for n in tensors:
        x = inputs[n]
        sharers[x.untyped_storage()._cdata].append((n, x.storage_offset(), x.shape, x.stride()))
    return [group for group in sharers.values() if len(group) > 1]


def _overlaps(inputs: Sequence[Any], tensors: Sequence[int], written: Set[int]) -> list[Any]:
    """The groups of tensors whose ranges of addresses meet, of those with a written member."""
    groups: list[list[int]] = []
    end = 0
    for start, n in sorted([(inputs[n].data_ptr(), n) for n in tensors]):
        x = inputs[n]
        if not (span := x.nbytes if x.is_contiguous() else byte_reach(x)):
            continue
        if start < end:
            groups[-1].append(n)
        else:
            groups.append([n])
        if start + span > end:
            end = start + span
    return [
        [
            (n, inputs[n].data_ptr() - inputs[group[0]].data_ptr(), inputs[n].shape, inputs[n].stride())
            for n in group
        ]
        for group in groups
        if len(group) > 1 and not written.isdisjoint(group)
    ]
