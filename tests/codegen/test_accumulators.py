"""Accumulators start from their identities, and the mean of equal values is exact."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.codegen.helpers import helpers_for
from minifuser.devices import nvrtc
from minifuser.scheduler.device import TINY
from tests.support import DEVICE, build, check, randn, run, to_device
from tests.support.schedules import covering_executors

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16

SHAPES = [(10, 10), (300, 10), *[(4096, 4096)] * (DEVICE == "cuda")]


def both_ways(ops, name, x):
    return getattr(ops, name)(x, 0), getattr(ops, name)(x, 1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["prod", "all", "amax", "amin", "argmax"])
def test_a_column_reduction_starts_from_its_identity(name, shape):
    """No result here would survive a start from 0."""
    x = randn(*shape)
    x = {"prod": (x > 0) * 2.0 - 1, "all": x < 100, "amin": x + 100}.get(name, x - 100)
    check(lambda x: both_ways(mf, name, x), lambda x: both_ways(torch, name, x), [x])


def ptx_of(source):
    library, _ = nvrtc.library()
    program = library.createProgram(source, "test.cu", [], [])
    library.compileProgram(program, ["--std=c++17", "--device-as-default-execution-space"])
    ptx = library.getPTX(program)
    library.destroyProgram(program)
    return ptx.decode() if isinstance(ptx, bytes) else ptx


def test_nvrtc_gives_every_column_its_identity():
    """The emulator cannot show this. A kernel's own declarations go into a probe, which NVRTC folds."""
    x = randn(300, 10)
    (segment,) = mf.FusionExecutorCache(build(lambda x: both_ways(mf, "prod", x), [x])).explain([x]).segments
    assert segment.schedule.items > 1
    declarations = re.search(r"ColumnSums column_sums\[.*\n.*\n", segment.source)[0]
    probe = f"""extern "C" __global__ void probe(float* out) {{
        {declarations}
        float ones = 0;
        #pragma unroll
        for (int n = 0; n < ITEMS * VECTOR; ++n) ones += bit_cast<float>(column_sums[n / VECTOR][n % VECTOR]);
        *(int*)out = ones == ITEMS * VECTOR ? 12345 : 54321;
    }}"""
    ptx = ptx_of(segment.source[: segment.source.index("struct Params")] + probe)
    assert "12345" in ptx and "54321" not in ptx


def test_no_accumulator_has_default_member_initialisers():
    names = "Sum PairSum ScaledSum Mean Product Max Min ArgMax Moments ExpSum LogSum"
    structs = re.findall(r"struct [^\n]*{\n(.*?)\n};", helpers_for(names), re.DOTALL)
    accumulators = [body for body in structs if "merge(" in body]
    assert len(accumulators) == len(names.split())
    for body in accumulators:
        assert "identity()" in body
        assert not re.search(r"^  (T|Bits|long long) \w+(, \w+)* =", body, re.MULTILINE), body


def constant_rows(width, dtype):
    limits = torch.finfo(dtype)
    values = [1.2345, 3001.7, -0.1, 0.0, limits.min, limits.max / 77, limits.tiny * 0.3, 1.999]
    return torch.tensor(values, dtype=f64).to(dtype)[:, None].repeat(1, width)


def statistics(x):
    normalized, mean, _ = mf.layer_norm(x, [0], eps=1e-12)
    return normalized, mean, mf.var(x, 1, correction=0)


def assert_exact(outputs, x, note=""):
    normalized, mean, variance = (output.cpu() for output in outputs)
    assert torch.equal(mean.to(f64), x[:, :1].to(f64)), note
    assert not normalized.any() and not variance.any(), note


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(f32, 4190), (f32, 7), (f64, 4190), (f16, 4190), (f16, 40001), (bf16, 4190), (bf16, 70003)],
)
def test_a_constant_row_normalises_to_zero(dtype, width):
    x = constant_rows(width, dtype)
    assert_exact(run(statistics, [x]), x)


@pytest.mark.parametrize("layout", ["rows", "columns"][: 1 + (DEVICE == "cuda")])
def test_a_constant_row_under_every_kind_of_schedule(layout):
    x = constant_rows(203, f32).repeat(3, 1)
    x = x.t().contiguous().t() if layout == "columns" else x
    for schedule, executor in covering_executors(statistics, [x], "constant"):
        assert_exact(executor.runFusionWithInputs([to_device(x)]), x, str(schedule))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: mf.batch_norm(x, None, None, None, None, True, eps=1e-12),
        lambda x: mf.instance_norm(x, eps=1e-12),
        lambda x: mf.group_norm(x, 4, eps=1e-12),
    ],
    ids=["batch", "instance", "group"],
)
def test_a_blank_image_normalises_to_zero(norm, memory_format, any_size):
    x = torch.full((3, 40, 23, 27), 3001.7).contiguous(memory_format=memory_format)
    executor = mf.FusionExecutorCache(build(norm, [x]), device_model=TINY)
    output, mean, _ = executor.runFusionWithInputs([to_device(x)])
    assert not output.any() and (mean.cpu() == x.flatten()[0]).all()


def test_a_row_that_is_almost_constant_is_not_taken_for_one():
    x = torch.full((4, 4190), 2.0)
    x[0, 0], x[1, -1], x[2, 77], x[3, 5] = 3.0, -2.0, math.inf, math.nan
    check(lambda x: mf.var_mean(x, 1), lambda x: (x.var(1), x.mean(1)), [x])


def test_a_traced_norm_of_a_constant_row_and_its_gradient():
    x = to_device(torch.full((4, 4190), 1.2345))
    weight = to_device(torch.ones(4190)).requires_grad_()
    output = torch.compile(lambda x, w: F.layer_norm(x, [4190], w, eps=1e-12), backend="minifuser")(x, weight)
    output.backward(to_device(randn(4, 4190)))
    assert not output.any() and not weight.grad.any()
