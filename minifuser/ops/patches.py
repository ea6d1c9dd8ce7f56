"""Sliding windows as dims of their own, and the sums that put them back."""

import math
from collections.abc import Sequence
from functools import reduce

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import SizeLike, convert, require, take_slice, wrap_dim
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Value
from minifuser.ops.checks import as_shape, floating, tensor, widen, with_shape
from minifuser.ops.creation import full
from minifuser.ops.pointwise import add, where
from minifuser.ops.runs import counter, picked
from minifuser.ops.windows import Ints, Window, padded, sliding_windows

MAX_OVERLAP = 64  # the windows that hold one element; the code for each is written out


def _reshaped(x: Value, first: int, count: int, new: Sequence[Size]) -> Value:
    """With `new` in place of `count` dims."""
    return primitives.reshape(x, (*x.shape[:first], *new, *x.shape[first + count :]))


def _moved(x: Value, source: int, target: int) -> Value:
    dims = [dim for dim in range(x.ndim) if dim != source]
    return primitives.permute(x, (*dims[:target], source, *dims[target:]))


def _slid(x: Value, window: Window, op: str) -> Value:
    """The window's dim becomes two: of its places, and of its taps."""
    dim, position, length = window.dim, x.ndim + window.dim, x.shape[window.dim]
    x = require(x, length + 2 * window.padding, ">=", window.span, f"{op}: the padded size of dim {position}")
    count = window.places(length)
    if (window.stride, window.dilation) == (window.size, 1):
        x = take_slice(padded(x, dim, window.padding, window.padding, 0), position, 0, count * window.size, 1)
        return _reshaped(x, position, 1, [count, window.size])
    place = (
        counter(count, dim - 1) * window.stride + counter(window.size, dim) * window.dilation - window.padding
    )
    x = _reshaped(x, position, 0, [1])
    x = picked(primitives.expand(x, primitives.with_size(x.shape, position, count)), dim, place)
    return where((place >= 0) & (place < length), x, False) if window.padding else x


def _strides_with_taps(window: Window) -> list[int]:
    return sorted({tap * window.dilation // window.stride for tap in range(window.size)})


def _overlaid(x: Value, window: Window, length: Size) -> Value:
    """The sum that undoes `_slid`. Each window is cut into strides, and stride n moves n places on."""
    dim, position, stride = window.dim, x.ndim + window.dim - 1, window.stride
    if window.dilation > 1:
        x = padded(_reshaped(x, position + 2, 0, [1]), dim, 0, window.dilation - 1, 0)
        x = _reshaped(x, position + 1, 2, [window.size * window.dilation])
    count, terms = -(-(window.padding + length) // stride), []
    for n in _strides_with_taps(window):
        term = padded(x, dim, -n * stride, (n + 1) * stride - x.shape[dim], 0)
        shift = sizes.call("min", n, count)
        terms.append(padded(term, dim - 1, shift, count - shift - x.shape[dim - 1], 0))
    total = _reshaped(reduce(add, terms), position, 2, [count * stride])
    return take_slice(total, position, window.padding, length, 1)


def _check_overlap(op: str, windows: Sequence[Window]) -> None:
    if (overlap := math.prod(len(_strides_with_taps(each)) for each in windows)) > MAX_OVERLAP:
        raise GraphError(f"{op}: expected at most {MAX_OVERLAP} windows over an element, got {overlap}")


def _along(op: str, ndim: int, dimension: int, size: int, step: int) -> Window:
    if not (isinstance(size, int) and isinstance(step, int) and size >= 0 and step > 0):
        raise GraphError(
            f"{op}: expected an int size of at least 0 and step of at least 1, got {size!r}, {step!r}"
        )
    return Window(wrap_dim(dimension, ndim, f"{op}: dimension") - max(ndim, 1), size, step)


def unfold_copy(x: Value, dimension: int, size: int, step: int) -> Value:
    """As `Tensor.unfold`."""
    x = tensor(x, "unfold_copy: x")
    window = _along("unfold_copy", x.ndim, dimension, size, step)
    if not x.ndim:
        return _slid(primitives.reshape(x, (1,)), window, "unfold_copy")[0]
    return _moved(_slid(x, window, "unfold_copy"), x.ndim + window.dim + 1, x.ndim)


def unfold_copy_backward(dy: Value, shape: Shape, dimension: int, size: int, step: int) -> Value:
    window = _along("unfold_backward", len(shape), dimension, size, step)
    _check_overlap("unfold_backward", [window])
    if not shape or not size:
        return primitives.reshape(dy, ()) if size else full(shape, 0, dy.dtype)
    taps = _moved(widen(dy), len(shape), len(shape) + window.dim + 1)
    return convert(_overlaid(taps, window, shape[window.dim]), dy.dtype)


def unfold(x: Value, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Value:
    """As `torch.nn.functional.unfold`."""
    x = tensor(x, "unfold: x")
    if x.ndim not in (3, 4):
        raise GraphError(f"unfold: x: expected 3 or 4 dims, got {x.ndim}")
    down, across = sliding_windows("unfold", 2, kernel_size, stride, padding, dilation, False)
    channel = x.ndim - 3
    x = _slid(_slid(x, down, "unfold"), across, "unfold")
    x = primitives.permute(x, (*range(channel + 1), *(channel + n for n in (2, 4, 1, 3))))
    return _reshaped(x, channel, 5, [sizes.product(x.shape[-5:-2]), sizes.product(x.shape[-2:])])


def fold(
    x: Value,
    output_size: SizeLike | Sequence[SizeLike],
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Value:
    """As `torch.nn.functional.fold`."""
    x = floating(x, "fold: x")
    lengths = as_shape(
        output_size if isinstance(output_size, Sequence) else [output_size] * 2, "fold: output_size"
    )
    if x.ndim not in (2, 3) or len(lengths) != 2:
        raise GraphError(f"fold: expected 2 or 3 dims and 2 output sizes, got {x.ndim} and {len(lengths)}")
    down, across = windows = sliding_windows("fold", 2, kernel_size, stride, padding, dilation, False)
    _check_overlap("fold", windows)
    counts, taps, channel = list(map(Window.places, windows, lengths)), down.size * across.size, x.ndim - 2
    x = require(x, sizes.call("min", *counts), ">", 0, "fold: the windows along each dim")
    x = require(x, x.shape[-2] % taps, "==", 0, f"fold: the size of dim {channel}, modulo {taps}")
    x = with_shape(x, (*x.shape[:-1], sizes.product(counts)), "fold: x")
    total = _reshaped(widen(x), channel, 2, [x.shape[-2] // taps, down.size, across.size, *counts])
    total = primitives.permute(total, (*range(channel + 1), *(channel + n for n in (3, 1, 4, 2))))
    return convert(_overlaid(_overlaid(total, across, lengths[1]), down, lengths[0]), x.dtype)
