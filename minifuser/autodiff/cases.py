"""What a backward pass must know about its call: which of some symbolic sizes are 1. Those are the `ones`.

Such a size may be broadcast, or it may be a flag that picks one branch of a `where` for the whole call.
"""

from collections.abc import Iterable

from minifuser.ir import sizes
from minifuser.ir.sizes import Expr, Size
from minifuser.ir.value import Value


def number_of(x: Value) -> Size | float | None:
    """The constant or the size that `x` is."""
    while x.op in ("convert", "as_number") and (x.dtype.is_floating_point or x.dtype == x.operands[0].dtype):
        x = x.operands[0]
    found: Size | float | None = x.attrs.get("value" if x.op == "constant" else "size")
    return found if x.op in ("constant", "size_value") else None


def flag_of(value: Value) -> Size | None:
    """For a `where` on a size, the size that is 1 if the condition holds."""
    if value.label != "where" or (test := value.operands[0]).op != "as_number":
        return None
    if (test := test.operands[0]).label not in ("eq", "gt"):
        return None
    size, bound = map(number_of, test.operands)
    if not isinstance(size, Expr) or not isinstance(bound, int):
        return None
    return size - bound + 1 if test.label == "eq" else sizes.call("min", size - bound, 1)


def deciding_sizes(values: Iterable[Value]) -> list[Expr]:
    found: list[Size | None] = []
    for value in values:
        found.append(flag_of(value))
        for operand in value.operands if value.op in ("elementwise", "expand") else ():
            pairs = zip(reversed(operand.shape), reversed(value.shape), strict=False)
            found += [size for size, result in pairs if size != result]
    return [size for size in dict.fromkeys(found) if isinstance(size, Expr)]
