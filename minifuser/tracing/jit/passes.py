"""The forward and backward pass of a trace, and the lean `autograd.Function` that runs them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast, _has_storage, _is_any_autocast_enabled
from torch.fx import GraphModule, Node

from minifuser.errors import FusionError
from minifuser.options import Options
from minifuser.runtime.lean_autograd import lean_apply
from minifuser.runtime.replayer import Replayer
from minifuser.tracing.aten.absent_gradients import Backward, Runner, mark_absent
from minifuser.tracing.aten.capturing import describe_capture
from minifuser.tracing.aten.nodes import dim_order, is_view, traced
from minifuser.tracing.aten.planning import Plan, generate, plan_graph
from minifuser.tracing.jit.replay import Replay


class Graphs:
    """What AOTAutograd has made of one of Dynamo's graphs, by "inference", "forward" and "backward"."""

    def __init__(self, on_cpu: bool, options: Options) -> None:
        self.on_cpu, self.options = on_cpu, options
        self.modules: dict[str, GraphModule] = {}
        self.plans: dict[str, Plan] = {}
        self.runners: dict[str, Any] = {}

    def compile(self, kind: str, module: GraphModule) -> Runner:
        if kind != "backward":
            run: Runner = self.runners.setdefault(kind, self._runner(kind, module))
            return run
        backward = self.runners[kind] = Backward(module, functools.partial(self._runner, kind))
        self.runners["whole backward"], _ = backward.compile()

        def unbatched(arguments: list[Any]) -> Any:
            if not all(_has_storage(x) for x in arguments if isinstance(x, Tensor)):
                raise FusionError(
                    "jit: batched gradients run the traced ops again in PyTorch, which is not possible for a "
                    "function that returns a view, or writes to a tensor"
                )
            return backward(arguments)

        unbatched._boxed_call = True  # type: ignore[attr-defined]
        return unbatched

    def _runner(self, kind: str, module: GraphModule) -> Runner:
        capture = describe_capture(kind, module) if self.options.cuda_graphs else None
        plan = plan_graph(module, self.on_cpu, self.options)
        self.modules.setdefault(kind, module)
        self.plans.setdefault(kind, plan)
        run = Replayer(generate(module, plan), capture) if capture else generate(module, plan)

        def without_autocast(arguments: list[Any]) -> Any:
            """Autocast's casts are in the graph already."""
            if not _is_any_autocast_enabled():
                return run(arguments)
            with _DisableAutocast():
                return run(arguments)

        without_autocast._boxed_call = True  # type: ignore[attr-defined]
        return without_autocast if plan.fallbacks else run


class Passes:
    """The forward graph returns the outputs, then saved tensors, then saved sizes. The backward graph takes
    the sizes, the tensors, then a gradient for each differentiable output."""

    def __init__(self, graphs: Graphs, module: GraphModule, metadata: Any) -> None:
        results: Any = graphs.modules["forward"].graph.output_node().args[0]
        self.forward: Runner = graphs.runners["forward"]
        self.backward: Backward = graphs.runners["backward"]
        self.whole_backward: Runner = graphs.runners["whole backward"]
        self.outputs = len(metadata.output_info)
        self.tensors = sum(isinstance(traced(node), Tensor) for node in results)
        self.sizes = len(results) - self.tensors
        self.views = [position for position, node in enumerate(results) if is_view(node)]
        self.differentiable = [position for position, x in enumerate(metadata.output_info) if x.requires_grad]
        self.constant = sorted(set(range(self.outputs)) - set(self.differentiable))
        # Fusions take any strides, such as the zeros from a sum. PyTorch's ops were traced for certain ones.
        steps = graphs.plans["backward"].steps
        torch_ops = [step for step in steps if isinstance(step, Node) and step.op != "output"]
        read_by_torch = {operand for step in torch_ops for operand in step.all_input_nodes}
        gradients = graphs.modules["backward"].graph.find_nodes(op="placeholder")[
            len(results) - self.outputs :
        ]
        self.orders = [dim_order(traced(node)) for node in gradients]
        self.gradient_orders = [
            (position, order if node in read_by_torch else None)
            for position, node, order in zip(self.differentiable, gradients, self.orders, strict=False)
        ]
        self.replay = Replay(module, graphs.modules["forward"], metadata)
        # The inputs that a replay needs.
        inputs = graphs.modules["forward"].graph.find_nodes(op="placeholder")
        self.numbers = [position for position, x in enumerate(inputs) if not isinstance(traced(x), Tensor)]
        self.kept = [position for position in range(len(inputs)) if position not in self.numbers]
        if self.replay.obstacle:
            self.numbers = self.kept = []


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *inputs: Any) -> tuple[Tensor, ...]:
        results = [*passes.forward([*inputs])]
        for position in passes.views:  # a saved view of an output would be a reference cycle
            results[position] = results[position].detach()
        saved = results[passes.outputs : passes.tensors]
        for position in passes.kept:
            saved.append(inputs[position])
        sizes = results[passes.tensors :]
        for position in passes.numbers:
            sizes.append(inputs[position])
        ctx.passes, ctx.sizes = passes, sizes
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if passes.constant:
            ctx.mark_non_differentiable(*[results[position] for position in passes.constant])
        return tuple(results[: passes.outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        arguments = ctx.sizes[: passes.sizes]
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_replayed(ctx, saved, gradients)
        arguments += saved[: passes.tensors - passes.outputs]
        for position, order in passes.gradient_orders:
            gradient = gradients[position]
            if gradient is None or not _has_storage(gradient):
                return None, *_unusual_backward(ctx, saved, gradients)
            arguments.append(gradient if order is None else _in_order(gradient, order))
        return None, *passes.whole_backward(arguments)


apply_fused = lean_apply(Fused)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _unusual_backward(ctx: Any, saved: Sequence[Tensor], gradients: Sequence[Any]) -> Any:
    """Some gradients are absent, or batched by `vmap`."""
    passes = ctx.passes
    if not all(x is None or _has_storage(x) for x in gradients):
        return _replayed(ctx, saved, gradients)
    arguments = [*ctx.sizes[: passes.sizes], *saved[: passes.tensors - passes.outputs]]
    marked = mark_absent(ctx, gradients)
    for position, order in zip(passes.differentiable, passes.orders, strict=True):
        x = marked[position]
        arguments.append(_in_order(x, order) if isinstance(x, Tensor) else x)
    return passes.backward(arguments)


def _replayed(ctx: Any, saved: Sequence[Tensor], gradients: Sequence[Any]) -> Any:
    passes = ctx.passes
    inputs = dict(zip(passes.kept, saved[passes.tensors - passes.outputs :], strict=True))
    inputs |= zip(passes.numbers, ctx.sizes[passes.sizes :], strict=True)
    return passes.replay.gradients([inputs[position] for position in sorted(inputs)], gradients)
