"""How nvFuser describes a tensor's layout. Kernels read the real strides, so for an input this is only text.

A stride order gives each dim its rank in memory, with 0 for the innermost. A contiguity list runs from the
outermost dim in memory to the innermost, and has None for a dim that broadcasts.
"""

from collections.abc import Sequence

from minifuser.errors import GraphError


def dim_order(stride_order: Sequence[int], ndim: int) -> tuple[int, ...]:
    """The dims from outermost in memory to innermost. An empty stride order is row-major."""
    ranks = [rank + ndim if rank < 0 else rank for rank in stride_order] or list(reversed(range(ndim)))
    if sorted(ranks) != list(range(ndim)):
        raise GraphError(f"stride_order: expected each rank below {ndim} once, got {list(stride_order)}")
    return tuple(sorted(range(ndim), key=lambda dim: -ranks[dim]))


def stride_order_of(order: Sequence[int]) -> list[int]:
    return [len(order) - 1 - order.index(dim) for dim in range(len(order))]


def _check(sizes: Sequence[int], strides: Sequence[int]) -> None:
    if len(sizes) != len(strides) or any(stride < 0 for stride in strides):
        raise GraphError(f"strides: expected {len(sizes)} of at least 0, got {list(strides)}")


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """For each dim, whether it steps over exactly the next dim that does not broadcast."""
    _check(sizes, strides)
    flags: list[bool | None] = []
    dense_stride = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1 or stride == 0:
            flags.append(None)
        else:
            flags.append(stride == dense_stride)
            dense_stride = stride * size
    return flags[::-1]


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The contiguity and the stride order. A dim with a stride of 0 keeps its place."""
    _check(sizes, strides)
    dims = range(len(sizes))
    by_stride = iter(sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim]))
    order = [next(by_stride) if strides[dim] else dim for dim in dims]
    contiguity = compute_contiguity([sizes[dim] for dim in order], [strides[dim] for dim in order])
    return contiguity, stride_order_of(order)
