"""Cuts a joint graph in two. PyTorch's min-cut partitioner picks what to save, `rereads` refines that,
and the passes here see to it that what the backward pass computes again is what the forward pass computed."""

import dataclasses
from functools import cache, partial
from typing import Any
from unittest import mock

from torch import Tensor
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._inductor import config as inductor_config
from torch._prims import rng_prims
from torch.fx import Graph, GraphModule, Node
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from minifuser.tracing.aten.draws import seed_draws
from minifuser.tracing.aten.duplicates import merge_duplicates
from minifuser.tracing.aten.edits import fake_call, insert
from minifuser.tracing.aten.nodes import (
    SAVED,
    SEED,
    aten,
    bases,
    first_operand,
    is_draw,
    reads_elements,
    same_elements,
    traced,
)
from minifuser.tracing.aten.rereads import spare_rereads
from minifuser.tracing.aten.rules import POINTWISE, RULES, VIEWS, find_rule, prims

_OLD_VALUE = "minifuser_old_value"  # marks the copy of an input that the forward pass updates
_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_STATISTICS = {  # the positions of the mean and the inverse deviation
    aten.native_batch_norm_backward.default: (5, 6),
    aten.native_group_norm_backward.default: (2, 3),
    aten.native_layer_norm_backward.default: (3, 4),
}
_stock_op_types = partitioners.get_default_op_list
_stock_choice = partitioners.choose_saved_values_set


def partition(
    on_cpu: bool, joint: GraphModule, inputs: Any, **options: Any
) -> tuple[GraphModule, GraphModule]:
    seed_draws(joint.graph, on_cpu, skip_backward=True)
    _skip_round_trips(joint.graph)
    _simplify_saved_statistics(joint.graph)
    _check_indices_once(joint.graph)
    _copy_updated_inputs(joint.graph)
    merge_duplicates(joint.graph)
    with (
        # The partitioner has no arguments for the ops that fuse, or for what it must save.
        mock.patch.multiple(
            partitioners, get_default_op_list=_op_types, choose_saved_values_set=partial(_choose, on_cpu)
        ),
        # The graph-safe form draws from private generators, which torch.manual_seed does not reach.
        config.patch(cse=False, graphsafe_rng_functionalization=False),
        inductor_config.patch(fallback_random=False),  # or it would draw again in the backward pass
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    _mark_saved(forward.graph, options["num_fwd_outputs"])
    _drop_unsaved_copies(forward.graph)
    _trace_replayed_draws(backward.graph)
    return forward, backward


def _skip_round_trips(graph: Graph) -> None:
    """Drops chains of views that end where they began. They hide that two ops read the same tensor, and the
    partitioner counts each as a step, so that it saves a later tensor instead of one that exists anyway."""
    for node in graph.nodes:
        source = node
        while find_rule(source.target, VIEWS) and isinstance(traced(source), Tensor):
            source = first_operand(source)
            if same_elements(traced(source), traced(node)):
                node.replace_all_uses_with(source, lambda user: user.op != "output")
                break


def _simplify_saved_statistics(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is aten.native_batch_norm_backward.default and node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])  # training reads no running statistics
        # ATen narrows some statistics to the input's type. The backward pass gets them as computed.
        for position in _STATISTICS.get(node.target, ()):
            source = node.args[position]
            if getattr(source, "target", None) is prims.convert_element_type.default:
                node.update_arg(position, source.args[0])


def _check_indices_once(graph: Graph) -> None:
    """As in eager, the gradient of `x[indices]` trusts the indices. Checking takes two reductions for
    each."""

    def indexing(node: Node) -> str:
        return str((traced(first_operand(node)).shape, node.args[1]))

    checked = set(map(indexing, graph.find_nodes(op="call_function", target=aten.index.Tensor)))
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        if node.meta.get("partitioner_tag") == "is_backward" and indexing(node) in checked:
            node.target = aten._unsafe_index_put.default


