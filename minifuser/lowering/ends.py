"""Pads a row of odd width at its end, so that its vectors start at its first column, whatever its address."""

from dataclasses import replace

from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.indexing import Axis
from minifuser.specialize.facts import Facts

PADDED_VECTOR = 8


def pad_end(body: Body, facts: Facts) -> Body:
    """For one axis of columns, along which nothing is stored."""
    (run,) = body.columns
    padded = Axis(facts.quotient(run.extent + PADDED_VECTOR - 1, PADDED_VECTOR) * PADDED_VECTOR)
    is_real = run.extent - 1 - padded.expr

    def mask(old: Scalar, x: Scalar) -> Scalar:
        return (
            replace(x, mask=(*x.mask, is_real)) if x.op in ("load", "checked") and padded in old.axes else x
        )

    body = body.substitute({run: padded.expr}).rewrite(mask).with_axes((), body.rows, [padded])
    return replace(body, padding=(padded.expr, is_real))
