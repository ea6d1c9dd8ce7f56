"""An executor's call as a node of autograd's graph. Its backward pass is such a call too, so that it can be
differentiated in turn."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _dispatch_tls_is_dispatch_key_included, _is_tracing
from torch._functorch.utils import unwrap_dead_wrappers

from minifuser.autodiff.passes import BackwardPass, Training
from minifuser.autodiff.rebuilding import count_draws, with_seeds
from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.errors import InputError
from minifuser.ir.fusion import Fusion
from minifuser.runtime.executor import Executor
from minifuser.runtime.extents import Extents, dim_order, is_one
from minifuser.runtime.launch import Plan
from minifuser.runtime.lean_autograd import hide_from_dynamo, lean_apply
from minifuser.runtime.portable import Portable, call_op
from minifuser.runtime.shortcut import Shortcut, is_intercepted, refuse

MAX_VARIANTS = 256  # of the forward pass, and of the backward pass of each

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def requiring_grad(inputs: Sequence[Any]) -> tuple[int, ...]:
    return tuple([n for n, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad])


def draw_seeds(count: int, inputs: Sequence[Any]) -> Tensor:
    """As a launch plan does, so that a call draws the same numbers with gradients as without."""
    device = next((x.device for x in inputs if isinstance(x, Tensor) and not x.is_cpu), "cpu")
    return torch.randint(-(2**63), 2**63 - 1, (count,), device=device)


class Bridge:
    """`make` gives the executor of this fusion, and of those that derive from it."""

    def __init__(self, fusion: Fusion, make: Callable[[Fusion], Executor]) -> None:
        self.executor, self.make = make(fusion), make
        self.draws = count_draws(fusion)
        self._trainers: dict[tuple[int, ...], Trainer] = {}
        self._recent: tuple[Shortcut, Route | None] = refuse, None

    @cached_property
    def portable(self) -> Portable:
        return Portable.of(self.executor.fusion, self.executor.options)

    @cached_property
    def _seeded(self) -> Bridge:
        return Bridge(with_seeds(self.executor.fusion), self.make)

    def call(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        if (
            is_intercepted()
            or _are_functorch_transforms_active()
            or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
            or _is_tracing()
        ):
            return call_op(self.portable, inputs)
        if is_grad_enabled():
            shortcut, route = self._recent
            try:
                if route and (outputs := shortcut(inputs)) is not None:
                    return route.attach(inputs, outputs)
                if wanted := requiring_grad(inputs):
                    return self._call_with_gradients(inputs, wanted)
            except struct.error:  # an int that does not fit
                self.executor.rules.check(inputs)
                raise
        return tuple(self.executor.run(inputs))

    def trainer(self, wanted: tuple[int, ...]) -> Trainer:
        if (found := self._trainers.get(wanted)) is None:
            training = Training(self.executor.fusion, wanted)
            found = remember(self._trainers, wanted, Trainer(training, wanted, self.make), MAX_VARIANTS)
        return found

    def _call_with_gradients(self, inputs: Sequence[Any], wanted: tuple[int, ...]) -> tuple[Tensor, ...]:
        rules = self.executor.rules
        if len(inputs) != len(rules.declared) or any(rules.declared[n].op != "input" for n in wanted):
            rules.check(inputs)
        if self.draws:
            return self._seeded.call((*inputs, draw_seeds(self.draws, inputs)))
        trainer = self.trainer(wanted)
        if rules.written and rules.signature(inputs)[1].overlapping:
            # The version that is saved would be the one after the write, so autograd would not notice it.
            saved = trainer.training.saved_inputs
            inputs = [x.clone() if position in saved else x for position, x in enumerate(inputs)]
        plan, shortcut, *_ = trainer.forward.executor.call_for(inputs)
        route = trainer.routes.get(plan) or remember(
            trainer.routes, plan, Route(trainer, inputs), MAX_SIGNATURES
        )
        self._recent = shortcut, route
        return route.attach(inputs, plan(inputs))

    def example_backward(self, inputs: Sequence[Any]) -> tuple[Executor, list[Any]]:
        """For a gradient of every output. The inputs that the forward pass would make are uninitialised."""
        device = self.executor.signature(inputs)[1].device
        if self.draws:
            seeds = torch.zeros(self.draws, dtype=torch.int64, device=device)
            return self._seeded.example_backward([*inputs, seeds])
        trainer = self.trainer(requiring_grad(inputs))
        training, forward = trainer.training, trainer.forward.executor
        if not any(training.has_gradient):
            raise InputError("backward: no output depends on an input that requires grad")
        program, bindings = forward.program_for(forward.signature(inputs))
        outputs = []
        for buffer in program.graph.outputs:
            layout = program.graph.facts.compile_sizes([*buffer.shape, *buffer.strides])(*bindings)
            shape, strides = layout[: len(buffer.shape)], layout[len(buffer.shape) :]
            outputs.append(torch.empty_strided(shape, strides, dtype=buffer.dtype, device=device))
        route = Route(trainer, inputs)
        step = route.step(tuple(n < training.returned for n in range(len(outputs))))
        assert step is not None
        pool = [*outputs, *route.saved(inputs, outputs), *(inputs[n] for n in route.scalars), *step.sizes]
        return step.bridge.executor, [x.detach() if isinstance(x, Tensor) else x for x in step.pick(pool)]


class Trainer:
    """The executors for the calls that want the gradients of the same inputs."""

    def __init__(
        self, training: Training, wanted: tuple[int, ...], make: Callable[[Fusion], Executor]
    ) -> None:
        self.training, self.wanted = training, wanted
        self.forward = Bridge(training.forward, make)
        self.routes: dict[Plan, Route] = {}
        self.backwards: dict[Hashable, tuple[BackwardPass, Bridge]] = {}


class _Step(NamedTuple):
    """A route's backward pass. Its pool is the gradients, the saved tensors, the scalars and `sizes`."""

    bridge: Bridge
    places: list[int]  # of its inputs in the pool
    sizes: list[Any]
    results: list[int]  # for each argument of `FusedGraph`, the output that is its gradient, or -1

    def pick(self, pool: Sequence[Any]) -> list[Any]:
        return [pool[place] for place in self.places]


