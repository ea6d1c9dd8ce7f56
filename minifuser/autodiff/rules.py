"""The reverse rule of each primitive."""

from collections.abc import Callable
from typing import TypeAlias

from minifuser.autodiff import moves
from minifuser.autodiff.derivatives import DERIVATIVES, Point
from minifuser.autodiff.totals import TOTALS
from minifuser.ir.primitives import gather, permute, reshape, scatter
from minifuser.ir.table import Table
from minifuser.ir.value import Value
from minifuser.ops.checks import widen
from minifuser.ops.creation import full

# From the gradient of a node's result, the node and the position of a float operand, to the gradient of that
# operand. None stands for zeros. The caller sums what was broadcast, and converts the dtype.
ReverseRule: TypeAlias = Callable[[Value, Value, int], Value | None]


def _elementwise(g: Value, node: Value, position: int) -> Value | None:
    at = Point(list(map(widen, node.operands)), widen(node), node.dtype)
    return DERIVATIVES[node.label][position](g, at)


def _permute(g: Value, node: Value, _: int) -> Value:
    return permute(g, tuple(map(node.attrs["dims"].index, range(node.ndim))))


def _gather(g: Value, node: Value, _: int) -> Value:
    x, index = node.operands
    return moves.scattered(g, index, node.attrs["dim"], x.shape)


def _scatter(g: Value, node: Value, position: int) -> Value:
    """As in torch, a write that a later one overwrites gets a gradient all the same."""
    index, dim = node.operands[1], node.attrs["dim"]
    if position:
        return gather(g, index, dim)
    return g if node.attrs["accumulate"] else scatter(g, index, full(index.shape, 0, g.dtype), dim, False)


REVERSE_RULES: Table[ReverseRule] = Table(
    "REVERSE_RULES",
    **dict.fromkeys(
        ("constant", "size_value", "iota", "argsort", "random", "seeded_random"), lambda *_: None
    ),
    # As in torch, a gradient passes a cast that rounds.
    **dict.fromkeys(("as_number", "cast", "convert", "expand", "require"), lambda g, *_: g),
    **dict.fromkeys(("reduce", "scan"), lambda g, node, _: TOTALS[node.label](g, node)),
    elementwise=_elementwise,
    permute=_permute,
    reshape=lambda g, node, _: reshape(g, node.operands[0].shape),
    take_slice=lambda g, node, _: moves.unsliced(g, node),
    cat=moves.piece_of,
    gather=_gather,
    scatter=_scatter,
)
