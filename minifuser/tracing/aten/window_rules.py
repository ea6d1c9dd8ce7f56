"""The rules for pools and resizes, and a form of max pooling that saves a byte for each result, not eight."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minifuser.errors import GraphError
from minifuser.ir.value import Value
from minifuser.ops import resizes, windows
from minifuser.ops.checks import as_shape, floating
from minifuser.ops.windows import Window, windows_of
from minifuser.tracing.aten.nodes import aten

_LEFT_TO_PYTORCH = "its size is not known to grow by a small, whole factor"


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


def _even_windows(shape: Sequence[Any], counts: Sequence[Any]) -> list[Window]:
    pairs = list(zip(shape[-len(counts) :], counts, strict=True))
    if not all(
        isinstance(size, int) and isinstance(n, int) and 0 < n <= size and size % n == 0 for size, n in pairs
    ):
        raise GraphError("its windows are not known to be equal")
    return [Window(dim, size // n, size // n) for dim, (size, n) in enumerate(pairs, -len(pairs))]


def _adaptive_avg_pool(x: Value, counts: Sequence[Any]) -> Value:
    return windows.avg_pool("adaptive_avg_pool", x, _even_windows(x.shape, counts), True, None)


def _adaptive_avg_pool_backward(rank: int, dy: Value, x: Value) -> Value:
    return windows.avg_pool_backward(dy, x.shape, _even_windows(x.shape, dy.shape[-rank:]), True, None)


def _factors(small: Sequence[Any], large: Sequence[Any], scales: Sequence[float | None]) -> list[int]:
    """A scale that was given decides where torch samples, and else the sizes do."""
    factors = []
    for n, (before, after) in enumerate(zip(small[-len(large) :], large, strict=True)):
        ratio = after / before if isinstance(before, int) and isinstance(after, int) and before else None
        factor = (scales[n] if n < len(scales) else None) or ratio
        if not factor or factor not in range(1, resizes.MAX_FACTOR + 1) or ratio not in (None, factor):
            raise GraphError(_LEFT_TO_PYTORCH)
        factors.append(int(factor))
    return factors


def _nearest(x: Value, size: Sequence[Any], *scales: Any) -> Value:
    return resizes.nearest(x, _factors(x.shape, size, scales))


def _nearest_backward(dy: Value, size: Sequence[Any], shape: Sequence[Any], *scales: Any) -> Value:
    return resizes.nearest_backward(dy, _factors(shape, size, scales))


def _linear(x: Value, size: Sequence[Any], align_corners: bool, *scales: Any) -> Value:
    if align_corners:
        raise GraphError("it aligns the corners")
    return resizes.linear(floating(x, "x"), _factors(x.shape, size, scales))


def _linear_backward(
    dy: Value, size: Sequence[Any], shape: Sequence[Any], align_corners: bool, *scales: Any
) -> Value:
    if align_corners:
        raise GraphError("it aligns the corners")
    return resizes.linear_backward(dy, _factors(shape, size, scales))


WINDOWS: dict[Any, Callable[..., Any]] = {
    torch.ops.minifuser.max_pool.default: lambda x, settings: windows.max_pool(
        "max_pool", x, _unflattened(settings)
    ),
    torch.ops.minifuser.max_pool_backward.default: lambda dy, taps, shape, settings: (
        windows.max_pool_backward(
            dy, taps, as_shape(shape, "max_pool_backward: shape"), _unflattened(settings)
        )
    ),
    aten.avg_pool2d.default: windows.avg_pool2d,
    aten.avg_pool3d.default: windows.avg_pool3d,
}
for _rank in (2, 3):
    WINDOWS[getattr(aten, f"avg_pool{_rank}d_backward").default] = partial(_avg_pool_backward, _rank)
    WINDOWS[getattr(aten, f"_adaptive_avg_pool{_rank}d").default] = _adaptive_avg_pool
    WINDOWS[getattr(aten, f"_adaptive_avg_pool{_rank}d_backward").default] = partial(
        _adaptive_avg_pool_backward, _rank
    )
for _name in (
    f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)
):
    WINDOWS |= {
        getattr(aten, _name).default: _nearest,
        getattr(aten, f"{_name}_backward").default: _nearest_backward,
    }
for _name in ("upsample_linear1d", "upsample_bilinear2d"):
    WINDOWS |= {
        getattr(aten, _name).default: _linear,
        getattr(aten, f"{_name}_backward").default: _linear_backward,
    }
