"""Calls an `autograd.Function` without the Python that torch wraps around both of its passes."""

from collections.abc import Callable
from typing import Any

import torch


def lean_apply(function: Any) -> Callable[..., Any]:
    """In place of `function.apply`, which only adds support for functorch. The node's own `apply` only
    chooses between `backward` and `vjp`. Each costs a few microseconds."""
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply
