"""Times the planning of a graph, and of one ten times as large. It needs no GPU.

A time covers all that precedes a first call except NVRTC: building the fusion and its executor, cutting and
scheduling it, and generating the kernels' source and the Python that launches them.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

import minifuser as mf
from minifuser.devices.emulator import Emulator
from minifuser.runtime import executor


class Graph(NamedTuple):
    formula: Callable  # (steps, *inputs) -> the result
    steps: int  # of the smaller graph
    shapes: Callable = lambda steps: [(8, 64)]
    writes_inputs: bool = False


def chain(steps, x):
    for _ in range(steps):
        x = x * 0.5 + 1
    return x


def interleave(steps, x):
    for _ in range(steps):
        x = mf.cat([x, x + 1], 1)[:, ::2]
    return x


def roll(steps, x):
    for _ in range(steps):
        x = x + mf.cat([x[:, 1:], x[:, :1]], 1)
    return x


def recurrence(steps, y):
    for i in range(steps):
        y = mf.select_scatter(y, mf.select(y, 1, i) * 0.5, 1, i + 1)
    return y


GRAPHS = {
    "chain": Graph(chain, 1500),
    "sum": Graph(lambda _, *terms: sum(terms[1:], terms[0]), 100, lambda steps: [(8, 64)] * steps),
    "interleave": Graph(interleave, 5),
    "roll": Graph(roll, 5),
    "recurrence": Graph(recurrence, 10, lambda steps: [(8, steps + 1)]),
    "updates": Graph(
        lambda _, *tensors: [x * 0.5 for x in tensors], 100, lambda steps: [(64,)] * steps, True
    ),
}


class _NoCompiler(Emulator):
    def load_all(self, sources):
        return [None] * len(sources)

    def function(self, module, entry):
        return None, 1

    def launcher(self, *_):
        return None


def build(graph, steps):
    """The fusion, and inputs for it."""
    inputs = [torch.zeros(shape) for shape in graph.shapes(steps)]
    with mf.FusionGuard(mf.Fusion()) as fusion:
        for example in inputs:
            fusion.addInput(mf.makeSymbolicTensor(example.ndim))
        result = graph.formula(steps, *fusion.inputs)
        if graph.writes_inputs:
            for value, target in zip(result, fusion.inputs, strict=True):
                fusion.aliasOutputToInput(value, target)
        else:
            fusion.addOutput(result)
    return fusion, inputs


def plan(graph, steps):
    """Returns the number of kernels."""
    fusion, inputs = build(graph, steps)
    with mf.emulate(), mock.patch.object(executor, "open_device", lambda _: _NoCompiler()):
        return len(executor.Executor(fusion, mf.Options()).call_for(inputs).runtime.schedules)


def cpu_seconds(graph, steps, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        kernels = plan(graph, steps)
        times.append(time.process_time() - start)
    return min(times), kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS), help=f"any of {', '.join(GRAPHS)}")
    parser.add_argument("--scale", type=int, default=1, help="makes both graphs this many times as large")
    arguments = parser.parse_args()
    print("| graph | steps | kernels | CPU seconds | ratio |\n|---|---|---|---|---|")
    for name in arguments.graphs:
        graph = GRAPHS[name]
        steps = graph.steps * arguments.scale
        (short, few), (long, many) = cpu_seconds(graph, steps, 3), cpu_seconds(graph, 10 * steps, 1)
        pairs = f"{steps} / {10 * steps} | {few} / {many} | {short:.3f} / {long:.3f}"
        print(f"| {name} | {pairs} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
