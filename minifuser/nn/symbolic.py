"""`torch.fx.symbolic_trace` records a norm as one call, so the traced model stays fused."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx import Proxy, Tracer

_T = TypeVar("_T")


def is_symbolic(*arguments: object) -> bool:
    for argument in arguments:  # noqa: SIM110  (a generator takes twice as long)
        if isinstance(argument, Proxy):
            return True
    return False


def record_call(function: Callable[..., _T], *arguments: Any) -> _T:
    tracer = next(argument.tracer for argument in arguments if isinstance(argument, Proxy))
    return cast(_T, tracer.create_proxy("call_function", function, arguments, {}))


def record_module(module: torch.nn.Module, x: Any, tracer: Any) -> torch.Tensor:
    """For a module with state, which must follow `train` and `eval` after it has been traced."""
    if not isinstance(tracer, Tracer) or not (path := tracer.path_of_module(module)):
        raise torch.fx.proxy.TraceError(
            f"as with torch's, a {type(module).__name__} is traced only as a submodule"
        )
    if type(module).forward.__module__ != "minifuser.nn.modules":
        raise torch.fx.proxy.TraceError(
            f"{type(module).__name__} overrides the forward of a norm with state: make it a leaf module"
        )
    if module._forward_pre_hooks or module._forward_hooks:  # they are being traced, and must not run twice
        return cast(torch.Tensor, tracer.create_proxy("get_attr", path, (), {}).forward(x))
    return cast(torch.Tensor, tracer.create_proxy("call_module", path, (x,), {}))
