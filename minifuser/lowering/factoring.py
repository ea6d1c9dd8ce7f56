"""Takes a factor out of a sum, so that the sum need not wait for the total that the factor comes from.

With c and m constant along the row:

    sum(a + c * (v - m)) = sum(a) + c * sum(v - m)

Autograd gives that form to every norm that is spelled out. There c comes from a sum over multiples of
the same v - m, and only that case is taken. Other terms, such as those scaled by their maximum, might
overflow where their multiples do not; and if m is no mean, the two sums may be large and cancel.
"""

from dataclasses import replace
from functools import cache

from minifuser.ir.graph import topological
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.bundles import is_common
from minifuser.specialize.facts import Facts

MAX_STEPS = 8  # from a sum to its centred terms
MAX_SUMS = 3  # that take its place


def factor_sums(body: Body, _: Facts) -> Body:
    waiting = (x for x in body.totals if body.depths[x] > 1 and body.runs_over_columns(x))
    for total in (x for x in waiting if x.detail == "Sum" and x.dtype.is_floating_point):
        if factored := _factored(body, total):
            return factor_sums(_with(body, total, factored), _)
    return body


def _with(body: Body, total: Scalar, value: Scalar) -> Body:
    def change(old: Scalar, new: Scalar) -> Scalar:
        if old.op == "field" and old.operands[0] is total:
            return value
        return old if new.operands == old.operands else new  # `value` shares the old ones

    return body.rewrite(change)


def _is_centred(body: Body, x: Scalar) -> bool:
    """A backward pass loads the mean that its forward pass saved."""
    return x.op == "sub" and body.per_row(mean := x.operands[1]) and bool(mean.axes)


def _factored(body: Body, total: Scalar) -> Scalar | None:
    late = body.depths[total] - 1
    awaited = [x for x in topological(total.operands) if x.op == "reduce" and body.depths[x] == late]
    if not awaited or any(x.detail != "Sum" for x in awaited):
        return None
    centred = set.intersection(
        *({x for x in topological(y.operands) if _is_centred(body, x)} for y in awaited)
    )

    def is_factor(x: Scalar) -> bool:
        return body.per_row(x) and (not body.runs_over_bundle(total) or is_common(body, x))

    @cache
    def summed(x: Scalar, steps: int, is_scaled: bool) -> Scalar | None:
        if body.depths[x] < late and (x in centred or not is_scaled):
            return Scalar("field", x.dtype, (replace(total, operands=(x,)),), "value")
        factors = list(filter(is_factor, x.operands))
        if not steps or len(factors) != (x.op == "mul") or x.op not in ("add", "sub", "neg", "mul"):
            return None
        parts = [y if y in factors else summed(y, steps - 1, is_scaled or bool(factors)) for y in x.operands]
        return None if None in parts else replace(x, operands=tuple(filter(None, parts)))

    value = summed(total.operands[0], MAX_STEPS, False)
    added = {*topological(filter(None, [value]))} - {*body.scalars}
    return value if sum(x.op == "reduce" for x in added) <= MAX_SUMS else None
