"""The switches of inference, grad and autocast mode in a graph that AOTAutograd traces."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.autograd.grad_mode import _enter_inference_mode
from torch.fx import Interpreter
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts


@contextlib.contextmanager
def keeping_modes() -> Iterator[None]:
    """The switches are plain calls, so a trace that fails halfway would leave the thread's modes switched."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(PropagateUnbackedSymInts, "call_function", _call_function))
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        stack.callback(_leave_autocast, _autocast_depth())
        stack.callback(_leave_dual_levels, forward_ad._current_level)
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        yield


def _call_function(interpreter: Interpreter, target: Any, args: Any, kwargs: Any) -> Any:
    """As for Dynamo, inference mode is `no_grad`. In the real one, torch 2.11 traces no view of an input."""
    if target is _enter_inference_mode:
        return torch.set_grad_enabled(not args[0])
    # The graph's own calls would not tell Python, where `composites.py` asks.
    if getattr(target, "__name__", "") == "_enter_dual_level":
        return forward_ad.enter_dual_level()
    if getattr(target, "__name__", "") == "_exit_dual_level":
        return forward_ad.exit_dual_level()
    return Interpreter.call_function(interpreter, target, args, kwargs)


def _leave_dual_levels(level: int) -> None:
    while forward_ad._current_level > level:
        forward_ad.exit_dual_level()


def _autocast_depth() -> int:
    """Autocast forgets its casts of weights when this returns to 0."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _leave_autocast(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
