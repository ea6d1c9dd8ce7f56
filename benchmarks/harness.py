"""Runs trials that compare minifuser with eager: they compile side by side, and are timed one at a time.

A trial has a `name`, a `prepare()` that compiles and checks, and a `measure()` that returns a row. Worker
processes prepare trials for a round, then all wait while each in turn has the GPU to itself.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import statistics
import time
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

FLOOR = 1.1  # times eager: a slower row is listed at the end
ROUND_SECONDS = 30


class CaptureError(Exception):
    """A failed capture leaves torch's allocator and generator unfit for use."""


def parser(description, jobs=14, timeout=60):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("filters", nargs="*", help="regular expressions; a row runs if its name matches any")
    add("--inductor", action="store_true", help="time Inductor too")
    add("--kernels", nargs="?", const="slow", choices=("slow", "all"), help="list these rows' kernels")
    add("--out", type=Path, help="a JSON file, which is rewritten after each row")
    add("--jobs", type=int, default=max(1, min(jobs, os.cpu_count() - 2)))
    add("--timeout", type=float, default=timeout, help="seconds, after which a row is given up")
    add("--device", default="cuda", choices=("cuda", "cpu"), help="cpu needs MINIFUSER_EMULATE=1, and --tiny")
    add("--tiny", action="store_true", help="small sizes, to try the benchmark itself")
    return parser


def compilers(options):
    return ["minifuser", *["inductor"] * options.inductor]


def wants_kernels(options, ratio):
    return options.kernels == "all" or (options.kernels == "slow" and ratio > FLOOR)


def _device_is_sound():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _serve(connection, make_trials, options):
    import torch._inductor.config

    import minifuser  # noqa: F401  (it registers the backend)

    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 256  # rows share functions
    trials = make_trials(options)
    connection.send({})
    while request := connection.recv():
        index, method, arguments = request
        try:
            connection.send(getattr(trials[index], method)(**arguments) or {})
        except Exception as error:
            uncapturable = isinstance(error, CaptureError)
            connection.send(
                {
                    "error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}",
                    "traceback": traceback.format_exc(),
                    "uncapturable": uncapturable,
                    "fatal": uncapturable or not _device_is_sound(),
                }
            )


class _Worker:
    def __init__(self, run):
        self.run, self.process, self.prepared = run, None, deque()

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.run.make_trials, self.run.options))
        self.process.start()
        theirs.close()
        self.connection.recv()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None
        self.run.pending.extend(self.prepared)
        self.prepared.clear()

    def ask(self, index, method, **arguments):
        try:
            self.connection.send((index, method, arguments))
            answered = self.connection.poll(self.run.options.timeout)
            reply = self.connection.recv() if answered else {"error": "timed out", "fatal": True}
        except (EOFError, OSError):
            reply = {"error": "the process died", "fatal": True}
        if reply.pop("fatal", False):
            self.stop()
        return reply

    def prepare_until(self, deadline):
        while self.run.pending and (time.monotonic() < deadline or not (self.process and self.prepared)):
            if not self.process:
                self.start()
            try:
                index = self.run.pending.popleft()
            except IndexError:  # another worker took the last
                return
            if "error" in (reply := self.ask(index, "prepare")):
                self.run.record(index, reply)
            else:
                self.prepared.append(index)

    def measure_all(self):
        while self.prepared:
            index = self.prepared.popleft()
            row = self.ask(index, "measure", **({"capture": False} if index in self.run.uncapturable else {}))
            if row.pop("uncapturable", False):
                self.run.uncapturable.add(index)
                self.run.pending.append(index)
            else:
                self.run.record(index, row)


class _Run:
    def __init__(self, make_trials, describe, options):
        self.make_trials, self.describe, self.options = make_trials, describe, options
        self.names = [trial.name for trial in make_trials(options)]
        wanted = re.compile("|".join(options.filters))
        self.pending = deque(index for index, name in enumerate(self.names) if wanted.search(name))
        self.total, self.rows, self.uncapturable = len(self.pending), {}, set()

    def line(self, row):
        figures = row.get("error") or self.describe(row)
        return f"{row['name']:<44} {figures}" + (f"  WRONG: {row['wrong']}" if row.get("wrong") else "")

    def record(self, index, row):
        self.rows[index] = row = {"name": self.names[index], **row}
        print(f"[{len(self.rows):3}/{self.total}] {self.line(row)}", flush=True)
        if self.options.out:
            rows = [row for _, row in sorted(self.rows.copy().items())]
            self.options.out.write_text(json.dumps({"torch": torch.__version__, "rows": rows}, indent=1))

    def complete(self):
        workers = [_Worker(self) for _ in range(min(self.options.jobs, self.total))]
        with ThreadPoolExecutor(len(workers)) as pool, contextlib.ExitStack() as stack:
            for worker in workers:
                stack.callback(worker.stop)
            while self.pending:
                list(
                    pool.map(
                        _Worker.prepare_until, workers, [time.monotonic() + ROUND_SECONDS] * len(workers)
                    )
                )
                for worker in workers:
                    worker.measure_all()

    def summarise(self):
        timed = sorted(
            (row for row in self.rows.values() if "error" not in row), key=lambda row: -row["ratio"]
        )
        slow = [row for row in timed if row["ratio"] > FLOOR]
        failed = [row for row in self.rows.values() if "error" in row or row.get("wrong")]
        for row in timed:
            for side, kernels in row.get("kernels", {}).items():
                print(f"\n{row['name']}, {side}:", *kernels, sep="\n")
        if timed:
            mean = statistics.geometric_mean(row["ratio"] for row in timed)
            print(f"\n{len(timed)} rows take {mean:.2f} times eager's time (geometric mean).")
        if copies := [row["us"]["minifuser"] / row["copy_us"] for row in timed if row.get("copy_us", 0) > 0]:
            mean = statistics.geometric_mean(copies)
            print(f"They take {mean:.2f} times copy time, and {max(copies):.2f} at worst.")
        for title, rows in (
            ("failed or were wrong", failed),
            (f"take over {FLOOR} times eager's time", slow),
        ):
            print(f"\n{len(rows)} {title}", *map(self.line, rows), sep="\n")
        return bool(failed)


def run(make_trials, describe, options):
    """`make_trials(options)` is called in each process, and `describe(row)` gives a row's figures as text.
    A row has a "ratio" to eager, and may have "wrong" and "kernels". Returns an exit status."""
    state = _Run(make_trials, describe, options)
    if not state.total:
        return "No row matches the filters."
    if options.device == "cuda" and not torch.cuda.is_available():
        return "Timing needs a GPU. To try the benchmark without one, pass --device cpu --tiny."
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
    state.complete()
    return state.summarise()
