"""The rules for scatters, and which of them to leave to PyTorch, whose atomic adds keep no order."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir.primitives import as_size, with_size, wrap_dim
from minifuser.ir.value import Operand, Value
from minifuser.ops.gathers import at_least_1d
from minifuser.ops.scatters import embedding_backward
from minifuser.specialize.scatters import MAX_PAIRS, MAX_PICKS
from minifuser.tracing.aten.nodes import LAUNCH_BYTES, aten, static, traced, typical

MIN_SORTED_ELEMENTS = 1 << 23  # PyTorch's atomics add fewer before a sort has ended
MIN_SORTED_INDICES = 3072  # of an embedding's gradient; from here on PyTorch sorts too
MIN_SLICE_BYTES = 128  # that an index moves; with less, sorting the indices outweighs moving the data

IN_PLACE = (aten.index_copy_.default, aten.index_put_.default, aten.scatter_.src)
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default, aten.index_put_.default)
_BY_ELEMENT = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_.src)


def _by_element(function: Callable[..., Value]) -> Callable[..., Value]:
    """An empty index may have any rank and dtype."""
    return lambda x, dim, index, src: x if 0 in index.shape else function(x, dim, index, src)


def _index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    *whole_dims, mask = indices
    if mask is None or mask.dtype != torch.bool or values.ndim or any(y is not None for y in whole_dims):
        return ops.index_put(x, indices, values, accumulate)
    mask = ops.reshape(mask, (*mask.shape, *[1] * (x.ndim - len(whole_dims) - mask.ndim)))
    return ops.where(~mask, x, x + values.to(x.dtype) if accumulate else values.to(x.dtype))


def _index_fill(x: Value, dim: int, index: Value, value: Operand) -> Value:
    target, index = at_least_1d(x), at_least_1d(index)
    dim = wrap_dim(dim, target.ndim)
    filled = ops.full(with_size(target.shape, dim, index.shape[0]), value, x.dtype)
    index = ops.where(index < 0, index + target.shape[dim], index)
    return ops.reshape(ops.index_copy(target, dim, index, filled), x.shape)


def _embedding_backward(dy: Value, index: Value, rows: Any, padding_index: Any, by_frequency: bool) -> Value:
    if by_frequency:
        raise GraphError("it scales by frequency")
    return embedding_backward(dy, index, as_size(rows), padding_index)


SCATTERS: dict[Any, Callable[..., Value]] = {
    **dict.fromkeys(_PUTS, _index_put),
    **dict.fromkeys([aten.scatter.src, aten.scatter.value, aten.scatter_.src], _by_element(ops.scatter)),
    **dict.fromkeys([aten.index_fill.int_Scalar, aten.index_fill.int_Tensor], _index_fill),
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.index_add.default: ops.index_add,
    **dict.fromkeys([aten.index_copy.default, aten.index_copy_.default], ops.index_copy),
    aten.scatter_add.default: _by_element(ops.scatter_add),
}


class _Extent(NamedTuple):
    picks: Any  # the indices along the scattered dim
    places: int  # that an index can name
    elements: int  # that are written
    slice_elements: int  # that share an index
    accumulates: bool


def _extent(node: Node) -> _Extent:
    result: Tensor = traced(node)
    arguments: Any = node.args
    shape = [*map(typical, result.shape)] or [1]
    if node.target in _BY_ELEMENT:
        index, dim = traced(arguments[2]), arguments[1]
        source = arguments[2].args[0] if arguments[2].target is aten.expand.default else arguments[2]
        elements, adds = typical(index.numel()), node.target is aten.scatter_add.default
        picks = index.shape[dim] if index.ndim == result.ndim > 0 else 1
        return _Extent(picks, shape[dim], elements, elements // max(1, typical(traced(source).numel())), adds)
    if _masks(node):
        return _Extent(1, 1, math.prod(shape), 1, False)
    if node.target in _PUTS:
        given = {dim: traced(index) for dim, index in enumerate(arguments[1]) if index is not None}
        columns = (_widest(x.shape[dim] for x in given.values() if x.ndim >= -dim) for dim in range(-32, 0))
        picks, places = math.prod(columns), math.prod(shape[dim] for dim in given)
        adds = bool(arguments[3] if len(arguments) > 3 else node.kwargs.get("accumulate"))
    elif node.target is aten.embedding_dense_backward.default:
        picks, places, adds = traced(arguments[1]).numel(), shape[0], True
    else:
        picks, places = traced(arguments[2]).numel(), shape[arguments[1]]
        adds = node.target is aten.index_add.default
    slice_elements = math.prod(shape) // max(places, 1)
    return _Extent(picks, places, typical(picks) * slice_elements, slice_elements, adds)


def _masks(node: Node) -> list[Node]:
    indices: Any = node.args[1] if node.target in _PUTS else ()
    return [x for x in indices if x is not None and traced(x).dtype in (torch.bool, torch.uint8)]


def _widest(sizes: Any) -> Any:
    return next((size for size in sizes if static(size) != 1), 1)


def written_bytes(node: Node) -> int:
    return _extent(node).elements * int(traced(node).itemsize)


def _writes_whole_slices(node: Node) -> bool:
    """Along one dim, so that a kernel stores only what is written."""
    arguments: Any = node.args
    if node.target is aten.index_put_.default:
        return sum(index is not None for index in arguments[1]) == 1
    if node.target is aten.scatter_.src:
        target, index = (traced(arguments[n]) for n in (0, 2))
        others = (dim for dim in range(target.ndim) if dim != arguments[1] % target.ndim)
        return index.ndim == target.ndim and all(str(target.shape[d]) == str(index.shape[d]) for d in others)
    return True


def beats_pytorch(node: Node) -> bool:
    """By the sizes of the traced call. A symbolic size may grow, so it takes no way that is quadratic."""
    if masks := _masks(node):  # with one number for all its places, that is pointwise work
        _, indices, values = cast(Any, node.args[:3])
        return [x for x in indices if x is not None] == masks[:1] and not traced(values).ndim
    picks, places, elements, slice_elements, accumulates = _extent(node)
    if node.target in IN_PLACE:
        most = math.isqrt(MAX_PAIRS * slice_elements // max(elements, 1) * typical(picks))
        most = max(MAX_PICKS, most * (written_bytes(node) >= LAUNCH_BYTES))
        return not accumulates and (static(picks) or math.inf) <= most and _writes_whole_slices(node)
    if (count := static(picks)) is not None and (count <= MAX_PICKS or places * elements <= MAX_PAIRS):
        return True
    sorts_anyway = node.target in (*_PUTS, aten.embedding_dense_backward.default)
    is_large = elements >= MIN_SORTED_ELEMENTS or (sorts_anyway and typical(picks) > MIN_SORTED_INDICES)
    return accumulates and is_large and slice_elements * traced(node).itemsize >= MIN_SLICE_BYTES
