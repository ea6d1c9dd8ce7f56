"""The sizes and layouts of a call's tensors, which under a tracer may be torch's symbolic integers."""

from collections.abc import Sequence
from typing import Any

import torch

from minifuser.ir import sizes
from minifuser.ir.sizes import Atom, Size
from minifuser.ir.value import Value


def is_one(size: int | torch.SymInt) -> bool:
    """As in torch, a size that depends on data is taken not to broadcast."""
    if isinstance(size, int):
        return size == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 1)


_FUNCTIONS = sizes.FUNCTIONS | {"broadcast": lambda *given: next((n for n in given if not is_one(n)), 1)}


class Extents:
    """Gives the value of a fusion's size in one call. Each comparison of symbolic integers is a guard."""

    def __init__(self, declared: Sequence[Value], inputs: Sequence[Any]) -> None:
        self._known: dict[Atom, Any] = {}
        for value, given in zip(declared, inputs, strict=True):
            is_tensor = value.op == "input"
            pairs = (
                zip(value.shape, given.shape, strict=True) if is_tensor else [(value.attrs["size"], given)]
            )
            self._known |= {atom: actual for size, actual in pairs for atom in sizes.atoms(size)}

    def __call__(self, size: Size) -> Any:
        return sizes.evaluate(size, self._known, _FUNCTIONS)


def example(number: Any) -> Any:
    """The value that it had in the traced call; None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def dim_order(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[int, ...]:
    """Outermost in memory first; or as they come, for a tensor that is expanded."""
    shape, strides = list(map(example, shape)), list(map(example, strides))
    if None in shape or not all(strides):
        return tuple(range(len(shape)))
    return tuple(sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] <= 1)))
