"""All that the compiler may know about a call, as a hashable value, and its symbols in `Facts`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from minifuser.errors import InputError
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Value
from minifuser.specialize.facts import Facts

VECTOR_BYTES = 16


class TensorEntry(NamedTuple):
    """Names the fields of the plain tuples that `describe` builds."""

    shape: Sequence[int]
    strides: Sequence[int]
    misalignment: int
    dtype: torch.dtype
    device: torch.device
    negated: bool
    python_type: type
    requires_grad: bool


class Context(NamedTuple):
    """What the inputs do not say one by one."""

    device: torch.device
    overlapping: frozenset[int]  # the written inputs that share memory with another input


Entries: TypeAlias = tuple[tuple[Any, ...], ...]
Signature: TypeAlias = tuple[Entries, Context]


def describe(inputs: Sequence[Any], by_value: Container[int]) -> Entries:
    """A `TensorEntry` for each tensor; for anything else its type and, at positions `by_value`, its value."""
    return tuple(
        [
            (
                x.shape,
                x.stride(),
                at & 15 if (at := x.data_ptr()) else 16,  # aligned, but a tensor with no memory needs checks
                x.dtype,
                x.device,
                x.is_neg(),
                type(x),
                x.requires_grad,
            )
            if isinstance(x, torch.Tensor)
            else (type(x), x if position in by_value else None)
            for position, x in enumerate(inputs)
        ]
    )


def element_reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """From a tensor's first element to the end of its last."""
    return sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]) + 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory that kernels read or write."""

    role: str  # input, output, temporary, seeds, or keys: PyTorch sorts those once they are written
    position: int  # among the inputs or the outputs
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    misalignment: Size = 0  # of its address, in bytes


def bind_signature(facts: Facts, signature: Signature) -> None:
    entries, context = signature
    facts.statement(
        f"({''.join(f'entry{position}, ' for position in range(len(entries)))}), context = signature"
    )
    facts.guard_object("context", context)


def bind_scalar(facts: Facts, position: int, entry: tuple[Any, ...], is_size: bool) -> Size | None:
    facts.statement(f"_, number{position} = entry{position}")
    return facts.define(f"+number{position}", int(entry[1])) if is_size else None


def bind_tensor(facts: Facts, position: int, entry: TensorEntry, declared: Value) -> Buffer:
    """The buffer of an input. Its strides are all symbols until `canonical_strides`."""
    size_names = [f"size{position}_{dim}" for dim in range(declared.ndim)]
    stride_names = [f"stride{position}_{dim}" for dim in range(declared.ndim)]
    facts.statement(
        f"[{', '.join(size_names)}], [{', '.join(stride_names)}], address{position}, "
        f"dtype{position}, device{position}, negated{position}, _, _ = entry{position}"
    )
    for field in ("dtype", "device", "negated"):
        facts.guard_object(f"{field}{position}", getattr(entry, field))
    shape = tuple(map(facts.symbol, size_names, entry.shape))
    for dim, (size, expected) in enumerate(zip(shape, declared.shape, strict=True)):
        if isinstance(expected, int) and not facts.unify(size, expected):
            raise InputError(
                f"input {position}: expected size {expected} in dim {dim}, got shape {list(entry.shape)}"
            )
    strides = tuple(map(facts.symbol, stride_names, entry.strides))
    address = facts.symbol(f"address{position}", entry.misalignment)
    return Buffer("input", position, entry.dtype, tuple(map(facts.specialise, shape)), strides, address)


def canonical_strides(facts: Facts, shape: Shape, strides: Shape) -> tuple[Shape, list[int]]:
    """Strides as products of sizes wherever dims are dense, which is what lets axes merge; and the dims
    that move through memory, outermost first."""
    result: list[Size] = [0] * len(shape)
    moving = [dim for dim, size in enumerate(shape) if size != 1 and 0 not in shape]
    moving.sort(key=lambda dim: (facts.example(strides[dim]), -dim))
    order: list[int] = []
    dense: Size = 1
    for dim in moving:
        if facts.equal(strides[dim], dense):
            result[dim] = dense
        elif facts.equal(strides[dim], 0):
            continue
        else:
            result[dim] = strides[dim]
            if order:  # the sort above looked at example values, so its outcome needs a guard
                facts.less(result[order[0]], strides[dim])
                facts.equal(result[order[0]], strides[dim])
        dense = result[dim] * shape[dim]
        order.insert(0, dim)
    return tuple(result), order
