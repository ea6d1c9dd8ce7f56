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
from minifuser.lowering.arrange import MAX_ROW_VECTOR, MAX_TEAMS, merge_axes
from minifuser.lowering.body import Body, Level, Scalar
from minifuser.lowering.indexing import Axis, linear_form, variables
from minifuser.lowering.short_runs import MAX_BUNDLED_REDUCTIONS, is_large
from minifuser.specialize.facts import Facts

SCATTER_SLOWDOWN = 8  # of accesses that each take a sector of their own
MAX_BUNDLE_BYTES = 8192  # of the results of a bundle's rows; a block must hold their accumulators twice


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
    rows = [axis for axis in axes if axis not in columns | between]
    return _bundled(rows, inner, [axis for axis in axes if axis in columns], stores)


def bundle_transposed(body: Body, facts: Facts) -> Body:
    """Where tensors are contiguous along different columns, the shorter axis becomes a bundle. Then vectors
    can run along both."""
    inner = _shorter_contiguous(body, facts)
    if inner is None or not _can_bundle(body, inner, facts):
        return body
    return _bundled(body.rows, inner, [axis for axis in body.columns if axis is not inner], body.stores)


def scatters_stores(body: Body, facts: Facts) -> bool:
    """Whether it stores along other columns than it loads, and no bundle can mend that."""
    loads = [x for x in body.large_accesses if x.op == "load"]
    if len(_contiguous(body, loads)) != 1 or len(_contiguous(body, body.large_accesses)) != 2:
        return False
    inner = _shorter_contiguous(merged := merge_axes(body, facts), facts)
    return inner is not None and not _can_bundle(merged, inner, facts)


def _contiguous(body: Body, accesses: Sequence[Scalar]) -> list[Axis]:
    forms = [linear_form(access.index) for access in accesses]
    return [axis for axis in body.columns if any(form.get(axis) == 1 for form in forms)]


def _shorter_contiguous(body: Body, facts: Facts) -> Axis | None:
    if body.folded or body.trailing or not body.totals:
        return None
    axes = _contiguous(body, body.large_accesses)
    if len(axes) != 2 or not is_large(body, facts, SCATTER_SLOWDOWN):
        return None
    return axes[facts.less(axes[1].extent, axes[0].extent)]


def _can_bundle(body: Body, inner: Axis, facts: Facts) -> bool:
    most = MAX_BUNDLE_BYTES // sum(max(4, total.dtype.itemsize) for total in body.totals)
    if len(body.totals) > MAX_BUNDLED_REDUCTIONS or facts.less(most, inner.extent):
        return False
    return not facts.less(MAX_TEAMS, inner.extent) or facts.divides(MAX_ROW_VECTOR, inner.extent)


def _bundled(rows: Sequence[Axis], inner: Axis, columns: Sequence[Axis], stores: tuple[Scalar, ...]) -> Body:
    bundle = Axis(inner.extent)

    def share(old: Scalar, new: Scalar) -> Scalar:
        if inner in new.over:
            return replace(new, over=new.over - {inner} | {bundle})
        if new.op == "store" and inner not in old.axes:  # the first row of a bundle writes it
            return replace(new, mask=(*new.mask, -inner.expr))
        return new

    levels = Level((*rows, inner)), Level((bundle,), folded=True), Level(tuple(columns))
    return Body(levels, stores).rewrite(share)


def is_common(body: Body, value: Scalar) -> bool:
    """Whether all the rows of a bundle have the same."""
    return all(
        body.runs_over_bundle(x) if x.op == "reduce" else body.rows[-1] not in variables(x.index, *x.mask)
        for x in topological([value], lambda x: x.op == "reduce")
    )


def fix_bundle(body: Body, facts: Facts) -> Body:
    """A block holds whole bundles, so their size is a part of the kernel's source."""
    if not body.folded:
        return body
    (rows, _, columns), (bundle,) = body.levels, body.folded
    facts.equal(bundle.extent, size := facts.example(bundle.extent))
    fixed = Axis(size)
    return Body((rows, Level((fixed,), folded=True), columns), body.substitute({bundle: fixed.expr}).stores)
