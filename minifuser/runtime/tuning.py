"""`Options.autotune`: times the schedules near a heuristic's pick, and keeps the winners on disk."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.codegen.kernel import Kernel
from minifuser.compiler import invariance
from minifuser.compiler.pipeline import Heuristic, Program, generate
from minifuser.devices import disk_cache
from minifuser.devices.base import Device
from minifuser.devices.capture import CaptureFailed
from minifuser.errors import CompileError
from minifuser.runtime.launch import LoadedProgram, Plan
from minifuser.runtime.stopwatch import can_time, time_plans
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.neighbours import other_blocks, other_kinds
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.facts import Bindings

MAX_CANDIDATES = 24  # in a round
ROUNDS = 2  # the second looks around the winner of the first
MAX_SEGMENTS = 8  # of a program: the largest, since the whole program is timed for each
LEAST_GAIN = 0.02  # less is noise

_Round: TypeAlias = Callable[[list[Schedule]], Schedule | None]


class Tuner:
    """A heuristic that gives the winners of `tune`, and otherwise asks the usual one."""

    def __init__(self, usual: Heuristic) -> None:
        self._usual = usual
        self._winners: dict[Problem, Schedule] = {}

    def __call__(self, problem: Problem, device: DeviceModel) -> Schedule:
        return self._winners.get(problem) or self._usual(problem, device)

    def tune(self, program: Program, bindings: Bindings, inputs: Sequence[Any], device: Device) -> None:
        if not can_time(device) or _writes_and_indexes(program):
            return
        moved = [program.graph.facts.example(x.bytes_read + x.bytes_written) for x in program.segments]
        problems = program.problems(bindings)
        for segment in sorted(range(len(moved)), key=moved.__getitem__, reverse=True)[:MAX_SEGMENTS]:
            problem = problems[segment]
            is_fixed = program.options.batch_invariant and invariance.has_order(problem)
            if problem not in self._winners and not is_fixed:
                with suppress(torch.OutOfMemoryError, CaptureFailed):  # the latter, if a capture runs out
                    winner = _Search(program, bindings, segment, inputs, device).winner()
                    remember(self._winners, problem, winner, MAX_SIGNATURES)


def _writes_and_indexes(program: Program) -> bool:
    """Running it again and again might take an index out of range."""
    writes = any(result.attrs["buffer"].role == "input" for result in program.graph.results)
    return writes and any(segment.body.having("checked") for segment in program.segments)


@dataclass
class _Search:
    program: Program
    bindings: Bindings
    segment: int
    inputs: Sequence[Any]
    device: Device

    def __post_init__(self) -> None:
        self.problem = self.program.problems(self.bindings)[self.segment]
        self.kernels = self.program.kernels(self.bindings, self.program.schedules(self.bindings))
        self.usual = self.kernels[self.segment]

    def winner(self) -> Schedule:
        """What is stored is the name of each round's winner. Sizes within a factor of two share it."""
        _, rows, width = self.problem
        sizes = f"{rows.bit_length()} {width.bit_length()} {self._candidates([self.usual.schedule])}"
        key = "tuning", repr(self.device.model), self.usual.source, sizes
        names = iter(json.loads(disk_cache.cached(key, self._measure, counted=False)))

        def stored(candidates: list[Schedule]) -> Schedule | None:
            name = next(names, None)
            return next((s for s in candidates[1:] if str(s) == name), None)

        return self._climb(stored)[-1]

    def _climb(self, play: _Round) -> list[Schedule]:
        """`play` gets the best so far and its rivals, and gives the rival that beats it."""
        path = [self.usual.schedule]
        while len(path) <= ROUNDS and (better := play([path[-1], *self._candidates(path)])):
            path.append(better)
        return path

    def _candidates(self, path: list[Schedule]) -> list[Schedule]:
        given = path[-1], self.problem, self.program.device
        kinds = other_kinds(*given)[: MAX_CANDIDATES // 3] if len(path) == 1 else []
        return [s for s in dict.fromkeys([*kinds, *other_blocks(*given)]) if s not in path][:MAX_CANDIDATES]

    def _measure(self) -> bytes:
        return json.dumps([str(s) for s in self._climb(self._play)[1:]]).encode()

    def _play(self, schedules: list[Schedule]) -> Schedule | None:
        title = f"minifuser: tuning {self.usual.name}, {self.problem.rows} x {self.problem.width}"
        print(f"{title}, {len(schedules)} schedules: ", end="", file=sys.stderr, flush=True)
        plans = self._plans(schedules)
        written = [
            x.position for kernel in self.kernels for x in kernel.parameters.written if x.role == "input"
        ]
        times = dict(
            zip(plans, time_plans([*plans.values()], self.inputs, written, self.device), strict=True)
        )
        best = min(times, key=times.__getitem__)
        print(f"{times[schedules[0]]:.1f} us, at best {times[best]:.1f}", file=sys.stderr)
        return best if times[best] < (1 - LEAST_GAIN) * times[schedules[0]] else None

    def _plans(self, schedules: list[Schedule]) -> dict[Schedule, Plan]:
        program, at = self.program, self.segment

        def around(kernel: Kernel) -> list[Kernel]:
            return [*self.kernels[:at], kernel, *self.kernels[at + 1 :]]

        linked = [
            program.link(around(generate(program.arrangements[at], program.traits[at], s))) for s in schedules
        ]
        with suppress(CompileError):  # all at once; one that fails is left out below
            self.device.load_all([(x.source, x.entries) for each in linked for x in each.kernels])
        plans = {schedules[0]: LoadedProgram(linked[0], self.device).plan(self.bindings)}
        for schedule, each in zip(schedules[1:], linked[1:], strict=True):
            with suppress(CompileError):
                plans[schedule] = LoadedProgram(each, self.device).plan(self.bindings)
        return plans
