"""What the tests share: building a fusion from example inputs, and the numerics contract."""

import functools
import math
import os
from pathlib import Path

import pytest
import torch

import minifuser as mf
from minifuser.ir.dtypes import number_dtype
from minifuser.ir.reference import evaluate

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_THOROUGH = DEVICE == "cuda" or "MINIFUSER_THOROUGH" in os.environ

# The contract's "few": the steps of a fused formula each round, and a sum rounds at each level of its tree.
FEW_ULPS = 4


def flatten(results):
    """One result or nested tuples of them, as a list without the `None`s."""
    if isinstance(results, tuple | list):
        return [leaf for result in results for leaf in flatten(result)]
    return [] if results is None else [results]


def declare(example, concrete=False):
    if isinstance(example, torch.Tensor):
        return mf.makeConcreteTensor(list(example.shape) if concrete else [-1] * example.ndim, example.dtype)
    return mf.makeScalar(number_dtype(example))


def build(fn, inputs, concrete=False):
    """The fusion of `fn`, with a symbolic input for each tensor or number. A `None` reaches `fn` as it is."""
    fusion = mf.Fusion()
    with mf.FusionGuard(fusion):
        arguments = [None if example is None else declare(example, concrete) for example in inputs]
        for argument in flatten(arguments):
            fusion.addInput(argument)
        for output in flatten(fn(*arguments)):
            fusion.addOutput(output)
    return fusion


def to_device(example):
    """On DEVICE, with the same strides and storage offset, which `Tensor.to` does not keep."""
    if not isinstance(example, torch.Tensor) or example.device.type == DEVICE:
        return example
    storage = torch.empty(0, dtype=example.dtype).set_(example.untyped_storage()).to(DEVICE)
    return storage.as_strided(example.shape, example.stride(), example.storage_offset())


def copy_of(example, float_dtype=None):
    """A copy that an oracle may write to, with floats as `float_dtype` if that is given."""
    if not isinstance(example, torch.Tensor):
        return example
    return (
        example.to(float_dtype, copy=True) if float_dtype and example.is_floating_point() else example.clone()
    )


def ulp(magnitude, dtype):
    limits = torch.finfo(dtype)
    return 2.0 ** (math.frexp(max(magnitude, limits.tiny))[1] - 1) * limits.eps


def _largest(values):
    finite = values[values.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def assert_within_contract(actual, reference_fp64, eager, largest_term=None, name="output"):
    """The numerics contract: the largest error is at most twice eager's, plus one ulp of the output's largest
    magnitude, plus a few compute-type ulps of `largest_term` summed (by default, that same magnitude)."""
    dtype = eager.dtype
    assert actual.dtype == dtype, f"{name}: expected {dtype}, got {actual.dtype}"
    assert actual.shape == eager.shape, f"{name}: expected shape {eager.shape}, got {actual.shape}"
    actual, reference, eager = (tensor.detach().cpu() for tensor in (actual, reference_fp64, eager))
    if not dtype.is_floating_point:
        # Eager may compare after rounding, where fp64 does not. Either answer is right.
        wrong = (actual != reference.to(dtype)) & (actual != eager)
        assert not wrong.any(), f"{name}: {_first(wrong, actual, reference)}"
        return

    actual, reference, eager = actual.double(), reference.double(), eager.double()
    rounded = reference.to(dtype).double()
    special = ~(actual.isfinite() & rounded.isfinite())
    wrong = special & ~_same(actual, rounded)
    if dtype != torch.float16:  # where eager overflows fp32 on the way, so may we; fp16 is no excuse
        wrong &= ~_same(actual, eager) | eager.isfinite()
    assert not wrong.any(), f"{name}: NaN or infinity: {_first(wrong, actual, reference)}"

    saturated = (reference.abs() > torch.finfo(dtype).max) & ~special
    reference = torch.where(saturated, rounded, reference)
    actual, reference, eager = (tensor.masked_fill(special, 0) for tensor in (actual, reference, eager))
    magnitude = _largest(reference)
    compute_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    bound = (
        2 * _largest(eager - reference)
        + ulp(magnitude, dtype)
        + FEW_ULPS * ulp(max(magnitude, float(largest_term or 0)), compute_dtype)
    )
    error = (actual - reference).abs()
    wrong = error > bound
    assert not wrong.any(), (
        f"{name}: error {error.max():.3g} > {bound:.3g}: {_first(wrong, actual, reference)}"
    )


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _first(wrong, actual, reference):
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} differ; "
        f"at {index} expected {reference[index].item()}, got {actual[index].item()}"
    )


def run(fn, inputs):
    """The outputs of `fn` as a fusion, on DEVICE."""
    return mf.FusionExecutorCache(build(fn, inputs)).runFusionWithInputs(
        flatten([to_device(x) for x in inputs])
    )


def _compare(execute, torch_fn, inputs, largest_term, names):
    wide_inputs = [copy_of(example, torch.float64) for example in inputs]
    eager_inputs = [copy_of(example) for example in inputs]
    references, eager = flatten(torch_fn(*wide_inputs)), flatten(torch_fn(*eager_inputs))
    outputs = execute(flatten(inputs))
    assert len(outputs) == len(eager), f"expected {len(eager)} outputs, got {len(outputs)}"
    for position, results in enumerate(zip(outputs, references, eager, strict=True)):
        assert_within_contract(*results, largest_term, names[position] if names else f"output {position}")
    for position, results in enumerate(zip(inputs, wide_inputs, eager_inputs, strict=True)):
        if isinstance(results[0], torch.Tensor):
            assert_within_contract(*results, name=f"input {position} after the call")
    return outputs


def check_run(executor, torch_fn, inputs, launches=None, largest_term=None, names=None):
    """Runs `executor` on DEVICE. Its outputs, and its inputs afterwards, must match those of `torch_fn`."""
    inputs = [to_device(example) for example in inputs]
    before = mf.stats().launches
    outputs = _compare(executor.runFusionWithInputs, torch_fn, inputs, largest_term, names)
    launched = mf.stats().launches - before
    assert launches is None or launched <= launches, f"expected at most {launches} launches, got {launched}"
    return outputs


def check(fn, torch_fn, inputs, launches=None, largest_term=None, names=None):
    """Builds `fn`, checks one run against `torch_fn`, and returns the executor for more `check_run`s."""
    executor = mf.FusionExecutorCache(build(fn, inputs))
    check_run(executor, torch_fn, inputs, launches, largest_term, names)
    return executor


def check_graph(fn, torch_fn, inputs, largest_term=None, names=None):
    """`check` with the reference evaluator in place of kernels. It compiles nothing, so it suits sweeps over
    the options of an op. The graph is checked with symbolic sizes, then with concrete ones."""
    for concrete in (False, True):
        execute = functools.partial(evaluate, build(fn, inputs, concrete))
        _compare(execute, torch_fn, [copy_of(example) for example in inputs], largest_term, names)


def assert_refused(fn, inputs, message):
    """Sizes that do not fit: a `GraphError` if they are declared, an `InputError` if they are symbolic."""
    with pytest.raises(mf.GraphError, match=message):
        build(fn, inputs, concrete=True)
    with pytest.raises(mf.InputError, match=message):
        run(fn, inputs)


def randn(*shape, dtype=torch.float32, seed=0):
    """Seeded normal values on the CPU. Equal shapes need different seeds to differ."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
