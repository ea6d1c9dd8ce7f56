"""Runs many calls that do not depend on each other, with one check of their inputs and few launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from minifuser.bounded import remember
from minifuser.compiler.joining import Part, join
from minifuser.runtime.executor import Executor, open_device
from minifuser.runtime.inputs import InputRules
from minifuser.runtime.launch import LoadedProgram, Plan
from minifuser.runtime.shortcut import Shortcut, compile_shortcut, refuse
from minifuser.specialize.signature import Signature

MAX_PLANS = 16  # sizes are fixed, so only alignments differ


class Member(NamedTuple):
    executor: Executor
    positions: list[int]  # of its inputs among the batch's


class Batch:
    """No member may write to an input of another. The outputs are those of each member in turn."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._rules = InputRules.of_all([(each.executor.rules, each.positions) for each in members])
        self._shortcut_for = compile_shortcut(self._rules)
        self._plans: dict[Signature, Plan] = {}
        self._recent: Shortcut = refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._members,)

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        if (outputs := self._recent(inputs)) is not None:
            return outputs
        signature = _, context = self._rules.signature(inputs)
        if context.overlapping:
            return [x for executor, at in self._members for x in executor.run([inputs[n] for n in at])]
        plan = self._plans.get(signature) or remember(
            self._plans, signature, self._plan(signature), MAX_PLANS
        )
        self._recent = self._shortcut_for(inputs, plan)
        return plan(inputs)

    def _plan(self, signature: Signature) -> Plan:
        entries, context = signature
        parts = []
        for executor, positions in self._members:
            loaded, bindings, _ = executor.loaded_for((tuple(entries[n] for n in positions), context))
            parts.append(Part(loaded.program, loaded.evaluate(*bindings), positions))
        return LoadedProgram(join(parts), open_device(context.device)).plan(())
