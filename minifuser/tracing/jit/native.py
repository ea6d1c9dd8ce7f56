"""Hands a trace to the C++ node, if each of its passes is one fusion of its inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.fx import Node

from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.runtime.lean_autograd import lean_apply
from minifuser.runtime.native import Described, describe, link_step
from minifuser.tracing.aten.nodes import misplaced_dims, traced
from minifuser.tracing.aten.planning import Plan
from minifuser.tracing.jit.passes import Fused, Passes


def is_one_call(plan: Plan) -> bool:
    if len(plan.calls) != 1 or any(x.op not in ("placeholder", "output") for x in _ends(plan)):
        return False
    (call,) = plan.calls
    return not (call.reused or call.anchors or any(misplaced_dims(traced(x)) for x in call.region.outputs))


def _ends(plan: Plan) -> list[Node]:
    return [step for step in plan.steps if isinstance(step, Node)]


def _wire(
    plan: Plan, arguments: Sequence[Any], tensors: Sequence[Tensor], repeats: int = 0
) -> Described | None:
    """With the places of the graph's results, and -1 for those that are no tensors."""
    *inputs, output = _ends(plan)
    (call,), given = plan.calls, dict(zip(inputs, arguments, strict=True))
    if not (described := describe(call.executor, [given[x] for x in call.inputs], tensors, repeats)):
        return None
    own = {id(x): place for place, x in enumerate(tensors)}
    places = {node: own.get(id(x), -1) for node, x in given.items()}
    places |= zip(call.region.outputs, described.outputs, strict=True)
    results: Any = output.args[0]
    return described._replace(outputs=[places.get(x, -1) for x in results])


class NativeSteps:
    """A step in Python shows what the node is to repeat, for the calls with the same numbers."""

    def __init__(self, passes: Passes, forward: Plan, backward: Plan) -> None:
        self._passes, self._forward, self._backward = passes, forward, backward
        self._is_tensor = [isinstance(traced(x), Tensor) for x in _ends(forward)[:-1]]
        self._is_number = [not x for x in self._is_tensor]
        self._steps: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    def call(self, *inputs: Any) -> Any:
        numbers = tuple(compress(inputs, self._is_number))
        if 0 in numbers:  # -0.0 equals it
            numbers = tuple(map(repr, numbers))
        if (step := self._steps.get(numbers)) and (results := step(*compress(inputs, self._is_tensor))):
            return results
        if numbers in self._steps:
            return _apply_observed((self._passes, None), *inputs)
        forward = _wire(self._forward, inputs, [*compress(inputs, self._is_tensor)])
        if forward is None:
            remember(self._steps, numbers, None, MAX_SIGNATURES)
        return _apply_observed((self._passes, forward and partial(self._learn, numbers, forward)), *inputs)

    def _learn(self, numbers: tuple[Any, ...], forward: Described, ctx: Any, gradients: Any) -> None:
        passes = self._passes
        places = [*forward.outputs[passes.outputs : passes.tensors], *range(len(passes.kept))]
        # The node saves all that Python does, repeats too: a checkpoint may run one, and then the other.
        distinct = dict(zip(places, ctx.saved_tensors, strict=True))
        saved = [distinct[place] for place in places]
        arguments = [*ctx.sizes[: passes.sizes], *saved[: passes.tensors - passes.outputs], *gradients]
        step = None
        if backward := _wire(self._backward, arguments, [*saved, *gradients], len(saved) - len(distinct)):
            state = _State(passes, ctx.sizes, ctx._input_metadata)
            step = link_step(
                forward._replace(outputs=forward.outputs[: passes.outputs]),
                places,
                backward._replace(outputs=[*compress(backward.outputs, self._is_tensor)]),
                partial(state.backward, self._is_tensor),
            )
        remember(self._steps, numbers, step, MAX_SIGNATURES)


class _State(NamedTuple):
    """What a node in Python would have kept, for the backward passes that the C++ one refuses."""

    passes: Passes
    sizes: list[Any]
    results: list[Any]  # with their shapes

    def context(self, saved: Sequence[Tensor]) -> Any:
        kept = {"passes": self.passes, "sizes": self.sizes, "_input_metadata": self.results}
        return SimpleNamespace(saved_tensors=saved, **kept)

    def backward(self, is_tensor: list[bool], tensors: list[Any]) -> list[Any]:
        ctx, gradients = self.context(tensors[: -len(self.results)]), tensors[-len(self.results) :]
        return [*compress(Fused.backward(ctx, *gradients)[1:], is_tensor)]


class _Observed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Passes, Any], *inputs: Any) -> Any:
        passes, ctx.learn = call
        return Fused.forward(ctx, passes, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        results = [SimpleNamespace(shape=x.shape) for x in ctx._input_metadata]
        unpacked = _State(ctx.passes, ctx.sizes, results).context(ctx.saved_tensors)  # allowed only once
        found = Fused.backward(unpacked, *gradients)
        if (
            ctx.learn
            and not torch.is_grad_enabled()
            and all(x is not None and _has_storage(x) for x in gradients)
        ):
            ctx.learn(unpacked, gradients)
        return found


_apply_observed = lean_apply(_Observed)
