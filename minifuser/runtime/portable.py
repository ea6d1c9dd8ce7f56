"""A call of an executor as a call of the op `minifuser::fusion`, which is what tracers record.

Dynamo traces `call_op`, and guards the constants that it reads.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from minifuser.errors import InputError
from minifuser.ir import dtypes
from minifuser.ir.fusion import Fusion, encoded
from minifuser.options import Options


class Portable(NamedTuple):
    graph: str
    options: str
    kinds: str  # of each input: "t" for a tensor, or a scalar's `dtypes.kind`
    written: tuple[int, ...]

    @classmethod
    def of(cls, fusion: Fusion, options: Options) -> "Portable":
        kinds = "".join("t" if x.op == "input" else dtypes.kind(x.dtype) for x in fusion.inputs)
        changed = {name: value for name, value in asdict(options).items() if value != getattr(Options, name)}
        return cls(encoded(fusion), json.dumps(changed), kinds, tuple(x.position for x in fusion.updates))


def sorted_by_kind(kinds: str, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The op's tensors, integers and reals."""
    if len(inputs) != len(kinds):
        raise InputError(f"inputs: expected {len(kinds)}, got {len(inputs)}")
    tensors, integers, reals = [], [], []
    for position, given in enumerate(inputs):
        kind = kinds[position]
        if isinstance(given, torch.Tensor) != (kind == "t"):
            expected = "a tensor" if kind == "t" else "a number"
            raise InputError(f"input {position}: expected {expected}, got {type(given).__name__}")
        if kind == "t":
            tensors.append(given)
        elif kind == "f":
            reals.append(torch.sym_float(given))
        else:
            integers.append(int(given) if isinstance(given, bool) else given)
    return tensors, integers, reals


def in_order(kinds: str, tensors: Sequence[Any], integers: Sequence[Any], reals: Sequence[Any]) -> list[Any]:
    """Undoes `sorted_by_kind`."""
    whole = iter(integers)
    pending = {"t": iter(tensors), "f": iter(reals), "i": whole, "b": map(bool, whole)}
    return [next(pending[kind]) for kind in kinds]


def _varies(real: Any) -> bool:
    """Whether the trace is to serve other values of it too. To Dynamo, a symbolic float is a `float`."""
    if not torch.compiler.is_dynamo_compiling():
        return isinstance(real, torch.SymFloat)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(real)


def call_op(portable: Portable, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """The op writes nothing: the new values of written inputs are its last results. Its reals are constants.
    If one varies, all come as 0-d tensors after the others: a product is what keeps a float symbolic."""
    tensors, integers, reals = sorted_by_kind(portable.kinds, inputs)
    if tensors and any(_varies(real) for real in reals):
        one = next((x for x in tensors if not x.is_cpu), tensors[0]).new_ones((), dtype=torch.float64)
        tensors, reals = tensors + [one * real for real in reals], []
    results = torch.ops.minifuser.fusion.default(portable.graph, portable.options, tensors, integers, reals)
    returned = len(results) - len(portable.written)
    for place, position in enumerate(portable.written):
        inputs[position].copy_(results[returned + place])
    return tuple(results[:returned])
