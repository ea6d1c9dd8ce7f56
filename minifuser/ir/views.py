"""The primitives that compute nothing, and the sizes that they take.

Each gives a node of its operand's class, so that `Value` can build its subscripts on them.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import TypeVar

from minifuser.errors import GraphError
from minifuser.ir import dtypes, sizes
from minifuser.ir.graph import Node
from minifuser.ir.sizes import Expr, Shape, Size

N = TypeVar("N", bound=Node)

RELATIONS = ("==", "<=", "<", ">=", ">")
_SIZE_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "floor_divide": sizes.floordiv,
    "remainder": lambda a, b: a - sizes.floordiv(a, b) * b,
    "minimum": lambda a, b: sizes.call("min", a, b),
    "maximum": lambda a, b: sizes.call("max", a, b),
}


def as_size(size: object, name: str = "size") -> Size:
    """An int, a symbolic size, or arithmetic on integer scalars, as a size."""
    if isinstance(size, Expr):
        return size
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        return int(size)
    if isinstance(size, Node) and not size.ndim and dtypes.kind(size.dtype) == "i":
        if size.op in ("scalar", "size_value", "constant"):
            return as_size(size.attrs["value" if size.op == "constant" else "size"])
        if size.op in ("convert", "as_number"):
            return as_size(size.operands[0], name)
        if size.label in _SIZE_ARITHMETIC:
            return as_size(_SIZE_ARITHMETIC[size.label](*(as_size(x, name) for x in size.operands)))
    raise GraphError(f"{name}: expected an int, a symbolic size or an integer scalar, got {size!r}")


def with_size(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def holds(left: int, relation: str, right: int) -> bool:
    return {
        "==": left == right,
        "<=": left <= right,
        "<": left < right,
        ">=": left >= right,
        ">": left > right,
    }[relation]


def differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def check_shape(op: str, shape: Sequence[Size]) -> Shape:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise GraphError(f"{op}: expected sizes of at least 0, got {list(shape)}")
    return tuple(shape)


def expand(x: N, shape: Shape) -> N:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(shape) < x.ndim or any(old != 1 and differ(old, new) for old, new in pairs):
        raise GraphError(f"expand: cannot expand {list(x.shape)} to {list(shape)}")
    return type(x)("expand", (x,), check_shape("expand", shape), x.dtype, {"shape": tuple(shape)})


def permute(x: N, dims: tuple[int, ...]) -> N:
    if sorted(dims) != list(range(x.ndim)):
        raise GraphError(f"permute: expected each of {x.ndim} dims once, got {list(dims)}")
    return type(x)("permute", (x,), tuple(x.shape[dim] for dim in dims), x.dtype, {"dims": tuple(dims)})


def reshape(x: N, shape: Shape) -> N:
    if differ(sizes.product(x.shape), sizes.product(check_shape("reshape", shape))):
        raise GraphError(f"reshape: cannot reshape {list(x.shape)} to {list(shape)}")
    return type(x)("reshape", (x,), tuple(shape), x.dtype, {"shape": tuple(shape)})


def take_slice(x: N, dim: int, start: Size, length: Size, step: int) -> N:
    """Element i along `dim` is `x[start + i * step]`. `step` may be negative."""
    shape = check_shape("slice", with_size(x.shape, dim, length))
    return type(x)(
        "take_slice", (x,), shape, x.dtype, {"dim": dim, "start": start, "length": length, "step": step}
    )


def require(x: N, left: Size, relation: str, right: Size, message: str) -> N:
    """`x`, for calls whose sizes satisfy `left relation right`; others get `message`, which names `left`."""
    if relation not in RELATIONS:
        raise GraphError(f"require: expected one of {RELATIONS}, got {relation!r}")
    difference = left - right
    if isinstance(difference, int):
        if not holds(difference, relation, 0):
            raise GraphError(unmet(message, left, relation, right))
        return x
    attrs = {"left": left, "relation": relation, "right": right, "message": message}
    return type(x)("require", (x,), x.shape, x.dtype, attrs)


def unmet(message: str, left: Size, relation: str, right: Size) -> str:
    return f"{message}: expected {'' if relation == '==' else relation + ' '}{right}, got {left}"
