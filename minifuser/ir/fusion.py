"""`Fusion`, and the declaration of its inputs."""

from __future__ import annotations

import contextvars
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, encoding, primitives
from minifuser.ir.graph import topological
from minifuser.ir.printer import to_python
from minifuser.ir.sizes import Symbol
from minifuser.ir.value import Value, as_value, number

MAX_RANK = 32
MAX_FUSION_INPUTS = 1 << 13
MAX_FUSION_VALUES = 1 << 18  # primitives, constants included; an op of a user's is a few of them

_active: contextvars.ContextVar[Fusion | None] = contextvars.ContextVar("fusion", default=None)


@dataclass(frozen=True, eq=False)
class Output:
    value: Value
    dim_order: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Update:
    value: Value
    position: int  # of the input that it is written to


class Fusion:
    """A graph from inputs to outputs. Every op reads the inputs as they were when the call began."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.outputs: list[Output] = []
        self.updates: list[Update] = []
        self._positions: dict[Value, int] = {}
        self._written: set[int] = set()

    def addInput(self, value: Value) -> None:
        if not isinstance(value, Value) or value.op not in ("input", "scalar"):
            raise GraphError(
                f"addInput: expected the result of makeSymbolicTensor, makeConcreteTensor or makeScalar, "
                f"got {value!r}"
            )
        if value.attrs["fusion"] is not self:
            raise GraphError(f"addInput: {value!r} was made under the FusionGuard of another fusion")
        if self._position(value) is not None:
            raise GraphError(f"addInput: {value!r} is already input {self._position(value)}")
        if len(self.inputs) >= MAX_FUSION_INPUTS:
            raise GraphError(
                f"addInput: a fusion has at most {MAX_FUSION_INPUTS} inputs: split it into several"
            )
        self._positions[value] = len(self.inputs)
        self.inputs.append(value)

    def addOutput(self, value: Value, dim_order: Sequence[int] | None = None) -> None:
        """Return `value` as a new dense tensor. `dim_order` lists its dims from outermost in memory to
        innermost, as `Tensor.dim_order` does; by default it follows the inputs."""
        value = as_value(value, "addOutput")
        if dim_order is not None and sorted(dim_order) != list(range(value.ndim)):
            raise GraphError(f"dim_order: expected each of {value.ndim} dims once, got {list(dim_order)}")
        self.outputs.append(Output(value, None if dim_order is None else tuple(dim_order)))

    def aliasOutputToInput(self, value: Value, input: Value) -> None:
        """Write `value` into the tensor passed for `input`, cast and broadcast as by `copy_`."""
        position = self._position(input)
        if position is None or input.op != "input":
            raise GraphError(f"aliasOutputToInput: expected a tensor input of this fusion, got {input!r}")
        if position in self._written:
            raise GraphError(f"aliasOutputToInput: input {position} is already written")
        value = as_value(value, "aliasOutputToInput").to(input.dtype)
        if value.op != "expand" or value.shape != input.shape:
            value = primitives.expand(value, input.shape)
        self.updates.append(Update(value, position))
        self._written.add(position)

    def values(self) -> list[Value]:
        """The inputs, then all that the results need, operands first."""
        results = [output.value for output in self.outputs] + [update.value for update in self.updates]
        return topological(self.inputs + results)

    def snapshot(self) -> Fusion:
        """A copy that later additions to this fusion do not reach."""
        return assembled(self._graph())

    __copy__ = snapshot

    def __deepcopy__(self, memo: dict[int, Any]) -> Fusion:
        """Values that are copied with it belong to the copy."""
        twin = memo[id(self)] = Fusion()
        copy.deepcopy(self.values(), memo)  # operands first, so that nothing recurses deeply
        twin._fill(copy.deepcopy(self._graph(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The objects, so that values which are pickled beside it stay its own; and operands first."""
        return {"_in_order": self.values(), **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "_in_order"})
        self._fill(self._graph())

    def _graph(self) -> encoding.Graph:
        outputs = [(output.value, output.dim_order) for output in self.outputs]
        return encoding.Graph(self.inputs[:], outputs, [(x.value, x.position) for x in self.updates])

    def _fill(self, graph: encoding.Graph) -> None:
        self.inputs = graph.inputs
        self.outputs = [Output(*output) for output in graph.outputs]
        self.updates = [Update(*update) for update in graph.updates]
        self._positions = {value: position for position, value in enumerate(self.inputs)}
        self._written = {update.position for update in self.updates}

    def _position(self, value: object) -> int | None:
        return self._positions.get(value) if isinstance(value, Value) else None

    def __str__(self) -> str:
        """Python that rebuilds this graph as `fusion`."""
        return to_python(self.values(), *self._graph())


def encoded(fusion: Fusion) -> str:
    return encoding.encode(fusion._graph())


def decoded(text: str) -> Fusion:
    fusion = Fusion()
    fusion._fill(encoding.decode(text, fusion))
    return fusion


def assembled(graph: encoding.Graph) -> Fusion:
    """A fusion over values that exist already, and may be another's too."""
    fusion = Fusion()
    fusion._fill(graph)
    return fusion


class FusionGuard:
    """Inputs that are made inside `with FusionGuard(fusion):` belong to `fusion`."""

    def __init__(self, fusion: Fusion) -> None:
        if not isinstance(fusion, Fusion):
            raise GraphError(f"FusionGuard: expected a Fusion, got {type(fusion).__name__}")
        self._fusion = fusion
        self._tokens: list[contextvars.Token[Fusion | None]] = []

    def __enter__(self) -> Fusion:
        self._tokens.append(_active.set(self._fusion))
        return self._fusion

    def __exit__(self, *_: object) -> None:
        _active.reset(self._tokens.pop())


def _active_fusion() -> Fusion:
    fusion = _active.get()
    if fusion is None:
        raise GraphError("no fusion is active: make inputs inside `with mf.FusionGuard(fusion):`")
    return fusion


def makeConcreteTensor(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Value:
    """A tensor with any strides. In `shape`, -1 is any size and 1 is a broadcast axis."""
    if not isinstance(shape, Sequence) or any(type(size) is not int or size < -1 for size in shape):
        raise GraphError(f"shape: expected a list of ints of at least -1, got {shape!r}")
    if len(shape) > MAX_RANK:
        raise GraphError(f"shape: expected at most {MAX_RANK} dims, got {len(shape)}")
    symbolic = tuple(Symbol(f"size{dim}").expr if size == -1 else size for dim, size in enumerate(shape))
    return Value("input", (), symbolic, dtypes.check_dtype(dtype), {"fusion": _active_fusion()})


def makeSymbolicTensor(ndims: int, dtype: torch.dtype = torch.float32) -> Value:
    """A tensor of rank `ndims`, with any sizes and strides."""
    if type(ndims) is not int or not 0 <= ndims <= MAX_RANK:
        raise GraphError(f"ndims: expected an int from 0 to {MAX_RANK}, got {ndims!r}")
    return makeConcreteTensor([-1] * ndims, dtype)


def makeScalar(dtype: torch.dtype = torch.float64) -> Value:
    """A Python number that is passed at each call. An integer one can also serve as a size."""
    return number("scalar", dtypes.check_dtype(dtype), fusion=_active_fusion(), size=Symbol("scalar").expr)
