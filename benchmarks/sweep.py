"""Times the legal schedules of workloads, and shows how far the heuristic's pick is from the best.

A first round takes a random sample of the plausible schedules. Each later round takes the nearest untried
neighbours of the best so far. Kernels compile on all cores while earlier ones are timed.
"""

import argparse
import json
import multiprocessing
import random

import torch

import minifuser as mf
from benchmarks.timing import Timer, rotation, total_bytes
from benchmarks.workloads import add_selection_arguments, selected
from minifuser.devices import nvrtc
from minifuser.runtime.executor import Executor, open_device
from minifuser.runtime.launch import LoadedProgram
from minifuser.scheduler.device import REGISTERS_PER_SM
from minifuser.scheduler.legality import why_illegal
from minifuser.scheduler.resources import patch_of
from minifuser.scheduler.schedule import Grid, Held, Resident, Shared, Spans, Streamed
from minifuser.scheduler.space import legal_schedules

MAX_SPILLED_BYTES = 64


def is_plausible(s, problem):
    traits, is_held, is_resident = problem.traits, isinstance(s.hold, Held), isinstance(s.walk, Resident)
    loaded = sum(patch_of(access, s).bytes for access in traits.streamed) * s.items
    sums = traits.column_state_bytes * s.items * s.vector
    registers = (loaded * (not isinstance(s.hold, Shared)) + sums) // 4
    used = problem.width / (-(-problem.width // (s.block_columns * s.cluster)) * s.block_columns * s.cluster)
    return (
        s.threads >= 128
        and used > 0.6
        and 16 <= loaded <= 512
        and registers + 24 <= min(200, REGISTERS_PER_SM // s.threads)
        and (
            s.cluster == 1
            or (s.threads * loaded >= 8192 and s.lanes >= 32 and (s.teams == 1 or s.across_rows))
        )
        and (is_held or traits.reading_laps == 1 or problem.width * traits.bundle >= 4096)
        and s.online == (not is_held and traits.online_exchanges < traits.exchanges)
        and (s.across_rows or traits.columns_contiguous)
        and (not is_resident or traits.column_state_bytes or s.stages > 1)
        and (s.threads <= 512 or s.teams == 1 or s.across_rows or traits.column_state_bytes)
        and (s.stages < 4 or not is_held)
        and (s.stages != 1 or not is_resident)
        and (traits.exchanges or s.hold == Streamed() or s.mover == Spans())
    )


def compile_report(source, architecture):
    return nvrtc.compile_cubin(source, architecture)[1:]


class Search:
    """Over the schedules of a workload's largest segment."""

    def __init__(self, workload):
        self.workload = workload
        executor = Executor(workload.fusion(), mf.Options())
        self.program, self.bindings = executor.program_for(executor.signature(workload.inputs()))
        problems = self.program.problems(self.bindings)
        self.segment = max(range(len(problems)), key=lambda n: problems[n].rows * problems[n].width)
        self.problem, self.picks = problems[self.segment], self.program.schedules(self.bindings)
        self.pick = self.picks[self.segment]
        self.space = [
            s for s in legal_schedules(self.problem, self.program.device) if is_plausible(s, self.problem)
        ]
        self.results, self.tried, self.copy = {}, set(), None

    def propose(self, count):
        draw = random.Random(len(self.tried))
        if not self.tried:
            sample = draw.sample(self.space, len(self.space))
            simple = [
                s
                for s in sample
                if s.threads <= 512 and s.stages <= 2 and s.cluster * s.teams == max(s.cluster, s.teams)
            ]
            return list(dict.fromkeys([self.pick, *simple[: count * 3 // 4], *sample]))[:count]
        ranked = sorted(self.results, key=lambda s: self.results[s]["us"])
        best_of_vector = {s.vector: s for s in reversed(ranked)}
        best = list(dict.fromkeys(ranked[:2] + [s for s in ranked if s in best_of_vector.values()][:2]))
        capped = [s._replace(blocks_per_sm=n) for s in best[:2] for n in self.register_caps(s)]
        capped = [s for s in capped if why_illegal(s, self.problem, self.program.device) is None]

        def differences(a, b):
            ignored = {
                "blocks_per_sm",
                "teams" * (a.threads == b.threads),
                "items" * isinstance(a.hold, Held),
            }
            ours, theirs = a.settings(), b.settings()
            return sum(ours.get(name) != theirs.get(name) for name in (ours | theirs).keys() - ignored)

        def distance(s):
            return draw.random() + min(differences(s, near) for near in best)

        return [s for s in capped + sorted(self.space, key=distance) if s not in self.tried][:count]

    def register_caps(self, schedule):
        fit = REGISTERS_PER_SM // (schedule.threads * self.results[schedule]["registers"])
        stays = (
            isinstance(schedule.walk, Resident) or schedule.blocks == Grid() or schedule.hold == Streamed()
        )
        return {fit + 1, fit * 3 // 2, *((1, fit // 2) if stays else ())} - {0}

    def submit(self, pool, count):
        jobs = []
        for schedule in dict.fromkeys(self.propose(count)):
            self.tried.add(schedule)
            schedules = (*self.picks[: self.segment], schedule, *self.picks[self.segment + 1 :])
            kernels = self.program.kernels(self.bindings, schedules)
            report = pool.apply_async(
                compile_report, (kernels[self.segment].source, self.program.device.architecture)
            )
            jobs.append((schedules, kernels, report))
        return jobs

    def measure(self, jobs, timer):
        first = self.workload.inputs()
        expected = mf.FusionExecutorCache(self.workload.fusion()).runFusionWithInputs(first)
        call_bytes = total_bytes(first + expected)
        self.copy = self.copy or timer.copy_microseconds(call_bytes)
        input_sets = rotation(self.workload.inputs, call_bytes)
        for schedules, kernels, report in jobs:
            schedule, (registers, spilled) = schedules[self.segment], report.get()
            if spilled > MAX_SPILLED_BYTES and schedule != self.pick:
                continue
            plan = LoadedProgram(self.program.link(kernels), open_device(first[0].device)).plan(self.bindings)
            for got, wanted in zip(plan(first), expected, strict=True):
                if not torch.dist(got, wanted, torch.inf) <= 0.02 * torch.linalg.vector_norm(
                    wanted, torch.inf
                ):
                    raise AssertionError(f"{self.workload} gives another result with {schedule}")
            time = timer.microseconds(lambda *inputs, plan=plan: plan(inputs), input_sets, replays=5)
            self.results[schedule] = {"us": time, "registers": registers, "spilled": spilled}

    def report(self, count):
        ranked = sorted(self.results, key=lambda s: self.results[s]["us"])
        print(f"{self.workload}: copy {self.copy:.1f} us, {len(ranked)} of {len(self.space)} schedules timed")
        for s in dict.fromkeys([*ranked[:count], self.pick]):
            result = self.results[s]
            print(
                f"  {result['us'] / self.copy:.3f}{'*' if s == self.pick else ' '} r{result['registers']} {s}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection_arguments(parser)
    parser.add_argument("--rounds", type=int, nargs="+", default=[48, 24, 16], help="schedules in each round")
    parser.add_argument("--show", type=int, default=3, help="the best to print, beside the pick (*)")
    parser.add_argument("--json", help="a file for all the timings")
    arguments = parser.parse_args()
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
        searches, timer = [Search(workload) for workload in selected(arguments)], Timer()
        jobs = {search: search.submit(pool, arguments.rounds[0]) for search in searches}
        for count in [*arguments.rounds[1:], 0]:
            for search in searches:
                search.measure(jobs[search], timer)
                jobs[search] = search.submit(pool, count) if count else []
            if arguments.json:
                with open(arguments.json, "w") as file:
                    found = {
                        str(each.workload): [
                            {
                                "schedule": str(s),
                                "ratio": result["us"] / each.copy,
                                "pick": s == each.pick,
                                **result,
                            }
                            for s, result in each.results.items()
                        ]
                        for each in searches
                    }
                    json.dump(found, file)
    for search in searches:
        search.report(arguments.show)


if __name__ == "__main__":
    main()
