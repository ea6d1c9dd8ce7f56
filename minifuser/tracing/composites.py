"""Ops that PyTorch's tracer takes apart before any backend sees them, and that we trace as eager runs them.

A resize is traced as indexing, whose gradient is a sorting scatter, tens of times slower than the resize's
own. So where such an op needs a gradient it stays whole. Without one it is still taken apart, and fuses.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from minifuser.tracing.nodes import aten

RESIZES = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""
# They are traced as gathers, whose gradients are scatters into zeros.
_LOSSES = (aten.multi_margin_loss.default, aten.multilabel_margin_loss_forward.default)
_COMPOSITE_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_kernels(aten.dropout.default, dict.fromkeys(_COMPOSITE_KEYS, _dropout)))
        for op in _LOSSES:
            stack.enter_context(_kernels(op, dict.fromkeys(_COMPOSITE_KEYS)))
        for name in RESIZES.split():
            ops, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            resize = partial(_resize, ops.default, ops.vec.py_kernels[DispatchKey.Autograd])
            whole = dict.fromkeys(_COMPOSITE_KEYS) | {DispatchKey.Meta: _resized}
            stack.enter_context(_kernels(ops.vec, dict.fromkeys(_COMPOSITE_KEYS, resize)))
            stack.enter_context(_kernels(ops.default, whole))
            stack.enter_context(_kernels(backward, {DispatchKey.Meta: _resized_back}))
        yield


@contextlib.contextmanager
def _kernels(op: OpOverload, kernels: dict[DispatchKey, Any]) -> Iterator[None]:
    """Replaces Python kernels of `op`, which only tracers use. None leaves a key to PyTorch's C++."""
    replaced = {key: kernel for key, kernel in (op.py_kernels | kernels).items() if kernel is not None}
    op._dispatch_cache.clear()
    try:
        with mock.patch.dict(op.py_kernels, replaced, clear=True):
            yield
    finally:
        op._dispatch_cache.clear()


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """When it drops nothing, eager returns `x` itself, and the tracer a copy."""
    return aten.native_dropout.default(x, p, train)[0] if train and p != 0 else x


def _resize(whole: OpOverload, decomposed: Callable[..., Any], x: Tensor, size: Any, *settings: Any) -> Any:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return decomposed(x, size, *settings)
    *corners, scales = settings
    return whole(x, upsample_compute_output_size(x.shape, size, scales), *corners, *(scales or ()))


def _resized(x: Tensor, size: Sequence[int], *_: object) -> Tensor:
    """PyTorch's own shape rules for resizes take no symbolic sizes, or give other strides than eager."""
    return _resized_back(x, (), [*x.shape[:2], *size])


def _resized_back(x: Tensor, _size: object, shape: Sequence[int], *_: object) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))
