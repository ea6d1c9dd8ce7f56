"""Ops that change a shape or a layout."""

from collections.abc import Callable, Sequence
from typing import Any

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import require, size_value
from minifuser.ir.sizes import Shape
from minifuser.ir.value import Value
from minifuser.nvfuser import layouts
from minifuser.nvfuser.arguments import Flag, Flags, Int, Ints, Scalars, Tensor
from minifuser.nvfuser.leaves import Amount, marked, size_of
from minifuser.ops.checks import axis


def shape_of(scalars: Sequence[Value]) -> Shape:
    return tuple(map(size_of, scalars))


def size(arg: Tensor, dim: Int) -> Value:
    return size_value(arg.shape[axis(arg, dim, "size")])


def broadcast(arg: Tensor, is_broadcast_dim: Flags) -> Value:
    if sum(not flag for flag in is_broadcast_dim) != arg.ndim:
        raise GraphError(
            f"broadcast: is_broadcast_dim: expected False for each of {arg.ndim} dims, got {is_broadcast_dim}"
        )
    old = iter(arg.shape)
    return primitives.reshape(arg, tuple(1 if is_new else next(old) for is_new in is_broadcast_dim))


def expand(arg: Tensor, shape: Scalars) -> Value:
    return ops.expand(arg, shape_of(shape))


def broadcast_in_dim(arg: Tensor, shape: Scalars, broadcast_dims: Ints) -> Value:
    """`broadcast_dims` has the place in `shape` of each dim of `arg`."""
    dims, places = range(len(shape)), [x + len(shape) if x < 0 else x for x in broadcast_dims]
    if len(places) != arg.ndim or places != [x for x in dims if x in places]:
        raise GraphError(
            f"broadcast_in_dim: broadcast_dims: expected {arg.ndim} rising dims below {len(shape)}, "
            f"got {broadcast_dims}"
        )
    return expand(broadcast(arg, [dim not in places for dim in dims]), shape)


def reshape(arg: Tensor, new_shape: Scalars) -> Value:
    """A -1 may also come with the call."""
    shape = shape_of(new_shape)
    if not any(isinstance(sizes.as_atom(size), Amount) for size in shape):
        return ops.reshape(arg, shape)
    is_open = [
        -sizes.call("min", size, 0) if isinstance(sizes.as_atom(size), Amount) else int(size == -1)
        for size in shape
    ]
    arg = require(arg, sizes.total(is_open), "<=", 1, "reshape: the count of -1 in new_shape")
    others = sizes.product(size + 2 * flag for size, flag in zip(shape, is_open, strict=True))
    rest = sizes.floordiv(sizes.product(arg.shape), sizes.call("max", others, 1))
    return primitives.reshape(
        arg, tuple(x + flag * (1 + rest) for x, flag in zip(shape, is_open, strict=True))
    )


def permute(arg: Tensor, dims: Ints) -> Value:
    return ops.permute(arg, dims)


def squeeze(arg: Tensor, dims: Ints, squeeze_expanded: Flag = False) -> Value:
    """An expanded dim repeats its first element."""
    for dim in [axis(arg, dim, "squeeze") for dim in dims]:
        if squeeze_expanded:
            arg = primitives.take_slice(require(arg, arg.shape[dim], ">", 0, "squeeze: a size"), dim, 0, 1, 1)
        arg = require(arg, arg.shape[dim], "==", 1, f"squeeze: the size of dim {dim}")
    return ops.squeeze(arg, dims)


def slice(
    arg: Tensor,
    start_indices: Scalars,
    end_indices: Scalars,
    strides: Scalars | None = None,
    manual_normalization: Flag = False,
) -> Value:
    """Bounds are clamped to the tensor, which leaves normalised ones as they are."""
    starts, ends = shape_of(start_indices), shape_of(end_indices)
    steps = (1,) * arg.ndim if strides is None else shape_of(strides)
    if {len(starts), len(ends), len(steps)} != {arg.ndim}:
        raise GraphError(
            f"slice: expected {arg.ndim} start_indices, end_indices and strides; "
            f"got {len(starts)}, {len(ends)} and {len(steps)}"
        )
    if any(step != 1 for step in steps):
        raise GraphError(f"slice: strides: expected only 1, as nvFuser does; got {list(steps)}")
    for dim, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if isinstance(start, int) and (start < 0 or (isinstance(end, int) and end < start)):
            raise GraphError(f"slice: expected 0 <= start <= end in dim {dim}, got {start} and {end}")
        if (start, end) != (0, arg.shape[dim]):
            arg = ops.slice(arg, dim, start, end)
    return arg


def stride_order(arg: Tensor, stride_order: Ints) -> Value:
    return marked(arg, dim_order=layouts.dim_order(stride_order, arg.ndim) if stride_order else None)


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op
    for op in (size, broadcast, expand, broadcast_in_dim, reshape, permute, squeeze, slice, stride_order)
}
