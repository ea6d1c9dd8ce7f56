"""The path of a fused call: a lookup, a guarded launch, and an `autograd.Function` if it has gradients."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.devices.emulator import is_emulating
from minifuser.errors import GraphError, InputError
from minifuser.ir.dtypes import compute_dtype
from minifuser.nn.eligibility import can_fuse, in_pytorch
from minifuser.nn.formulas import Formula
from minifuser.nn.kernels import Kernels, kernels_for
from minifuser.options import Options, default
from minifuser.runtime.executor import Executor
from minifuser.runtime.inputs import PLAIN_TENSORS
from minifuser.runtime.lean_autograd import lean_apply
from minifuser.runtime.native import Described, describe, link_step
from minifuser.runtime.shortcut import Shortcut, is_intercepted, refuse


class _Route:
    """What a call came to. A later one that passes the guards of its shortcuts would come to the same."""

    def __init__(
        self, kernels: Kernels, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options
    ) -> None:
        self.kernels, self.options = kernels, options
        self.bias_shape = None if bias is None else bias.shape
        self.wanted = tuple([each is not None and each.requires_grad for each in (x, weight, bias)])
        self.has_backward = True in self.wanted and is_grad_enabled()
        # From the wanted gradients, and then a None, to a result for each argument of `FusedNorm`.
        self.arrange = itemgetter(*[sum(self.wanted[:n]) if self.wanted[n] else -1 for n in range(3)], -1)
        self.forward: Shortcut = refuse
        self.backward: Shortcut = refuse
        self.learn: Callable[[Sequence[Tensor]], None] | None = None  # from the inputs of a backward pass


_routes: dict[Hashable, _Route] = {}
_native_steps: dict[Hashable, tuple[Options, Callable[..., list[Tensor] | None]]] = {}


def normalize(
    kind: type[Formula],
    settings: tuple[Any, ...],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *further: Any,
) -> Tensor | None:
    """`settings` are for `kind.for_input`. The result is None for a call that the kernels must not or cannot
    take: PyTorch then either takes it or raises its own error."""
    if is_intercepted() or type(x) not in PLAIN_TENSORS:
        return None
    inputs: tuple[Any, ...]
    if weight is None:
        inputs = (x, eps) if bias is None else (x, bias, eps)
    else:
        inputs = (x, weight, eps) if bias is None else (x, weight, bias, eps)
    inputs += further
    try:
        key = kind, settings, x.shape, weight is None, is_grad_enabled()
        route = _routes.get(key)
    except (RuntimeError, TypeError):  # a nested tensor, or a setting that is no number
        return None
    options = default.options
    native = options.cpp_node and type(eps) is float and not further
    if (
        native
        and (step := _native_steps.get((key, eps)))
        and step[0] is options
        and (results := step[1](*inputs[:-1]))
    ):
        return results[0]
    if route is None or route.options is not options or (outputs := route.forward(inputs)) is None:
        if (
            not can_fuse(x, weight, bias)
            or (kernels := kernels_for(kind, settings, x, weight, bias, options)) is None
        ):
            return None
        route = _Route(kernels, x, weight, bias, options)
        try:
            outputs, route.forward = _run(kernels.forward if route.has_backward else kernels.infer, inputs)
        except (GraphError, InputError):
            return None
        remember(_routes, key, route, MAX_SIGNATURES)
        if native and route.has_backward and (forward := describe(kernels.forward, inputs, inputs[:-1])):
            route.learn = partial(_learn_step, key, route, eps, forward)
    output: Tensor = _apply(x, weight, bias, (route, eps, outputs)) if route.has_backward else outputs[0]
    return output


def _run(executor: Executor, inputs: Sequence[Any]) -> tuple[list[Tensor], Shortcut]:
    """The outputs, and a shortcut for calls like this one."""
    plan, shortcut, *_ = executor.call_for(inputs)
    if inputs[0].is_cuda:
        return plan(inputs), shortcut
    return plan(inputs), lambda inputs: shortcut(inputs) if is_emulating() else None


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, _: Tensor | None, call: tuple[_Route, float, list[Tensor]]
    ) -> Tensor:
        """The kernel has been launched already."""
        ctx.route, ctx.eps, saved = call
        output = saved[0]
        saved[:1] = (x,) if weight is None else (x, weight)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        route, inputs = ctx.route, (dy, *ctx.saved_tensors)
        if is_grad_enabled() or is_intercepted() or (gradients := route.backward(inputs)) is None:
            gradients = _new_backward(route, ctx.eps, inputs)
        gradients.append(None)
        return route.arrange(gradients)


_apply = lean_apply(FusedNorm)


def _new_backward(route: _Route, eps: float, inputs: Sequence[Tensor]) -> list[Tensor]:
    dy, x, *statistics = inputs
    weight = statistics.pop(0) if route.kernels.has_weight else None
    if not is_grad_enabled() and can_fuse(dy, x, weight):
        try:
            gradients, route.backward = _run(route.kernels.backward(route.wanted), inputs)
            if learn := route.learn:
                route.learn = None
                learn(inputs)
            return gradients
        except InputError:  # as for a batch of gradients, which passes for a plain tensor
            pass
    return in_pytorch(_differentiable_backward, route, eps, dy, x, weight, statistics)


def _learn_step(
    key: Hashable, route: _Route, eps: float, forward: Described, inputs: Sequence[Tensor]
) -> None:
    """The C++ node repeats this step. It passes the gradient after the saved tensors."""
    present = True, route.kernels.has_weight, route.bias_shape is not None

    def otherwise(tensors: list[Any]) -> list[Any]:
        if tensors[-1] is None:
            return [None] * sum(present)
        gradients = _new_backward(route, eps, [tensors[-1], *tensors[:-1]])
        return [*compress(route.arrange([*gradients, None]), present)]

    if backward := describe(route.kernels.backward(route.wanted), inputs, [*inputs[1:], inputs[0]]):
        saved = [*range(1 + route.kernels.has_weight), *forward.outputs[1:]]
        backward = backward._replace(outputs=[*compress(route.arrange([*backward.outputs, -1]), present)])
        step = link_step(forward._replace(outputs=forward.outputs[:1]), saved, backward, otherwise)
        remember(_native_steps, (key, eps), (route.options, step), MAX_SIGNATURES)


def _differentiable_backward(
    route: _Route, eps: float, dy: Tensor, x: Tensor, weight: Tensor | None, statistics: Sequence[Tensor]
) -> list[Tensor]:
    """Autograd rounds these to the dtypes of the inputs."""
    create_graph, dtype = is_grad_enabled(), compute_dtype(x.dtype)
    with torch.enable_grad():
        # Views, so that neither the tensors' hooks nor other paths between them take part.
        x = x.to(dtype).view_as(x)
        weight = None if weight is None else weight.to(dtype).view_as(weight)
        bias = None if route.bias_shape is None else x.new_zeros(route.bias_shape, requires_grad=True)
        output = route.kernels.formula.reference(x, weight, bias, eps, statistics)
    leaves = [
        leaf for leaf, keep in zip((x, weight, bias), route.wanted, strict=True) if keep and leaf is not None
    ]
    return list(torch.autograd.grad(output, leaves, dy.to(dtype), create_graph=create_graph))
