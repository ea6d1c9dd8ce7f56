"""An executor inside traced code. MINIFUSER_SLOW_TRACERS=1 adds the slow tests, as a GPU always does."""

import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from tests.support import DEVICE, ROOT
from tests.support.executors import executor_for
from tests.support.gradients import layer_norm, torch_layer_norm
from tests.support.tracing import counted, results_and_gradients, strict, values

slow = pytest.mark.skipif(
    DEVICE == "cpu" and not os.environ.get("MINIFUSER_SLOW_TRACERS"), reason="set MINIFUSER_SLOW_TRACERS=1"
)


def inductor(function):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, dynamic=True)


def exported(function):
    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return lambda *inputs: torch.export.export(Wrapper(), copy.deepcopy(inputs)).module()(*inputs)


every_tracer = pytest.mark.parametrize("trace", [partial(strict, dynamic=True), mf.jit, inductor, exported])


class Block(torch.nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.weight, self.bias = (torch.nn.Parameter(values(8, seed=seed)) for seed in (1, 2))
        self.norm = norm or executor_for(layer_norm, [values(5, 8), self.weight, self.bias])

    def forward(self, x):
        return self.norm(x + 1, self.weight, self.bias)[0].tanh()


def check_block(traced, rows):
    inputs, expected = [values(rows, 8, grad=True)], Block(lambda *inputs: [torch_layer_norm(*inputs)])
    assert_close(results_and_gradients(traced, inputs), results_and_gradients(expected, inputs))


def test_it_fuses_with_its_neighbours():
    traced = strict(Block())
    with counted() as growth:
        check_block(traced, 5)
    assert (growth.launches, growth.fallbacks) == (3, 0)


def test_another_executor_is_traced_again():
    block, x = Block(), values(5, 8)
    traced = mf.jit(block, options={"strict": True})
    check_block(traced, 5)
    block.norm = executor_for(lambda x, weight, bias: x * weight + bias, [x, block.weight, block.bias])
    assert_close(traced(x), ((x + 1) * block.weight + block.bias).tanh())


@pytest.mark.parametrize("trace", [strict, pytest.param(inductor, marks=slow)])
def test_floats_that_change_are_not_traced_again(trace):
    def formula(scale, x, shift):
        return (x * scale + shift) ** 2

    executor = executor_for(formula, [0.5, values(5, 8), 0.5])
    traced = trace(lambda x, scale: executor(scale, x, x.shape[0] ** -0.5)[0])
    with torch._dynamo.config.patch(recompile_limit=2):
        for rows in (5, 6, 7):
            inputs = [values(rows, 8, grad=True), rows / 10]
            expected = results_and_gradients(lambda x, scale: formula(scale, x, len(x) ** -0.5), inputs)
            assert_close(results_and_gradients(traced, inputs), expected)


def test_a_call_with_no_gradients_runs_between_graphs():
    x = values(5, 8)
    executor = executor_for(lambda x: x * 2, [x])
    torch._dynamo.reset()
    assert_close(torch.compile(lambda x: executor.runFusionWithInputs([x])[0], backend="eager")(x), x * 2)


def _export(block):
    return torch.export.export(block, (values(5, 8),), dynamic_shapes=[{0: torch.export.Dim("rows")}])


def test_export():
    program = _export(Block())
    assert sum(node.target is torch.ops.minifuser.fusion.default for node in program.graph.nodes) == 1
    check_block(program.module(), 7)


@slow
def test_an_exported_program_loads_in_another_process(tmp_path):
    torch.export.save(_export(Block()), path := tmp_path / "block.pt2")
    x = values(7, 8, grad=True)
    torch.save((x, torch.autograd.grad(Block()(x).sum(), x)[0]), tmp_path / "example.pt")
    script = (
        "import sys, torch, minifuser; x, expected = torch.load(sys.argv[2]); "
        "torch.export.load(sys.argv[1]).module()(x).sum().backward(); "
        "torch.testing.assert_close(x.grad, expected)"
    )
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "example.pt"], check=True, cwd=ROOT)


@slow
@pytest.mark.parametrize("trace", [partial(strict, dynamic=True), inductor])
def test_dynamic_sizes(trace):
    traced = trace(Block())
    for rows in (5, 7, 1):
        check_block(traced, rows)


@slow
@every_tracer
def test_writes_draws_and_scalars(trace):
    def formula(x, mean, variance, scale, count, flag):
        y = mf.batch_norm(x, None, None, mean, variance, True).output
        return mf.dropout(y * scale).output[:, :count], mf.where(flag, y, 0) * mean, mf.argmax(x, 1)

    def gradient(outputs):
        return torch.autograd.grad((outputs[0] ** 3).sum() + (outputs[1] ** 3).sum(), x)

    x, ours = values(5, 8, dtype=torch.float64, grad=True), [values(8).double().abs() for _ in range(2)]
    theirs, executor = copy.deepcopy(ours), executor_for(formula, [x, *ours, 0.5, 3, True])
    traced = trace(lambda x, *running: executor(x, *running, 2.0, x.shape[0] - 1, True))
    for _ in range(2):
        outputs, old_mean = traced(x, *ours), theirs[0].clone()
        y, is_kept = F.batch_norm(x, *theirs, training=True), outputs[0] != 0
        expected = y[:, :4] * 4 * is_kept, y * old_mean, x.argmax(1)
        assert 0 < is_kept.sum() < 20 and not ours[0].requires_grad
        assert_close([outputs, ours, gradient(outputs)], [expected, theirs, gradient(expected)])


@slow
@every_tracer
def test_layouts_and_broadcasts(trace):
    x = values(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    inputs = [x, values(1, 3, 1, 1, grad=True)]
    executor = executor_for(lambda x, y: [x * y, mf.sum(x, 1, True), x], inputs)
    found, expected = (results_and_gradients(f, inputs) for f in (trace(lambda *xs: executor(*xs)), executor))
    assert_close(found, expected, check_stride=True)
    assert found[0].stride() == found[3].stride() == x.stride()


@slow
@pytest.mark.parametrize("trace", [lambda function: function, strict, mf.jit, inductor])
def test_a_checkpoint_replays_the_draws(trace):
    x = values(64, grad=True)
    executor = executor_for(lambda x: mf.dropout(x * x).output, [x])
    y = trace(lambda x: checkpoint(lambda x: executor(x + 0)[0], x, use_reentrant=False))(x)
    assert_close(torch.autograd.grad(y, x, x)[0], 2 * y)
