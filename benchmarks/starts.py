"""The first training step of a first process, on empty caches, and of a second, on the caches of the first.

    python -m benchmarks.starts [gpt2 resnet ...] [--compilers minifuser] [--jobs 16] [--warm-jobs 4]

Each model and compiler has its own cache folder. All processes import and build their models before any is
timed. Then --jobs first processes, or --warm-jobs second ones, take their step at once.
Of the second process, "wrapping" is its calls of torch.compile, "total" is those and its step, and "busy" is
the CPU time of its step, which waits for a shared GPU do not blur as much.
"""

import argparse
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.models import MODELS, Worker

COMPILERS = ("inductor", "minifuser")


def first_steps(runs, options, caches, jobs):
    workers = [Worker(name, compiler, options, caches) for name, compiler in runs]
    for worker in workers:
        worker.ask("counts")  # it answers once it has built its model

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda worker: worker.ask("first_step"), workers))
    for worker in workers:  # only now, so that no step waits while the driver cleans up after another
        worker.ask("counts")
        worker.ask(None)
    for worker in workers:
        worker.process.join()
    return {(worker.name, worker.compiler): worker.results for worker in workers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--compilers", nargs="+", default=COMPILERS, choices=COMPILERS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--warm-jobs", type=int, default=max(1, os.cpu_count() // 4))
    parser.add_argument("--layers", type=int, default=6, help="of each transformer")
    parser.add_argument("--tiny", action="store_true", help="the sizes of the tests")
    parser.add_argument("--device", default="cuda", help="cpu needs MINIFUSER_EMULATE=1, and --tiny")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model named {', '.join(unknown)}")

    runs = [(name, compiler) for name in options.models for compiler in options.compilers]
    with tempfile.TemporaryDirectory() as caches:
        cold = first_steps(runs, options, caches, options.jobs)
        warm = first_steps(runs, options, caches, options.warm_jobs)
    columns = ("first, s", "second, s", "wrapping, s", "total, s", "busy, s", "graph hits", "compiles")
    print(f"{'':<20}" + "".join(f"{column:>13}" for column in columns))
    for run in runs:
        first = cold[run].get("first step, s", math.nan)
        step, wrapping, busy = (
            warm[run].get(f"{x}, s", math.nan) for x in ("first step", "wrapping", "busy")
        )
        cells = [f"{seconds:13.1f}" for seconds in (first, step, wrapping, step + wrapping, busy)]
        if run[1] == "minifuser":
            cells += [f"{warm[run].get(name, ''):>13}" for name in ("graph_hits", "compiles")]
        print(f"{run[0]:<10}{run[1]:<10}", *cells, sep="")
    return any("error" in results for each in (cold, warm) for results in each.values())


if __name__ == "__main__":
    raise SystemExit(main())
