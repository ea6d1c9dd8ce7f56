"""A fusion compiled as far as it can be without a schedule. This file shows the whole pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from minifuser.codegen.kernel import Kernel, generate
from minifuser.errors import CompileError
from minifuser.ir.fusion import Fusion
from minifuser.lowering.arrange import Arrangement, arrange
from minifuser.lowering.concretize import ConcreteGraph, concretize
from minifuser.lowering.facts import Bindings
from minifuser.lowering.signature import Signature
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.problem import Problem, Traits, describe_traits, make_problem
from minifuser.scheduler.schedule import Schedule, why_illegal
from minifuser.scheduler.segmenter import Segment, segment

Heuristic: TypeAlias = Callable[[Problem, DeviceModel], Schedule]


@dataclass(frozen=True, eq=False)
class Program:
    """It serves every signature for which `bind` gives bindings."""

    graph: ConcreteGraph
    segments: list[Segment]
    arrangements: list[Arrangement]
    traits: list[Traits]
    device: DeviceModel
    heuristic: Heuristic
    bind: Callable[[Signature], Bindings | None]
    rows_and_widths: Callable[..., Any]

    def problems(self, bindings: Bindings) -> list[Problem]:
        extents = zip(self.traits, self.rows_and_widths(*bindings), strict=False)
        return [make_problem(traits, rows, width) for traits, (rows, width) in extents]

    def schedules(self, bindings: Bindings) -> tuple[Schedule, ...]:
        return tuple([self.heuristic(problem, self.device) for problem in self.problems(bindings)])

    def kernels(self, bindings: Bindings, schedules: tuple[Schedule, ...]) -> list[Kernel]:
        for problem, schedule in zip(self.problems(bindings), schedules, strict=True):
            if rule := why_illegal(schedule, problem, self.device):
                raise CompileError(f"the schedule `{schedule}` breaks the rule that {rule}: {problem}")
        return list(map(generate, self.arrangements, self.traits, schedules))


def build_program(fusion: Fusion, signature: Signature, device: DeviceModel, heuristic: Heuristic) -> Program:
    graph = concretize(fusion, signature)
    segments = segment(graph, device)
    arrangements = [arrange(each.body, graph.facts) for each in segments]
    traits = [describe_traits(arrangement) for arrangement in arrangements]
    extents = [(groups * rows, width) for groups, rows, width in (each.body.extents for each in arrangements)]
    bind, rows_and_widths = graph.facts.compile_guards(), graph.facts.compile_sizes(extents)
    return Program(graph, segments, arrangements, traits, device, heuristic, bind, rows_and_widths)
