"""The inputs of a call: their signature, and the checks that need no sizes."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch

from minifuser.devices.emulator import is_emulating
from minifuser.errors import InputError
from minifuser.ir import dtypes
from minifuser.ir.fusion import Fusion
from minifuser.ir.value import Value
from minifuser.ir.verifier import size_scalars
from minifuser.specialize.signature import Context, Entries, Signature, describe, element_reach

PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_NUMBERS: dict[str, tuple[Any, str]] = {
    "f": (numbers.Real, "a number"),
    "i": (numbers.Integral, "an int"),
    "b": (bool, "a bool"),
}
_ALL_POSITIONS = range(1 << 30)
_NOTHING: frozenset[int] = frozenset()


class KernelArgumentHolder:
    """What scheduling needs to know about a list of inputs."""

    __slots__ = ("entries", "inputs")

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = inputs
        try:
            self.entries = describe(inputs, _ALL_POSITIONS)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"inputs: expected a list of dense tensors and numbers ({error})") from error

    @staticmethod
    def createKernelArgumentHolder(inputs: Sequence[Any]) -> KernelArgumentHolder:
        return KernelArgumentHolder(inputs)


class InputRules:
    """What a fusion asks of its inputs. `by_value` are the scalars that serve as sizes."""

    def __init__(self, declared: Sequence[Value], by_value: Collection[int], written: Sequence[int]) -> None:
        self.declared, self.by_value, self.written = declared, by_value, written
        self.tensors = [position for position, value in enumerate(declared) if value.op == "input"]
        # Only these depend on more than their inputs' entries.
        self.needs_context = bool(self.written) or not self.tensors
        self._shaped = next((position for position in self.tensors if declared[position].ndim), None)

    @classmethod
    def of(cls, fusion: Fusion) -> InputRules:
        return cls(fusion.inputs, size_scalars(fusion), [update.position for update in fusion.updates])

    @classmethod
    def of_all(cls, parts: Sequence[tuple[InputRules, Sequence[int]]]) -> InputRules:
        """Each part comes with the positions of its inputs among all."""
        declared = {at[n]: value for rules, at in parts for n, value in enumerate(rules.declared)}
        by_value = {at[n] for rules, at in parts for n in rules.by_value}
        written = [at[n] for rules, at in parts for n in rules.written]
        return cls([declared[n] for n in range(len(declared))], by_value, written)

    def signature(self, inputs: Sequence[Any]) -> Signature:
        self.check(inputs)
        entries = describe(inputs, self.by_value)
        return entries, self.context(inputs, entries)

    def check(self, inputs: object) -> None:
        if not isinstance(inputs, list | tuple):
            raise InputError(f"inputs: expected a list, got {type(inputs).__name__}")
        if len(inputs) != len(self.declared):
            raise InputError(f"inputs: expected {len(self.declared)}, got {len(inputs)}")
        for position, (value, given) in enumerate(zip(self.declared, inputs, strict=True)):
            if value.op == "scalar":
                _check_number(position, value.dtype, given)
            else:
                _check_tensor(position, value.ndim, value.dtype, given)
        device = self._device(inputs)
        for position in self.tensors:
            given = inputs[position]
            if given.device != device and (given.ndim or not given.is_cpu or position in self.written):
                raise InputError(
                    f"input {position}: expected a tensor on {device}, like the others; got {given.device}"
                )

    def context(self, inputs: Sequence[Any], entries: Entries) -> Context:
        device = self._device(inputs) if self._shaped is None else entries[self._shaped][4]
        if not self.written or device.type == "meta":
            return Context(device, _NOTHING)
        tensors = [inputs[position] for position in self.tensors]
        starts, spans = [x.data_ptr() for x in tensors], list(map(byte_reach, tensors))
        return Context(device, self.overlapping(starts, spans))

    def overlapping(self, starts: Sequence[int], spans: Sequence[int]) -> frozenset[int]:
        """The written inputs that share memory with another, given the bytes of each tensor input."""
        found = []
        reach, furthest = 0, -1  # where the tensors so far end, and which one does so
        for start, span, position in sorted(zip(starts, spans, self.tensors, strict=True)):
            if span > 0 and start < reach:
                found += [furthest, position]
            if start + span > reach:
                reach, furthest = start + span, position
        return frozenset(found).intersection(self.written) if found else _NOTHING

    def _device(self, inputs: Sequence[Any]) -> torch.device:
        """As in torch, a 0-d CPU tensor goes with any device."""
        if self._shaped is not None:
            return torch.device(inputs[self._shaped].device)
        for position in self.tensors:
            if not inputs[position].is_cpu:
                return torch.device(inputs[position].device)
        if self.tensors or is_emulating() or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())


def _check_number(position: int, dtype: torch.dtype, given: Any) -> None:
    expected, description = _NUMBERS[dtypes.kind(dtype)]
    if not isinstance(given, expected):
        raise InputError(f"input {position}: expected {description}, got {type(given).__name__}")
    if expected is numbers.Integral and not -(2**63) <= operator.index(given) < 2**63:
        raise InputError(f"input {position}: expected an int that fits int64, got {given}")


def _check_tensor(position: int, ndim: int, dtype: torch.dtype, given: Any) -> None:
    if not isinstance(given, torch.Tensor):
        raise InputError(f"input {position}: expected a tensor, got {type(given).__name__}")
    if (
        type(given) not in PLAIN_TENSORS
        and type(given).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        raise InputError(
            f"input {position}: expected a plain tensor, got the subclass {type(given).__name__}"
        )
    if given.layout != torch.strided or given.is_nested:
        raise InputError(f"input {position}: expected a dense tensor, got a sparse or nested one")
    if given.ndim != ndim:
        raise InputError(f"input {position}: expected rank {ndim}, got shape {list(given.shape)}")
    if given.dtype != dtype:
        raise InputError(f"input {position}: expected {dtype}, got {given.dtype}")
    try:
        has_memory = given.data_ptr() or not given.numel() or given.is_meta
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise InputError(
            f"input {position}: expected a tensor with memory of its own, got one without (as under vmap)"
        )


def byte_reach(tensor: torch.Tensor) -> int:
    return element_reach(tensor.shape, tensor.stride()) * tensor.itemsize
