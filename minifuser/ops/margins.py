"""Padding that copies the tensor's own elements, along one dim, which counts from the end."""

from minifuser.ir import sizes
from minifuser.ir.primitives import require, take_slice
from minifuser.ir.sizes import Size
from minifuser.ir.value import Value
from minifuser.ops.pointwise import where
from minifuser.ops.reductions import reduce_dims
from minifuser.ops.runs import counter, either, exceeds, picked

MODES = ("reflect", "replicate", "circular")


def with_margins(x: Value, dim: int, before: Size, after: Size, mode: str) -> Value:
    length, name = x.shape[dim], f"dim {x.ndim + dim}"
    x = require(x, before + length + after, ">=", int(mode != "circular"), f"pad: the padded size of {name}")
    if mode == "replicate":
        x = require(x, length, ">", 0, f"pad: the size of {name}")
    else:
        relation = "<" if mode == "reflect" else "<="
        x = require(x, sizes.call("max", before, after), relation, length, f"pad: a {mode} width of {name}")
    place = counter(before + length + after, dim) - before
    if mode == "reflect":
        place = where(place < length, abs(place), 2 * length - 2 - place)
    elif mode == "circular":
        place = where(place < 0, place + length, where(place < length, place, place - length))
    return picked(x, dim, place)


def without_margins(dy: Value, dim: int, before: Size, after: Size, mode: str) -> Value:
    """The gradient, for widths of at least 0: each element's own, plus those of its copies."""
    position, length = dy.ndim + dim, dy.shape[dim] - before - after
    own, place = take_slice(dy, position, before, length, 1), counter(length, dim)
    if mode == "reflect":
        is_before, is_after = (
            (place > 0) & (place <= before),
            (place < length - 1) & (place >= length - 1 - after),
        )
        copies, claimed = (before - place, before + 2 * length - 2 - place), before + after + 2
    elif mode == "circular":
        is_before, is_after = place >= length - before, place < after
        copies, claimed = (place + before - length, place + before + length), before + after
    elif before in (0, 1) and after in (0, 1):
        is_before, is_after = place < before, place >= length - after
        copies, claimed = (place, place + before + 1), before + after
    else:
        for end, start, width in ((0, 0, before), (length - 1, before + length, after)):
            margin = reduce_dims("sum", take_slice(dy, position, start, width, 1), [position])
            own = own if width == 0 else where(place == end, own + margin, own)
        return own

    def plus(total: Value, has_copy: Value, copy: Value) -> Value:
        """An element with no copy loads its own again, which the cache holds."""
        return where(has_copy, total + picked(dy, dim, where(has_copy, copy, place + before)), total)

    at_most_one = plus(own, is_before | is_after, where(is_before, *copies))
    return either(
        exceeds(claimed, length), plus(plus(own, is_before, copies[0]), is_after, copies[1]), at_most_one
    )
