"""`FusionExecutorCache`. A call looks for, in turn:

1. a launch plan for its exact signature, first of all the last call's;
2. a program whose guards it passes, and a runtime of that program with the schedules that the heuristic
   picks for it (kernels that merely fit would make results depend on which shape came first);
3. kernels to compile, through the disk cache.
"""

import struct
import threading
import warnings
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import is_grad_enabled

from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.compiler.pipeline import Heuristic, Program, build_program
from minifuser.devices import cuda
from minifuser.devices.base import Backend
from minifuser.devices.emulator import Emulator, require_emulation
from minifuser.diagnostics import reasons, reproduce
from minifuser.diagnostics.dump import dump_stages
from minifuser.diagnostics.explanation import Explanation, explain_program
from minifuser.errors import FusionError, GraphError, InputError
from minifuser.ir.fusion import Fusion
from minifuser.ir.verifier import verify
from minifuser.runtime.inputs import InputRules
from minifuser.runtime.kernel_runtime import FusionKernelRuntime
from minifuser.runtime.launch import Plan, Planner
from minifuser.runtime.shortcut import Shortcut, compile_shortcut, refuse
from minifuser.scheduler.device import H100, DeviceModel
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.facts import Bindings
from minifuser.specialize.signature import Signature, describe

MAX_PROGRAMS = 128
MAX_RUNTIMES = 512

_creating_backend = threading.Lock()


@cache
def _backend(device: torch.device) -> Backend:
    return cuda.CudaBackend(device.index) if device.type == "cuda" else Emulator()


def backend_for(device: torch.device) -> Backend:
    with _creating_backend:
        return _backend(device)


class _Call(NamedTuple):
    plan: Plan
    shortcut: Shortcut
    tracked: list[int]  # the inputs that require grad
    runtime: FusionKernelRuntime | None


