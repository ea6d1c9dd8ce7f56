"""Mends the autograd node that AOTAutograd makes of a forward and a backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minifuser.runtime.lean_autograd import hide_from_dynamo
from minifuser.tracing.aten.absent_gradients import mark_absent


@contextlib.contextmanager
def mending_nodes() -> Iterator[None]:
    """Open while AOTAutograd compiles a graph whose backward runner is a `Variants`."""
    known = set(torch.autograd.Function.__subclasses__())
    yield
    function: Any
    for function in set(torch.autograd.Function.__subclasses__()) - known:
        if function.__name__ == "CompiledFunction":
            _guard_backward(function)
            # The wrapper of a tensor subclass takes each gradient apart, and so needs them all.
            if function.maybe_subclass_metadata is None:
                _pass_absent(function)


def _pass_absent(function: Any) -> None:
    """The backward runner gets `Absent` in place of zeros."""
    stock_forward, stock_backward = function.forward, function.backward
    stock_key = function._compiled_autograd_key

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        return stock_forward(ctx, *inputs)

    def backward(ctx: Any, *gradients: Any) -> Any:
        if (
            getattr(function, "boxed_grads_call", False)
            and len(gradients) == 1
            and type(gradients[0]) is list
        ):
            gradients[0][:] = mark_absent(ctx, gradients[0])
            return stock_backward(ctx, *gradients)
        return stock_backward(ctx, *mark_absent(ctx, gradients))

    def key(ctx: Any) -> Any:
        """Compiled autograd asks for this first, and then traces the whole backward graph."""
        ctx.set_materialize_grads(True)
        return stock_key(ctx)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
    function._compiled_autograd_key = staticmethod(key)


def _guard_backward(function: Any) -> None:
    """torch refuses a double backward only on the way to a saved input or result. Where values between
    those were saved, it leaves the second-order terms out."""
    stock = function.backward

    def backward(ctx: Any, *gradients: Any) -> Any:
        leaves = _leaves_behind(ctx) if torch.is_grad_enabled() and ctx._raw_saved_tensors else []
        with torch._C._DisableAutocast():  # a kernel takes only the dtypes that were traced
            results = stock(ctx, *gradients)
        if not leaves:
            return results
        first_order: Any = _FirstOrder.apply
        return tuple(first_order(x, *leaves) if isinstance(x, Tensor) else x for x in results)

    hide_from_dynamo(backward)
    function.backward = staticmethod(backward)


def _leaves_behind(node: Any) -> list[Tensor]:
    found, pending = {node: None}, [node]
    while pending:
        earlier = {x: None for x, _ in pending.pop().next_functions if x is not None and x not in found}
        found |= earlier
        pending += earlier
    return [x.variable for x in found if x.name() == "torch::autograd::AccumulateGrad"]


class _FirstOrder(torch.autograd.Function):
    """A gradient that lies on the way to all these leaves, and cannot be differentiated."""

    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_leaves: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> Any:
        raise RuntimeError("a graph that AOTAutograd traced does not support double backward")
