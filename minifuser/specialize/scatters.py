"""Spells a scatter as gathers: each element of the result finds what is written to it. So no two threads
write one element, a sum has a fixed order, and the producer of the values fuses in.

| the scatter has | an element |
|---|---|
| a few indices along its dim | compares its position with each |
| few pairs of a position and an index, in all or for each position | reduces over all the indices |
| any other size | reads its run of the sorted indices |
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from minifuser import ops
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import convert, expand, iota, permute, reshape, take_slice
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Value
from minifuser.ops.creation import positions
from minifuser.ops.gathers import take
from minifuser.specialize.facts import Facts

MAX_PICKS = 8
MAX_PAIRS = 1 << 22  # a device tests these in the time that a sort takes to start
MAX_PAIRS_EACH = 64  # of one place: about the loads that its search of sorted indices would take
SEARCH_PROBES = 8  # in each round of a search
CHUNK_BITS = range(5, 16, 2)  # a long run is summed in chunks of about the square root of all the indices


def spell_scatter(scatter: Value, shapes: Mapping[Value, Shape], facts: Facts) -> Value:
    """`shapes` has the concrete shape of each value that comes before."""
    x, index, src = scatter.operands
    dim, accumulate = scatter.attrs["dim"], scatter.attrs["accumulate"]
    if 0 in shapes[index] or 0 in shapes[x]:
        return x
    varying, places = _places(scatter, shapes)
    count, length = shapes[index][dim], shapes[x][dim]
    if _is_few(count, facts):
        return _by_comparing(x, places, src, dim, accumulate, facts.example(count))
    rows = sizes.product(shapes[x][d] for d in varying)
    shared = [d for d in range(x.ndim) if d not in (dim, *varying)]
    pairs = count * (sizes.product(shapes[x][d] for d in shared) if accumulate else 1)
    if facts.less(pairs, MAX_PAIRS_EACH + 1) or facts.less(rows * length * pairs, MAX_PAIRS + 1):
        return _by_reducing(x, places, src, dim, accumulate)
    order = (*varying, dim, *shared)
    x, places, src = (permute(each, order) for each in (x, places, src))
    runs = _Runs(places, x.shape[: len(varying) + 1], rows * count, rows * length, facts)
    src = reshape(src, (runs.size, *src.shape[len(varying) + 1 :]))
    result = runs.add(x, src) if accumulate else runs.assign(x, src)
    return permute(result, tuple(map(order.index, range(x.ndim))))


def spell_writes(scatter: Value, shapes: Mapping[Value, Shape], facts: Facts) -> tuple[Value, Value] | None:
    """For a scatter into a tensor's own memory: the values to store, and their places along the dim. Where an
    index repeats, each write has the value of the last. None if it is quicker to write the whole tensor."""
    (x, index, src), dim = scatter.operands, scatter.attrs["dim"]
    if scatter.attrs["accumulate"] or 0 in shapes[index] or 0 in shapes[x] or shapes[x][dim] == 1:
        return None
    varying, places = _places(scatter, shapes)
    count, own = shapes[index][dim], positions(index.shape[dim], dim, x.ndim)
    if count == 1:
        return src, places
    if _is_few(count, facts):
        last = own
        for pick in range(facts.example(count)):
            last = ops.where(places == take_slice(places, dim, pick, 1, 1), pick, last)
    elif facts.less(sizes.product(shapes[x][d] for d in varying) * count * count, MAX_PAIRS + 1):
        is_same = ops.unsqueeze(places, dim + 1) == ops.unsqueeze(places, dim)
        last = ops.amax(ops.where(is_same, ops.unsqueeze(own, dim), 0), dim + 1)
    else:
        return None
    return primitives.gather(src, expand(last, src.shape), dim), places


def _places(scatter: Value, shapes: Mapping[Value, Shape]) -> tuple[list[int], Value]:
    """The other dims along which the index varies; and the index, checked, with size 1 in the rest."""
    (x, index, _), dim = scatter.operands, scatter.attrs["dim"]
    source = index.operands[0] if index.op == "expand" else index
    spread = (1,) * (index.ndim - source.ndim) + shapes[source]
    varying = [d for d in range(x.ndim) if d != dim and spread[d] != 1]
    source = expand(source, tuple(size if d in (dim, *varying) else 1 for d, size in enumerate(index.shape)))
    return varying, take(iota(x.shape[dim]), 0, source)


def _is_few(count: Size, facts: Facts) -> bool:
    return facts.less(count, MAX_PICKS + 1) and facts.equal(count, facts.example(count))


def _select(condition: Value, a: Value, b: Value) -> Value:
    """It rounds nothing, and the result takes its layout from `b`."""
    return primitives.elementwise(~condition, b, a, function="where")


def _added(x: Value, total: Value) -> Value:
    """An empty sum leaves -0.0 as it is."""
    return x - (0 - total)


def _sum_where(condition: Value, terms: Value, dim: int) -> Value:
    total = primitives.reduce(ops.where(condition, terms, 0), "sum", (dim,))
    return reshape(total, total.shape[:dim] + total.shape[dim + 1 :])


def _by_comparing(x: Value, places: Value, src: Value, dim: int, accumulate: bool, count: int) -> Value:
    own = positions(x.shape[dim], dim, x.ndim)
    for pick in range(count):
        value = take_slice(src, dim, pick, 1, 1)
        x = _select(own == take_slice(places, dim, pick, 1, 1), x + value if accumulate else value, x)
    return x


def _by_reducing(x: Value, places: Value, src: Value, dim: int, accumulate: bool) -> Value:
    is_hit = positions(x.shape[dim], dim, x.ndim + 1) == ops.unsqueeze(places, dim)
    if accumulate:
        return _added(x, _sum_where(is_hit, ops.unsqueeze(src, dim), dim + 1))
    last = ops.amax(ops.where(is_hit, positions(src.shape[dim], dim + 1, x.ndim + 1), -1), dim + 1)
    return _select(last >= 0, primitives.gather(src, expand(ops.maximum(last, 0), x.shape), dim), x)


@dataclass
class _Runs:
    """The indices in the order of the places that they name. Leading dims of `places`, along which it varies,
    are part of a place. `count` and `length` are the concrete numbers of indices and of places."""

    places: Value
    shape: Shape  # of the places
    count: Size
    length: Size
    facts: Facts

    @cached_property
    def size(self) -> Size:
        return sizes.product(self.places.shape)

    def _integers(self, *types: torch.dtype) -> torch.dtype:
        reach = self.count + self.length
        return next((x for x in types if self.facts.less(reach, torch.iinfo(x).max // 16)), torch.int64)

    @cached_property
    def _keys(self) -> Value:
        rows, count = sizes.product(self.shape[:-1]), self.places.shape[len(self.shape) - 1]
        keys = reshape(self.places, (rows, count)) + positions(rows, 0, 2) * self.shape[-1]
        is_short = all(self.facts.less(size, (1 << 15) + 1) for size in (self.count, self.length))
        return convert(reshape(keys, (self.size,)), torch.int16 if is_short else self._integers(torch.int32))

    @cached_property
    def _order(self) -> Value:
        return primitives.argsort(self._keys)

    def _key_at(self, rank: Value) -> Value:
        return take(self._keys, 0, take(self._order, 0, rank))

    @cached_property
    def _bounds(self) -> tuple[Value, Value]:
        """Of each place's run. The rounds of the search are reductions, so no reader repeats them."""
        length, integers, step = sizes.product(self.shape), self._integers(torch.int32), 1
        while self.facts.less(step * SEARCH_PROBES, self.count):
            step *= SEARCH_PROBES
        wanted = convert(positions(length + 1, 0, 2), integers)
        probes, start = convert(iota(SEARCH_PROBES) + 1, integers), wanted * 0
        while step:
            end = start + probes * step
            is_before = (end <= self.size) & (self._key_at(ops.minimum(end, self.size) - 1) < wanted)
            start, step = ops.amax(ops.where(is_before, end, start), 1, keepdim=True), step // SEARCH_PROBES
        first, last = (reshape(take_slice(start, 0, shift, length, 1), self.shape) for shift in (0, 1))
        return first, last

    def assign(self, x: Value, src: Value) -> Value:
        start, end = self._bounds
        last = take(src, 0, take(self._order, 0, ops.maximum(end - 1, 0)))
        return _select(_above(start < end, x.ndim), last, x)

    def add(self, x: Value, src: Value) -> Value:
        """A run's terms are its elements up to a chunk's start, the sums of whole chunks, and the rest. That
        bounds a thread's work, however uneven the runs are."""
        bits = next((n for n in CHUNK_BITS if self.facts.less(self.count, 8 << 2 * n)), CHUNK_BITS[-1])
        chunk, ordered = 1 << bits, take(src, 0, self._order)
        start, end = (ops.unsqueeze(bound, -1) for bound in self._bounds)
        head = ops.minimum(-start & chunk - 1, end - start)
        middle = start + head
        chunks = end - middle >> bits
        count = end - start - chunks * (chunk - 1)
        term = convert(iota(2 * chunk + self.size // chunk), start.dtype)
        in_chunks = (middle >> bits) + self.size - head
        offset = ops.where(term < head, start, ops.where(term < head + chunks, in_chunks, end - count))
        pool = primitives.cat(ordered, self._chunk_sums(ordered, chunk), dim=0)
        terms = take(pool, 0, ops.where(term < count, offset + term, 0))
        return _added(x, _sum_where(_above(term < count, terms.ndim), terms, len(self.shape)))

    def _chunk_sums(self, ordered: Value, chunk: int) -> Value:
        """Of the chunks that lie within one run. The others are never read."""
        start, term = positions(self.size // chunk, 0, 2) * chunk, iota(chunk)
        count = ops.where(self._key_at(start) == self._key_at(start + (chunk - 1)), chunk, 0)
        terms = take(ordered, 0, start + term)
        return _sum_where(_above(term < count, terms.ndim), terms, 1)


def _above(x: Value, ndim: int) -> Value:
    """With trailing dims of size 1."""
    return reshape(x, (*x.shape, *[1] * (ndim - x.ndim)))
