"""The first and second derivatives of a random graph, against torch's, all in fp64.

A graph may compare two values that are nearly equal, or cancel. So torch also runs with each step nudged one
way and then the other, and the distance that its results move is added to the tolerance.
"""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from tests.support.fuzz.cases import evaluate
from tests.support.gradients import derivatives

NUDGE = 1e-13
TOLERANCE = 1e-9  # of the largest magnitude in a result, or of 1
TIGHT = 1e-6  # a check with a wider tolerance shows little

_MOVES = r"ops\.(permute|transpose|flatten|reshape|unsqueeze|expand|slice|select|flip|roll|pad)\(v"
_TORCH = SimpleNamespace(
    **vars(torch)
    | {
        "expand": torch.Tensor.expand,
        "iota": torch.arange,
        "pad": torch.nn.functional.pad,
        "slice": torch.ops.aten.slice,
        "slice_scatter": lambda x, src, *arguments: torch.slice_scatter(x, src.to(x.dtype), *arguments),
    }
)


def in_fp64(case):
    """With no writes, and with the default dtype to be set to fp64 too."""
    steps = [re.sub(r"torch\.b?float\w+", "torch.float64", step) for step in case.steps]
    dtypes = [torch.float64 if n == 0 or x.is_floating_point else x for n, x in enumerate(case.dtypes)]
    runs = [replace(run, shared=run.shared and dtypes[0] == dtypes[1]) for run in case.runs]
    return replace(case, steps=steps, dtypes=dtypes, runs=runs, updates={})


def _inputs(case, run, wanted):
    """Floats with all their digits, so that only the graph and the strides make ties."""
    generator = torch.Generator().manual_seed(run.seed)
    storages = [
        torch.randn(x.shape, dtype=x.dtype, generator=generator) if x.is_floating_point() else x
        for x in run.storages(case.dtypes)
    ]
    return lambda device: [
        x.detach().requires_grad_(x.is_floating_point() and is_wanted)
        for x, is_wanted in zip(run.inputs([x.to(device) for x in storages]), wanted, strict=True)
    ]


def _in_torch(case, nudge, scale, *inputs):
    generator = torch.Generator().manual_seed(0)
    values = {"scale": scale} | {f"v{position}": x for position, x in enumerate(inputs)}
    for position, step in enumerate(case.steps, len(inputs)):
        value = evaluate(step, _TORCH, values)
        if nudge and value.is_floating_point() and not re.match(_MOVES, step):
            noise = torch.randn(value.shape, generator=generator)
            value = value + nudge * noise * (value.detach().abs() + 1)
        values[f"v{position}"] = value
    return [values[name] for name in case.outputs]


def _largest(x):
    return x.detach().abs().max().item() if x.numel() else 0.0


def check_gradients(function, case, run, wanted, device):
    """Gives the number of results that are not all zeros, and of those that it checked tightly."""
    inputs = _inputs(case, run, wanted)
    expected, *nudged = (
        derivatives(partial(_in_torch, case, nudge), [run.scale, *inputs("cpu")])
        for nudge in (0, NUDGE, -NUDGE)
    )
    found = derivatives(function, [run.scale, *inputs(device)])
    checked = tight = 0
    is_finite = all(x.isfinite().all() for x in expected[0])  # the mean of nothing is not
    for order, results in enumerate(zip(found, expected, *nudged, strict=True)):
        for position, (ours, theirs, *others) in enumerate(zip(*results, strict=True)):
            name = f"run {run.seed}, order {order}, result {position} of\n{case}\nwanted {wanted}"
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
            if is_finite and all(x.isfinite().all() for x in (theirs, *others)):
                size = _largest(theirs)
                bound = TOLERANCE * max(size, 1) + 4 * max(_largest(x - theirs) for x in others)
                assert (error := _largest(ours.cpu() - theirs)) <= bound, f"{error:.3g} > {bound:.3g}: {name}"
                checked += size > TIGHT
                tight += size > TIGHT and bound < TIGHT * max(size, 1)
    return checked, tight
