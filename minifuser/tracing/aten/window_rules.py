"""The rules for pools, resizes, pads and patches, and a form of max pooling that saves a byte for each
result, not eight."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minifuser.errors import GraphError
from minifuser.ir.value import Value
from minifuser.ops import adaptive_pools, interpolation, joins, patches, windows
from minifuser.ops.checks import as_shape
from minifuser.ops.interpolation import LINEAR, NEAREST
from minifuser.ops.windows import Window, windows_of
from minifuser.tracing.aten.circular_pads import CIRCULAR_PADS
from minifuser.tracing.aten.nodes import aten


def _unflattened(settings: Sequence[int]) -> list[Window]:
    fields = len(Window._fields)
    return [Window._make(settings[at : at + fields]) for at in range(0, len(settings), fields)]


def _in_pytorch(settings: Sequence[int]) -> tuple[str, list[Any]]:
    _, *lists, ceil_modes = map(list, zip(*_unflattened(settings), strict=True))
    return f"max_pool{len(ceil_modes)}d_with_indices", [*lists, bool(ceil_modes[0])]


def _starts(y: Tensor, window: Window) -> Tensor:
    places = torch.arange(y.shape[window.dim], device=y.device).view(-1, *[1] * (-1 - window.dim))
    return places * window.stride - window.padding


@torch.library.custom_op("minifuser::max_pool", mutates_args=())
def _max_pool(x: Tensor, settings: Sequence[int]) -> tuple[Tensor, Tensor]:
    name, arguments = _in_pytorch(settings)
    y, index = getattr(aten, name)(x, *arguments)
    taps, inner = torch.zeros_like(index), 1
    for each in reversed(_unflattened(settings)):
        taps += (index % x.shape[each.dim] - _starts(y, each)) // each.dilation * inner
        index, inner = index // x.shape[each.dim], inner * each.size
    return y, torch.empty_like(y, dtype=torch.uint8).copy_(taps)


@_max_pool.register_fake
def _pooled(x: Tensor, settings: Sequence[int]) -> tuple[Tensor, Tensor]:
    name, arguments = _in_pytorch(settings)
    y, _ = getattr(aten, name)(x, *arguments)
    return y, torch.empty_like(y, dtype=torch.uint8)


def _unpooled(dy: Tensor, taps: Tensor, shape: Sequence[int], _settings: Sequence[int]) -> Tensor:
    layout = torch._prims_common.suggest_memory_format(taps)
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=layout)


@torch.library.custom_op("minifuser::max_pool_backward", mutates_args=())
def _max_pool_backward(dy: Tensor, taps: Tensor, shape: Sequence[int], settings: Sequence[int]) -> Tensor:
    rest, index, inner = taps.long(), torch.zeros_like(taps, dtype=torch.int64), 1
    for each in reversed(_unflattened(settings)):
        index += (_starts(dy, each) + rest % each.size * each.dilation) * inner
        rest, inner = rest // each.size, inner * shape[each.dim]
    dx = _unpooled(dy, taps, shape, settings)
    name, arguments = _in_pytorch(settings)
    return dx.copy_(getattr(aten, f"{name}_backward")(dy, dx, *arguments, index))


def _save(ctx: Any, inputs: tuple[Tensor, Sequence[int]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.shape, ctx.settings = inputs[0].shape, inputs[1]


_max_pool_backward.register_fake(_unpooled)
_max_pool.register_autograd(
    lambda ctx, dy, _: (_max_pool_backward(dy, *ctx.saved_tensors, ctx.shape, ctx.settings), None),
    setup_context=_save,
)


def max_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """Takes the place of PyTorch's while it traces."""
    try:
        found = windows_of("max_pool", rank, size, stride, padding, dilation, ceil_mode)
    except GraphError:  # PyTorch has its own words for it
        return NotImplemented
    if not x.is_floating_point() or math.prod(each.size for each in found) > windows.MAX_TAPS:
        return NotImplemented
    return _max_pool(x, [int(n) for each in found for n in each])[0]


def _avg_pool_backward(
    rank: int, dy: Value, x: Value, size: Any, stride: Any, padding: Any, ceil_mode: bool, *divisor: Any
) -> Value:
    found = windows_of("avg_pool_backward", rank, size, stride, padding, 1, ceil_mode)
    return windows.avg_pool_backward(dy, x.shape, found, *divisor)


