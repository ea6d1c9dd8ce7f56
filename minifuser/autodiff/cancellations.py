"""Gradients that add up to zero, and that would each cost a further pass over a row:

    through the mean in sum((x - mean(x))^2), as the deviations add up to zero;
    through the m of exp(x - m), where no result depends on m, as in a softmax.

Both hold for every input, so leaving them out is also right for higher derivatives.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from minifuser.autodiff.cases import number_of
from minifuser.ir import dtypes
from minifuser.ir.value import Value
from minifuser.ops.reductions import count


def _keeps_values(x: Value) -> bool:
    if x.op not in ("convert", "cast", "require", "as_number"):
        return False
    is_rounded = x.op == "cast" and x.dtype in dtypes.NARROW_FLOATS
    return x.dtype.is_floating_point and x.operands[0].dtype.is_floating_point and not is_rounded


def _bare(x: Value, through: Container[str] = ()) -> Value:
    while _keeps_values(x) or x.op in through:
        x = x.operands[0]
    return x


def deviations(total: Value) -> Value | None:
    """`x - mean(x)`, if `total` is the sum or the mean of its squares, over the dims of that mean."""
    if total.op != "reduce" or total.label not in ("sum", "mean"):
        return None
    square = _bare(total.operands[0])
    if square.label == "pow" and number_of(square.operands[1]) == 2:
        factors = [_bare(square.operands[0])]
    elif square.label == "mul":
        factors = list(map(_bare, square.operands))
    else:
        return None
    if any(factor.label != "sub" for factor in factors):
        return None
    x = factors[0].operands[0]
    is_centred = all(
        _bare(factor.operands[0]) is _bare(x) and _is_mean(factor.operands[1], x, total.attrs["dims"])
        for factor in factors
    )
    return factors[0] if is_centred and x.shape == square.shape else None


def _is_mean(centre: Value, x: Value, dims: tuple[int, ...]) -> bool:
    centre = _bare(centre, ["expand"])
    total, terms = _bare(centre, ["reshape"]), count(x, dims)
    function = "mean"
    if total.label in ("div", "mul"):
        share = terms if total.label == "div" else 1 / terms if isinstance(terms, int) and terms else None
        if share is None or number_of(total.operands[1]) != share:
            return False
        total, function = _bare(total.operands[0], ["reshape"]), "sum"
    return (
        total.attrs == {"function": function, "dims": dims}
        and total.shape == centre.shape
        and _bare(total.operands[0]) is _bare(x)
    )


class _Response(NamedTuple):
    """Adding t to a shift adds `rate * t` to a value, or multiplies it by `exp(rate * t)`."""

    multiplies: bool
    rate: int
    axes: tuple[int, ...]  # where the shift's dims are in the value, from the end


def idle_shifts(operands: Mapping[Value, Sequence[Value]], results: Container[Value]) -> set[Value]:
    """Of the values that are subtracted before an `exp`, those that no result depends on. `operands` has
    the values that carry gradients, in order, each with the operands that it passes them to."""
    exponents = (_bare(value.operands[0]) for value in operands if value.label == "exp")
    shifts = {_bare(x.operands[1], ["expand", "reshape"]) for x in exponents if x.label == "sub"}
    users: dict[Value, list[Value]] = {}
    for value, sources in operands.items():
        for source in sources:
            users.setdefault(source, []).append(value)
    order = {value: place for place, value in enumerate(operands)}

    def is_idle(shift: Value) -> bool:
        axes = tuple(dim - shift.ndim for dim, size in enumerate(shift.shape) if size != 1)
        responses, pending = {shift: _Response(False, 1, axes)}, set(users.get(shift, ()))
        while pending:
            pending.remove(value := min(pending, key=order.__getitem__))
            response = _response(value, [responses.get(x) for x in value.operands])
            if response is None:
                return False
            if response.rate:
                responses[value] = response
                pending.update(users.get(value, ()))
        return not any(value in results for value in responses)

    return {shift for shift in shifts if shift in operands and is_idle(shift)}


def _response(value: Value, given: list[_Response | None]) -> _Response | None:
    """None if it is not known. In `given`, None is an operand that does not depend on the shift."""
    first, *others = filter(None, given)
    if any((other.multiplies, other.axes) != (first.multiplies, first.axes) for other in others):
        return None
    name, rates = value.label, [each.rate if each else 0 for each in given]
    if name in ("convert", "cast", "require", "expand"):
        return first
    if name == "reshape":
        return _reshaped(first, value.operands[0], value)
    if name in ("exp", "log"):
        return first._replace(multiplies=name == "exp") if first.multiplies == (name == "log") else None
    if name in ("sum", "mean"):
        is_shared = not any(dim - value.ndim in first.axes for dim in value.attrs["dims"])
        return first if first.multiplies and is_shared else None
    signs = (_FACTORS if first.multiplies else _TERMS).get(name)
    return first._replace(rate=sum(a * b for a, b in zip(signs, rates, strict=True))) if signs else None


_TERMS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
_FACTORS = {"mul": (1, 1), "div": (1, -1), "reciprocal": (-1,)}


def _reshaped(response: _Response, source: Value, result: Value) -> _Response | None:
    """For a reshape that only adds and drops dims of size 1."""
    old, new = ({dim - x.ndim: n for dim, n in enumerate(x.shape) if n != 1} for x in (source, result))
    if list(old.values()) != list(new.values()) or not old.keys() >= set(response.axes):
        return None
    moved = dict(zip(old, new, strict=True))
    return response._replace(axes=tuple(moved[axis] for axis in response.axes))
