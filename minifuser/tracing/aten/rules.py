"""How each ATen op is spelled in minifuser's ops.

A rule takes the op's arguments, with values in place of tensors and symbolic numbers, and raises `GraphError`
for those that it cannot take. The caller gives each result the dtype that was traced.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch._inductor import inductor_prims

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.dtypes import compute_dtype
from minifuser.ir.primitives import SizeLike, convert, wrap_dim
from minifuser.ir.value import Value
from minifuser.ops import activations
from minifuser.ops.checks import widen
from minifuser.ops.creation import dropout_backward
from minifuser.ops.gathers import flatten_indices, take
from minifuser.ops.reductions import drop_dims, reduce_dims
from minifuser.tracing.aten import one_hot
from minifuser.tracing.aten.executors import EXECUTORS
from minifuser.tracing.aten.random_rules import RANDOM
from minifuser.tracing.aten.scatter_rules import SCATTERS
from minifuser.tracing.aten.window_rules import WINDOWS

aten, prims = torch.ops.aten, torch.ops.prims

Rule: TypeAlias = Callable[..., Any]

MAX_TOPK_WIDTH = 4096  # a block holds such a row through all its laps


def _same_name(names: str, home: object = ops) -> dict[Any, Rule]:
    return {getattr(aten, name): getattr(home, name) for name in names.split()}


def _identity(x: Value, **_: object) -> Value:
    return x


def _squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    """Tracing never leaves a size of 1 symbolic."""
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return drop_dims(x, [d for d in {wrap_dim(d, x.ndim) for d in named} if x.shape[d : d + 1] == (1,)])


def _bound(end: SizeLike | None) -> SizeLike | None:
    return None if isinstance(end, int) and end == sys.maxsize else end


def _slice(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return ops.slice(x, dim, start, _bound(end), step)


def _slice_scatter(
    x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    return ops.slice_scatter(x, src, dim, start, _bound(end), step)


def _broadcast_in_dim(x: Value, shape: Sequence[SizeLike], dims: Sequence[int]) -> Value:
    kept = dict(zip(dims, x.shape, strict=True))
    return ops.expand(ops.reshape(x, [kept.get(dim, 1) for dim in range(len(shape))]), shape)


def _cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    """Torch skips a tensor of shape [0], whatever the rank of the others."""
    pieces = [x for x in tensors if x.shape != (0,)]
    return ops.cat(pieces, dim) if pieces else tensors[0]


def _repeat(x: Value, repeats: Sequence[SizeLike]) -> Value:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    pairs = list(zip(map(primitives.as_size, repeats), shape, strict=True))
    spaced = ops.reshape(x, [each for size in shape for each in (1, size)])
    tiled = ops.expand(spaced, [each for pair in pairs for each in pair])
    return ops.reshape(tiled, [times * size for times, size in pairs])


def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    """`x[indices]`: the indexed dims become one, and the indices one index into it."""
    order, first, last, flat = flatten_indices(x, indices, "index")
    return take(ops.flatten(ops.permute(x, order), first, last), first, flat)


def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    """An empty index may have any rank and dtype."""
    return ops.full(index.shape, 0, x.dtype) if 0 in index.shape else ops.gather(x, dim, index)


def _arange(*bounds: Any, dtype: torch.dtype) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(bound, Value) for bound in bounds):
        if not isinstance(step, int):
            raise GraphError("the step is symbolic or a float")
        length = -sizes.floordiv(primitives.as_size(start) - primitives.as_size(end), step)
    else:
        length = len(torch.arange(start, end, step, dtype=dtype, device="meta"))
    if not dtype.is_floating_point:
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    return ops.iota(length, start, step, dtype)


def _linspace(start: Any, end: Any, steps: Any, dtype: torch.dtype) -> Value:
    """Each half counts from its own end, so both ends are exact."""
    if not dtype.is_floating_point or not all(isinstance(x, int | float) for x in (start, end, steps)):
        raise GraphError("it gives integers, or an argument is symbolic")
    step, place = (end - start) / max(steps - 1, 1), ops.iota(steps, dtype=compute_dtype(dtype))
    return ops.where(place < max(steps // 2, 1), place * step + start, end - (steps - 1 - place) * step)


def _topk(x: Value, k: Any, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    width = x.shape[dim] if x.ndim else None
    if not isinstance(width, int) or width > MAX_TOPK_WIDTH:
        raise GraphError("its rows are not known to be short")
    return ops.topk(x, k, dim, largest)


def _weight_norm_backward(dy: Value, v: Value, g: Value, norms: Value, dim: int) -> Any:
    dy, v, g, norms = map(widen, (dy, v, g, norms))
    dots = reduce_dims("sum", dy * v, [other for other in range(v.ndim) if other != wrap_dim(dim, v.ndim)])
    g, inverse = ops.reshape(g, dots.shape), ops.reciprocal(ops.reshape(norms, dots.shape))
    return (dy - v * (dots * inverse * inverse)) * (g * inverse), ops.reshape(dots * inverse, norms.shape)


def _variance(function: Rule) -> Rule:
    def rule(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        return function(x, dim, correction=1 if correction is None else correction, keepdim=keepdim)

    return rule


def _with_position(extreme: Rule, position: Rule) -> Rule:
    return lambda x, dim, keepdim=False: (extreme(x, dim, keepdim), position(x, dim, keepdim))


def _stand_in(x: Value, shape: Sequence[SizeLike], parameter: Value | None = None) -> Value:
    """ATen's backward ops give the gradient of a weight or a bias that they were not passed."""
    return ops.full(shape, 1, widen(x).dtype) if parameter is None else parameter


