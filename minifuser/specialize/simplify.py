"""Builds the concrete graph, and simplifies it on the way: common subexpressions, constants, cast chains,
and views that change nothing."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from minifuser.ir import dtypes, sizes
from minifuser.ir.combiners import REDUCTIONS
from minifuser.ir.dtypes import Number
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.graph import Node
from minifuser.ir.primitives import with_size
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.table import Table

VIEWS = ("expand", "permute", "reshape", "take_slice")
MAX_CAT_PIECES = 8  # longer cats become trees, which the segmenter can cut


class GraphBuilder:
    def __init__(self) -> None:
        self._interned: dict[tuple[Any, ...], Node] = {}

    def node(
        self, op: str, operands: Sequence[Node], shape: Shape, dtype: torch.dtype, /, **attrs: Any
    ) -> Node:
        """The node as given, or an equal one that is already there."""
        # repr tells 0.0 from -0.0, and makes NaN equal itself.
        details = repr(attrs["value"]) if op == "constant" else tuple(attrs.items())
        key = (op, tuple(operands), shape, dtype, details)
        if key not in self._interned:
            node = self._interned[key] = Node(op, operands, shape, dtype, attrs)
            node.fits = _fits(node)
        return self._interned[key]

    def constant(self, value: Number, dtype: torch.dtype, shape: Shape = ()) -> Node:
        return self.expand(self.node("constant", (), (), dtype, value=value), shape)

    def expand(self, x: Node, shape: Shape) -> Node:
        source = x.operands[0] if x.op == "expand" else x
        return source if source.shape == shape else self.node("expand", [source], shape, x.dtype)

    def reshape(self, x: Node, shape: Shape) -> Node:
        source = x.operands[0] if x.op == "reshape" else x
        return source if source.shape == shape else self.node("reshape", [source], shape, x.dtype)

    def permute(self, x: Node, shape: Shape, dims: tuple[int, ...]) -> Node:
        if x.op == "permute":
            x, dims = x.operands[0], tuple(x.attrs["dims"][dim] for dim in dims)
        return x if list(dims) == sorted(dims) else self.node("permute", [x], shape, x.dtype, dims=dims)

    def take_slice(self, x: Node, dim: int, start: Size, length: Size, step: int) -> Node:
        if (start, length) == (0, x.shape[dim]):
            return x
        if (step, length) == (-1, x.shape[dim]) and (source := self._unflipped(x, dim)):
            return source
        if x.op == "cat" and x.attrs["dim"] == dim and (step == 1 or length == 1):
            offset: Size = 0
            for piece in x.operands:
                if (start, length) == (offset, piece.shape[dim]):
                    return piece
                offset = offset + piece.shape[dim]
        shape = with_size(x.shape, dim, length)
        return self.node("take_slice", [x], shape, x.dtype, dim=dim, start=start, step=step)

    def _unflipped(self, x: Node, dim: int, may_scan: bool = True) -> Node | None:
        """`x` flipped, if that undoes an earlier flip. Between the two, a scan runs backwards."""
        if x.op == "take_slice":
            is_flip = (x.attrs["dim"], x.attrs["step"], x.shape) == (dim, -1, x.operands[0].shape)
            return x.operands[0] if is_flip else None
        is_scan = may_scan and x.op == "scan" and x.attrs["dim"] == dim
        if not (is_scan or x.op in ("cast", "convert")):
            return None
        if (source := self._unflipped(x.operands[0], dim, may_scan and not is_scan)) is None:
            return None
        if is_scan:
            return self.scan(source, x.label, dim, not x.attrs["reverse"])
        return self.change_dtype(x.op, source, x.dtype)

    def scan(self, x: Node, function: str, dim: int, reverse: bool = False) -> Node:
        if x.shape[dim] == 1:
            return x
        return self.node("scan", [x], x.shape, x.dtype, function=function, dim=dim, reverse=reverse)

    def cat(self, pieces: Sequence[Node], dim: int) -> Node:
        pieces = [piece for piece in pieces if piece.shape[dim] != 0]
        if len(pieces) == 1:
            return pieces[0]
        if len(pieces) > MAX_CAT_PIECES:
            runs = range(0, len(pieces), MAX_CAT_PIECES)
            return self.cat([self.cat(pieces[start : start + MAX_CAT_PIECES], dim) for start in runs], dim)
        length = sizes.total(piece.shape[dim] for piece in pieces)
        return self.node("cat", pieces, with_size(pieces[0].shape, dim, length), pieces[0].dtype, dim=dim)

    def reduce(self, x: Node, shape: Shape, dtype: torch.dtype, function: str, dims: tuple[int, ...]) -> Node:
        dims = tuple(dim for dim in dims if x.shape[dim] != 1)
        if 0 in x.shape:
            return self.constant(REDUCTIONS[function].identity(dtype), dtype, shape)
        if not dims:
            return self.constant(0, dtype, shape) if REDUCTIONS[function].gives_index else x
        return self.node("reduce", [x], shape, dtype, function=function, dims=dims)

    def change_dtype(self, op: str, x: Node, dtype: torch.dtype) -> Node:
        """`op` is "cast", which rounds to a half type, or "convert", which does not."""
        if dtype not in dtypes.NARROW_FLOATS:
            op = "convert"
        if x.op == "constant":
            held = dtype if op == "cast" else dtypes.compute_dtype(dtype)
            return self.constant(_fold_cast(x.attrs["value"], held), dtype)
        if x.op == "convert" and _holds_all(x.dtype, x.operands[0].dtype):
            x = x.operands[0]
        if dtype in x.fits:
            op = "convert"
        if x.dtype == dtype and op == "convert":
            return x
        return self.node(op, [x], x.shape, dtype)

    def elementwise(self, function: str, operands: Sequence[Node], shape: Shape, dtype: torch.dtype) -> Node:
        # Elementwise ops broadcast anyway, so a constant need not hide behind an expand.
        operands = [
            x.operands[0] if x.op == "expand" and x.operands[0].op == "constant" else x for x in operands
        ]
        known = [x.attrs["value"] if x.op == "constant" else None for x in operands]
        if None not in known and (folded := _fold(function, operands)) is not None:
            return self.constant(folded, dtype, shape)
        if function == "where" and known[0] is not None:
            return self.expand(operands[1 if known[0] else 2], shape)
        shortcut = self._shortcut(function, operands, known[-1], dtype)
        if shortcut is not None:
            return self.expand(shortcut, shape)
        widest = tuple(
            next((x.shape[dim] for x in operands if x.ndim >= -dim and x.shape[dim] != 1), 1)
            for dim in range(-max(x.ndim for x in operands), 0)
        )
        return self.expand(self.node("elementwise", operands, widest, dtype, function=function), shape)

    def _shortcut(
        self, function: str, operands: Sequence[Node], last: Number | None, dtype: torch.dtype
    ) -> Node | None:
        x = operands[0]

        def apply(name: str, *arguments: Node) -> Node:
            return self.elementwise(name, arguments, x.shape, dtype)

        if last == 1 and function in ("mul", "div", "pow"):
            return x
        if function == "div" and last and abs(math.frexp(last)[0]) == 0.5 and 2**-100 < abs(last) < 2**100:
            return apply("mul", x, self.constant(1 / last, dtype))
        in_float32 = dtypes.compute_dtype(dtype) == torch.float32
        if function == "div" and last and in_float32 and 2**-64 < abs(last) < 2**64:
            high, low = (self.constant(part, dtype) for part in _split_reciprocal(last))
            return apply("fma", x, high, apply("mul", x, low))
        if function != "pow":
            return None
        # The exponents that eager treats specially too, which shows at -0.0 and -inf.
        if last in (2, 3):
            square = apply("mul", x, x)
            return square if last == 2 else apply("mul", square, x)
        if dtype.is_floating_point and last in (0.5, -0.5, -1, -2):
            name = "sqrt" if last == 0.5 else "rsqrt" if last == -0.5 else "reciprocal"
            return apply(name, apply("mul", x, x) if last == -2 else x)
        return None


def _split_reciprocal(divisor: float) -> tuple[float, float]:
    """Two float32s that add up to it. They have one sign, so their products with an infinity add up too."""
    mantissa, exponent = math.frexp(1 / divisor)
    high = math.ldexp(math.trunc(mantissa * 2**24), exponent - 24)
    return high, 1 / divisor - high


def is_exact(node: Node) -> bool:
    """Whether storing `node` in its own dtype loses nothing."""
    return node.dtype not in dtypes.NARROW_FLOATS or node.dtype in node.fits


def _fits(node: Node) -> frozenset[torch.dtype]:
    """Rounded values stay so through ops that only move them, pick among them or change their sign."""
    if node.dtype == torch.bool:
        return frozenset(dtypes.SIGNED_NARROW_FLOATS)
    return FITS[node.op](node) if node.dtype.is_floating_point else frozenset()


@lru_cache(maxsize=1024)
def _types_that_hold(value: float) -> frozenset[torch.dtype]:
    return frozenset(x for x in dtypes.NARROW_FLOATS if math.isnan(value) or _fold_cast(value, x) == value)


def _common_fits(node: Node, keeps_digits: bool = True) -> frozenset[torch.dtype]:
    return frozenset.intersection(*(x.fits for x in node.operands)) if keeps_digits else frozenset()


def _elementwise_fits(node: Node) -> frozenset[torch.dtype]:
    if ELEMENTWISE[node.label].gives:
        return frozenset([node.dtype])
    if node.label == "neg":
        return _common_fits(node).intersection(dtypes.SIGNED_NARROW_FLOATS)
    return _common_fits(node, ELEMENTWISE[node.label].selects or node.label == "abs")


FITS: Table[Callable[[Node], frozenset[torch.dtype]]] = Table(
    "FITS",
    **dict.fromkeys(("scalar", "size_value", "iota", "random", "argsort", "empty"), lambda _: frozenset()),
    **dict.fromkeys(("input", "cast"), lambda node: frozenset([node.dtype])),
    **dict.fromkeys((*VIEWS, "gather", "convert"), lambda node: node.operands[0].fits),
    constant=lambda node: _types_that_hold(node.attrs["value"]),
    cat=_common_fits,
    elementwise=_elementwise_fits,
    scan=lambda node: _common_fits(node, node.label in ("cummax", "cummin")),
    reduce=lambda node: _common_fits(node, REDUCTIONS[node.label].selects),
)


def _holds_all(wide: torch.dtype, narrow: torch.dtype) -> bool:
    wide, narrow = dtypes.compute_dtype(wide), dtypes.compute_dtype(narrow)
    return dtypes.kind(wide) == dtypes.kind(narrow) and torch.promote_types(wide, narrow) == wide


def _fold_cast(value: Number, dtype: torch.dtype) -> Number:
    return torch.tensor(value, dtype=dtypes.number_dtype(value), device="cpu").to(dtype).item()


def _fold(function: str, constants: Sequence[Node]) -> Number | None:
    tensors = [
        torch.tensor(x.attrs["value"], dtype=dtypes.compute_dtype(x.dtype), device="cpu") for x in constants
    ]
    try:
        return ELEMENTWISE[function].reference(*tensors).item()
    except RuntimeError:  # an integer division by zero is left to the kernel
        return None