class FusionExecutorCache:
    """Runs a fusion, compiling kernels as they are needed. It is safe to share between threads.

    `heuristic` and `device_model` replace the scheduler's choices, for tests and tuning.
    """

    def __init__(
        self, fusion: Fusion, *, heuristic: Heuristic = pick_schedule, device_model: DeviceModel | None = None
    ) -> None:
        if not isinstance(fusion, Fusion):
            raise GraphError(f"fusion: expected a Fusion, got {type(fusion).__name__}")
        verify(fusion)
        self._fusion = fusion.snapshot()
        self._heuristic = heuristic
        self._device_model = device_model
        self._rules = InputRules(self._fusion)
        self._plans: dict[Hashable, _Call] = {}
        self._programs: dict[Program, Signature] = {}  # each with the call that it was built for
        self._runtimes: dict[tuple[Program, tuple[Schedule, ...]], FusionKernelRuntime] = {}
        self._recent = _Call(lambda *_: [], refuse, [], None)
        self._shortcut_for = compile_shortcut(self._rules)
        self._compiling = threading.Lock()

    def runFusionWithInputs(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        _, shortcut, tracked, _ = self._recent
        try:
            if not (tracked and is_grad_enabled()) and (outputs := shortcut(inputs)) is not None:
                return outputs
            plan, _, tracked, _ = self._call_for(inputs)
            if tracked and is_grad_enabled():
                _object_to_grad_mode(tracked, self._rules.written)
            return plan(inputs)
        except struct.error:  # an int that does not fit
            self._rules.check(inputs)
            raise

    def getMostRecentKernelRuntime(self) -> FusionKernelRuntime:
        if self._recent.runtime is None:
            raise FusionError("this executor has not run yet")
        return self._recent.runtime

    def getMostRecentCode(self) -> str:
        """The CUDA source of the latest call's kernels."""
        return self.getMostRecentKernelRuntime()._code

    def isCompiled(self, inputs: Sequence[Any]) -> bool:
        """Whether this executor already has the kernels for `inputs`."""
        found = self._find_program(self._signature(inputs))
        return found is not None and (found[0], found[0].schedules(found[1])) in self._runtimes

    def countRuntimes(self) -> int:
        return len(self._runtimes)

    def explain(self, inputs: Sequence[Any]) -> Explanation:
        """The kernels for `inputs`, without running them. CPU and meta tensors are scheduled for an H100."""
        signature = self._signature(inputs)
        with self._compiling:
            program, bindings = self._program_for(signature)
            try:
                return explain_program(program, bindings)
            except Exception as error:
                self._blame(error, signature)

    def _signature(self, inputs: Sequence[Any]) -> Signature:
        self._rules.check(inputs)
        entries = describe(inputs, self._rules.by_value)
        return entries, self._rules.context(inputs, entries)

    def _call_for(self, inputs: Sequence[Any]) -> _Call:
        call = self._recent = self._find_call(inputs) or self._prepare(inputs)
        return call

    def _find_call(self, inputs: Sequence[Any]) -> _Call | None:
        if not isinstance(inputs, (list, tuple)):
            return None
        rules = self._rules
        try:
            entries = describe(inputs, rules.by_value)
            return self._plans.get(
                (entries, rules.context(inputs, entries)) if rules.needs_context else entries
            )
        except (RuntimeError, TypeError, AttributeError, IndexError):  # `_prepare` names the cause
            return None

    def _prepare(self, inputs: Sequence[Any]) -> _Call:
        signature = entries, context = self._signature(inputs)
        if context.device.type == "cpu":
            require_emulation()
        elif context.device.type != "cuda":
            raise InputError(f"inputs: expected CUDA tensors, got tensors on {context.device}")
        with self._compiling:
            program, bindings = self._program_for(signature)
            try:
                schedules = program.schedules(bindings)
                runtime = self._runtimes.get((program, schedules))
                if runtime is None:
                    runtime = self._compile(signature, program, bindings, schedules)
                plan = runtime._planner.plan(bindings)
            except Exception as error:
                self._blame(error, signature)
            tracked = [position for position in self._rules.tensors if inputs[position].requires_grad]
            key = signature if self._rules.needs_context else entries
            shortcut = refuse if context.overlapping else self._shortcut_for(inputs, plan)
            return remember(self._plans, key, _Call(plan, shortcut, tracked, runtime), MAX_SIGNATURES)

    def _compile(
        self, signature: Signature, program: Program, bindings: Bindings, schedules: tuple[Schedule, ...]
    ) -> FusionKernelRuntime:
        reasons.log_kernels(signature, schedules, (old for of, old in self._runtimes if of is program))
        kernels = program.kernels(bindings, schedules)
        dump_stages(partial(self._script, signature), program, bindings, schedules, kernels)
        planner = Planner(program, schedules, kernels, backend_for(signature[1].device))
        runtime = FusionKernelRuntime(program, schedules, kernels, planner, self._rules)
        return remember(self._runtimes, (program, schedules), runtime, MAX_RUNTIMES)

    def _find_program(self, signature: Signature) -> tuple[Program, Bindings] | None:
        for program in list(self._programs):
            if (bindings := program.bind(signature)) is not None:
                return program, bindings
        return None

    def _program_for(self, signature: Signature) -> tuple[Program, Bindings]:
        if found := self._find_program(signature):
            return found
        reasons.log_planning(signature, self._programs.values())
        model = self._model(signature)
        try:
            program = build_program(self._fusion, signature, model, self._heuristic)
            bindings = program.bind(signature)
            assert bindings is not None, "a program must pass its own guards"
        except Exception as error:
            self._blame(error, signature)
        remember(self._programs, program, signature, MAX_PROGRAMS)
        return program, bindings

    def _model(self, signature: Signature) -> DeviceModel:
        device = signature[1].device
        return self._device_model or (cuda.device_model(device.index) if device.type == "cuda" else H100)

    def _script(self, signature: Signature) -> str:
        caveat = "# The call had a heuristic of its own, which is not in this script.\n"
        script = reproduce.script_for(self._fusion, signature, self._model(signature))
        return caveat * (self._heuristic is not pick_schedule) + script

    def _blame(self, error: Exception, signature: Signature) -> NoReturn:
        """Raises `error` again: with a script that reproduces it, if the fault is the compiler's."""
        if reproduce.is_compiler_fault(error):
            raise reproduce.with_script(error, self._script(signature)) from error
        raise error


def _object_to_grad_mode(tracked: Sequence[int], written: Sequence[int]) -> None:
    if clash := [position for position in tracked if position in written]:
        raise InputError(
            f"input {clash[0]} requires grad and is written in place: call under torch.no_grad()"
        )
    warnings.warn(
        f"input {tracked[0]} requires grad, but the outputs of a fusion are not differentiable. "
        "Call under torch.no_grad(), or detach it.",
        stacklevel=3,
    )
