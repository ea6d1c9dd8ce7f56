"""How AOTAutograd is set up: it turns a function into a forward and a backward graph of ATen ops."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias
from unittest import mock

from torch import Tensor
from torch._functorch import config, partitioners
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config as inductor_config
from torch._prims import rng_prims
from torch.fx import Graph, GraphModule
from torch.fx.node import map_arg
from torch.utils._ordered_set import OrderedSet

from minifuser.tracing.composites import as_in_eager
from minifuser.tracing.decompositions import decompositions
from minifuser.tracing.nodes import aten, first_operand, same_elements, traced
from minifuser.tracing.rules import POINTWISE, RULES, VIEWS, find_rule, prims

# Takes "inference", "forward" or "backward", and that graph.
Compiler: TypeAlias = Callable[[str, GraphModule], Callable[[list[Any]], Any]]

_STATISTICS = {  # the positions of the mean and the inverse deviation
    aten.native_batch_norm_backward.default: (5, 6),
    aten.native_group_norm_backward.default: (2, 3),
    aten.native_layer_norm_backward.default: (3, 4),
}
_stock_op_types = partitioners.get_default_op_list


@contextlib.contextmanager
def tracing_aten() -> Iterator[None]:
    """Open while AOTAutograd traces."""
    # The tracer would drop a draw that only the backward pass reads, and so renumber the rest, under no_grad.
    with as_in_eager(), inductor_config.patch(fallback_random=True):
        yield


def aot_options(compiler: Compiler, on_cpu: bool) -> dict[str, Any]:
    return {
        "inference_compiler": lambda module, _: compiler("inference", module),
        "fw_compiler": lambda module, _: compiler("forward", module),
        "bw_compiler": lambda module, _: compiler("backward", module),
        "partition_fn": _partition,
        "decompositions": decompositions(on_cpu),
        "keep_inference_input_mutations": True,
    }


def donated_inputs() -> Sequence[int]:
    """The saved tensors that only the backward graph being compiled can see. AOTAutograd refuses to run that
    graph with `retain_graph`, unless there are none."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    return (config.donated_buffer and getattr(metadata, "bw_donated_idxs", None)) or ()


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    _skip_round_trips(joint.graph)
    _simplify_saved_statistics(joint.graph)
    _save_dropout_masks(joint.graph)
    with (
        # The partitioner saves the inputs of ops that it takes for unfusable, and has no argument for those.
        mock.patch.object(partitioners, "get_default_op_list", _op_types),
        # The alternative draws from private generators, which torch.manual_seed does not reach.
        config.patch(graphsafe_rng_functionalization=False),
        inductor_config.patch(fallback_random=False),
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    _trace_replayed_draws(backward.graph)
    return forward, backward


def _trace_replayed_draws(graph: Graph) -> None:
    """The partitioner adds these with no traced result, which would leave their users to PyTorch too."""
    for node in graph.find_nodes(op="call_function", target=rng_prims.run_with_rng_state):
        (op, *args), kwargs = map_arg((node.args[1:], node.kwargs), traced)
        with detect_fake_mode(args) or contextlib.nullcontext():
            node.meta["val"] = op(*args, **kwargs)


def _simplify_saved_statistics(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is aten.native_batch_norm_backward.default and node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])  # training reads no running statistics
        # ATen narrows some statistics to the input's type. The backward pass gets them as computed.
        for position in _STATISTICS.get(node.target, ()):
            source = node.args[position]
            if getattr(source, "target", None) is prims.convert_element_type.default:
                node.update_arg(position, source.args[0])


def _save_dropout_masks(graph: Graph) -> None:
    """A checkpoint would draw the mask again from a saved generator state, which only PyTorch's ops can do.
    So the mask is saved, and the product with it is what is computed again."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, probability, train = node.args
        parts = {user.args[1]: user for user in node.users}
        if partitioners.must_recompute(node) and train is not False and len(node.users) == len(parts) == 2:
            output, mask = parts[0], parts[1]
            del node.meta["recompute"], mask.meta["recompute"]
            output.prepend(mask)
            output.target = aten.native_dropout_backward.default
            output.args = (x, mask, 0.0 if probability == 1 else 1 / (1 - probability))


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
