"""The first training step of a first process, on empty caches, and of a second, on the caches of the first.

    python -m benchmarks.starts [gpt2 resnet ...] [--compilers minifuser] [--jobs 16] [--warm-jobs 8]

Each model and compiler has its own cache folder. All processes import and build their models before any is
timed. Then --jobs first processes, or --warm-jobs second ones, take their step at once.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.models import MODELS, Worker

COMPILERS = ("inductor", "minifuser")


def first_steps(runs, options, caches, jobs):
    workers = [Worker(name, compiler, options, caches) for name, compiler in runs]
    for worker in workers:
        worker.ask("counts")  # it answers once it has built its model

    def start(worker):
        for request in ["first_step", "counts", None]:
            worker.ask(request)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(start, workers))
    for worker in workers:
        worker.process.join()
    return {(worker.name, worker.compiler): worker.results for worker in workers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--compilers", nargs="+", default=COMPILERS, choices=COMPILERS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--warm-jobs", type=int, default=max(1, os.cpu_count() // 2))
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
    print(f"{'':<20}{'first, s':>12}{'second, s':>12}{'graph hits':>12}{'compiles':>12}")
    for run in runs:
        seconds = (format(each[run].get("first step, s", float("nan")), "12.1f") for each in (cold, warm))
        counts = (f"{warm[run].get(name, ''):>12}" for name in ("graph_hits", "compiles"))
        print(f"{run[0]:<10}{run[1]:<10}", *seconds, *(counts if run[1] == "minifuser" else ()), sep="")
    return any("error" in results for each in (cold, warm) for results in each.values())


if __name__ == "__main__":
    raise SystemExit(main())
