"""A trial of one function's forward and backward, compiled and in eager, in device time."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks import harness
from benchmarks.profiles import Profile
from benchmarks.timing import Timer, rotation, total_bytes

CACHED_BYTES = 2e9  # that a worker may keep, since all share one GPU


@dataclass
class Case:
    name: str
    fn: Callable  # a tensor that it updates is returned too
    make: Callable  # () -> fresh arguments; the tensors that require grad make it a step
    linear: bool = False  # so its backward need not read its inputs
    random: bool = False  # so only its results' sizes can be compared
    make_wide: Callable | None = None  # in fp32, in case torch lacks the op for `make`'s dtype


def step(function, arguments, incoming=None):
    """The results, the gradients that came in for them, and those that went out."""
    results = tree_leaves(function(*arguments))
    roots = [x for x in results if x.requires_grad]
    if not roots:
        return results, [], []
    incoming = incoming or [torch.randn_like(x) for x in roots]
    leaves = [x for x in tree_leaves(arguments) if x.requires_grad]
    outgoing = torch.autograd.grad(roots, leaves, incoming, materialize_grads=True)
    return [x.detach() for x in results], incoming, list(outgoing)


def relative_error(actual, expected, random=False):
    actual, expected = (x.float().nan_to_num(1e4, 1e4, -1e4) for x in (actual, expected))
    difference = (actual.norm() - expected.norm()).abs() if random else (actual - expected).norm()
    return (difference / expected.norm().clamp(min=1e-20)).item()


def widened(x):
    wide = {2: torch.float32, 4: torch.float64}.get(x.itemsize) if x.is_floating_point() else None
    # Contiguous, since torch 2.11's channels-last gradient of a padded avg_pool2d is wrong on CUDA.
    return x.detach().to(wide or x.dtype).contiguous().requires_grad_(x.requires_grad)


@functools.cache
def gpu_timer():
    """A backward can be captured only if its leaves were made on the capturing stream, so all runs there."""
    timer = Timer()
    torch.cuda.set_stream(timer.stream)
    Profile(lambda: torch.ones(1, device="cuda"))  # the first takes seconds
    return timer


@contextlib.contextmanager
def refusing_to_synchronise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class StepTrial:
    """It keeps no tensors between `prepare` and `measure`."""

    def __init__(self, case, options, beside_copy=False):
        self.case, self.name, self.options, self.beside_copy = case, case.name, options, beside_copy
        self.make, self.on_gpu, self.row = case.make, options.device == "cuda", {}

    def arguments(self, seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        with torch.device(self.options.device):
            arguments = self.make()
        return tree_map(torch.Tensor.detach, arguments) if self.options.inference else arguments

    def prepare(self):
        with self.device():
            self.compile_and_check()

    def measure(self, capture=True):
        with self.device():
            return self.timed_row(capture and self.capturable)

    @contextlib.contextmanager
    def device(self):
        timer = self.on_gpu and gpu_timer()
        yield
        if timer:
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > CACHED_BYTES:
                timer.release_memory()

    def compile_and_check(self):
        try:
            results, incoming, outgoing = step(self.case.fn, arguments := self.arguments(seed=0))
        except RuntimeError:
            if not self.case.make_wide:
                raise
            self.make, self.row["note"] = self.case.make_wide, "in fp32"
            results, incoming, outgoing = step(self.case.fn, arguments := self.arguments(seed=0))
        inputs = tree_leaves(arguments)
        reads = 2 if outgoing and not self.case.linear else 1
        self.bytes = total_bytes(inputs * reads + results + incoming + outgoing)
        self.incoming_layouts = [torch.empty_like(x, device="meta") for x in incoming]
        halves = any(x.is_floating_point() and x.itemsize < 4 for x in inputs + results)
        self.tolerance = (0.5 if self.options.tiny else 0.1) if self.case.random else 0.02 if halves else 1e-3
        self.sides = {"eager": self.case.fn}
        for name in harness.compilers(self.options):
            self.sides[name] = torch.compile(self.case.fn, backend=name, dynamic=False)
        ours, _, our_outgoing = step(self.sides["minifuser"], self.arguments(seed=0), incoming)
        self.row["wrong"] = self.mismatch(ours + our_outgoing, results + outgoing, incoming)
        del ours, our_outgoing, results, outgoing
        if self.options.inductor:
            step(self.sides["inductor"], arguments, incoming)
        self.capturable = self.on_gpu and not self.synchronises(arguments, incoming)

    def mismatch(self, ours, eager, incoming):
        """A guard against timing a wrong kernel. Where eager is far off itself, a wider run decides."""
        for position, (actual, expected) in enumerate(zip(ours, eager, strict=True)):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return f"result {position} is {actual.dtype} of {list(actual.shape)}"
            if (error := relative_error(actual, expected, self.case.random)) <= self.tolerance:
                continue
            with contextlib.suppress(RuntimeError):  # the function may fix its own dtypes
                results, _, outgoing = step(
                    self.case.fn, *tree_map(widened, (self.arguments(seed=0), incoming))
                )
                errors = [relative_error(x, (results + outgoing)[position]) for x in (actual, expected)]
                if not self.case.random and errors[0] <= 2 * errors[1] + self.tolerance:
                    continue
            return f"result {position} differs from eager's by {error:.2g}"
        return None

    def synchronises(self, arguments, incoming):
        try:
            with refusing_to_synchronise():
                for function in self.sides.values():
                    step(function, arguments, incoming)
        except RuntimeError:
            return True
        return False

    def input_set(self):
        device = self.options.device
        return self.arguments(), [torch.randn_like(x, device=device) for x in self.incoming_layouts]

    def timed_row(self, capture):
        input_sets = rotation(self.input_set, self.bytes) if self.on_gpu else [self.input_set()]
        calls = {name: functools.partial(step, function) for name, function in self.sides.items()}
        timed = self.replayed if capture else self.profiled
        times = {name: max(timed(call, input_sets), 0.1) for name, call in calls.items()}
        row = self.row | {"us": times, "ratio": times["minifuser"] / times["eager"], "captured": capture}
        listed = harness.wants_kernels(self.options, row["ratio"])
        if listed or self.beside_copy:
            profiles = {name: self.profile(call, input_sets[:1]) for name, call in calls.items()}
            row["launches"] = {name: len(profile.kernels) for name, profile in profiles.items()}
        if listed:
            row["kernels"] = {name: profile.slowest() for name, profile in profiles.items()}
        if self.beside_copy:
            row["copy_us"] = gpu_timer().copy_microseconds(self.bytes) if self.on_gpu else math.nan
        return row

    def profile(self, call, input_sets):
        return Profile(lambda: [call(*inputs) for inputs in input_sets], self.options.device)

    def profiled(self, call, input_sets):
        return self.profile(call, input_sets).microseconds() / len(input_sets)

    def replayed(self, call, input_sets):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(*input_sets[0])
        torch.cuda.synchronize()
        replays = min(15, max(3, int(0.02 / (time.perf_counter() - start) / len(input_sets))))
        try:
            return gpu_timer().microseconds(call, input_sets, replays)
        except Exception as error:
            raise harness.CaptureError(error) from error


def parser(description, **defaults):
    parser = harness.parser(description, **defaults)
    parser.add_argument("--inference", action="store_true", help="time the forward alone, with no gradients")
    return parser


def notes(row):
    return "".join(f" ({note})" for note in (row.get("note"), not row["captured"] and "profiled") if note)
