"""Host time of layer norm: warm calls beside eager, new row counts, first calls, and planning."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import minifuser as mf
from benchmarks.workloads import Workload
from minifuser.runtime.executor import Executor
from minifuser.scheduler.heuristics import pick_schedule

NAMES = ("ln_fwd", "ln_bwd")


def warm_microseconds(*functions, calls=200, rounds=50):
    """The median of each. They take turns, and the queue is drained between batches."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, found in zip(functions, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            found.append((time.perf_counter() - start) / calls * 1e6)
    return [statistics.median(found) for found in times]


def report_warm(name):
    workload = Workload(name, (8, 1024), torch.float32)
    executor, inputs = mf.FusionExecutorCache(workload.fusion()), workload.inputs()
    if name == "ln_fwd":
        eager, arguments = torch.native_layer_norm, (inputs[0], [1024], *inputs[1:], 1e-5)
    else:
        eager = torch.ops.aten.native_layer_norm_backward.default
        arguments = (*inputs[:2], [1024], *inputs[2:], [True] * 3)
    ours, theirs = warm_microseconds(lambda: executor.runFusionWithInputs(inputs), lambda: eager(*arguments))
    print(f"{name} warm call, 8x1024: {ours:.1f} us; eager ATen {theirs:.1f} us")


def report_new_rows(name):
    workload = Workload(name, (2048, 1024), torch.float32)
    executor, largest = mf.FusionExecutorCache(workload.fusion()), workload.inputs()
    executor.runFusionWithInputs(largest)
    compiles, times = mf.stats().compiles, []
    for rows in range(2047, 1500, -1):
        inputs = [x[:rows] if x.ndim == 2 else x for x in largest]
        torch.cuda.synchronize()
        start = time.perf_counter()
        executor.runFusionWithInputs(inputs)
        times.append((time.perf_counter() - start) * 1e6)
    assert mf.stats().compiles == compiles
    print(f"{name} first call on a new row count: {statistics.median(times):.0f} us")


def first_call(name):
    """In a new process, with torch and CuPy loaded and CUDA started."""
    import cupy

    cupy.cuda.runtime.getDevice()
    workload = Workload(name, (4096, 1024), torch.float32)
    fusion, inputs = workload.fusion(), workload.inputs()
    torch.cuda.synchronize()
    start = time.perf_counter()
    mf.FusionExecutorCache(fusion).runFusionWithInputs(inputs)
    torch.cuda.synchronize()
    source = "compiled" if mf.stats().compiles else "from the disk cache"
    print(f"{name} first call, {source}: {(time.perf_counter() - start) * 1e3:.0f} ms")


def report_first_calls():
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"MINIFUSER_CACHE_DIR": directory}
        for _ in ("cold", "cached"):
            command = [sys.executable, "-m", "benchmarks.host", "--first-call"]
            for process in [subprocess.Popen([*command, name], env=environment) for name in NAMES]:
                process.wait()


def report_planning():
    blocks = {
        "a chain of 2000 pointwise ops": (1000, lambda x: mf.sin(x) * 1.5),
        "200 residual layer norms": (200, lambda x: x + mf.layer_norm(x, [1024]).output),
    }
    for description, (count, block) in blocks.items():
        with mf.FusionGuard(mf.Fusion()) as fusion:
            x = mf.makeSymbolicTensor(2)
            fusion.addInput(x)
            for _ in range(count):
                x = block(x)
            fusion.addOutput(x)
        pick_schedule.cache_clear()
        start = time.perf_counter()
        executor = Executor(fusion, mf.Options())
        program, bindings = executor.program_for(executor.signature([torch.empty(4096, 1024, device="meta")]))
        kernels = program.kernels(bindings, program.schedules(bindings))
        distinct = len({kernel.source for kernel in kernels})
        seconds = time.perf_counter() - start
        print(f"planning {description}: {seconds:.2f} s, {len(kernels)} kernels, {distinct} distinct")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-call", choices=NAMES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.first_call:
        return first_call(arguments.first_call)
    report_planning()
    if not torch.cuda.is_available():
        return print("The other figures need a GPU.")
    print(torch.cuda.get_device_name())
    for name in NAMES:
        report_warm(name)
        report_new_rows(name)
    sys.stdout.flush()
    return report_first_calls()


if __name__ == "__main__":
    main()
