"""Ops that write at indices which are data. Where an index repeats, the last write wins, or all add up in a
fixed order. An index out of range writes nothing, and stops the kernel."""

from collections.abc import Sequence

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import convert, with_size, wrap_dim
from minifuser.ir.value import Operand, Value, as_value, broadcast_shapes
from minifuser.ops.checks import integral, tensor, with_shape
from minifuser.ops.gathers import at_least_1d, flatten_indices
from minifuser.ops.joins import slice_scatter
from minifuser.ops.reductions import accumulating


def _write(x: Value, dim: int, index: Value, src: Value, accumulate: bool) -> Value:
    """`index` and `src` broadcast to the shape of `x`, with the size of `index` along `dim`."""
    shape = with_size(x.shape, dim, index.shape[dim])
    target = accumulating(x) if accumulate else x
    src = convert(convert(src, x.dtype), target.dtype) if accumulate else src.to(x.dtype)
    index, src = (y if y.shape == shape else primitives.expand(y, shape) for y in (index, src))
    return convert(primitives.scatter(target, index, src, dim, accumulate), x.dtype)


def _by_element(op: str, x: Value, dim: int, index: Value, src: Operand, accumulate: bool) -> Value:
    x, src = tensor(x, f"{op}: x"), as_value(src, f"{op}: src")
    dim, index = wrap_dim(dim, x.ndim, f"{op}: dim"), at_least_1d(integral(index, f"{op}: index"))
    if index.ndim != max(x.ndim, 1) or src.ndim not in (0, index.ndim):
        ranks = f"{x.ndim}, {index.ndim} and {src.ndim}"
        raise GraphError(f"{op}: expected x, index and src of one rank, got {ranks}")
    windows = [(at_least_1d(x), 0)]
    for d, size in enumerate(index.shape):
        src = _cropped(src, d, size, f"{op}: index: the size of dim {d}, beside src") if src.ndim else src
        if d != dim and size != x.shape[d]:
            windows.append((_cropped(windows[-1][0], d, size, f"{op}: index: the size of dim {d}"), d))
    result = _write(windows[-1][0], dim, index, src, accumulate)
    for (around, _), (_, d) in zip(windows[-2::-1], windows[:0:-1], strict=True):
        result = slice_scatter(around, result, d, 0, index.shape[d])
    return result if x.ndim else primitives.reshape(result, ())


def _cropped(x: Value, dim: int, size: sizes.Size, name: str) -> Value:
    if size == x.shape[dim]:
        return x
    return primitives.take_slice(primitives.require(x, size, "<=", x.shape[dim], name), dim, 0, size, 1)


def scatter(x: Value, dim: int, index: Value, src: Operand) -> Value:
    """`torch.scatter`. `src` may be a number."""
    return _by_element("scatter", x, dim, index, src, accumulate=False)


def scatter_add(x: Value, dim: int, index: Value, src: Value) -> Value:
    return _by_element("scatter_add", x, dim, index, src, accumulate=True)


def _by_slice(op: str, x: Value, dim: int, index: Value, source: Value, accumulate: bool) -> Value:
    x, index = tensor(x, f"{op}: x"), at_least_1d(integral(index, f"{op}: index"))
    if index.ndim > 1:
        raise GraphError(f"{op}: index: expected at most 1 dim, got {index.ndim}")
    dim, target = wrap_dim(dim, x.ndim, f"{op}: dim"), at_least_1d(x)
    source = with_shape(at_least_1d(source), with_size(target.shape, dim, index.shape[0]), f"{op}: source")
    index = primitives.reshape(index, with_size((1,) * target.ndim, dim, index.shape[0]))
    result = _write(target, dim, index, source, accumulate)
    return result if x.ndim else primitives.reshape(result, ())


def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1) -> Value:
    source = tensor(source, "index_add: source")
    scaled = source if isinstance(alpha, int) and alpha == 1 else source * alpha
    return _by_slice("index_add", x, dim, index, scaled, accumulate=True)


def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _by_slice("index_copy", x, dim, index, tensor(source, "index_copy: source"), accumulate=False)


def index_put(x: Value, indices: Sequence[Value | None], values: Operand, accumulate: bool = False) -> Value:
    """`x[indices] = values`, for integer indices. `None` stands for a whole dim."""
    x, values = tensor(x, "index_put: x"), as_value(values, "index_put: values")
    order, first, last, flat = flatten_indices(x, indices, "index_put")
    moved = primitives.permute(x, order)
    before, after, count = moved.shape[:first], moved.shape[last + 1 :], sizes.product(flat.shape)
    written = (*before, *flat.shape, *after)
    while values.ndim > len(written) and values.shape[0] == 1:
        values = primitives.reshape(values, values.shape[1:])
    broadcast_shapes("index_put: values", [values.shape, written])
    values = primitives.reshape(primitives.expand(values, written), (*before, count, *after))
    target = primitives.reshape(moved, (*before, sizes.product(moved.shape[first : last + 1]), *after))
    index = primitives.reshape(flat, with_size((1,) * target.ndim, first, count))
    result = primitives.reshape(_write(target, first, index, values, bool(accumulate)), moved.shape)
    return primitives.permute(result, tuple(map(order.index, range(x.ndim))))


def embedding_backward(dy: Value, index: Value, rows: sizes.Size, padding_index: Operand) -> Value:
    count, width = sizes.product(index.shape), dy.shape[-1]
    zeros = primitives.expand(convert(primitives.constant(0), dy.dtype), (rows, width))
    index, dy = primitives.reshape(index, (count, 1)), primitives.reshape(dy, (count, width))
    is_padding = primitives.reshape(primitives.iota(rows), (rows, 1)) == padding_index
    return primitives.elementwise(is_padding, zeros, _write(zeros, 0, index, dy, True), function="where")
