"""Whether a call may run our kernels, which only autograd can see through. All else goes to PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_dispatch_mode,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._prims_common import suggest_memory_format
from torch.compiler import is_dynamo_compiling

from minifuser.counters import counts
from minifuser.devices.emulator import is_emulating
from minifuser.errors import FusionError
from minifuser.options import default
from minifuser.runtime.inputs import PLAIN_TENSORS
from minifuser.runtime.shortcut import is_intercepted

_T = TypeVar("_T")

_PLAIN_OR_ABSENT = PLAIN_TENSORS | {type(None)}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
_PRE_DISPATCH, _has_key = torch._C.DispatchKey.PreDispatch, torch._C._dispatch_tls_is_dispatch_key_included


def can_fuse(x: torch.Tensor, first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return (
        not is_intercepted()
        and type(x) in PLAIN_TENSORS
        and type(first) in _PLAIN_OR_ABSENT
        and type(second) in _PLAIN_OR_ABSENT
        and (x.is_cuda or (x.is_cpu and is_emulating()))
        and not (
            x.is_nested
            or x._is_zerotensor()  # some gradients are such zeros, with no memory
            or _are_functorch_transforms_active()
            or _is_tracing()
            or _has_key(_PRE_DISPATCH)  # such a tracer's mode is not on the dispatch stack
        )
    )


def is_recorded() -> bool:
    """Whether this thread only traces its ops."""
    if is_dynamo_compiling() or _has_key(_PRE_DISPATCH):
        return True
    return _len_torch_dispatch_stack() > 0 and any(map(_get_dispatch_mode, _TRACING_MODES))


def in_pytorch(function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls it, and counts a fallback unless a tracer is only recording the call."""
    if is_recorded():
        return function(*arguments)
    if default.options.strict:
        raise FusionError(f"strict mode is on, and a call of mf.nn would run in PyTorch: {_why(arguments)}")
    result = function(*arguments)
    counts.fallbacks += 1
    return result


def _why(arguments: tuple[Any, ...]) -> str:
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if any(x.is_cpu for x in tensors) and not is_emulating():
        return "its tensors are on the CPU: move them to a GPU, or use mf.emulate()"
    if not all(can_fuse(x, None, None) for x in tensors):
        return "a tensor is not a plain one on a GPU, or a transform or a dispatch mode is active"
    found = ", ".join(f"{x.dtype} {list(x.shape)}" for x in tensors)
    return f"its arguments ({found}) are wrong or have no kernel, or a gradient is to be differentiated again"


def is_channels_last(x: torch.Tensor) -> bool:
    """Whether torch would give a result like `x` a channels-last format."""
    if x.ndim not in _CHANNELS_LAST or x.layout != torch.strided or x.is_contiguous():
        return False
    channels_last = _CHANNELS_LAST[x.ndim]
    return x.is_contiguous(memory_format=channels_last) or suggest_memory_format(x) == channels_last
