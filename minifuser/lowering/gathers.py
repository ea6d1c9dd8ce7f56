"""Gathers whose index is clamped to their source, as those of a resize or a pad are."""

from collections.abc import Iterable

from minifuser.ir.sizes import Size
from minifuser.lowering.body import Scalar
from minifuser.lowering.indexing import Axis


def is_clamped(checked: Scalar) -> bool:
    """Then it needs no check, whose branch would cost more than the load."""
    if checked.op != "checked":
        return False
    index = checked.operands[0]
    if index.op != "minimum" or _size(index.operands[1]) != checked.index - 1:
        return False
    return index.operands[0].op == "maximum" and _size(index.operands[0].operands[1]) == 0


def _size(bound: Scalar) -> Size | None:
    if bound.op == "convert" and bound.dtype.itemsize >= 4:
        bound = bound.operands[0]
    if bound.op == "constant" and isinstance(bound.detail, int):
        return bound.detail
    return bound.index if bound.op == "index" else None


def gathering_axes(scalars: Iterable[Scalar]) -> frozenset[Axis]:
    """Those along which a clamped index varies."""
    return frozenset[Axis]().union(*(x.axes for x in scalars if is_clamped(x)))
