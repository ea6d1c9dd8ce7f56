"""Every pass, in order, from a fusion to a compiled program.

`build_program` does all that needs no schedule, and `Program.kernels` the rest. The passes over traced ATen
graphs, which come before there is a fusion, are listed in tracing/aten/planning.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from minifuser.codegen.draft import Draft
from minifuser.codegen.finish import finish_sums
from minifuser.codegen.kernel import Kernel, assemble
from minifuser.codegen.passes.collectives import (
    accumulate_totals,
    share_in_bundles,
    wait_at_exchanges,
    write_trailing_sums,
)
from minifuser.codegen.passes.edges import split_edges
from minifuser.codegen.passes.lagging import lag_behind
from minifuser.codegen.passes.limits import stop_at_limit
from minifuser.codegen.passes.nest import build_nest
from minifuser.codegen.passes.registers import hoist_weights, hold_in_registers
from minifuser.codegen.passes.shared import hold_in_shared_memory
from minifuser.codegen.passes.spans import move_spans
from minifuser.codegen.passes.spelling import drop_unused, spell_out
from minifuser.codegen.passes.steps import read_in_steps
from minifuser.codegen.passes.tables import look_up_call
from minifuser.codegen.passes.tiles import prefetch, walk_tiles
from minifuser.codegen.tree import Block
from minifuser.codegen.tree_verifier import verify_tree
from minifuser.compiler import invariance
from minifuser.compiler.program import CompiledProgram, link
from minifuser.errors import CompileError
from minifuser.ir.fusion import Fusion
from minifuser.lowering.arrange import Arrangement, measure_accesses, merge_axes, order_axes
from minifuser.lowering.body import Body
from minifuser.lowering.bundles import bundle_transposed, fix_bundle
from minifuser.lowering.factoring import factor_sums
from minifuser.lowering.lower import lower
from minifuser.lowering.online import make_online
from minifuser.lowering.padding import pad_runs
from minifuser.lowering.short_runs import fold_short_run
from minifuser.lowering.verifier import verify_body
from minifuser.lowering.zero_padding import drop_zero_padding
from minifuser.options import Options
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.legality import why_illegal
from minifuser.scheduler.partial_reductions import split_reductions
from minifuser.scheduler.problem import Problem, Traits, describe_traits, make_problem
from minifuser.scheduler.scattered_outputs import scatter_outputs
from minifuser.scheduler.schedule import Schedule
from minifuser.scheduler.segmenter import segment
from minifuser.scheduler.segments import Segment
from minifuser.specialize.concretize import ConcreteGraph, concretize
from minifuser.specialize.facts import Bindings, Facts
from minifuser.specialize.rolls import wrap_rolls
from minifuser.specialize.signature import Signature

Heuristic: TypeAlias = Callable[[Problem, DeviceModel], Schedule]

REGROUPINGS = (scatter_outputs, split_reductions)  # each is kept unless it moves more bytes
BODY_PASSES = (
    factor_sums,
    merge_axes,
    fold_short_run,
    bundle_transposed,
    fix_bundle,
    order_axes,
    pad_runs,
    drop_zero_padding,
)
STATEMENT_PASSES = (
    build_nest,
    split_edges,
    hoist_weights,
    hold_in_shared_memory,
    move_spans,
    hold_in_registers,
    read_in_steps,
    stop_at_limit,
    accumulate_totals,
    share_in_bundles,
    write_trailing_sums,
    lag_behind,
    wait_at_exchanges,
    prefetch,
    walk_tiles,
    look_up_call,
    spell_out,
    drop_unused,
)


def arrange(body: Body, facts: Facts) -> Arrangement:
    for step in BODY_PASSES:
        body = step(body, facts)
    verify_body(body)
    return measure_accesses(body, facts)


def generate(arrangement: Arrangement, traits: Traits, schedule: Schedule) -> Kernel:
    body = arrangement.body
    if schedule.online:
        body = make_online(body)
        verify_body(body)
    draft = Draft(arrangement, body, traits, schedule)
    main: Block = ()
    for step in STATEMENT_PASSES:
        main = step(draft, main)
    finish = drop_unused(draft, finish_sums(draft)) if body.trailing else ()
    verify_tree(main)
    verify_tree(finish)
    return assemble(draft, main, finish)


@dataclass(frozen=True, eq=False)
class Program:
    """It serves every signature for which `bind` gives bindings."""

    graph: ConcreteGraph
    segments: list[Segment]
    arrangements: list[Arrangement]
    traits: list[Traits]
    device: DeviceModel
    heuristic: Heuristic
    options: Options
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

    def link(self, kernels: list[Kernel]) -> CompiledProgram:
        return link(self.graph, kernels, self.device, self.options)


def build_program(
    fusion: Fusion, signature: Signature, device: DeviceModel, heuristic: Heuristic, options: Options
) -> Program:
    graph = wrap_rolls(concretize(fusion, signature))
    if options.batch_invariant:
        graph, segments = segment(graph, device, invariance.lower, invariance.REGROUPINGS)
        arrangements = [
            invariance.arrange(x.body, graph.facts) or arrange(x.body, graph.facts) for x in segments
        ]
        heuristic = partial(invariance.pick, heuristic)
    else:
        graph, segments = segment(graph, device, lower, REGROUPINGS)
        arrangements = [arrange(each.body, graph.facts) for each in segments]
    traits = [describe_traits(arrangement) for arrangement in arrangements]
    extents = [(groups * rows, width) for groups, rows, width in (each.body.extents for each in arrangements)]
    bind, rows_and_widths = graph.facts.guards().compile(), graph.facts.compile_sizes(extents)
    return Program(graph, segments, arrangements, traits, device, heuristic, options, bind, rows_and_widths)
