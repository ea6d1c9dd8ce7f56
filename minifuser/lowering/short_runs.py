"""Folds a short innermost axis into the next, so that wide vectors can run across both.

The channels of a group in NHWC are such an axis, and so are the pixels of a 7x7 image in NCHW. The folded
axis counts rows, and a small operand finds its element by a division, once for each row. If the short axis
was reduced, it stays as a folded level, a bundle: neighbouring rows that are reduced one by one, and then
together.
"""

from dataclasses import replace

from minifuser.ir import sizes
from minifuser.lowering import indexing
from minifuser.lowering.body import Body, Level, Scalar
from minifuser.lowering.gathers import gathering_axes
from minifuser.lowering.indexing import Axis
from minifuser.specialize.facts import Facts
from minifuser.specialize.signature import VECTOR_BYTES

MAX_RUN = 64  # elements; a block must hold the totals of a whole bundle
MAX_BUNDLED_REDUCTIONS = 4
WHOLE_RUN_BYTES = 128  # an aligned run of a cache line is read as fast as a longer one
MIN_ELEMENTS = 3 << 20  # a smaller tensor waits for latency, not for memory
MIN_COLUMNS = 16  # with fewer, the work of each row outweighs that of its elements


def fold_short_run(body: Body, facts: Facts) -> Body:
    pair = None if body.trailing or body.scans else _innermost_pair(body)
    if pair is None or (gathering_axes(body.scalars) and not body.totals):  # its rows share indices instead
        return body
    outer, short = pair
    if body.folded and short is not body.rows[-1]:
        return body
    bundled = bool(body.totals) and short in body.columns
    if body.totals:
        columns = [axis for axis in body.columns if axis is not short]
    else:
        small = (x for x in body.having("load", "store") if x not in body.large_accesses)
        taken = {outer, short}.union(*(x.axes for x in small if not x.axes.isdisjoint(pair)))
        columns = [axis for axis in body.axes if axis not in taken]
    if not columns or outer in columns or (bundled and len(body.totals) > MAX_BUNDLED_REDUCTIONS):
        return body
    if not _pays(body, short, columns, bundled, facts):
        return body
    return _fold(body, outer, short, (Axis(short.extent),) if bundled else body.folded, columns)


def _innermost_pair(body: Body) -> tuple[Axis, Axis] | None:
    """Two axes that all large accesses step through as through one. Some access is contiguous along it."""
    large = [access for access in body.large_accesses if len(access.axes) == len(body.axes)]
    forms = [indexing.linear_form(access.index) for access in large]
    pairs = (
        (outer, short)
        for short in body.axes
        if any(form.get(short) == 1 for form in forms)
        for outer in body.axes
        if outer is not short
        and all(form.get(outer, 0) == form.get(short, 0) * short.extent for form in forms)
    )
    exprs = {expr for x in body.scalars for expr in (x.index, *x.mask) if sizes.nesting(expr)}
    pinned = {axis for axis in body.axes if any(indexing.inside_quotient(axis, expr) for expr in exprs)}
    masked = indexing.variables(*(entry for access in large for entry in access.mask))
    return next((pair for pair in pairs if (pinned | masked).isdisjoint(pair)), None)


def is_large(body: Body, facts: Facts, slowdown: int = 1) -> bool:
    """Whether it waits for memory, if it uses only one in `slowdown` of the bytes that it moves."""
    return not facts.less(sizes.product(body.extents), MIN_ELEMENTS // slowdown)


def _pays(body: Body, short: Axis, columns: list[Axis], bundled: bool, facts: Facts) -> bool:
    """It sets guards, so it is asked last."""
    itemsize = min(access.itemsize for access in body.large_accesses)
    return (
        is_large(body, facts)
        and not facts.less(MAX_RUN, short.extent)
        and not facts.divides((WHOLE_RUN_BYTES if bundled else VECTOR_BYTES) // itemsize, short.extent)
        and not facts.less(sizes.product(axis.extent for axis in columns), MIN_COLUMNS)
    )


def _fold(body: Body, outer: Axis, short: Axis, bundle: tuple[Axis, ...], columns: list[Axis]) -> Body:
    def restrict(old: Scalar, scalar: Scalar) -> Scalar:
        if short in scalar.over:
            return replace(scalar, over=scalar.over - {short} | {*bundle})
        missing = {outer, short} - old.axes
        if scalar.op == "store" and len(missing) == 1:  # the first row that holds an element writes it
            return replace(scalar, mask=(*scalar.mask, -missing.pop().expr))
        return scalar

    folded = Axis(outer.extent * short.extent)
    run = sizes.call("floordiv", folded.expr, short.extent)
    positions: dict[sizes.Atom, sizes.Size] = {outer: run, short: folded.expr - run * short.extent}
    rows = Level((*(axis for axis in body.axes if axis not in (outer, short, *columns)), folded))
    levels = rows, *(Level((axis,), folded=True) for axis in bundle), Level(tuple(columns))
    return Body(levels, body.rewrite(restrict).substitute(positions).stores)