def _copy_updated_inputs(graph: Graph) -> None:
    """The partitioner takes every input to be still there in the backward pass."""
    results = graph.output_node().meta.get("desc", ())  # a nested region has none, and updates no input
    updated_later = {each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)}
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        updates = [x for x in node.users if x.target is aten.copy_.default and x.args[0] is node]
        is_updated = any(x.meta.get("partitioner_tag") != "must_be_in_backward" for x in updates)
        if is_updated or node.meta.get("desc") in updated_later:
            readers = [x for x in node.users if x not in updates and x.op != "output" and reads_elements(x)]
            old = insert(start, aten.copy.default, node, node)  # unlike a clone, it keeps any strides
            old.meta = {"val": traced(old), _OLD_VALUE: True}
            for reader in readers:
                reader.replace_input_with(node, old)


def _choose(on_cpu: bool, graph: Graph, info: partitioners.NodeInfo, memory_budget: float = 1) -> list[Node]:
    """Of these, the partitioner drops those that the backward pass turns out not to read."""
    kept = _unrepeatable(graph, info)
    for node in kept:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    saved = [*_stock_choice(graph, info, memory_budget), *kept]
    return spare_rereads(graph, info, saved, on_cpu, may_grow=memory_budget == 1)


def _unrepeatable(graph: Graph, info: partitioners.NodeInfo) -> list[Node]:
    """The values that might come out otherwise a second time, whatever the memory budget."""
    base, found = bases(graph), list[Node]()
    for node in graph.nodes:
        if not info.is_required_fw(node):
            if _compares_tensors(node) and node not in info.required_bw_nodes:
                found += (base[source] for source in _forward_sources(node, info))
        elif _OLD_VALUE in node.meta or SEED in node.meta or _compares_tensors(node) or _reads_layout(node):
            found.append(node)
        elif is_draw(node) and not partitioners.must_recompute(node):  # a checkpoint replays the generator
            found += [node] if isinstance(traced(node), Tensor) else node.users
    return [node for node in found if isinstance(traced(node), Tensor) and node.op == "call_function"]


def _reads_layout(node: Node) -> bool:
    """A saved-tensor hook may give its operand back in another."""
    return node.target is aten.as_strided.default


def _compares_tensors(node: Node) -> bool:
    """As the gradient of a maximum does, to find it. One bit of difference, and no element matches."""
    operands = [traced(x) for x in node.args if isinstance(x, Node)] if node.target in _COMPARISONS else []
    return sum(isinstance(x, Tensor) and x.is_floating_point() for x in operands) == 2


def _forward_sources(node: Node, info: partitioners.NodeInfo) -> list[Node]:
    reached = [node]
    for each in reached:
        if not info.is_required_fw(each):
            reached += [x for x in each.all_input_nodes if x not in reached]
    return [each for each in reached if info.is_required_fw(each)]


def _mark_saved(forward: Graph, user_results: int) -> None:
    base = bases(forward)
    results: Any = forward.output_node().args[0]
    for node in results[user_results:]:
        base[node].meta[SAVED] = True


def _drop_unsaved_copies(forward: Graph) -> None:
    for node in forward.find_nodes(op="call_function", target=aten.copy.default):
        if _OLD_VALUE in node.meta and SAVED not in node.meta:
            node.replace_all_uses_with(first_operand(node))
            forward.erase_node(node)


def _trace_replayed_draws(graph: Graph) -> None:
    """The partitioner adds these with no traced result, which would leave their users to PyTorch too."""
    for node in graph.find_nodes(op="call_function", target=rng_prims.run_with_rng_state):
        node.meta["val"] = fake_call(graph, *node.args[1:], **node.kwargs)


@cache
def _op_types() -> partitioners.OpTypes:
    def with_ops(known: Any, table: dict[Any, Any]) -> Any:
        return known | OrderedSet(getattr(op, "overloadpacket", op) for op in table)

    stock = _stock_op_types()
    return dataclasses.replace(
        stock,
        fusible_ops=with_ops(stock.fusible_ops, RULES),
        recomputable_ops=with_ops(stock.recomputable_ops, VIEWS | POINTWISE),
        view_ops=with_ops(stock.view_ops, VIEWS),
    )
