"""A call like an earlier one takes a shortcut. Whatever differs must still be noticed."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import minifuser as mf
from tests.support import DEVICE
from tests.support.nn import NORMS, SHAPE, check_step, fused, pair, sample, step

each_norm = pytest.mark.parametrize("name", NORMS)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    return torch.stack([x, x], -1)[..., 0]


def negated(x):
    return torch._neg_view(-x)


LAYOUTS = pytest.mark.parametrize("relaid", [misaligned, strided, negated])


def warm_pair(name):
    ours, theirs = pair(name)
    for _ in range(2):
        check_step(ours, theirs, sample())
    return ours, theirs


@each_norm
def test_shapes_that_take_turns_build_no_signature(name, monkeypatch):
    ours, theirs = pair(name)
    inputs = [sample(), sample(2, *SHAPE[1:])]
    for x in inputs:
        check_step(ours, theirs, x)
    monkeypatch.delattr("minifuser.runtime.executor.Executor.call_for")
    for x in inputs:
        check_step(ours, theirs, x)


@each_norm
@LAYOUTS
def test_another_layout_of_the_input_or_its_gradient(name, relaid):
    ours, theirs = warm_pair(name)
    check_step(ours, theirs, sample(), dy=relaid(sample(seed=1)))
    check_step(ours, theirs, relaid(sample()))


@LAYOUTS
def test_saved_tensors_that_come_back_in_another_layout(relaid):
    ours, theirs = warm_pair("LayerNorm")
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, relaid), fused():
        actual = step(ours, sample())
    assert_close(actual, step(theirs, sample()))


def test_a_weight_that_moves_between_the_passes():
    def gradient(module):
        x = sample().requires_grad_()
        output = module(x)
        module.weight.data = strided(module.weight.data)
        return torch.autograd.grad(output, x, sample(seed=1))

    assert_close(*map(gradient, warm_pair("LayerNorm")))


def test_each_choice_of_gradients_in_turn():
    ours, theirs = warm_pair("LayerNorm")
    for choice in (0b000, 0b111, 0b011, 0b101, 0b110, 0b001, 0b010, 0b100, 0b111):
        for module in (ours, theirs):
            module.weight.requires_grad_(bool(choice & 2))
            module.bias.requires_grad_(bool(choice & 1))
        check_step(ours, theirs, sample(), input_grad=bool(choice & 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_in_turn(mode):
    ours, theirs = warm_pair("LayerNorm")
    with mode():
        check_step(ours, theirs, sample())
    check_step(ours, theirs, sample())


def test_autocast_in_turn():
    ours, theirs = pair("LayerNorm", dtype=torch.bfloat16)
    for autocast in (None, torch.bfloat16, None, torch.bfloat16):
        check_step(ours, theirs, sample(dtype=torch.bfloat16), autocast=autocast)


def test_a_weight_alone_then_a_bias_alone_then_another_eps():
    x, parameter = sample(), sample(8)
    for arguments in [(parameter, None, 1e-5), (None, parameter, 1e-5), (None, parameter, 0.5)]:
        with fused():
            actual = mf.nn.functional.layer_norm(x, (8,), *arguments)
        assert_close(actual, torch.nn.functional.layer_norm(x, (8,), *arguments))


def test_another_normalized_shape_on_the_same_input():
    for shape in (SHAPE[-1:], SHAPE[-2:]):
        with fused():
            actual = mf.nn.functional.layer_norm(sample(), shape)
        assert_close(actual, torch.nn.functional.layer_norm(sample(), shape))


def test_cpu_tensors_go_back_to_pytorch_when_emulation_ends(monkeypatch):
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)
    ours, theirs = (module.cpu() for module in pair("LayerNorm"))
    x, dy = sample().cpu().requires_grad_(), sample(seed=1).cpu()
    with mf.emulate(), fused():
        step(ours, x, dy)
        pending = ours(x)
    launches = mf.stats().launches
    assert_close(torch.autograd.grad(pending, x, dy), torch.autograd.grad(theirs(x), x, dy))
    assert_close(step(ours, x, dy), step(theirs, x, dy))
    assert mf.stats().launches == launches


def test_no_tensor_outlives_its_step():
    gc.disable()
    try:
        module, x = mf.nn.LayerNorm(8, device=DEVICE), sample(3, 8).requires_grad_()
        output = module(x)
        output.backward(x.detach(), retain_graph=True)
        references = list(map(weakref.ref, (x, output, module.weight)))
        del module, x, output
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
