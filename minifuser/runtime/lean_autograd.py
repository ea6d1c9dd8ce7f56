"""Calls an `autograd.Function` without the Python that torch wraps around both of its passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy


def lean_apply(function: Any) -> Callable[..., Any]:
    """In place of `function.apply`, which only adds support for functorch. The node's own `apply` only
    chooses between `backward` and `vjp`. Each costs a few microseconds."""
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Its frame hook meets a backward pass that a compiled function starts. Unlike `torch.compiler.disable`,
    this costs nothing at a call, and does not import Dynamo."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