def _layer_norm_backward(
    dy: Value, x: Value, shape: Any, mean: Value, rstd: Value, weight: Any, bias: Any, _mask: object
) -> Any:
    return ops.layer_norm_backward(dy, x, shape, mean, rstd, weight, bias)


def _rms_norm_backward(dy: Value, x: Value, shape: Any, rstd: Value, weight: Any, _mask: object) -> Any:
    rstd = ops.reshape(rstd, x.shape[: -len(shape)] + (1,) * len(shape))
    return ops.rms_norm_backward(dy, x, shape, rstd, weight)


def _batch_norm_backward(dy: Value, x: Value, weight: Value | None, *rest: Any) -> Any:
    running_mean, running_var, mean, rstd, training, eps = rest[:6]
    if not training:
        mean, rstd = running_mean, ops.rsqrt(widen(running_var) + eps)
    weight = _stand_in(x, x.shape[1:2], weight)
    return ops.batch_norm_backward(dy, x, mean, rstd, weight, weight, training)


def _group_norm_backward(dy: Value, x: Value, mean: Value, rstd: Value, weight: Any, *rest: Any) -> Any:
    _samples, _channels, _pixels, groups, _mask = rest
    weight = _stand_in(x, x.shape[1:2], weight)
    return ops.group_norm_backward(ops.reshape(dy, x.shape), x, groups, mean, rstd, weight, weight)


VIEWS: dict[Any, Rule] = {
    **_same_name("permute select transpose unsqueeze"),
    **dict.fromkeys([aten.alias, aten.detach, aten.lift_fresh, prims.view_of], _identity),
    **dict.fromkeys([aten.view.default, aten._unsafe_view], ops.reshape),
    **dict.fromkeys([aten.split_with_sizes, aten.unsafe_split_with_sizes], ops.split),
    **dict.fromkeys([aten.squeeze, prims.squeeze], _squeeze),
    aten.expand: lambda x, shape, implicit=False: ops.expand(x, shape),
    aten.slice: _slice,
    aten.view.dtype: ops.view,
    aten.t: lambda x: ops.transpose(x, 0, -1),
    prims.broadcast_in_dim: _broadcast_in_dim,
}


