"""Runs the calls that a definition was cut into."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.devices.emulator import is_emulating
from minifuser.errors import InputError
from minifuser.ir.value import Value
from minifuser.nvfuser.cutting import ANCHOR, Compile, Fused, cut
from minifuser.nvfuser.leaves import marked
from minifuser.nvfuser.record import Fusion, Val
from minifuser.runtime.inputs import InputRules


def _are_same(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def _returned(output: Val, updates: dict[Val, Val]) -> Value:
    """A written input and its new value are both that input's tensor. Any other output has the old values,
    even that of an op that changes nothing."""
    for x, new in updates.items():
        if output is x or (output is new and new.value.dtype == x.value.dtype):
            return x.value
    return marked(output.value) if any(output.value is x.value for x in updates) else output.value


def flattened(inputs: Sequence[Any]) -> Sequence[Any]:
    """A list or a tuple among the inputs stands for its items."""
    if not isinstance(inputs, list | tuple):
        raise InputError(f"inputs: expected a list, got {type(inputs).__name__}")
    return [item for given in inputs for item in (given if isinstance(given, list | tuple) else (given,))]


def device_for(inputs: Sequence[Any]) -> torch.device:
    """As in torch, a 0-d CPU tensor goes with any device."""
    for given in inputs:
        if isinstance(given, torch.Tensor) and (given.ndim or not given.is_cpu):
            return given.device
    return torch.device("cuda" if torch.cuda.is_available() and not is_emulating() else "cpu")


class Program:
    """`run` takes a flat list of inputs. For a definition that is one fusion, it is that fusion's own."""

    def __init__(self, fusion: Fusion, compile: Compile) -> None:
        inputs = [x.value for x in fusion.inputs()]
        updates = {x.value: new.value for x, new in fusion.updates.items()}
        outputs = [_returned(x, fusion.updates) for x in fusion.outputs()]
        calls = cut(inputs, outputs, updates, compile)
        self._rules = InputRules(inputs, (), [n for n, x in enumerate(inputs) if x in updates])
        # Fusions check their own inputs, but torch's ops and views would take any.
        fused = {x for call in calls if isinstance(call, Fused) for x in call.arguments}
        self._unchecked = [n for n in self._rules.tensors if inputs[n] not in fused]
        self._checked: dict[tuple[Any, ...], None] = {}

        values = [*inputs, ANCHOR, *(x for call in calls for x in call.results)]
        slots = {value: slot for slot, value in enumerate(values)}
        last_use = {x: call for call in calls for x in (*call.results, *call.arguments)}
        self._is_anchored, self._blank = ANCHOR in last_use, [None] * (len(values) - len(inputs))
        self._outputs = [slots[x] for x in outputs]
        self._steps = []
        for call in calls:
            done = {slots[x] for x in (*call.results, *call.arguments) if last_use[x] is call}
            arguments, results = ([slots[x] for x in each] for each in (call.arguments, call.results))
            self._steps.append((call.function, arguments, results, done.difference(self._outputs)))
        self.run: Callable[[Any], Any] = self._run_steps
        if len(calls) == 1 and isinstance(only := calls[0], Fused):
            is_direct = _are_same(only.arguments, inputs) and _are_same(only.results, outputs)
            self.run = only.function if is_direct else self.run

    def _run_steps(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        try:
            key = (len(inputs), *[(inputs[n].dtype, inputs[n].shape) for n in self._unchecked])
            if key not in self._checked or isinstance(inputs, torch.Tensor):
                self._check(inputs)
                remember(self._checked, key, None, MAX_SIGNATURES)
            slots: list[Any] = [*inputs, *self._blank]
            if self._is_anchored:
                slots[len(inputs)] = torch.empty((), dtype=ANCHOR.dtype, device=device_for(inputs))
            for function, arguments, results, done in self._steps:
                found = function([slots[n] for n in arguments])
                for position, slot in enumerate(results):
                    slots[slot] = found[position]
                del found
                for slot in done:
                    slots[slot] = None
        except (RuntimeError, TypeError, AttributeError, IndexError):
            self._check(inputs)  # it names a bad input by its place in the call, not in some step
            raise
        outputs = [slots[n] for n in self._outputs]
        return [x.detach() if x.requires_grad else x for x in outputs]  # one may be an input

    def _check(self, inputs: Sequence[Any]) -> None:
        self._rules.check(inputs)
        for position in self._rules.tensors:
            declared, actual = self._rules.declared[position].shape, inputs[position].shape
            for dim, size in enumerate(declared):
                if isinstance(size, int) and size != actual[dim]:
                    raise InputError(
                        f"input {position}: expected size {size} in dim {dim}, got {list(actual)}"
                    )
