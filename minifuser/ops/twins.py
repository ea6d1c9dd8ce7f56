"""Values that are computed by one formula and differentiated by another.

The fastest spelling of an op may have the wrong derivative at a tie, or a NaN for one beside an overflow.
Its twin is the other branch of a `where` that always takes the first, so no kernel computes it.
"""

from minifuser.ir.primitives import as_number, constant, convert, elementwise
from minifuser.ir.value import Value


def differentiated_as(value: Value, twin: Value) -> Value:
    """`twin` has the shape of `value`, or broadcasts to it."""
    if not value.dtype.is_floating_point:
        return value
    return elementwise(as_number(constant(True)), value, convert(twin, value.dtype), function="where")


def detached(value: Value) -> Value:
    return differentiated_as(value, constant(0.0))


def has_twin(value: Value) -> bool:
    """No other op applies `as_number` to a constant in a condition."""
    if value.label != "where" or (condition := value.operands[0]).op != "as_number":
        return False
    return condition.operands[0].attrs.get("value") is True
