"""The primitives that every op is made of.

Each is called as `op(*node.operands, **node.attrs)`, which is how the printer and the verifier rebuild a
node. Dims are not negative here. Checks that need real sizes happen in `lowering.concretize`.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, sizes
from minifuser.ir.sizes import Expr, Shape, Size
from minifuser.ir.value import Value, as_number, cast, constant, convert, elementwise, size_value

__all__ = [
    "as_number",
    "cast",
    "cat",
    "constant",
    "convert",
    "elementwise",
    "expand",
    "gather",
    "iota",
    "permute",
    "random",
    "reduce",
    "require",
    "reshape",
    "seeded_random",
    "size_value",
    "take_slice",
]

SizeLike: TypeAlias = Size | Value

REDUCTIONS = ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin")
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
    if isinstance(size, Value) and not size.ndim and dtypes.kind(size.dtype) == "i":
        if size.op in ("scalar", "size_value", "constant"):
            return as_size(size.attrs["value" if size.op == "constant" else "size"])
        if size.op in ("convert", "as_number"):
            return as_size(size.operands[0], name)
        if size.label in _SIZE_ARITHMETIC:
            return as_size(_SIZE_ARITHMETIC[size.label](*(as_size(x, name) for x in size.operands)))
    raise GraphError(f"{name}: expected an int, a symbolic size or an integer scalar, got {size!r}")


def wrap_dim(dim: object, ndim: int, name: str = "dim") -> int:
    """A dim that may count from the end. As in torch, a 0-d tensor takes 0 and -1."""
    limit = max(ndim, 1)
    if not isinstance(dim, int) or isinstance(dim, bool) or not -limit <= dim < limit:
        raise GraphError(f"{name}: expected an int from {-limit} to {limit - 1}, got {dim!r}")
    return dim % limit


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


def _differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _check_shape(op: str, shape: Sequence[Size]) -> Shape:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise GraphError(f"{op}: expected sizes of at least 0, got {list(shape)}")
    return tuple(shape)


def iota(length: Size) -> Value:
    """0, 1, ... in int64."""
    return Value("iota", (), _check_shape("iota", [length]), torch.int64, {"length": length})


def random(shape: Shape) -> Value:
    """Uniform on [0, 1) in float32, in steps of 2**-24. Each node has a stream of its own."""
    return Value("random", (), _check_shape("random", shape), torch.float32, {"shape": tuple(shape)})


def seeded_random(seed: Value, shape: Shape) -> Value:
    """As `random`, but a function of the 0-d int64 `seed`."""
    if seed.ndim or seed.dtype != torch.int64:
        raise GraphError(f"seeded_random: expected a 0-d int64 seed, got {seed!r}")
    return Value(
        "seeded_random", (seed,), _check_shape("random", shape), torch.float32, {"shape": tuple(shape)}
    )


def reduce(x: Value, function: str, dims: tuple[int, ...]) -> Value:
    """Keeps the reduced dims, with size 1. An arg-reduction counts row-major over `dims`.
    Over no elements the others give their identity: for amax, the lowest value of the dtype.
    A mean is the sum over the count, except that the mean of equal values is exactly that value."""
    if function not in REDUCTIONS or list(dims) != sorted(set(dims) & set(range(x.ndim))):
        raise GraphError(f"{function}: expected distinct dims below {x.ndim}, got {list(dims)}")
    if x.dtype in dtypes.NARROW_FLOATS or x.dtype == torch.bool:
        raise GraphError(f"{function}: convert {x.dtype} to the type that it accumulates in")
    if function == "mean" and not x.dtype.is_floating_point:
        raise GraphError(f"mean: expected a floating-point tensor, got {x.dtype}")
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    dtype = torch.int64 if function.startswith("arg") else x.dtype
    return Value("reduce", (x,), shape, dtype, {"function": function, "dims": tuple(dims)})


def expand(x: Value, shape: Shape) -> Value:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if len(shape) < x.ndim or any(old != 1 and _differ(old, new) for old, new in pairs):
        raise GraphError(f"expand: cannot expand {list(x.shape)} to {list(shape)}")
    return Value("expand", (x,), _check_shape("expand", shape), x.dtype, {"shape": tuple(shape)})


def permute(x: Value, dims: tuple[int, ...]) -> Value:
    if sorted(dims) != list(range(x.ndim)):
        raise GraphError(f"permute: expected each of {x.ndim} dims once, got {list(dims)}")
    return Value("permute", (x,), tuple(x.shape[dim] for dim in dims), x.dtype, {"dims": tuple(dims)})


def reshape(x: Value, shape: Shape) -> Value:
    if _differ(sizes.product(x.shape), sizes.product(_check_shape("reshape", shape))):
        raise GraphError(f"reshape: cannot reshape {list(x.shape)} to {list(shape)}")
    return Value("reshape", (x,), tuple(shape), x.dtype, {"shape": tuple(shape)})


def take_slice(x: Value, dim: int, start: Size, length: Size, step: int) -> Value:
    """Element i along `dim` is `x[start + i * step]`. `step` may be negative."""
    shape = _check_shape("slice", with_size(x.shape, dim, length))
    return Value(
        "take_slice", (x,), shape, x.dtype, {"dim": dim, "start": start, "length": length, "step": step}
    )


def cat(*pieces: Value, dim: int) -> Value:
    first = pieces[0]
    for piece in pieces:
        others = [(a, b) for d, (a, b) in enumerate(zip(first.shape, piece.shape, strict=False)) if d != dim]
        if piece.ndim != first.ndim or piece.dtype != first.dtype or any(_differ(a, b) for a, b in others):
            raise GraphError(f"cat: {first!r} and {piece!r} may differ only in the size of dim {dim}")
    length = sizes.total(piece.shape[dim] for piece in pieces)
    return Value("cat", pieces, with_size(first.shape, dim, length), first.dtype, {"dim": dim})


def gather(x: Value, index: Value, dim: int) -> Value:
    """`torch.gather`. An index out of range stops the kernel, as a device assert does."""
    if index.ndim != x.ndim or not x.ndim or dtypes.kind(index.dtype) != "i":
        raise GraphError(f"gather: expected an integer index of rank {x.ndim}, got {index!r}")
    return Value("gather", (x, index), index.shape, x.dtype, {"dim": dim})


def require(x: Value, left: Size, relation: str, right: Size, message: str) -> Value:
    """`x`, for calls whose sizes satisfy `left relation right`; others get `message`, which names `left`."""
    if relation not in RELATIONS:
        raise GraphError(f"require: expected one of {RELATIONS}, got {relation!r}")
    difference = left - right
    if isinstance(difference, int):
        if not holds(difference, relation, 0):
            raise GraphError(unmet(message, left, relation, right))
        return x
    attrs = {"left": left, "relation": relation, "right": right, "message": message}
    return Value("require", (x,), x.shape, x.dtype, attrs)


def unmet(message: str, left: Size, relation: str, right: Size) -> str:
    return f"{message}: expected {'' if relation == '==' else relation + ' '}{right}, got {left}"