def _norm(x: Value, p: float | None = None, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    return ops.vector_norm(x, 2 if p is None else p, dim or None, keepdim)


# Cheap enough to compute twice: in a later region, or in the backward pass.
POINTWISE: dict[Any, Rule] = {
    **_same_name("""
        abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
        bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp copysign cos cosh div eq erf erfc
        exp exp2 expm1 flip floor floor_divide fmod frac ge gelu gt isinf isnan isneginf isposinf le
        leaky_relu lerp log log10 log1p log2 logical_and logical_not logical_or logical_xor lt masked_fill
        maximum minimum mul nan_to_num ne neg pow reciprocal relu remainder roll round rsqrt sigmoid sign
        signbit silu sin sinh softplus sqrt sub tan tanh trunc where full
    """),
    **_same_name(
        "gelu_backward sigmoid_backward silu_backward softplus_backward tanh_backward", home=activations
    ),
    **_same_name("digamma erfinv lgamma"),
    **dict.fromkeys([aten.clone, aten.lift_fresh_copy], _identity),
    aten.__lshift__: ops.bitwise_left_shift,
    aten.__rshift__: ops.bitwise_right_shift,
    aten._efficientzerotensor: lambda shape, dtype: ops.full(shape, 0, dtype),
    aten._to_copy: one_hot.cast,
    aten.arange: _arange,
    aten.clamp_max: lambda x, bound: ops.clamp(x, None, bound),
    aten.clamp_min: ops.clamp,
    aten.constant_pad_nd: lambda x, widths, value=0: ops.pad(x, widths, value=value),
    aten.copy: lambda x, src, non_blocking=False: ops.expand(src.to(x.dtype), x.shape),
    aten.fill: lambda x, value: ops.full(x.shape, value, x.dtype),
    aten.fmax: lambda x, other: ops.where(ops.isnan(other) | (x >= other), x, other),
    aten.fmin: lambda x, other: ops.where(ops.isnan(other) | (x <= other), x, other),
    aten.full_like: lambda x, value, dtype: ops.full(x.shape, value, dtype),
    aten.leaky_relu_backward: lambda dy, x, slope, _: activations.leaky_relu_backward(dy, x, slope),
    aten.linspace.default: _linspace,
    aten.native_dropout_backward: lambda dy, mask, scale: dropout_backward(dy * 1.0, mask, scale),
    aten.ones: lambda shape, dtype: ops.full(shape, 1, dtype),
    aten.ones_like: lambda x, dtype: ops.full(x.shape, 1, dtype),
    aten.repeat: _repeat,
    aten.rsub: lambda x, other, alpha=1: ops.sub(other, x, alpha=alpha),
    aten.scalar_tensor: lambda value, dtype: ops.full((), value, dtype),
    aten.sgn: ops.sign,
    aten.threshold_backward: lambda dy, x, threshold: ops.where(widen(x) <= threshold, 0, dy),
    aten.true_divide: ops.div,
    aten.zero: lambda x: ops.full(x.shape, 0, x.dtype),
    aten.zeros: lambda shape, dtype: ops.full(shape, 0, dtype),
    aten.zeros_like: lambda x, dtype: ops.full(x.shape, 0, dtype),
    inductor_prims.fma: lambda x, factor, addend: x * factor + addend,  # Dynamo's form of `addcmul_`
    prims.convert_element_type: convert,
    prims.iota: lambda length, start, step, dtype, **_: ops.iota(length, start, step, dtype),
    one_hot.SCATTER_PICKS: one_hot.scatter_picks,
}

OTHERS: dict[Any, Rule] = {
    **_same_name("all amax amin any argmax argmin index_select logsumexp mean prod select_scatter stack sum"),
    **_same_name("cummax cummin cumprod cumsum logcumsumexp"),
    **dict.fromkeys([aten.index.Tensor, aten._unsafe_index.Tensor], _index),
    **dict.fromkeys([aten.nll_loss_backward, aten.nll_loss2d_backward], one_hot.nll_loss_backward),
    aten._fused_rms_norm_backward: _rms_norm_backward,
    aten._log_softmax_backward_data: one_hot.log_softmax_backward,
    aten._softmax: lambda x, dim, half_to_float: ops.softmax(widen(x) if half_to_float else x, dim),
    aten._softmax_backward_data: lambda dy, y, dim, _: ops.softmax_backward(dy, widen(y), dim),
    aten._weight_norm_interface_backward: _weight_norm_backward,
    aten.bucketize: ops.bucketize,
    aten.cat: _cat,
    aten.embedding: lambda weight, index, *_: ops.embedding(index, weight),
    aten.gather: _gather,
    aten.linalg_vector_norm: ops.vector_norm,
    **dict.fromkeys([aten.norm.Scalar, aten.norm.ScalarOpt_dim], _norm),
    aten.max.default: ops.amax,
    aten.max.dim: _with_position(ops.amax, ops.argmax),
    aten.min.default: ops.amin,
    aten.min.dim: _with_position(ops.amin, ops.argmin),
    aten.native_batch_norm_backward: _batch_norm_backward,
    aten.native_group_norm_backward: _group_norm_backward,
    aten.native_layer_norm_backward: _layer_norm_backward,
    aten.slice_scatter: _slice_scatter,
    aten.std.correction: _variance(ops.std),
    aten.topk.default: _topk,
    aten.var.correction: _variance(ops.var),
    aten.var_mean.correction: _variance(ops.var_mean),
}

RULES = VIEWS | POINTWISE | OTHERS | RANDOM | SCATTERS | WINDOWS | EXECUTORS


def find_rule(op: Any, table: dict[Any, Rule] = RULES) -> Rule | None:
    """A key is one overload, or all the overloads of a name."""
    return table.get(op) or table.get(getattr(op, "overloadpacket", None))