def _adaptive_max_pool(x: Value, counts: Sequence[Any]) -> tuple[Value, Value]:
    return adaptive_pools.adaptive_max_pool("adaptive_max_pool", x, as_shape(counts, "output_size"))


def _resize(mode: str, x: Value, size: Sequence[Any], *settings: Any) -> Value:
    x, found = _resizes(mode, x, x.shape, size, *settings)
    return (
        interpolation.nearest(x, found, NEAREST[mode]) if mode in NEAREST else interpolation.linear(x, found)
    )


def _resize_backward(mode: str, dy: Value, _size: object, shape: Sequence[Any], *settings: Any) -> Value:
    dy, found = _resizes(mode, dy, shape, dy.shape[2:], *settings)
    if mode in NEAREST:
        return interpolation.nearest_backward(dy, found, NEAREST[mode])
    return interpolation.linear_backward(dy, found)


def _resizes(
    mode: str, x: Value, shape: Sequence[Any], size: Sequence[Any], *settings: Any
) -> tuple[Value, list[interpolation.Resize]]:
    align_corners, *factors = (False, *settings) if mode in NEAREST else settings
    return interpolation.resizes_of(
        x, as_shape(shape[2:], "size"), as_shape(size, "size"), factors, align_corners
    )


def _pad_backward(mode: str, dy: Value, _x: Value, widths: Sequence[Any]) -> Value:
    return joins.pad_backward(dy, as_shape(widths, "pad"), mode)


def _with_backward(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> dict[Any, Any]:
    return {getattr(aten, name).default: forward, getattr(aten, f"{name}_backward").default: backward}


def _of_rank(rank: int) -> dict[Any, Callable[..., Any]]:
    rules: dict[Any, Callable[..., Any]] = {}
    for name, mode in (("reflection", "reflect"), ("replication", "replicate")):
        rules |= _with_backward(
            f"{name}_pad{rank}d", partial(joins.pad, mode=mode), partial(_pad_backward, mode)
        )
    blend = list(LINEAR)[rank - 1]
    for name, mode in (
        ("upsample_nearest", "nearest"),
        ("_upsample_nearest_exact", "nearest-exact"),
        (f"upsample_{blend}", blend),
    ):
        rules |= _with_backward(f"{name}{rank}d", partial(_resize, mode), partial(_resize_backward, mode))
    if rank == 1:  # PyTorch takes these pools to two dims
        return rules
    return (
        rules
        | _with_backward(
            f"avg_pool{rank}d", getattr(windows, f"avg_pool{rank}d"), partial(_avg_pool_backward, rank)
        )
        | _with_backward(
            f"_adaptive_avg_pool{rank}d",
            getattr(adaptive_pools, f"adaptive_avg_pool{rank}d"),
            lambda dy, x: adaptive_pools.adaptive_avg_pool_backward(dy, x.shape[-rank:]),
        )
        | _with_backward(
            f"adaptive_max_pool{rank}d",
            _adaptive_max_pool,
            lambda dy, x, places: adaptive_pools.adaptive_max_pool_backward(dy, places, x.shape[-rank:]),
        )
    )


WINDOWS: dict[Any, Callable[..., Any]] = {
    torch.ops.minifuser.max_pool.default: lambda x, settings: windows.max_pool(
        "max_pool", x, _unflattened(settings)
    ),
    torch.ops.minifuser.max_pool_backward.default: lambda dy, taps, shape, settings: (
        windows.max_pool_backward(
            dy, taps, as_shape(shape, "max_pool_backward: shape"), _unflattened(settings)
        )
    ),
    aten.col2im.default: patches.fold,
    aten.im2col.default: patches.unfold,
    aten.unfold_backward.default: lambda dy, shape, *window: patches.unfold_copy_backward(
        dy, as_shape(shape, "unfold_backward: shape"), *window
    ),
    aten.unfold_copy.default: patches.unfold_copy,
    **CIRCULAR_PADS,
    **_of_rank(1),
    **_of_rank(2),
    **_of_rank(3),
}
