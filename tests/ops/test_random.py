"""Random numbers and dropout. The statistical bounds are five standard deviations, under a fixed seed."""

import math

import pytest
import torch

import minifuser as mf
from tests.support import DEVICE, build, randn, run

COUNT = 1 << 15
NOISE = 5 / math.sqrt(COUNT)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_distributions():
    def program():
        return [mf.rand([COUNT], dtype) for dtype in (None, torch.float64, torch.bfloat16)], mf.randn([COUNT])

    *uniforms, normal = (output.cpu() for output in run(lambda x: program(), [torch.ones(1)]))
    assert [sample.dtype for sample in uniforms] == [torch.float32, torch.float64, torch.bfloat16]
    for sample in uniforms:
        assert sample.min() >= 0 and sample.max() < 1
        assert (sample.double().histc(4, 0, 1) / COUNT - 0.25).abs().max() < NOISE / 2
    assert abs(normal.mean()) < NOISE and abs(normal.std() - 1) < NOISE
    assert abs((normal.abs() < 1).double().mean() - 0.6827) < NOISE / 2
    streams = torch.stack([*(sample.float() for sample in uniforms), normal, uniforms[0].roll(1)])
    assert (torch.corrcoef(streams) - torch.eye(5)).abs().max() < NOISE


def test_dropout_follows_the_seed_and_its_probability():
    x = randn(128, 256).to(DEVICE)
    executor = mf.FusionExecutorCache(build(mf.dropout, [x, 0.5]))
    for p in (0.0, 0.1, 0.5, 0.999, 1.0):
        output, mask = executor.runFusionWithInputs([x, p])
        assert abs(mask.double().mean() - (1 - p)) <= NOISE * math.sqrt(p * (1 - p))
        torch.testing.assert_close(output, torch.where(mask, x.double() / (1 - p), 0).float())

    def mask_after(seed):
        torch.manual_seed(seed)
        return executor.runFusionWithInputs([x, 0.5])[1]

    assert torch.equal(mask_after(1), mask_after(1))
    assert not torch.equal(mask_after(1), mask_after(2))
    assert not torch.equal(mask_after(1), executor.runFusionWithInputs([x, 0.5])[1])


def test_forward_and_backward_agree_after_a_transpose():
    def program(x, dy):
        result = mf.dropout(mf.transpose(x, 0, 1), 0.25)
        return result.output, mf.dropout_backward(dy, result.mask, 1 / 0.75), mf.sum(result.mask, 0)

    ones = torch.ones(24, 40, dtype=torch.float16)
    output, gradient, kept = run(program, [ones, ones.T.contiguous()])
    assert torch.equal(output, gradient)
    assert torch.equal((output != 0).sum(0), kept)
    assert output.unique().tolist() == [0, torch.tensor(1 / 0.75).half().item()]


@pytest.mark.parametrize("options", [{"p": 0}, {"p": 0.5, "training": False}], ids=str)
def test_dropout_that_is_off_draws_nothing(options):
    fusion = build(lambda x: mf.dropout(x, **options), [randn(3)])
    assert fusion.outputs[0].value is fusion.inputs[0]
    assert all(value.op != "random" for value in fusion.values())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: mf.dropout(x, 1.5), "p: expected a probability from 0 to 1, got 1.5"),
        (lambda x: mf.dropout(x > 0), "x: expected a floating-point tensor"),
        (lambda x: mf.dropout_backward(x, x[0] > 0, 2.0), "mask: expected 1 dims, got 0"),
        (lambda x: mf.rand([2], torch.int64), "dtype: expected a floating-point type"),
    ],
)
def test_errors(program, message):
    with pytest.raises(mf.GraphError, match=message):
        build(program, [randn(3)])
