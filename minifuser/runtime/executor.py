"""Runs a fusion, for the graph API and for every front end. A call looks for, in turn:

1. a launch plan for its exact signature, first of all the last call's;
2. a seed: a program that an earlier process compiled for these sizes;
3. a program whose guards it passes, and a runtime of that program with the schedules that the heuristic
   picks for it (kernels that merely fit would make results depend on which shape came first);
4. kernels to compile, through the disk cache.
"""

import struct
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import is_grad_enabled

from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.compiler.pipeline import Heuristic, Program, build_program
from minifuser.compiler.program import CompiledProgram
from minifuser.devices import cuda
from minifuser.devices.base import Device
from minifuser.devices.emulator import Emulator, require_emulation
from minifuser.diagnostics import reasons, reproduce
from minifuser.diagnostics.dump import dump_stages
from minifuser.diagnostics.explanation import Explanation, explain_program
from minifuser.errors import InputError
from minifuser.ir.fusion import Fusion
from minifuser.ir.verifier import verify
from minifuser.options import Options
from minifuser.runtime.inputs import InputRules
from minifuser.runtime.launch import LoadedProgram, Plan
from minifuser.runtime.shortcut import Shortcut, compile_shortcut, refuse
from minifuser.runtime.tuning import Tuner
from minifuser.scheduler.device import H100, DeviceModel
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.facts import Bindings
from minifuser.specialize.signature import Signature, describe

MAX_PROGRAMS = 128
MAX_RUNTIMES = 512

_opening = threading.Lock()


@cache
def _open(device: torch.device) -> Device:
    return cuda.CudaDevice(device.index) if device.type == "cuda" else Emulator()


def open_device(device: torch.device) -> Device:
    with _opening:
        return _open(device)


@dataclass(frozen=True, eq=False)
class Runtime:
    """A program with one schedule, and so one kernel, for each segment."""

    program: Program
    schedules: tuple[Schedule, ...]
    loaded: LoadedProgram


class Seed(NamedTuple):
    """The program for one call, as plain data."""

    program: CompiledProgram
    bindings: Bindings
    device: torch.device


class _Planted(NamedTuple):
    bind: Callable[[Signature], Bindings | None]
    extents: list[Any]
    loaded: LoadedProgram


class Call(NamedTuple):
    plan: Plan
    shortcut: Shortcut
    tracked: list[int]  # the inputs that require grad
    runtime: Runtime | None


