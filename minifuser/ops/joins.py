"""Ops that put a tensor together from pieces."""

from collections.abc import Sequence

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes, subscript
from minifuser.ir.primitives import SizeLike, as_size, require, take_slice, with_size
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value, result_type
from minifuser.ops import margins
from minifuser.ops.checks import as_shape, axis, check_choice, tensor, widen, with_shape
from minifuser.ops.creation import full, positions
from minifuser.ops.pointwise import where
from minifuser.ops.views import expand, unsqueeze


def _tensors(tensors: Sequence[Value], op: str) -> list[Value]:
    if not isinstance(tensors, Sequence) or not tensors:
        raise GraphError(f"{op}: tensors: expected a list of at least one tensor, got {tensors!r}")
    return [tensor(piece, f"{op}: tensor {position}") for position, piece in enumerate(tensors)]


def _join(pieces: Sequence[Value], dim: int) -> Value:
    """Leaves out the pieces that are known to be empty."""
    pieces = [piece for piece in pieces if piece.shape[dim] != 0] or pieces[:1]
    return pieces[0] if len(pieces) == 1 else primitives.cat(*pieces, dim=dim)


def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    given = _tensors(tensors, "cat")
    dtype, dim = result_type(*given), axis(given[0], dim, "cat")
    pieces = []
    for position, piece in enumerate(given):
        shape = with_size(given[0].shape, dim, piece.shape[dim] if dim < piece.ndim else 0)
        pieces.append(with_shape(piece, shape, f"cat: tensor {position}").to(dtype))
    return _join(pieces, dim)


def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    given = _tensors(tensors, "stack")
    pieces = [with_shape(piece, given[0].shape, f"stack: tensor {i}") for i, piece in enumerate(given)]
    return cat([unsqueeze(piece, dim) for piece in pieces], dim)


def roll(x: Value, shifts: SizeLike | Sequence[SizeLike], dims: int | Sequence[int] = ()) -> Value:
    """As `torch.roll`: with no dims, it rolls the flattened tensor."""
    x, dims = tensor(x, "roll: x"), [dims] if isinstance(dims, int) else dims
    amounts = [
        as_size(each, "roll: shifts") for each in (shifts if isinstance(shifts, Sequence) else [shifts])
    ]
    if len(amounts) == 1 and (not dims or (not x.ndim and list(dims) in ([0], [-1]))):
        return primitives.reshape(roll(primitives.reshape(x, (sizes.product(x.shape),)), amounts, 0), x.shape)
    if len(amounts) != len(dims) or not dims:
        raise GraphError(f"roll: expected a shift for each dim, got {len(amounts)} for {len(dims)}")
    for amount, dim in zip(amounts, [axis(x, dim, "roll") for dim in dims], strict=True):
        size = x.shape[dim]
        start = -amount % sizes.call("max", size, 1)
        x = primitives.reshape(
            _join([take_slice(x, dim, start, size - start, 1), take_slice(x, dim, 0, start, 1)], dim), x.shape
        )
    return x


def pad(x: Value, pad: Sequence[SizeLike], mode: str = "constant", value: Operand | None = None) -> Value:
    """As `torch.nn.functional.pad`: a pair of widths for each dim, from the last. A negative width crops."""
    x, widths = tensor(x, "pad: x"), as_shape(pad, "pad: pad")
    check_choice(mode, ["constant", *margins.MODES], "pad: mode")
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise GraphError(f"pad: pad: expected at most {x.ndim} pairs of widths, got {list(widths)}")
    if mode != "constant":
        if isinstance(value, Value) or value not in (None, 0):
            raise GraphError(f"pad: value: expected none for mode {mode!r}")
        return _pad_with_copies(x, widths, mode)
    fill = 0 if value is None else value
    for pair in range(len(widths) // 2):
        dim, ends = x.ndim - 1 - pair, widths[2 * pair : 2 * pair + 2]
        x = _crop(x, dim, *(sizes.call("max", -width, 0) for width in ends))
        before, after = (
            full(with_size(x.shape, dim, sizes.call("max", width, 0)), fill, x.dtype) for width in ends
        )
        x = _join([before, x, after], dim)
    return x


def _pairs(widths: Shape) -> list[tuple[int, Size, Size]]:
    found = zip(range(-1, -1 - len(widths) // 2, -1), widths[::2], widths[1::2], strict=True)
    return [(dim, before, after) for dim, before, after in found if (before, after) != (0, 0)]


def _clipped(function: str, widths: Shape) -> Shape:
    return tuple(sizes.call(function, 0, width) for width in widths)


def _pad_with_copies(x: Value, widths: Shape, mode: str) -> Value:
    """As in torch, a circle is cropped before it is copied, and the others after."""
    if mode == "circular":
        x, widths = pad(x, _clipped("min", widths)), _clipped("max", widths)
    for dim, before, after in _pairs(widths):
        x = margins.with_margins(x, dim, before, after, mode)
    return x


def pad_backward(dy: Value, widths: Shape, mode: str) -> Value:
    """For a mode other than "constant"."""
    cropped = [-width for width in _clipped("min", widths)]
    total = widen(dy) if mode == "circular" else pad(widen(dy), cropped)
    for dim, before, after in reversed(_pairs(_clipped("max", widths))):
        total = margins.without_margins(total, dim, before, after, mode)
    return primitives.convert(pad(total, cropped) if mode == "circular" else total, dy.dtype)


def _crop(x: Value, dim: int, before: Size, after: Size) -> Value:
    if before == 0 and after == 0:
        return x
    x = require(x, before + after, "<=", x.shape[dim], f"pad: the elements cropped from dim {dim}")
    return take_slice(x, dim, before, x.shape[dim] - before - after, 1)


def slice_scatter(
    x: Value,
    src: Value,
    dim: int = 0,
    start: SizeLike | None = None,
    end: SizeLike | None = None,
    step: int = 1,
) -> Value:
    """`x`, with `src` in place of `start:end:step` along `dim`."""
    x, src = tensor(x, "slice_scatter: x"), tensor(src, "slice_scatter: src")
    dim = axis(x, dim, "slice_scatter")
    first, length = subscript.slice_bounds(x.shape[dim], start, end, step)
    middle = with_shape(src, with_size(x.shape, dim, length), "slice_scatter: src").to(x.dtype)
    if step > 1:
        span = sizes.call("min", length * step, x.shape[dim] - first)
        repeated = expand(unsqueeze(middle, dim + 1), (*middle.shape[: dim + 1], step, *x.shape[dim + 1 :]))
        repeated = primitives.reshape(repeated, with_size(x.shape, dim, length * step))
        is_replaced = positions(span, dim, x.ndim) % step == 0
        middle = where(is_replaced, take_slice(repeated, dim, 0, span, 1), take_slice(x, dim, first, span, 1))
    return _splice(x, middle, dim, first)


def select_scatter(x: Value, src: Value, dim: int, index: SizeLike) -> Value:
    """`x`, with `src` in place of element `index` along `dim`."""
    x, src = tensor(x, "select_scatter: x"), tensor(src, "select_scatter: src")
    dim = axis(x, dim, "select_scatter")
    src = with_shape(src, x.shape[:dim] + x.shape[dim + 1 :], "select_scatter: src").to(x.dtype)
    x, position = subscript.checked_index(x, index, x.shape[dim], dim)
    return _splice(x, unsqueeze(src, dim), dim, position)


def _splice(x: Value, middle: Value, dim: int, first: Size) -> Value:
    end = first + middle.shape[dim]
    return _join(
        [take_slice(x, dim, 0, first, 1), middle, take_slice(x, dim, end, x.shape[dim] - end, 1)], dim
    )
