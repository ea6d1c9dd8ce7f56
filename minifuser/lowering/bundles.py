"""Nested totals. Each row has totals of its own, and a bundle of neighbouring rows has some in common.

| kernel | a row | a bundle |
|---|---|---|
| group norm's backward | a channel of a sample | the channels of a group |
| response norm | a channel of a sample | all its channels |
| a norm, then block scaling | a block | the blocks that were normalised together |
"""

from collections.abc import Sequence
from dataclasses import replace

from minifuser.ir.graph import topological
from minifuser.lowering.body import Body, Level, Scalar
from minifuser.lowering.indexing import Axis
from minifuser.specialize.facts import Facts


def nest_totals(axes: Sequence[Axis], stores: tuple[Scalar, ...]) -> Body | None:
    """If the reductions differ by one axis, and neighbouring threads can still take neighbouring elements.
    `axes` are in the order of memory."""
    reductions, every = [x for x in topological(stores) if x.op == "reduce"], frozenset(axes)
    columns = every.intersection(*(x.over for x in reductions if x.axes | x.over == every))
    between = frozenset[Axis]().union(*(x.over for x in reductions)) - columns
    if not columns or len(between) != 1 or axes[-1] not in columns | between:
        return None
    if any(x.over | x.axes != (every - columns if x.over == between else every) for x in reductions):
        return None
    if any(x.over not in (columns, between, columns | between) for x in reductions):
        return None
    (inner,) = between
    bundle = Axis(inner.extent)

    def share(old: Scalar, new: Scalar) -> Scalar:
        if inner in new.over:
            return replace(new, over=new.over - between | {bundle})
        if new.op == "store" and inner not in old.axes:  # the first row of a bundle writes it
            return replace(new, mask=(*new.mask, -inner.expr))
        return new

    rows = Level((*(axis for axis in axes if axis not in columns | between), inner))
    levels = rows, Level((bundle,), folded=True), Level(tuple(axis for axis in axes if axis in columns))
    return Body(levels, stores).rewrite(share)


def fix_bundle(body: Body, facts: Facts) -> Body:
    """A block holds whole bundles, so their size is a part of the kernel's source."""
    if not body.folded:
        return body
    (rows, _, columns), (bundle,) = body.levels, body.folded
    facts.equal(bundle.extent, size := facts.example(bundle.extent))
    fixed = Axis(size)
    return Body((rows, Level((fixed,), folded=True), columns), body.substitute({bundle: fixed.expr}).stores)
