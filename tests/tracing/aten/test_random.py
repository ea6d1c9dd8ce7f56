"""A random draw is identified by its place in the trace."""

import pytest
import torch
from torch._functorch import config
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import DEVICE
from tests.support.tracing import counted, lenient, strict, tracers

DRAWS = {
    "randn_like": torch.randn_like,
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "bernoulli": lambda x: torch.bernoulli(torch.full_like(x, 0.5)),
    "dropout": lambda x: functional.dropout(torch.ones_like(x)),
    "exponential": lambda x: torch.empty_like(x).exponential_(),
    "randint_like": lambda x: torch.randint_like(x, 100),
    "poisson": lambda x: torch.poisson(torch.full_like(x, 50)),
}
draws = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def ones():
    return torch.ones(16, 16, device=DEVICE, requires_grad=True)


@draws
def test_two_draws_differ_and_each_has_its_gradient(draw):
    x = ones()
    a, b = lenient(lambda x: (x * draw(x), x * draw(x)))(x)
    assert not torch.equal(a, b)
    torch.testing.assert_close(torch.autograd.grad((a + 2 * b).sum(), x)[0], a + 2 * b)


@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize("name", ["bernoulli", "exponential"])
def test_a_memory_budget_does_not_draw_again(name, budget):
    def function(x, weight):
        for _ in range(3):
            x = (x * DRAWS[name](x)) @ weight
        return x

    x = ones()
    with config.patch(activation_memory_budget=budget):
        y = lenient(function)(x, torch.eye(16, device=DEVICE))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@tracers
def test_a_reentrant_checkpoint_sees_the_same_masks(trace):
    def function(x, y):
        a, b = functional.dropout(x), functional.dropout(y)
        return b + 2 * a

    x, y = ones(), ones()
    result = checkpoint(trace(function), x, y, use_reentrant=True)
    result.sum().backward()
    assert torch.equal(x.grad + y.grad, result)
    assert not torch.equal(x.grad, 2 * y.grad)


def test_a_draw_for_the_backward_pass_alone_keeps_its_place():
    class NoisyGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.rand_like(x))
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0] + torch.rand_like(dy)

    compiled, results = strict(lambda x: functional.dropout(NoisyGradient.apply(x))), []
    for has_grad in (False, True):
        torch.manual_seed(3)
        with torch.set_grad_enabled(has_grad):
            results.append(compiled(x := ones()))
    assert torch.equal(*results)
    (gradient,) = torch.autograd.grad(results[1].sum(), x)
    assert 0.4 < gradient[results[1] == 0].mean() < 0.6


@pytest.mark.parametrize(("name", "fallbacks"), [("randn_like", 0), ("randint_like", 0), ("poisson", 2)])
def test_a_checkpoint_inside_gives_the_gradient_its_draw(name, fallbacks):
    compiled = lenient(lambda x: checkpoint(lambda x: x * DRAWS[name](x), x, use_reentrant=False))
    x = ones()
    with counted() as growth:
        y = compiled(x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert growth.fallbacks == fallbacks


def test_numbers_are_drawn_in_the_order_of_memory():
    compiled, x = strict(torch.rand_like), torch.ones(2, 8, 4, 4, device=DEVICE)
    results = []
    for each in (x.permute(0, 2, 3, 1).contiguous(), x.contiguous(memory_format=torch.channels_last)):
        torch.manual_seed(0)
        results.append(compiled(each))
    assert torch.equal(results[0], results[1].permute(0, 2, 3, 1))


def test_rrelu_draws_its_slopes():
    x = ones()
    y = strict(lambda x: functional.rrelu(-x, 0.2, 0.4, True))(x)
    assert y.min() >= -0.4 and y.max() <= -0.2 and 0.04 < y.std() < 0.08
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_layers_with_dropout_share_a_kernel():
    def function(x, weight):
        for _ in range(6):
            x = functional.dropout(x @ weight, 0.125)
        return x

    with counted() as growth:
        y = strict(function)(ones().detach(), torch.eye(16, device=DEVICE))
    assert growth.compiles + growth.disk_hits <= 1
    assert 0.3 < (y != 0).float().mean() < 0.6


@tracers
def test_a_dropout_that_drops_nothing_returns_its_input(trace):
    x = ones().detach()
    trace(lambda x: functional.dropout(x, 0.3, False).mul_(2))(x)
    assert (x == 2).all()
