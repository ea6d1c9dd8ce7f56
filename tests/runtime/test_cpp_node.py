"""`Options.cpp_node`. The first step of each kind runs in Python, and later ones in C++."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from minifuser.options import default
from tests.support.tracing import counted, values


def layer_norm(x, weight, bias):
    return F.layer_norm(x, [32], weight, bias)


@pytest.fixture(params=["jit", "mf.nn"])
def norm(request, monkeypatch):
    monkeypatch.setattr(default, "options", mf.Options(cpp_node=True))
    return (
        mf.jit(layer_norm)
        if request.param == "jit"
        else lambda x, *rest: mf.nn.functional.layer_norm(x, [32], *rest)
    )


def step(function, x, upstream=None, **options):
    inputs = [x.detach().requires_grad_(), values(32, seed=1, grad=True), values(32, seed=2, grad=True)]
    y = function(*inputs)
    gradients = torch.autograd.grad(
        y, inputs, torch.cos(y.detach()) if upstream is None else upstream, **options
    )
    if options.get("create_graph"):
        gradients = torch.autograd.grad(gradients[0].square().sum(), inputs[:2])
    return y, gradients


def check(norm, *arguments, **options):
    ours = step(norm, *arguments, **options)
    assert_close(ours, step(layer_norm, *arguments, **options), rtol=1e-4, atol=1e-4)
    return ours[0].grad_fn.name()


def test_it_changes_no_result(norm):
    names = [check(norm, values(8, 32, seed=seed)) for seed in range(3)]
    assert ["CppNode" in name for name in names[1:]] == [torch.cuda.is_available()] * 2


@pytest.mark.gpu
def test_calls_unlike_the_first_are_right(norm):
    x = values(8, 32)
    check(norm, x)
    with counted() as growth:
        assert "CppNode" in check(norm, x)
    assert growth.launches == 3
    check(norm, x, torch.ones((), device="cuda").expand(8, 32))
    check(norm, x, create_graph=True)
    check(norm, x, values(3, 8, 32), is_grads_batched=True)
    check(lambda *inputs: checkpoint(norm, *inputs, use_reentrant=False), x)
    for other in (values(257)[1:].view(8, 32), values(32, 8).T, values(5, 32)):
        check(norm, other)
    with torch.cuda.stream(torch.cuda.Stream()):
        check(norm, values(8, 32))
    with torch.autocast("cuda"):
        check(norm, x)


@pytest.mark.gpu
def test_the_node_takes_over_inside_a_checkpoint(norm):
    def layers(x, *rest):
        for _ in range(3):
            x = checkpoint(lambda x: norm(x, *rest).sin(), x, use_reentrant=False)
        return x

    def expected(x, *rest):
        for _ in range(3):
            x = layer_norm(x, *rest).sin()
        return x

    assert_close(step(layers, values(6, 32)), step(expected, values(6, 32)), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_a_saved_input_that_is_overwritten_is_refused(norm):
    check(norm, values(8, 32))
    x = values(8, 32, grad=True)
    y = norm(x, values(32, grad=True), values(32, grad=True))
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
