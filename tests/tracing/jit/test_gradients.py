"""`mf.jit` with gradients that are absent, differentiable or batched."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from tests.support import DEVICE
from tests.support.tracing import values

pytestmark = pytest.mark.filterwarnings("error:jit ")


def second_derivative(y, x):
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return slope, *torch.autograd.grad(slope.square().sum(), x)


def test_create_graph_uses_the_state_of_the_forward_pass():
    class Model(nn.Module):
        def forward(self, x):
            return x.pow(self.power) * self.gain

    model, x = Model(), values(4, grad=True)
    model.gain, model.power = values(4, seed=1), 3
    results = mf.jit(model)(x), model(x)
    model.gain, model.power = values(4, seed=2), 2
    assert_close(*[second_derivative(y, x) for y in results])


def test_create_graph_in_threads():
    model = nn.LayerNorm(8).to(DEVICE)
    fused, weight = mf.jit(model), model.weight

    def penalty(f):
        return second_derivative(f(x := values(4, 8, grad=True)).sin(), x)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(penalty, [fused] * 8)), [penalty(model)] * 8, rtol=1e-4, atol=1e-4)
    assert model.weight is weight


class Steep(torch.autograd.Function):
    """Its gradient is not that of its formula."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp(), x.sin())
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y, constant = ctx.saved_tensors
        return gradient * x * y * constant


@pytest.mark.parametrize(
    "function",
    [lambda x: Steep.apply(x * 2).sin(), lambda x: checkpoint(torch.sin, x * x, use_reentrant=False)],
    ids=["autograd.Function", "checkpoint"],
)
def test_create_graph_through_subgraphs(function):
    x = values(4, grad=True)
    assert_close(*[second_derivative(f(x), x) for f in (mf.jit(function), function)])


def test_create_graph_refuses_a_backward_that_is_once_differentiable():
    class Once(Steep):
        backward = staticmethod(torch.autograd.function.once_differentiable(Steep.backward))

    x = values(4, grad=True)
    with pytest.raises(mf.FusionError, match=r"has an autograd\.Function"):
        second_derivative(mf.jit(lambda x: Once.apply(x))(x), x)


def test_batched_gradients():
    def function(x):
        return x.sin() * x.shape[0], x.sum()

    fused, x = mf.jit(function), values(4, grad=True)
    assert_close(jacobian(fused, x, vectorize=True), jacobian(function, x))
    y = fused(x)[0]
    rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(torch.eye(4, device=DEVICE))
    assert_close(rows, jacobian(function, x)[0])
    for other, cause in [(lambda x: x * torch.rand_like(x), "random"), (lambda x: (x * 2, x[1:]), "view")]:
        with pytest.raises(mf.FusionError, match=f"batched gradients.*{cause}"):
            jacobian(mf.jit(other), x, vectorize=True)


@pytest.mark.filterwarnings("error:Dynamo")
def test_backward_inside():
    w, x = values(4, grad=True), values(4, seed=1)

    @mf.jit
    def step(x):
        (w * x).sum().backward()

    with pytest.warns(UserWarning, match="in pieces.*backward"):
        step(x)
    step(x)
    assert_close(w.grad, 2 * x)
