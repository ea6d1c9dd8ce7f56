"""The primitives that every op is made of.

Each is called as `op(*node.operands, **node.attrs)`, which is how the printer and the verifier rebuild a
node. Dims are not negative here. Checks that need real sizes happen in `specialize.shapes`.
"""

from typing import TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, sizes
from minifuser.ir.combiners import REDUCTIONS, SCANS
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Value, as_number, cast, constant, convert, elementwise, iota, size_value
from minifuser.ir.views import as_size as as_size
from minifuser.ir.views import check_shape, differ, expand, permute, require, reshape, take_slice
from minifuser.ir.views import with_size as with_size

# The primitives. Each rule table has a row for those that can reach it.
__all__ = [
    "argsort",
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
    "scan",
    "scatter",
    "seeded_random",
    "size_value",
    "take_slice",
]

SizeLike: TypeAlias = Size | Value


def wrap_dim(dim: object, ndim: int, name: str = "dim") -> int:
    """A dim that may count from the end. As in torch, a 0-d tensor takes 0 and -1."""
    limit = max(ndim, 1)
    if not isinstance(dim, int) or isinstance(dim, bool) or not -limit <= dim < limit:
        raise GraphError(f"{name}: expected an int from {-limit} to {limit - 1}, got {dim!r}")
    return dim % limit


def random(shape: Shape) -> Value:
    """Uniform on [0, 1) in float32, in steps of 2**-24. Each node has a stream of its own."""
    return Value("random", (), check_shape("random", shape), torch.float32, {"shape": tuple(shape)})


def seeded_random(seed: Value, shape: Shape) -> Value:
    """As `random`, but a function of the 0-d int64 `seed`."""
    if seed.ndim or seed.dtype != torch.int64:
        raise GraphError(f"seeded_random: expected a 0-d int64 seed, got {seed!r}")
    return Value(
        "seeded_random", (seed,), check_shape("random", shape), torch.float32, {"shape": tuple(shape)}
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
    dtype = torch.int64 if REDUCTIONS[function].gives_index else x.dtype
    return Value("reduce", (x,), shape, dtype, {"function": function, "dims": tuple(dims)})


def scan(x: Value, function: str, dim: int) -> Value:
    """Each element becomes the total of itself and those before it."""
    if function not in SCANS or dim not in range(x.ndim):
        raise GraphError(f"{function}: expected a dim below {x.ndim}, got {dim}")
    if x.dtype in dtypes.NARROW_FLOATS or x.dtype == torch.bool:
        raise GraphError(f"{function}: convert {x.dtype} to the type that it accumulates in")
    return Value("scan", (x,), x.shape, x.dtype, {"function": function, "dim": dim})


def cat(*pieces: Value, dim: int) -> Value:
    first = pieces[0]
    for piece in pieces:
        others = [(a, b) for d, (a, b) in enumerate(zip(first.shape, piece.shape, strict=False)) if d != dim]
        if piece.ndim != first.ndim or piece.dtype != first.dtype or any(differ(a, b) for a, b in others):
            raise GraphError(f"cat: {first!r} and {piece!r} may differ only in the size of dim {dim}")
    length = sizes.total(piece.shape[dim] for piece in pieces)
    return Value("cat", pieces, with_size(first.shape, dim, length), first.dtype, {"dim": dim})


def gather(x: Value, index: Value, dim: int) -> Value:
    """`torch.gather`. An index out of range stops the kernel, as a device assert does."""
    if index.ndim != x.ndim or not x.ndim or dtypes.kind(index.dtype) != "i":
        raise GraphError(f"gather: expected an integer index of rank {x.ndim}, got {index!r}")
    return Value("gather", (x, index), index.shape, x.dtype, {"dim": dim})


def scatter(x: Value, index: Value, src: Value, dim: int, accumulate: bool) -> Value:
    """`torch.scatter`, in which the last write wins, or `torch.scatter_add`. `index` and `src` have one
    shape, which is that of `x` in all dims but `dim`. An index out of range stops the kernel."""
    if not x.ndim == index.ndim == src.ndim > dim >= 0 or dtypes.kind(index.dtype) != "i":
        raise GraphError(f"scatter: expected an integer index and a source of rank {x.ndim}, got {index!r}")
    if src.dtype != x.dtype or (accumulate and (x.dtype in dtypes.NARROW_FLOATS or x.dtype == torch.bool)):
        raise GraphError(f"scatter: convert {x.dtype} and {src.dtype} to the type that they are combined in")
    return Value("scatter", (x, index, src), x.shape, x.dtype, {"dim": dim, "accumulate": accumulate})


def argsort(keys: Value) -> Value:
    """The positions of 1-d integers in their stable order, in their own dtype. PyTorch does the sorting."""
    if keys.ndim != 1 or dtypes.kind(keys.dtype) != "i":
        raise GraphError(f"argsort: expected integers in 1 dim, got {keys!r}")
    return Value("argsort", (keys,), keys.shape, keys.dtype, {})
