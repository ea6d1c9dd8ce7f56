"""Runs Dynamo's graph again in PyTorch, for a backward pass that is differentiable or batched."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import autograd_function
from torch._functorch.autograd_function import autograd_function_apply
from torch._guards import TracingContext
from torch.fx import GraphModule, Interpreter

from minifuser.errors import FusionError

_GRAD_MODES = {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "is_grad_enabled"}


class Replay:
    def __init__(self, module: GraphModule, forward: GraphModule, metadata: Any) -> None:
        """`forward` and `metadata` are what AOTAutograd made of `module`."""
        self._module = module
        enabled = (device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device))
        self._autocast = [(device, torch.get_autocast_dtype(device)) for device in enabled]
        self.obstacle = None
        if any(_is_random(node.target) for node in forward.graph.nodes):
            self.obstacle = "draws random numbers"
        elif any(x.mutates_data for x in metadata.input_info):
            self.obstacle = "writes to a tensor"
        elif _has_custom_function(module) and _names_a_grad_mode():
            self.obstacle = "has an autograd.Function, and sets or reads the grad mode"

    def gradients(self, inputs: Sequence[Any], upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        if self.obstacle:
            raise FusionError(
                "jit: create_graph=True and batched gradients run the traced ops again in PyTorch, which is "
                f"not possible for a function that {self.obstacle}"
            )
        create_graph = torch.is_grad_enabled()
        tracked = [position for position, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            stack.enter_context(torch._C._DisableAutocast())
            for device, dtype in self._autocast:
                stack.enter_context(torch.autocast(device, dtype))
            # Views, so that one input's history does not count towards another.
            inputs = [x.view_as(x) if position in tracked else x for position, x in enumerate(inputs)]
            outputs = _Differentiably(self._module).run(*inputs)
        used = [(y, x) for y, x in zip(outputs, upstream, strict=True) if x is not None and y.requires_grad]
        if not used:
            return [None] * len(inputs)
        found = torch.autograd.grad(
            [y for y, _ in used],
            [inputs[position] for position in tracked],
            [x for _, x in used],
            create_graph=create_graph,
            allow_unused=True,
        )
        return list(map(dict(zip(tracked, found, strict=True)).get, range(len(inputs))))


def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) or "rng" in str(target)


def _has_custom_function(module: GraphModule) -> bool:
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    return any(node.target is autograd_function_apply for graph in graphs for node in graph.nodes)


def _names_a_grad_mode() -> bool:
    """The graph of a backward method does not show its `no_grad` blocks, so this looks at the traced code."""
    codes = [x for x in TracingContext.get().traced_code if x.co_filename != autograd_function.__file__]
    return any(_GRAD_MODES.intersection(code.co_names) for code in codes)


class _Differentiably(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is autograd_function_apply:
            function: Any = _CustomFunction
            return function.apply(kwargs["non_differentiable_idx"], *args)
        return super().call_function(target, args, kwargs)


class _InCallersGradMode(_Differentiably):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target is torch._C._set_grad_enabled else super().call_function(target, args, kwargs)


class _CustomFunction(torch.autograd.Function):
    """A user's `autograd.Function`, from the graphs of its passes. Dynamo's own version of this turns grad
    mode off in the backward pass, which would silently lose second derivatives."""

    @staticmethod
    def forward(ctx: Any, constant: list[int], forward: Any, backward: Any, *inputs: Any) -> Any:
        outputs, saved = _InCallersGradMode(forward).run(*inputs)
        ctx.graph, ctx.others = backward, {n: x for n, x in enumerate(saved) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in saved])
        ctx.mark_non_differentiable(*[outputs[position] for position in constant])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = [ctx.others.get(n, x) for n, x in enumerate(ctx.saved_tensors)]
        return None, None, None, *_InCallersGradMode(ctx.graph).run(*gradients, *saved)
