"""Runs and checks a small kernel of each kind of schedule and of scatter, for NVIDIA's compute-sanitizer.

    python -m benchmarks.sanitize --compile-only
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \\
        --report-api-errors no --kernel-name kns=minifuser python -m benchmarks.sanitize

Likewise with racecheck and synccheck. Without that variable, a stray access lands in torch's pool unseen.
API errors are left out since cuda-bindings, as it loads, asks the driver for functions that it may not have.
"""

import argparse
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

import minifuser as mf
from minifuser.codegen.kernel import kind_of
from minifuser.compiler.pipeline import build_program
from minifuser.devices.cuda import device_model
from minifuser.lowering import short_runs
from minifuser.scheduler.device import TINY
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.scheduler.resources import has_owners
from minifuser.scheduler.schedule import Spans, Streamed
from minifuser.scheduler.space import legal_schedules
from minifuser.specialize.signature import Context, describe
from tests.support import DEVICE, assert_within_contract, build, copy_of, flatten, randn
from tests.support.schedules import CASES, features, spelled_out

CANDIDATES = 300  # of each case's thousands of schedules


def scatter(op, places, count):
    """Sums meet at random places, and writes at distinct ones, since torch picks any winner among those."""
    draw = torch.Generator().manual_seed(count)
    distinct = torch.randperm(places, generator=draw)[:count]
    index = torch.randint(places, (count,), generator=draw) if op == "index_add" else distinct
    return spelled_out(
        lambda ops, x, index, source: getattr(ops, op)(x, 0, index, source * 2),
        randn(places, 24),
        index,
        randn(count, 24, seed=1),
    )


# These compare, reduce and sort. They may take several kernels, and get the heuristic's schedules.
SCATTERS = {
    f"{op} of {count}": scatter(op, places, count)
    for op in ("index_add", "index_copy")
    for places, count in ((50, 5), (50, 40), (3000, 2000))
}
PROGRAMS = CASES | SCATTERS


def tiny_model():
    real = device_model(torch.cuda.current_device()) if DEVICE == "cuda" else TINY
    return replace(TINY, architecture=real.architecture, max_cluster=min(real.max_cluster, TINY.max_cluster))


def choose(model):
    """A few schedules that between them have each feature, and each team in each kind of kernel."""
    options = {}
    for name, (fused, _, inputs) in CASES.items():
        signature = describe(inputs, ()), Context(torch.device("cpu"), frozenset())
        program = build_program(build(fused, inputs), signature, model, pick_schedule, mf.Options())
        (problem,) = program.problems(program.bind(signature))
        schedules, kind = legal_schedules(problem, model), kind_of(problem.traits)
        sample = random.Random(name).sample(schedules, min(CANDIDATES, len(schedules)))
        for s in (*sample, *(each for each in schedules if each.mover == Spans())):
            team = (
                type(s.blocks),
                isinstance(s.hold, Streamed) and s.hold,
                s.warps > 1,
                has_owners(problem.traits, s),
            )
            shares = problem.traits.exchanges > 0
            options[name, s] = {(kind, team), *((shares, feature) for feature in features(s, problem.traits))}
    missing, chosen = set().union(*options.values()), []
    while missing:
        chosen.append(max(options, key=lambda key: (len(options[key] & missing), -key[1].threads)))
        missing -= options[chosen[-1]]
    return chosen


def padded(example):
    """On the device, in a storage of whole 16-byte vectors, as kernels read the one around a row's end.
    torch's allocator pads further, but is switched off here."""
    if not isinstance(example, torch.Tensor):
        return example
    data = torch.empty(0, dtype=torch.uint8).set_(example.untyped_storage())
    storage = torch.nn.functional.pad(data, (0, -len(data) % 16)).to(DEVICE).view(example.dtype)
    return storage.as_strided(example.shape, example.stride(), example.storage_offset())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--compile-only", action="store_true", help="fill the disk cache, and run nothing")
    options = parser.parse_args()
    short_runs.MIN_ELEMENTS = 0  # so that these small inputs have bundles
    model = tiny_model()
    chosen = [*choose(model), *((name, None) for name in SCATTERS)]
    executors = [
        mf.FusionExecutorCache(
            build(PROGRAMS[name][0], PROGRAMS[name][2]),
            heuristic=lambda *args, s=schedule: s or pick_schedule(*args),
            device_model=model,
        )
        for name, schedule in chosen
    ]
    if options.compile_only:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(
                pool.map(mf.FusionExecutorCache.explain, executors, [PROGRAMS[name][2] for name, _ in chosen])
            )
        print(f"compiled {len(chosen)} programs")
        return
    for (name, schedule), executor in zip(chosen, executors, strict=True):
        print(f"{name}: {schedule}", flush=True)
        _, formula, inputs = PROGRAMS[name]
        with mf.emulate():
            outputs = executor.runFusionWithInputs(list(map(padded, inputs)))
        # The references come from the CPU, so that the sanitizer sees only our kernels.
        exact, eager = (
            flatten(formula(*(copy_of(x, torch.float64) for x in inputs))),
            flatten(formula(*inputs)),
        )
        for results in zip(outputs, exact, eager, strict=True):
            assert_within_contract(*results, largest_term=16)
    print(f"{len(chosen)} programs agree with torch ({DEVICE}); {mf.stats().compiles} kernels were compiled")


if __name__ == "__main__":
    main()
