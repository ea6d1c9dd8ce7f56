"""The rule for a call of an executor: its graph joins the region, and so fuses with its neighbours."""

from collections.abc import Sequence
from typing import Any

from minifuser.ir.encoding import decode_onto
from minifuser.ir.primitives import as_number, convert
from minifuser.ir.value import Value, as_value
from minifuser.ops.checks import with_shape
from minifuser.runtime.custom_op import LAUNCH, bridge_of
from minifuser.runtime.portable import in_order


def _inline(graph: str, options: str, *by_kind: Sequence[Any]) -> list[Value]:
    bridge = bridge_of(graph, options)
    pairs = zip(bridge.executor.fusion.inputs, in_order(bridge.portable.kinds, *by_kind), strict=True)
    arguments = [_in_place_of(declared, as_value(given), n) for n, (declared, given) in enumerate(pairs)]
    return [value for value, _ in decode_onto(graph, arguments).outputs]


def _in_place_of(declared: Value, given: Value, position: int) -> Value:
    if declared.op == "scalar":
        return given if given.dtype == declared.dtype else as_number(convert(given, declared.dtype))
    pairs = zip(declared.shape, given.shape, strict=True)
    shape = tuple(ours if isinstance(ours, int) else theirs for ours, theirs in pairs)
    return with_shape(given, shape, f"input {position}")


EXECUTORS = {LAUNCH: _inline}
