"""A projection to many classes and its loss, forward and backward: the plain formula beside the chunked ones.

    python -m benchmarks.losses [cross_entropy log_probs distillation] [--inductor] [--kernels all]

Each side has its wall time in ms, and its peak in GB, which counts the inputs and their gradients.
"""

import statistics
import time

import torch
import torch.nn.functional as F

import minifuser as mf
from benchmarks import harness
from benchmarks.profiles import Profile
from benchmarks.steps import relative_error
from benchmarks.timing import total_bytes

SIZES, TINY_SIZES = (16384, 2048, 128256), (24, 8, 40)  # tokens, features, classes
ROUNDS, STEPS_A_ROUND = 3, 2
TOLERANCE = 0.02


def token_losses(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none")


def log_probs(logits, labels):
    return logits.float().log_softmax(1).gather(1, labels[:, None])[:, 0]


def divergences(student, teacher):
    student, teacher = student.float().log_softmax(1), teacher.float().log_softmax(1)
    return (teacher.exp() * (teacher - student)).sum(1)


def cross_entropy_sides():
    def plain(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight).float(), labels)

    def mapped(x, weight, labels):
        return mf.nn.functional.map_logits(token_losses, (x, weight), labels, reduction="mean")

    return plain, {"linear_cross_entropy": mf.nn.functional.linear_cross_entropy, "map_logits": mapped}


def log_prob_sides():
    def plain(x, weight, labels):
        return log_probs(F.linear(x, weight), labels).square().mean()

    def negated(x, weight, labels):
        return (
            mf.nn.functional.linear_cross_entropy(x, weight, labels, reduction="none").float().square().mean()
        )

    def mapped(x, weight, labels):
        return mf.nn.functional.map_logits(log_probs, (x, weight), labels).square().mean()

    return plain, {"linear_cross_entropy": negated, "map_logits": mapped}


def distillation_sides():
    def plain(x, weight, *teacher):
        return divergences(F.linear(x, weight), F.linear(*teacher)).mean()

    def mapped(x, weight, *teacher):
        return mf.nn.functional.map_logits(divergences, (x, weight), teacher, reduction="mean")

    return plain, {"map_logits": mapped}


ROWS = {"cross_entropy": cross_entropy_sides, "log_probs": log_prob_sides, "distillation": distillation_sides}


class LossTrial:
    def __init__(self, name, options):
        self.name, self.options = name, options

    def inputs(self, tokens, features, classes):
        torch.manual_seed(0)

        def projection():
            like = {"device": self.options.device, "dtype": torch.bfloat16}
            return [
                torch.randn(tokens, features, **like),
                torch.randn(classes, features, **like) / features**0.5,
            ]

        labels = [torch.randint(classes, (tokens,), device=self.options.device)]
        return [x.requires_grad_() for x in projection()] + (
            projection() if self.name == "distillation" else labels
        )

    def prepare(self):
        plain, chunked = ROWS[self.name]()
        self.sides = {"eager": plain}
        for backend in harness.compilers(self.options):
            self.sides[f"plain, {backend}"] = torch.compile(plain, backend=backend, fullgraph=True)
        for name, function in chunked.items():
            self.sides[name] = function
            self.sides[f"{name}, minifuser"] = torch.compile(function, backend="minifuser", fullgraph=True)

    def run(self, side, inputs):
        loss = self.sides[side](*inputs)
        return loss.detach(), *torch.autograd.grad(loss, inputs[:2])

    def milliseconds(self, side, inputs):
        synchronize = torch.get_device_module(self.options.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(STEPS_A_ROUND):
            self.run(side, inputs)
        synchronize()
        return (time.perf_counter() - start) * 1e3 / STEPS_A_ROUND

    def gigabytes(self, side, inputs):
        if self.options.device != "cuda":
            return float("nan")
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - total_bytes(inputs)
        self.run(side, inputs)
        return (torch.cuda.max_memory_allocated() - others) / 1e9

    def measure(self):
        """Eager takes much of the GPU's memory, so nothing runs until this has the GPU to itself."""
        inputs = self.inputs(*(TINY_SIZES if self.options.tiny else SIZES))
        expected = self.run("eager", inputs)
        errors = {side: max(map(relative_error, self.run(side, inputs), expected)) for side in self.sides}
        peaks = {side: self.gigabytes(side, inputs) for side in self.sides}
        rounds = [{side: self.milliseconds(side, inputs) for side in self.sides} for _ in range(ROUNDS)]
        times = {side: statistics.median(each[side] for each in rounds) for side in self.sides}
        wrong = [f"{side} differs from eager by {x:.2g}" for side, x in errors.items() if not x <= TOLERANCE]
        ours = times.get("linear_cross_entropy", times["map_logits, minifuser"])
        row = {"ms": times, "gb": peaks, "ratio": ours / times["eager"], "wrong": "; ".join(wrong)}
        if harness.wants_kernels(self.options, row["ratio"]):
            row["kernels"] = {
                side: Profile(lambda side=side: self.run(side, inputs), self.options.device).slowest()
                for side in self.sides
            }
        torch.cuda.empty_cache()
        return row


def trials(options):
    return [LossTrial(name, options) for name in ROWS]


def describe(row):
    return "".join(f"\n  {side:<34}{ms:8.1f} ms {row['gb'][side]:6.2f} GB" for side, ms in row["ms"].items())


def main():
    parser = harness.parser(__doc__, jobs=1, timeout=240)
    parser.set_defaults(filters=["cross_entropy"])
    return harness.run(trials, describe, parser.parse_args())


if __name__ == "__main__":
    raise SystemExit(main())
