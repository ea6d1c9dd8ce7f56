"""Times the legal schedules of each large kernel, and shows how far the heuristic's pick is from the best.

A search starts at the pick, and keeps trying the neighbours of the best so far. Every core compiles for a
workload of its own, and they take turns on the GPU.
Times are in multiples of the time to copy the bytes that the kernel reads and writes.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import random
import re
import time
from unittest import mock

import torch

import minifuser as mf
from benchmarks import layers, norms, steps, windows
from benchmarks.timing import rotation
from benchmarks.workloads import SMALL, STANDARD, random_workloads
from minifuser.devices import nvrtc
from minifuser.runtime.executor import Executor, open_device
from minifuser.runtime.launch import LoadedProgram
from minifuser.scheduler.neighbours import other_blocks, other_kinds

MAX_SPILLED_BYTES = 64
TURNS_BETWEEN_KINDS = 20
LARGE_SHARE = 1 / 8  # of the bytes of a call's largest kernel
SUITES = {
    "standard": lambda _: STANDARD,
    "small": lambda _: SMALL,
    "random": random_workloads,
    "layers": lambda _: layers.LAYERS,
    "norms": lambda seed: norms.draw_cases(seed, norms.COUNT),
    "windows": lambda _: windows.cases(),
}

gpu_turn = multiprocessing.Lock()


def cloned(inputs):
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]


def calls_of(workload):
    """Executors, each with its inputs."""
    if not isinstance(workload, steps.Case):
        return [(Executor(workload.fusion(), mf.Options()), workload.inputs())]
    calls, run = [], Executor.run

    def record(executor, inputs):
        calls.append((executor, cloned(inputs)))
        return run(executor, inputs)

    with torch.device("cuda"):
        arguments = workload.make()
    torch._dynamo.reset()
    with mock.patch.object(Executor, "run", record):
        steps.step(torch.compile(workload.fn, backend="minifuser", dynamic=False), arguments)
    return calls


class Search:
    """Over the schedules of one segment."""

    def __init__(self, program, bindings, segment, inputs, moved_bytes):
        self.program, self.bindings, self.segment, self.inputs = program, bindings, segment, inputs
        self.problem, self.picks = program.problems(bindings)[segment], program.schedules(bindings)
        self.pick, self.results, self.tried = self.picks[segment], {}, set()
        kernels = program.kernels(bindings, self.picks)
        with gpu_turn:
            self.expected = self.results_of(self.plan(kernels))
            self.copy = steps.gpu_timer().copy_microseconds(moved_bytes)
            self.input_sets = rotation(lambda: cloned(inputs), moved_bytes)

    def plan(self, kernels):
        device = open_device(torch.device("cuda", 0))
        return LoadedProgram(self.program.link(kernels), device).plan(self.bindings)

    def results_of(self, plan):
        inputs = cloned(self.inputs)
        outputs = plan(inputs)
        return outputs + [x for x in inputs if isinstance(x, torch.Tensor) and x._version]

    def run(self, seconds, enough):
        deadline, draw = time.monotonic() + seconds, random.Random(0)
        self.measure(self.pick)
        if self.results[self.pick]["ratio"] <= enough:
            return
        for turn in itertools.count():
            if turn % TURNS_BETWEEN_KINDS == 0:
                waiting = self.untried(other_kinds, self.ranked()[0])
            else:
                near = next(filter(None, (self.untried(other_blocks, s) for s in self.ranked())), [])
                waiting = draw.sample(near, min(1, len(near)))
                if not waiting:
                    return
            for schedule in waiting:
                if time.monotonic() > deadline:
                    return
                self.measure(schedule)

    def untried(self, neighbours, schedule):
        return [s for s in neighbours(schedule, self.problem, self.program.device) if s not in self.tried]

    def measure(self, schedule):
        self.tried.add(schedule)
        schedules = (*self.picks[: self.segment], schedule, *self.picks[self.segment + 1 :])
        kernels = self.program.kernels(self.bindings, schedules)
        _, registers, spilled = nvrtc.compile_cubin(
            kernels[self.segment].source, self.program.device.architecture
        )
        if spilled > MAX_SPILLED_BYTES and schedule != self.pick:
            return
        with contextlib.suppress(mf.CompileError):  # too few of its blocks fit
            plan, alone = self.plan(kernels), self.plan([kernels[self.segment]])
            with gpu_turn:
                errors = map(steps.relative_error, self.results_of(plan), self.expected)
                is_wrong = max(errors) > 0.02
                taken = steps.gpu_timer().microseconds(lambda *xs: alone(xs), self.input_sets, replays=5)
            figures = {"ratio": taken / self.copy, "registers": registers, "spilled": spilled}
            self.results[schedule] = figures | {"wrong": is_wrong}

    def ranked(self):
        return sorted(self.results, key=lambda s: self.results[s]["ratio"])

    def report(self):
        timings = [{"schedule": str(s), "pick": s == self.pick, **self.results[s]} for s in self.ranked()]
        shape = f"{self.problem.rows}x{self.problem.width}"
        return {"kernel": shape, "copy_us": self.copy, "timings": timings}


def workloads(options):
    found = [each for suite in options.suite for each in SUITES[suite](options.seed)]
    named = {each.name if isinstance(each, steps.Case) else str(each): each for each in found}
    return {name: each for name, each in named.items() if re.search("|".join(options.filters), name)}


def sweep(job):
    name, options = job
    timer, reports = steps.gpu_timer(), []
    for executor, inputs in calls_of(workloads(options)[name]):
        program, bindings = executor.program_for(executor.signature(inputs))
        totals = [each.bytes_read + each.bytes_written for each in program.segments]
        moved = program.graph.facts.compile_sizes(totals)(*bindings)
        for segment in (n for n, count in enumerate(moved) if count >= LARGE_SHARE * max(moved)):
            search = Search(program, bindings, segment, inputs, moved[segment])
            search.run(options.seconds, options.enough)
            reports.append(search.report())
            del search
            timer.release_memory()
    return name, reports


def show(name, report, count):
    timings = report["timings"]
    print(f"{name}, {report['kernel']}: copy {report['copy_us']:.1f} us, {len(timings)} schedules")
    for rank, each in enumerate(timings):
        if rank < count or each["pick"] or each["wrong"]:
            marks = "*" * each["pick"] + " WRONG" * each["wrong"]
            print(f"  {each['ratio']:.3f}{marks:1} r{each['registers']} {each['schedule']}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", help="regular expressions; a workload runs if its name matches any")
    add("--suite", nargs="+", choices=SUITES, default=["standard"])
    add("--seed", type=int, default=0, help="of a random suite")
    add("--seconds", type=float, default=40, help="for each kernel")
    add("--enough", type=float, default=1, help="a pick that is this fast is not searched around")
    add("--show", type=int, default=3, help="the best to print, beside the pick (*)")
    add("--json", help="a file for all the timings")
    options, found = parser.parse_args(), {}
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
        for name, reports in pool.imap_unordered(sweep, [(name, options) for name in workloads(options)]):
            found[name] = reports
            for report in reports:
                show(name, report, options.show)
            if options.json:
                with open(options.json, "w") as file:
                    json.dump(found, file)


if __name__ == "__main__":
    main()
