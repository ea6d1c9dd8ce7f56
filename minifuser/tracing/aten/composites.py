"""Ops that PyTorch's tracer takes apart, or differentiates, far more slowly than eager does.

That happens before any backend sees a graph, so these take the place of the tracer's own forms while it runs.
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
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from minifuser.tracing.aten.circular_pads import circular_pad
from minifuser.tracing.aten.nodes import aten
from minifuser.tracing.aten.one_hot import gather_backward, selection_backward
from minifuser.tracing.aten.window_rules import max_pool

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
        for op, form in _FORMS.items():
            stack.enter_context(_kernels(op, {_first_key(op): partial(_if_plain, op, form)}))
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


def _if_plain(op: OpOverload, form: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Subclasses and transforms have rules for the op itself. A form may also return `NotImplemented`."""
    tensors = args[0] if isinstance(args[0], Sequence) else args[:1]
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    is_plain = all(type(x) is FunctionalTensor and x.layout == torch.strided for x in tensors)
    if is_plain and not is_transformed and (result := form(*args, **kwargs)) is not NotImplemented:
        return result
    return op._op_dk(_first_key(op), *args, **kwargs)


def _first_key(op: OpOverload) -> DispatchKey:
    key = DispatchKey.CompositeImplicitAutograd
    return key if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) else DispatchKey.Autograd


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """When it drops nothing, eager returns `x` itself, and the tracer a copy."""
    return aten.native_dropout.default(x, p, train)[0] if train and p != 0 else x


def _resize(whole: OpOverload, decomposed: Callable[..., Any], x: Tensor, size: Any, *settings: Any) -> Any:
    """The tracer's form is indexing, which checks each index, and whose gradient is a sorting scatter. It
    serves only what has no rule."""
    has_rule = whole is not aten.upsample_bicubic2d.default and x.is_floating_point()
    if not _needs_gradient(x) and not has_rule:
        return decomposed(x, size, *settings)
    *corners, scales = settings
    return whole(x, upsample_compute_output_size(x.shape, size, scales), *corners, *(scales or ()))


def _resized(x: Tensor, size: Sequence[int], *_: object) -> Tensor:
    """PyTorch's own shape rules for resizes take no symbolic sizes, or give other strides than eager."""
    return _resized_back(x, (), [*x.shape[:2], *size])


def _resized_back(x: Tensor, _size: object, shape: Sequence[int], *_: object) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _reshaped(new: Tensor, shape: Sequence[int]) -> Any:
    """Autograd takes this for no view. It would refuse some writes to a result that is one."""
    return aten._unsafe_view.default(new, shape)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """This has eager's strides, and a kernel reads only the piece that an element comes from."""
    shape = tensors[0].shape
    dim %= len(shape) + 1
    if dim == len(shape):
        return NotImplemented
    return _reshaped(torch.cat(list(tensors), dim), [*shape[:dim], len(tensors), *shape[dim:]])


def _max_pool1d(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *ceil_mode: bool
) -> Any:
    def in_2d(setting: Any, first: int) -> list[int]:
        return [first, *(setting if isinstance(setting, Sequence) else [setting])]

    settings = in_2d(size, 1), in_2d(stride or size, 1), in_2d(padding, 0), in_2d(dilation, 1)
    y = max_pool(2, x.unsqueeze(-2), *settings, *ceil_mode) if x.ndim in (2, 3) else NotImplemented
    return y if y is NotImplemented else y.squeeze(-2)


def _fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Any:
    """The tracer's form copies the whole tensor."""
    if x.ndim != 2 or wrap:
        return NotImplemented
    x.diagonal().fill_(value)
    return x


def _rrelu(
    x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None
) -> Any:
    """The tracer's form copies its noise twice."""
    if generator is not None:
        return NotImplemented
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    slopes = torch.rand_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) * (high - low) + low
    return x * torch.where(x <= 0, slopes.to(x.dtype), 1)


class _Product(torch.autograd.Function):
    """Eager looks for zeros before it divides. The tracer cannot, and takes two scans instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(x, product := x.prod(dim, keepdim=True))
        return product

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        x, product = ctx.saved_tensors
        is_zero = x == 0
        rest = torch.where(is_zero, 1, x).prod(ctx.dim, keepdim=True)
        at_a_zero = rest * (is_zero.sum(ctx.dim, keepdim=True) == 1)
        return dy * torch.where(is_zero, at_a_zero, product / x), None


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not (_needs_gradient(x) and x.is_floating_point() and x.ndim):
        return NotImplemented
    x = x.to(dtype or x.dtype)
    product = _Product.apply(x.flatten() if dim is None else x, dim or 0)  # type: ignore[no-untyped-call]
    return product if keepdim else _reshaped(product, product.squeeze(dim or 0).shape)


@torch.library.custom_op("minifuser::cumprod_backward", mutates_args=())
def _cumprod_backward(dy: Tensor, x: Tensor, dim: int, y: Tensor) -> Tensor:
    """Eager's, which waits for the device to say if there are zeros. The tracer's takes a scan for each
    element of the dim. A CUDA graph cannot wait, so there a dispatch mode has PyTorch pick that form."""
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    with FlopCounterMode(display=False) if is_captured else contextlib.nullcontext():
        gradient: Tensor = aten.cumprod_backward.default(dy, x, dim, y)
    is_dy = gradient.data_ptr() == dy.data_ptr()  # along a dim of size 1
    return gradient.clone(memory_format=torch.contiguous_format) if is_dy else gradient.contiguous()


_cumprod_backward.register_fake(lambda dy, x, dim, y: dy.new_empty(x.shape))

_FORMS: dict[OpOverload, Callable[..., Any]] = {
    aten.cumprod_backward.default: _cumprod_backward,
    aten.fill_diagonal_.default: _fill_diagonal,
    aten.gather_backward.default: gather_backward,
    aten.max_pool1d.default: _max_pool1d,
    aten.max_pool2d.default: partial(max_pool, 2),
    aten.max_pool3d.default: partial(max_pool, 3),
    aten.pad.default: circular_pad,
    aten.prod.default: _product,
    aten.prod.dim_int: _product,
    aten.rrelu.default: _rrelu,
    aten.stack.default: _stack,
    aten.value_selecting_reduction_backward.default: selection_backward,
}
