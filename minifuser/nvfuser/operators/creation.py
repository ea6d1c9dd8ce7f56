"""Tensors that are computed from scalars."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from minifuser import ops
from minifuser.errors import GraphError
from minifuser.ir import dtypes, primitives
from minifuser.ir.primitives import convert
from minifuser.ir.value import Value
from minifuser.nvfuser.arguments import Operand, Scalar, Scalars, Tensor, Type
from minifuser.nvfuser.datatypes import rounded
from minifuser.nvfuser.leaves import constant_of, on_host, size_of
from minifuser.nvfuser.operators.views import shape_of
from minifuser.ops.creation import Draw, randn_from

_WORD = (1 << 32) - 1


def full(shape: Scalars, fill_value: Operand, dtype: Type) -> Value:
    return ops.full(shape_of(shape), fill_value, dtype)


def iota(
    length: Scalar, start: Scalar | None = None, step: Scalar | None = None, dtype: Type = torch.int64
) -> Value:
    if dtypes.kind(length.dtype) != "i":
        raise GraphError(f"iota: length: expected an integer, got {length.dtype}")
    for name, given in (("start", start), ("step", step)):
        if given is not None and given.dtype.is_floating_point and not dtype.is_floating_point:
            raise GraphError(f"iota: {name}: expected an integer for {dtype}, got {given.dtype}")
        if given is not None and not math.isfinite(constant_of(given) or 0):
            raise GraphError(f"iota: {name}: expected a finite number, got {constant_of(given)}")
    if step is not None and constant_of(step) == 0:
        raise GraphError("iota: step: expected any number but 0")
    return ops.iota(size_of(length), 0 if start is None else start, 1 if step is None else step, dtype)


def stream_seed(seed: int, offset: int) -> int:
    """The seed that a fusion draws on a GPU when torch's generator has `seed` and has made `offset` draws:
    one block of Philox4x32-10, as `torch.randint` takes it to an int64."""
    a, b, c, d = offset & _WORD, offset >> 32 & _WORD, 0, 0
    low, high = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ low, right & _WORD, left >> 32 ^ d ^ high, left & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return (a << 32 | b) % (2**64 - 1) - 2**63


def _draw(name: str, seed: Value | None, offset: Value | None, dtype: torch.dtype) -> Draw:
    if not dtype.is_floating_point:
        raise GraphError(f"{name}: dtype: expected a floating-point type, got {dtype}")
    if seed is None and offset is None:
        return primitives.random
    if seed is None or offset is None or {dtypes.kind(seed.dtype), dtypes.kind(offset.dtype)} != {"i"}:
        raise GraphError(f"{name}: expected an integer for both rng_seed and rng_offset, or for neither")
    mixed = on_host(lambda a, b: stream_seed(int(a), int(b)), [seed, offset], torch.int64)
    return partial(primitives.seeded_random, mixed)


def uniform(
    minval: Scalar,
    maxval: Scalar,
    shape: Scalars,
    *,
    rng_seed: Scalar | None = None,
    rng_offset: Scalar | None = None,
    dtype: Type = torch.float32,
) -> Value:
    """A value that rounds up to `maxval` becomes `minval`."""
    fraction = _draw("uniform", rng_seed, rng_offset, dtype)(shape_of(shape))
    low, high, fraction = (convert(x, dtypes.compute_dtype(dtype)) for x in (minval, maxval, fraction))
    if (constant_of(minval), constant_of(maxval)) != (0, 1):
        fraction = low + (high - low) * fraction
    elif dtype not in dtypes.NARROW_FLOATS:  # the usual case, of a dropout mask
        return fraction
    result = rounded(fraction, dtype)
    return ops.where(result == rounded(high, dtype), rounded(low, dtype), result)


def normal(
    mean: Scalar,
    std: Scalar,
    shape: Scalars,
    *,
    rng_seed: Scalar | None = None,
    rng_offset: Scalar | None = None,
    dtype: Type = torch.float32,
) -> Value:
    wide = dtypes.compute_dtype(dtype)
    standard = randn_from(_draw("normal", rng_seed, rng_offset, dtype), shape_of(shape), wide)
    return rounded(convert(mean, wide) + convert(std, wide) * standard, dtype)


def rand_like(arg0: Tensor) -> Value:
    return ops.rand(arg0.shape, arg0.dtype)


def randn_like(arg0: Tensor) -> Value:
    return rounded(ops.randn(arg0.shape, arg0.dtype), arg0.dtype)


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (full, iota, uniform, normal, rand_like, randn_like)
}
