"""Runs a forward and a backward graph through one lean `autograd.Function`.

AOTAutograd's own wrapper costs more host time than a small kernel takes. It is kept for the traces that need
it: those that return views of their inputs, or write to an input that has a history.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _DisableAutocast, _is_any_autocast_enabled
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule, Node

from minifuser.errors import FusionError
from minifuser.runtime.lean_autograd import lean_apply
from minifuser.tracing.nodes import dim_order, is_view, traced
from minifuser.tracing.program import Plan

Runner: TypeAlias = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class CompiledGraph:
    module: GraphModule
    plan: Plan
    run: Runner

    @property
    def results(self) -> Sequence[Any]:
        found: Any = self.module.graph.output_node().args[0]
        return list(found)

    def runner(self) -> Runner:
        """Autocast's casts are in the graph already."""
        run = self.run

        def without_autocast(arguments: list[Any]) -> Any:
            if not _is_any_autocast_enabled():
                return run(arguments)
            with _DisableAutocast():
                return run(arguments)

        return without_autocast if self.plan.fallbacks else run


def direct_runner(graphs: Mapping[str, CompiledGraph], metadata: Any, replay: Runner) -> Runner | None:
    """From the input tensors to the outputs; None if that takes AOTAutograd's wrapper."""
    fresh = (OutputType.non_alias, OutputType.unsafe_view_alias)
    if (
        any(info.output_type not in fresh for info in metadata.output_info)
        or metadata.num_mutated_inp_runtime_indices
        or metadata.tokens
        or metadata.grad_enabled_mutation is not None
        or getattr(metadata, "num_graphsafe_rng_states", 0)
    ):
        return None
    if "inference" in graphs:
        return _without_grad(graphs["inference"].runner())
    passes = _Passes(graphs["forward"], graphs["backward"], metadata, replay)
    if len(passes.differentiable) != len(passes.gradient_orders):
        return None
    return lambda tensors: _apply(passes, *tensors)


def _without_grad(run: Runner) -> Runner:
    def call(tensors: list[Any]) -> Any:
        if not torch.is_grad_enabled():
            return run(tensors)
        with torch.no_grad():
            return run(tensors)

    return call


class _Passes:
    """The forward graph returns the outputs, then saved tensors, then saved sizes. The backward graph takes
    the sizes, the tensors, then a gradient for each differentiable output."""

    def __init__(
        self, forward: CompiledGraph, backward: CompiledGraph, metadata: Any, replay: Runner
    ) -> None:
        self.forward, self.backward = forward.runner(), backward.runner()
        self.outputs = len(metadata.output_info)
        self.tensors = sum(isinstance(traced(node), Tensor) for node in forward.results)
        self.views = [position for position, node in enumerate(forward.results) if is_view(node)]
        self.differentiable = [position for position, x in enumerate(metadata.output_info) if x.requires_grad]
        self.constant = sorted(set(range(self.outputs)) - set(self.differentiable))
        # Fusions take any strides, such as the zeros from a sum. PyTorch's ops were traced for certain ones.
        torch_ops = [step for step in backward.plan.steps if isinstance(step, Node) and step.op != "output"]
        read_by_torch = {operand for step in torch_ops for operand in step.all_input_nodes}
        gradients = backward.module.graph.find_nodes(op="placeholder")[len(forward.results) - self.outputs :]
        self.gradient_orders = [
            dim_order(traced(node)) if node in read_by_torch else None for node in gradients
        ]
        tags = {tag for node in forward.module.graph.nodes for tag in getattr(node.target, "tags", ())}
        is_random = torch.Tag.nondeterministic_seeded in tags or any(
            "rng" in x.op for x in forward.plan.fallbacks
        )
        self.replay = None if is_random or any(x.mutates_data for x in metadata.input_info) else replay


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = list(passes.forward(list(tensors)))
        for position in passes.views:  # a saved view of an output would be a reference cycle
            results[position] = results[position].detach()
        ctx.passes, ctx.sizes = passes, results[passes.tensors :]
        ctx.save_for_backward(*results[passes.outputs : passes.tensors], *(tensors if passes.replay else ()))
        if passes.constant:
            ctx.mark_non_differentiable(*[results[position] for position in passes.constant])
        return tuple(results[: passes.outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        passes, saved = ctx.passes, ctx.saved_tensors
        count = passes.tensors - passes.outputs
        if torch.is_grad_enabled():
            return None, *_differentiable_backward(passes, saved[count:], gradients)
        arguments = [*ctx.sizes, *saved[:count]]
        for position, order in zip(passes.differentiable, passes.gradient_orders, strict=True):
            arguments.append(gradients[position] if order is None else _in_order(gradients[position], order))
        return None, *passes.backward(arguments)


_apply = lean_apply(_Fused)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _differentiable_backward(
    passes: _Passes, inputs: Sequence[Tensor], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    if passes.replay is None:
        raise FusionError(
            "jit: create_graph=True runs the function again in PyTorch, which is not possible for one that "
            "draws random numbers or writes to a tensor"
        )
    inputs = [x.view_as(x) for x in inputs]  # so that one input's history does not count towards another
    outputs = passes.replay(inputs)
    found = iter(
        torch.autograd.grad(
            [outputs[position] for position in passes.differentiable],
            [x for x in inputs if x.requires_grad],
            [gradients[position] for position in passes.differentiable],
            create_graph=True,
            allow_unused=True,
        )
    )
    return [next(found) if x.requires_grad else None for x in inputs]
