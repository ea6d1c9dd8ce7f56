"""Pads the contiguous runs of a row out to aligned vectors, where their length is odd.

The pixels of a channel are such a run, and a row of a batch norm has one for each sample. The innermost axis
then counts from the aligned address before a run, and `Body.padding` says which of its points are real.
Rows that are a single run are shifted by their schedule instead, unless they lag or come in bundles.
"""

from dataclasses import replace

from minifuser.lowering import indexing
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.indexing import Axis
from minifuser.lowering.short_runs import is_large
from minifuser.specialize.facts import Facts
from minifuser.specialize.signature import VECTOR_BYTES

MIN_VECTORS = 4  # in a run; in a shorter one, most vectors would hang over an end
LONG_ROW_BYTES = 256 * 1024  # of one tensor; a cluster holds little more


def pad_runs(body: Body, facts: Facts) -> Body:
    if not body.totals or body.trailing:
        return body
    run = body.columns[-1]
    along = [x for x in body.scalars if x.op != "reduce" and run in indexing.variables(x.index, *x.mask)]
    if not along or any(x.op not in ("load", "store") or x.mask or x.index != along[0].index for x in along):
        return body
    if any(run in x.axes for x in body.having("checked")):  # it would use indices from beyond the run
        return body
    start = along[0].index - run.expr
    if not indexing.variables(start) <= {*body.axes} - {run} or len(along[0].axes) < len(body.axes):
        return body
    itemsize = max(x.itemsize for x in along)
    vector = VECTOR_BYTES // itemsize
    if not _pays(body, run, vector, itemsize, facts):
        return body
    if not all(facts.divides(VECTOR_BYTES, x.buffer.misalignment) for x in along):
        return body
    padded = Axis(facts.quotient(run.extent + 2 * vector - 2, vector) * vector)
    position = padded.expr - indexing.modulo(start, vector, facts)

    def change(_: Scalar, x: Scalar) -> Scalar:
        if run in x.over:
            return replace(x, over=x.over - {run} | {padded})
        return replace(x, index=start + position) if x.op != "reduce" and x.index == along[0].index else x

    body = body.rewrite(change).with_axes(body.groups, body.rows, (*body.columns[:-1], padded))
    return replace(body, padding=(position, run.extent - 1 - position))


def _pays(body: Body, run: Axis, vector: int, itemsize: int, facts: Facts) -> bool:
    """It sets guards, so it is asked last."""
    return (
        is_large(body, facts)
        and not facts.divides(max(1, vector // 2), run.extent)
        and not facts.less(run.extent, MIN_VECTORS * vector)
        and (len(body.columns) > 1 or body.bundle > 1 or facts.less(LONG_ROW_BYTES, run.extent * itemsize))
    )