class Executor:
    """It is safe to share between threads."""

    def __init__(
        self,
        fusion: Fusion,
        options: Options,
        heuristic: Heuristic = pick_schedule,
        device_model: DeviceModel | None = None,
    ) -> None:
        verify(fusion)
        self.fusion, self.options, self.heuristic = fusion.snapshot(), options, heuristic
        self.rules = InputRules.of(self.fusion)
        self.calls: dict[Hashable, Call] = {}
        self.programs: dict[Program, Signature] = {}  # each with the call that it was built for
        self.runtimes: dict[tuple[Program, tuple[Schedule, ...]], Runtime] = {}
        self.seeds: dict[Signature, Seed] = {}  # of the calls that were compiled ahead
        self._planted: dict[tuple[str, Bindings, torch.device], _Planted] = {}
        self.recent = Call(lambda *_: [], refuse, [], None)
        self._tuner = Tuner(heuristic) if options.autotune else None
        self._heuristic, self._device_model = self._tuner or heuristic, device_model
        self._shortcut_for = compile_shortcut(self.rules)
        self._compiling = threading.RLock()

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        _, shortcut, tracked, _ = self.recent
        try:
            if not (tracked and is_grad_enabled()) and (outputs := shortcut(inputs)) is not None:
                return outputs
            plan, _, tracked, _ = self.call_for(inputs)
            if tracked and is_grad_enabled():
                _object_to_grad_mode(tracked, self.rules.written)
            return plan(inputs)
        except struct.error:  # an int that does not fit
            self.rules.check(inputs)
            raise

    def call_for(self, inputs: Sequence[Any]) -> Call:
        call = self.recent = self._find_call(inputs) or self._prepare(inputs)
        return call

    def signature(self, inputs: Sequence[Any]) -> Signature:
        return self.rules.signature(inputs)

    def find_program(self, signature: Signature) -> tuple[Program, Bindings] | None:
        for program in list(self.programs):
            if (bindings := program.bind(signature)) is not None:
                return program, bindings
        return None

    def program_for(self, signature: Signature) -> tuple[Program, Bindings]:
        with self._compiling:
            if found := self.find_program(signature):
                return found
            reasons.log_planning(signature, self.programs.values())
            model = self._model(signature)
            try:
                program = build_program(self.fusion, signature, model, self._heuristic, self.options)
                bindings = program.bind(signature)
                assert bindings is not None, "a program must pass its own guards"
            except Exception as error:
                self._blame(error, signature)
            remember(self.programs, program, signature, MAX_PROGRAMS)
            return program, bindings

    def runtime_for(self, signature: Signature) -> tuple[Runtime, Bindings]:
        device = signature[1].device
        if device.type == "cpu":
            require_emulation()
        elif device.type != "cuda":
            raise InputError(f"inputs: expected CUDA tensors, got tensors on {device}")
        with self._compiling:
            program, bindings = self.program_for(signature)
            try:
                schedules = program.schedules(bindings)
                runtime = self.runtimes.get((program, schedules))
                return runtime or self._compile(signature, program, bindings, schedules), bindings
            except Exception as error:
                self._blame(error, signature)

    def loaded_for(self, signature: Signature) -> tuple[LoadedProgram, Bindings, Runtime | None]:
        """A seed has no runtime. It serves the extents that its schedules were picked for, and no others."""
        for bind, extents, loaded in list(self._planted.values()):
            if (bindings := bind(signature)) is not None and _extents(loaded, bindings) == extents:
                return loaded, bindings, None
        runtime, bindings = self.runtime_for(signature)
        return runtime.loaded, bindings, runtime

    def plant(self, seed: Seed) -> None:
        program, bindings, device = seed
        with self._compiling:
            loaded = LoadedProgram(program, open_device(device))
            planted = _Planted(program.guards.compile(), _extents(loaded, bindings), loaded)
            remember(self._planted, (program.guards.source, bindings, device), planted, MAX_PROGRAMS)

    def explain(self, signature: Signature) -> Explanation:
        with self._compiling:
            program, bindings = self.program_for(signature)
            try:
                return explain_program(program, bindings)
            except Exception as error:
                self._blame(error, signature)

    def _find_call(self, inputs: Sequence[Any]) -> Call | None:
        if not isinstance(inputs, (list, tuple)):
            return None
        rules = self.rules
        try:
            entries = describe(inputs, rules.by_value)
            return self.calls.get(
                (entries, rules.context(inputs, entries)) if rules.needs_context else entries
            )
        except (RuntimeError, TypeError, AttributeError, IndexError):  # `_prepare` names the cause
            return None

    def _prepare(self, inputs: Sequence[Any]) -> Call:
        signature = entries, context = self.signature(inputs)
        with self._compiling:
            if self._tuner and context.device.type != "meta" and not context.overlapping:
                self._tuner.tune(*self.program_for(signature), inputs, open_device(context.device))
            loaded, bindings, runtime = self.loaded_for(signature)
            try:
                plan = loaded.plan(bindings)
            except Exception as error:
                self._blame(error, signature)
            tracked = [position for position in self.rules.tensors if inputs[position].requires_grad]
            key = signature if self.rules.needs_context else entries
            shortcut = refuse if context.overlapping else self._shortcut_for(inputs, plan)
            return remember(self.calls, key, Call(plan, shortcut, tracked, runtime), MAX_SIGNATURES)

    def _compile(
        self, signature: Signature, program: Program, bindings: Bindings, schedules: tuple[Schedule, ...]
    ) -> Runtime:
        reasons.log_kernels(signature, schedules, (old for of, old in self.runtimes if of is program))
        kernels = program.kernels(bindings, schedules)
        dump_stages(partial(self._script, signature), program, bindings, schedules, kernels)
        loaded = LoadedProgram(program.link(kernels), open_device(signature[1].device))
        return remember(
            self.runtimes, (program, schedules), Runtime(program, schedules, loaded), MAX_RUNTIMES
        )

    def _model(self, signature: Signature) -> DeviceModel:
        device = signature[1].device
        return self._device_model or (cuda.device_model(device.index) if device.type == "cuda" else H100)

    def _script(self, signature: Signature) -> str:
        caveat = "# The call had a heuristic of its own, which is not in this script.\n"
        script = reproduce.script_for(self.fusion, signature, self._model(signature))
        return caveat * (self.heuristic is not pick_schedule) + script

    def _blame(self, error: Exception, signature: Signature) -> NoReturn:
        """Raises `error` again: with a script that reproduces it, if the fault is the compiler's."""
        if reproduce.is_compiler_fault(error):
            raise reproduce.with_script(error, self._script(signature)) from error
        raise error


def compile_ahead(calls: Iterable[tuple[Executor, Signature]]) -> None:
    """Compiles for calls that have not come yet, all at once. A kernel that fails here fails again at its
    call, where the error comes with a script."""
    seeds = []
    for executor, signature in dict.fromkeys(calls):
        program, bindings = executor.program_for(signature)
        with suppress(Exception):
            kernels = program.kernels(bindings, program.schedules(bindings))
            seed = Seed(program.link(kernels), bindings, signature[1].device)
            with executor._compiling:
                seeds.append(remember(executor.seeds, signature, seed, MAX_PROGRAMS))
    with suppress(Exception):
        _load_kernels(seeds)


def plant_all(seeds: Sequence[tuple[Executor, Seed]]) -> None:
    """The executors will not plan the calls that these were made for."""
    _load_kernels([seed for _, seed in seeds])
    for executor, seed in seeds:
        executor.plant(seed)


def _load_kernels(seeds: Sequence[Seed]) -> None:
    for device in {seed.device for seed in seeds}:
        kernels = [x for seed in seeds if seed.device == device for x in seed.program.kernels]
        open_device(device).load_all([(x.source, x.entries) for x in kernels])


def _extents(loaded: LoadedProgram, bindings: Bindings) -> list[Any]:
    """The groups, rows and width of each kernel."""
    return [sizes[:3] for sizes, *_ in loaded.evaluate(*bindings)[1]]


def _object_to_grad_mode(tracked: Sequence[int], written: Sequence[int]) -> None:
    if clash := [position for position in tracked if position in written]:
        raise InputError(
            f"input {clash[0]} requires grad and is written in place: call under torch.no_grad()"
        )
    warnings.warn(
        f"input {tracked[0]} requires grad, but the outputs of runFusionWithInputs are not differentiable. "
        "For gradients, call executor(*inputs). Otherwise call under torch.no_grad(), or detach it.",
        stacklevel=4,
    )