class Route:
    """What the calls with one signature share. It holds no tensor."""

    def __init__(self, trainer: Trainer, inputs: Sequence[Any]) -> None:
        training = trainer.training
        self._trainer, self._wanted, self._returned = trainer, trainer.wanted, training.returned
        self._saved_inputs = training.saved_inputs
        extents = Extents(training.forward.inputs, inputs)
        self._ones = frozenset(size for size in training.deciding_sizes if is_one(extents(size)))
        self._orders = {n: dim_order(inputs[n].shape, inputs[n].stride()) for n in trainer.wanted}
        self._shapes = [x.shape if isinstance(x, Tensor) else () for x in inputs]
        self.scalars = [n for n, x in enumerate(inputs) if not isinstance(x, Tensor)]
        self.constant = [n for n, has_gradient in enumerate(training.has_gradient) if not has_gradient]
        self.is_transformed = _are_functorch_transforms_active()
        self.steps: dict[tuple[bool, ...], _Step | None] = {}

    def attach(self, inputs: Sequence[Any], outputs: list[Tensor]) -> tuple[Tensor, ...]:
        """The fusion's outputs, given those of the forward pass."""
        results: tuple[Tensor, ...] = _apply((self, inputs, outputs), *[inputs[n] for n in self._wanted])
        return results[: self._returned]

    def saved(self, inputs: Sequence[Any], outputs: list[Tensor]) -> list[Tensor]:
        return [inputs[n] for n in self._saved_inputs] + outputs[self._returned :]

    def step(self, present: tuple[bool, ...]) -> _Step | None:
        """None if no gradient is present."""
        trainer, training = self._trainer, self._trainer.training
        if not any(a and b for a, b in zip(present, training.has_gradient, strict=True)):
            return None
        key = present, self._ones, tuple(self._orders.values())
        if (found := trainer.backwards.get(key)) is None:
            backward = training.backward(present, self._ones, self._orders)
            found = backward, Bridge(backward.fusion, trainer.forward.make)
            remember(trainer.backwards, key, found, MAX_VARIANTS)
        backward, bridge = found
        first_scalar = 2 * len(present) - self._returned + len(self._saved_inputs)
        places, sizes = [], list[Any]()
        for kind, position, dim in backward.sources:
            if kind == "size":
                places.append(first_scalar + len(self.scalars) + len(sizes))
                sizes.append(self._shapes[position][dim])
            elif kind == "number":
                places.append(first_scalar + self.scalars.index(position))
            else:
                places.append(position + len(present) * (kind == "saved"))
        results = [backward.targets.index(n) if n in backward.targets else -1 for n in self._wanted]
        return self.steps.setdefault(present, _Step(bridge, places, sizes, [-1, *results]))


class FusedGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Route, Sequence[Any], list[Tensor]], *_: Tensor) -> tuple[Tensor, ...]:
        """The kernels have been launched already. What they saved are outputs, and so carry gradients."""
        route, inputs, outputs = call
        ctx.route, ctx.numbers = route, [inputs[n] for n in route.scalars]
        ctx.save_for_backward(*route.saved(inputs, outputs))
        ctx.set_materialize_grads(False)
        if route.constant:
            ctx.mark_non_differentiable(*[outputs[n] for n in route.constant])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        route, present = ctx.route, tuple([x is not None for x in gradients])
        if (step := route.steps.get(present) or route.step(present)) is None:
            return (None,) * len(ctx.needs_input_grad)
        # Some of torch's gradients are zeros with no memory.
        given = [torch.zeros_like(x) if x is not None and x._is_zerotensor() else x for x in gradients]
        pool = (*given, *ctx.saved_tensors, *ctx.numbers, *step.sizes)
        if route.is_transformed:  # the function that `torch.func.vjp` returns outlives its transform
            pool = unwrap_dead_wrappers(pool)
        results = *step.bridge.call(step.pick(pool)), None
        return tuple([results[n] for n in step.results])


_apply = lean_apply(FusedGraph)
hide_from_dynamo(FusedGraph.backward)
