"""A per-token function that is written in PyTorch, and its gradients for a few tokens."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from minifuser.errors import InputError

# The gradient of each result, if it has one. A 0-d one holds for every token.
Upstream = Sequence[Tensor | None]
Step = tuple[list[Tensor], list[Tensor | None]]  # the results, and the gradient of each argument


class TokenFunction:
    """One that a graph can call has a `name`, which with its `numbers` is all that it takes to make it again.
    Any other may read anything, and so is watched."""

    name: str | None = None
    numbers: Sequence[Any] = ()

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call

    def is_fused(self, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> bool:
        """Whether a step makes no tensor as large as the logits, and so can take a whole chunk."""
        return False

    def describe(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[tuple[Sequence[Any], Any]]:
        """The shape for one token, and the dtype, of each result. `dtype` is that of the logits."""
        raise NotImplementedError

    def step(
        self,
        arguments: Sequence[Tensor],
        wanted: Sequence[bool],
        upstream: Upstream | None,
        autocast: torch.dtype | None,
    ) -> Step:
        """Autograd records the call if grad mode is on. With no `upstream` there are no gradients."""
        leaves = [x.detach().requires_grad_(keep) for x, keep in zip(arguments, wanted, strict=True)]
        with _without_saving_hooks():
            results = self.results([_writable(x) if x.requires_grad else x for x in leaves], autocast)
        _refuse_other_leaves(results, leaves)
        gradients: list[Tensor | None] = [None] * len(leaves)
        pairs = zip(results, upstream or (), strict=False)
        if used := {
            n: dy.expand_as(y) for n, (y, dy) in enumerate(pairs) if y.requires_grad and dy is not None
        }:
            tracked = [x for x in leaves if x.requires_grad]
            found = iter(
                torch.autograd.grad([results[n] for n in used], tracked, [*used.values()], allow_unused=True)
            )
            gradients = [next(found) if keep else None for keep in wanted]
        return [y.detach() for y in results], gradients

    def results(self, arguments: Sequence[Tensor], autocast: torch.dtype | None) -> list[Tensor]:
        with under_autocast(arguments[0].device, autocast):
            return list(self.call(*arguments))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def under_autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    if autocast_dtype(device) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class _Writable(torch.autograd.Function):
    """The same memory, which a function may update in place, as it may not a leaf or a view of one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_writable: Callable[[Tensor], Tensor] = _Writable.apply


def _without_saving_hooks() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint around the caller would take what a step saves for the caller's own."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def _refuse_other_leaves(results: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(y).node for y in results if y.requires_grad]
    seen: set[Hashable] = {None, *nodes}
    for node in nodes:
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            raise InputError(
                "map_logits: the function reads a tensor that requires grad and is none of its arguments (it "
                f"comes from a leaf of shape {list(node.variable.shape)}). Pass it in, as a per-token "
                "argument or in shared=, or detach it."
            )
        nodes += (earlier for earlier in dict(node.next_functions) if earlier not in seen)
        seen.update(dict(node.next_functions))
