"""Where a gradient goes when elements were repeated, sliced or gathered.

A gradient has its value's sizes at run time, though it may spell them otherwise.
"""

from collections.abc import Container, Sequence

from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import expand, permute, reshape, take_slice, with_size
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Value
from minifuser.ops.creation import full, positions
from minifuser.ops.pointwise import where
from minifuser.ops.reductions import count, drop_dims, reduce_dims
from minifuser.ops.views import flip, unsqueeze


def repeated_dims(source: Shape, result: Shape, ones: Container[Size]) -> list[int]:
    """The dims of `result` that `source` was broadcast along. `ones` are the symbolic sizes that are 1."""
    padded = (1,) * (len(result) - len(source)) + source
    return [dim for dim, size in enumerate(padded) if size != result[dim] and (size == 1 or size in ones)]


def summed_to(g: Value, source: Shape, result: Shape, ones: Container[Size]) -> Value:
    return drop_dims(_sum(g, repeated_dims(source, result, ones)), range(len(result) - len(source)))


def _sum(terms: Value, dims: Sequence[int]) -> Value:
    """A sign, and a factor that terms share, are applied to their total. The sums that are left are often
    those of another gradient."""
    if dims and terms.label == "neg":
        return -_sum(terms.operands[0], dims)
    if dims and terms.label == "mul":
        for rest, factor in (terms.operands, terms.operands[::-1]):
            padded = (1,) * (terms.ndim - factor.ndim) + factor.shape
            shared = [dim for dim in dims if padded[dim] == 1]
            if shared and shared == dims[-len(shared) :] and rest.ndim == terms.ndim:
                total = reduce_dims("sum", rest, shared) * factor
                return reduce_dims("sum", total, dims[: -len(shared)])
    return reduce_dims("sum", terms, dims)


def _padded(g: Value, dim: int, before: Size, after: Size) -> Value:
    first, last = ([full(with_size(g.shape, dim, n), 0, g.dtype)] * (n != 0) for n in (before, after))
    return primitives.cat(*first, g, *last, dim=dim) if first or last else g


def unsliced(g: Value, node: Value) -> Value:
    dim, start, length, step = (node.attrs[key] for key in ("dim", "start", "length", "step"))
    size, span = node.operands[0].shape[dim], length
    if step < 0:
        g, start, step = flip(g, dim), start + (length - 1) * step, -step
    if step > 1:
        span = sizes.call("max", (length - 1) * step + 1, 0)
        repeats = unsqueeze(g, dim + 1)
        spread = where(positions(step, dim + 1, repeats.ndim) == 0, repeats, 0)
        g = take_slice(reshape(spread, with_size(g.shape, dim, g.shape[dim] * step)), dim, 0, span, 1)
    if start not in (0, size - span):  # an empty slice may start anywhere
        start = sizes.call("min", sizes.call("max", start, 0), size - span)
    return _padded(g, dim, start, size - span - start)


def piece_of(g: Value, node: Value, position: int) -> Value:
    dim = node.attrs["dim"]
    start = sizes.total(piece.shape[dim] for piece in node.operands[:position])
    return take_slice(g, dim, start, node.operands[position].shape[dim], 1)


def scattered(g: Value, index: Value, dim: int, shape: Shape) -> Value:
    """The gradient of a tensor of `shape` that was gathered from."""
    if index.shape[dim] == 1:
        total = where(positions(shape[dim], dim, g.ndim) == index, g, 0)
    else:
        zeros = full(with_size(g.shape, dim, shape[dim]), 0, g.dtype)
        total = primitives.scatter(zeros, index, g, dim, accumulate=True)
    for other in range(g.ndim):
        total = total if other == dim else _padded(total, other, 0, shape[other] - index.shape[other])
    return total


def scattered_to_source(g: Value, node: Value) -> Value:
    """For a gather from an expanded tensor, as an embedding is. All the repeats add to one table."""
    (spread, index), dim = node.operands, node.attrs["dim"]
    source = spread.operands[0]
    shape = (1,) * (spread.ndim - source.ndim) + source.shape
    merged = sorted({dim, *repeated_dims(shape, spread.shape, ())})
    kept = [each for each in range(g.ndim) if each not in merged]
    place = sum(each < dim for each in kept)
    order = (*kept[:place], *merged, *kept[place:])

    def with_length(whole: Shape, length: Size) -> Shape:
        return (*(whole[n] for n in kept[:place]), length, *(whole[n] for n in kept[place:]))

    flat = with_length(index.shape, count(index, merged))
    # The index stays expanded along the kept dims, where whole rows then move together.
    picks = index.operands[0] if index.op == "expand" else index
    own = (1,) * (index.ndim - picks.ndim) + picks.shape
    picks = expand(picks, tuple(size if n in merged else own[n] for n, size in enumerate(index.shape)))
    index = expand(reshape(permute(picks, order), with_length(own, flat[place])), flat)
    g = reshape(permute(g, order), flat)
    return reshape(scattered(g, index, place, with_length(shape, shape[dim])), source.shape)
