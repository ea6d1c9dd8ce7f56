"""Circular padding as one op. PyTorch traces it as a copy into each margin, whose gradient copies the whole
tensor for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from minifuser.ops import joins
from minifuser.ops.checks import as_shape


def _resized(x: Tensor, widths: Sequence[int], sign: int) -> Tensor:
    shape = list(x.shape)
    for n, width in enumerate(widths):
        shape[-1 - n // 2] += sign * width
    return x.new_empty(shape)


@torch.library.custom_op("minifuser::circular_pad", mutates_args=())
def _pad(x: Tensor, widths: Sequence[int]) -> Tensor:
    return functional.pad(x, list(widths), "circular")


@torch.library.custom_op("minifuser::circular_pad_backward", mutates_args=())
def _pad_backward(dy: Tensor, widths: Sequence[int]) -> Tensor:
    for dim, (before, after) in enumerate(zip(widths[-2::-2], widths[::-2], strict=True), -len(widths) // 2):
        head, middle, tail = dy.split([before, dy.shape[dim] - before - after, after], dim)
        dy = middle.clone(memory_format=torch.contiguous_format)
        dy.narrow(dim, 0, after).add_(tail)
        dy.narrow(dim, dy.shape[dim] - before, before).add_(head)
    return dy


_pad.register_fake(lambda x, widths: _resized(x, widths, 1))
_pad_backward.register_fake(lambda dy, widths: _resized(dy, widths, -1))
_pad.register_autograd(
    lambda ctx, dy: (_pad_backward(dy, ctx.widths), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "widths", inputs[1]),
)


def circular_pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Takes the place of PyTorch's `pad` while it traces. Crops, and errors, are left to that."""
    fits = len(widths) in (2, 4, 6) and x.ndim - len(widths) // 2 in (1, 2)
    if mode != "circular" or value or not (fits and x.is_floating_point()):
        return NotImplemented
    if not all(statically_known_true(w >= 0) and w <= x.shape[-1 - n // 2] for n, w in enumerate(widths)):
        return NotImplemented
    return _pad(x, widths)


CIRCULAR_PADS: dict[Any, Any] = {
    torch.ops.minifuser.circular_pad.default: lambda x, widths: joins.pad(x, widths, "circular"),
    torch.ops.minifuser.circular_pad_backward.default: lambda dy, widths: joins.pad_backward(
        dy, as_shape(widths, "pad"), "circular"
    ),
}
