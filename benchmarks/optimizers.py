"""Wall time of an optimizer's step on a transformer's 72 parameters: eager, `fused=True`, and compiled.

    python -m benchmarks.optimizers [AdamW Adam SGD] [--inductor]

Each figure is in ms: until the device is done, and in brackets until the host is.
"""

import functools
import statistics
import time

import torch

from benchmarks import harness
from benchmarks.layers import parameter_shapes
from benchmarks.profiles import Profile
from benchmarks.steps import relative_error

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "Adam": torch.optim.Adam,
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
}
CHECKED_STEPS, ROUNDS, STEPS_A_ROUND = 4, 7, 10


class OptimizerTrial:
    def __init__(self, name, options):
        self.name, self.options, self.steps = name, options, {}

    def parameters(self):
        torch.manual_seed(0)
        shapes = parameter_shapes(8, 1) if self.options.tiny else parameter_shapes(768, 6)
        parameters = [
            torch.nn.Parameter(torch.randn(shape, device=self.options.device) / 50) for shape in shapes
        ]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return parameters

    def prepare(self):
        updates = {}
        for side in ("eager", "fused", *harness.compilers(self.options)):
            parameters = self.parameters()
            before = torch.nn.utils.parameters_to_vector(parameters).detach()
            step = OPTIMIZERS[self.name](parameters, **{"fused" if side == "fused" else "foreach": True}).step
            self.steps[side] = step if side in ("eager", "fused") else torch.compile(step, backend=side)
            for _ in range(CHECKED_STEPS):
                self.steps[side]()
            updates[side] = torch.nn.utils.parameters_to_vector(parameters).detach() - before
        error = relative_error(updates["minifuser"], updates["eager"])
        self.wrong = None if error <= 1e-4 else f"the weights' change differs from eager's by {error:.2g}"

    def milliseconds(self, step, count):
        """For each step: until the host is done, and until the device is."""
        synchronize = torch.get_device_module(self.options.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        queued = time.perf_counter()
        synchronize()
        return (queued - start) * 1e3 / count, (time.perf_counter() - start) * 1e3 / count

    def measure(self):
        def medians(count, position):
            rounds = [
                {side: self.milliseconds(step, count)[position] for side, step in self.steps.items()}
                for _ in range(ROUNDS)
            ]
            return {side: statistics.median(each[side] for each in rounds) for side in self.steps}

        wall, host = medians(STEPS_A_ROUND, 1), medians(1, 0)
        row = {
            "wall_ms": wall,
            "host_ms": host,
            "ratio": wall["minifuser"] / wall["eager"],
            "wrong": self.wrong,
        }
        if harness.wants_kernels(self.options, row["ratio"]):
            row["kernels"] = {
                side: Profile(step, self.options.device).slowest() for side, step in self.steps.items()
            }
        return row


def trials(options):
    return [OptimizerTrial(name, options) for name in OPTIMIZERS]


def describe(row):
    times = ", ".join(
        f"{side} {wall:.2f} ({row['host_ms'][side]:.2f})" for side, wall in row["wall_ms"].items()
    )
    return f"{row['ratio']:6.2f}  ms: {times}"


def main():
    parser = harness.parser(__doc__, timeout=240)
    parser.set_defaults(filters=["AdamW"])
    return harness.run(trials, describe, parser.parse_args())


if __name__ == "__main__":
    raise SystemExit(main())
