"""Folds a reduction into the lap of the one that it waits for, where an identity allows it.

With m constant along the row:

    sum((v - m)^2)  = squares + count * (mean - m)^2    from the running moments of v (Welford, Chan)
    sum(exp(v - m)) = total * exp(peak - m)             from a running maximum of v

That saves a lap over rows that are read again, and an exchange between blocks that share a row.
The moments also tell whether v is constant, so a mean of v beside them needs only a sum.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

import torch

from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.bundles import is_common


def _online_form(body: Body, reduction: Scalar) -> str | None:
    """The accumulator that could take the place of `reduction`."""
    if not body.runs_over_columns(reduction) or reduction.detail != "Sum":
        return None
    if not reduction.dtype.is_floating_point:
        return None
    term = reduction.operands[0]
    square = term.op == "mul" and term.operands[0] is term.operands[1]
    if not (square or term.op == "exp") or term.operands[0].op != "sub":
        return None
    value, centre = term.operands[0].operands
    if not body.per_row(centre) or body.depths[centre] <= body.depths[value]:
        return None
    if body.runs_over_bundle(reduction) and not is_common(body, centre):
        return None
    return "Moments" if square else "ExpSum"


def make_online(body: Body) -> Body:
    forms = {x: form for x in body.totals if (form := _online_form(body, x))}
    with_moments = {
        (x.operands[0].operands[0].operands[0], x.over) for x, form in forms.items() if form == "Moments"
    }
    states: dict[Hashable, Scalar] = {}

    def change(old: Scalar, new: Scalar) -> Scalar:
        if old.op != "field":
            return new
        was, reduction = old.operands[0], new.operands[0]

        def field(accumulator: str, value: Scalar, name: str) -> Scalar:
            state = replace(reduction, operands=(value,), detail=accumulator)
            return Scalar(
                "field", new.dtype, (states.setdefault((accumulator, value, was.over), state),), name
            )

        def apply(function: str, *operands: Scalar) -> Scalar:
            return Scalar(function, new.dtype, operands)

        if was.detail == "Mean" and (was.operands[0], was.over) in with_moments:
            value = reduction.operands[0]
            if old.detail == "value":
                return field("PairSum", value, "value")
            zero, nan = (Scalar("constant", new.dtype, detail=number) for number in (0.0, math.nan))
            is_constant = Scalar("eq", torch.bool, (field("Moments", value, "squares"), zero))
            return apply("where", is_constant, field("Moments", value, "mean"), nan)
        if was not in forms:
            return new
        value, centre = reduction.operands[0].operands[0].operands
        if forms[was] == "ExpSum":
            total, peak = (field("ExpSum", value, name) for name in ("total", "peak"))
            return apply("mul", total, apply("exp", apply("sub", peak, centre)))
        count, mean, squares = (field("Moments", value, name) for name in ("count", "mean", "squares"))
        gap = apply("sub", mean, centre)
        return apply("add", squares, apply("mul", count, apply("mul", gap, gap)))

    return body.rewrite(change)
