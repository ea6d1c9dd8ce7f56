"""The public forms of the linear ops that gather at computed places. Their derived gradients would scatter,
in several kernels, so each names its backward op instead. Traced code calls those itself."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

from minifuser.errors import GraphError
from minifuser.ir.primitives import SizeLike, cat, convert, reshape, take_slice
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops import adaptive_pools, interpolation, joins, patches
from minifuser.ops.checks import as_shape
from minifuser.ops.twins import differentiated_as, has_twin
from minifuser.ops.windows import Ints, sliding_windows


def _unpadded(mode: str, dy: Value, _: Shape, *widths: Size) -> Value:
    return joins.pad_backward(dy, widths, mode)


def _unresized(mode: str, dy: Value, shape: Shape, align_corners: int, *factors: float) -> Value:
    dy, found = interpolation.resizes_of(dy, shape[2:], dy.shape[2:], factors, bool(align_corners))
    if mode == "linear":
        return interpolation.linear_backward(dy, found)
    return interpolation.nearest_backward(dy, found, interpolation.NEAREST[mode])


def _folded(dy: Value, shape: Shape, *windows: int) -> Value:
    return patches.fold(dy, shape[-2:], *zip(windows[:4], windows[4:], strict=True))


# Each takes the result's gradient, the source's shape and some numbers. Saved graphs hold a row's position.
BACKWARD_OPS: dict[str, Callable[..., Value]] = {
    **{mode: partial(_unpadded, mode) for mode in ("reflect", "replicate", "circular")},
    **{mode: partial(_unresized, mode) for mode in ("nearest", "nearest-exact", "linear")},
    "area": lambda dy, shape, rank: adaptive_pools.adaptive_avg_pool_backward(dy, shape[-rank:]),
    "unfold": _folded,
    "unfold_copy": patches.unfold_copy_backward,
}


class Adjoint(NamedTuple):
    source: Value
    numbers: list[Value]  # the position in `BACKWARD_OPS`, and the further arguments of that row


def _with_adjoint(result: Value, source: Value, name: str, *numbers: Any) -> Value:
    """The twin is cut from a list: none of the source's elements, and then the numbers. So it is copied and
    saved like any graph, and costs the compiler next to nothing."""
    if not result.ndim or not result.dtype.is_floating_point or result is source:
        return result
    held = (convert(as_value(number), result.dtype) for number in (list(BACKWARD_OPS).index(name), *numbers))
    listed = cat(reshape(take_slice(source, 0, 0, 0, 1), (0,)), *(reshape(x, (1,)) for x in held), dim=0)
    return differentiated_as(result, take_slice(listed, 0, 0, 1, 1))


def adjoint_of(result: Value) -> Adjoint | None:
    """No other op has a slice for a twin."""
    if not has_twin(result) or (twin := result.operands[2]).op != "take_slice":
        return None
    nothing, *numbers = (piece.operands[0] for piece in twin.operands[0].operands)
    return Adjoint(nothing.operands[0], numbers)


def pad(x: Value, pad: Sequence[SizeLike], mode: str = "constant", value: Operand | None = None) -> Value:
    """As `torch.nn.functional.pad`: a pair of widths for each dim, from the last. A negative width crops."""
    result = joins.pad(x, pad, mode, value)
    return result if mode == "constant" else _with_adjoint(result, x, mode, *as_shape(pad, "pad: pad"))


def interpolate(
    x: Value,
    size: SizeLike | Sequence[SizeLike] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Value:
    """As `torch.nn.functional.interpolate`."""
    result = interpolation.interpolate(x, size, scale_factor, mode, align_corners, recompute_scale_factor)
    if mode == "area":
        return _with_adjoint(result, x, mode, x.ndim - 2)
    given = () if recompute_scale_factor or scale_factor is None else scale_factor
    factors = map(float, given if isinstance(given, Sequence) else [given] * (x.ndim - 2))
    name = "linear" if mode in interpolation.LINEAR else mode
    return _with_adjoint(result, x, name, int(bool(align_corners)), *factors)


def _adaptive_avg_pool(rank: int) -> Callable[..., Value]:
    plain = getattr(adaptive_pools, f"adaptive_avg_pool{rank}d")

    @wraps(plain)
    def op(x: Value, output_size: SizeLike | Sequence[SizeLike | None]) -> Value:
        return _with_adjoint(plain(x, output_size), x, "area", rank)

    return op


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


def _unless_crowded(result: Value, x: Value, name: str, *numbers: int) -> Value:
    """The backward ops of patches take only so many windows over an element."""
    try:
        BACKWARD_OPS[name](result, x.shape, *numbers)
    except GraphError:
        return result
    return _with_adjoint(result, x, name, *numbers)


def unfold(x: Value, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Value:
    """As `torch.nn.functional.unfold`."""
    result = patches.unfold(x, kernel_size, dilation, padding, stride)
    windows = sliding_windows("unfold", 2, kernel_size, stride, padding, dilation, False)
    numbers = (n for each in windows for n in (each.size, each.dilation, each.padding, each.stride))
    return _unless_crowded(result, x, "unfold", *numbers)


def unfold_copy(x: Value, dimension: int, size: int, step: int) -> Value:
    """As `Tensor.unfold`."""
    result = patches.unfold_copy(x, dimension, size, step)
    return _unless_crowded(result, x, "unfold_copy", dimension, size, step) if result.ndim > 1 else result
