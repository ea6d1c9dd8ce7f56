"""What the backward pass computes again is what the forward pass computed."""

import pytest
import torch
from torch._functorch import config
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import DEVICE
from tests.support.tracing import strict, tracers, values

bf16 = torch.bfloat16

OLD_READS = {
    "clone": lambda x, s: x * s.clone(),
    "view": lambda x, s: x @ s.clone().t(),
    "computed": lambda x, s: x / (s.square() + 1),
}


@pytest.mark.parametrize("budget", [1.0, 0.0])
@pytest.mark.parametrize("read", OLD_READS.values(), ids=OLD_READS)
def test_the_gradient_reads_a_buffer_as_it_was(read, budget):
    def function(x, state):
        y = read(x, state)
        state.add_(1)
        return y

    def two_steps(function):
        x, state = values(4, 4, grad=True), values(4, 8, seed=1)[:, 1:5]
        total = function(x, state) + function(x, state)
        return total, state, torch.autograd.grad(total.sum(), x)

    with config.patch(activation_memory_budget=budget):
        torch.testing.assert_close(two_steps(strict(function)), two_steps(function))


@tracers
def test_an_activation_in_place_on_an_input_with_a_history(trace):
    def step(function):
        x = values(8, grad=True)
        return (y := function(x * 2)), torch.autograd.grad(y.sum(), x)

    def function(x):
        return functional.silu(x, inplace=True)

    torch.testing.assert_close(step(trace(function)), step(function))


@tracers
def test_the_maximum_of_a_half_activation(trace):
    x = torch.tensor([1, 3], dtype=bf16, device=DEVICE, requires_grad=True)
    (gradient,) = torch.autograd.grad(trace(lambda x: functional.gelu(x).amax())(x), x)
    assert gradient.tolist() == [0, 1.015625]


EXTREMES = {
    "max": lambda h: h.max(),
    "infinity norm": lambda h: torch.linalg.vector_norm(h, torch.inf),
    "checkpoint": lambda h: checkpoint(lambda h: (h * 1.1).amin(), h, use_reentrant=False) / 1.1,
}


@pytest.mark.parametrize("extreme", EXTREMES.values(), ids=EXTREMES)
def test_the_gradient_of_an_extreme_finds_its_element(extreme):
    def function(x, y, weight):
        h = x * 0.37 + y
        return extreme(h * 0.77 + y.sin()), h @ weight.detach()

    x, y, weight = (values(8, 8, dtype=bf16, seed=n, grad=not n) for n in range(3))
    (gradient,) = torch.autograd.grad(strict(function)(x, y, weight)[0], x)
    assert gradient.float().abs().sum().item() == pytest.approx(0.37 * 0.77, rel=0.03)


def test_a_value_equals_its_maximum_across_a_product():
    def function(x, y, weight):
        h = x * 0.37 + y
        g = functional.gelu(h)
        product = (h * g.amax(1, keepdim=True)) @ weight
        return (g == g.amax(1, keepdim=True)) & product.isfinite()

    assert strict(function)(*(values(16, 16, dtype=bf16, seed=n) for n in range(3))).any(1).all()


def test_a_value_equals_its_maximum_when_it_comes_again_from_a_products_operand():
    def function(x, y, weight):
        h = x * 0.37 + y
        g = h * 1.1
        top = g.amax(1, keepdim=True)
        return (g == top) & (h @ weight).isfinite()

    assert strict(function)(*(values(16, 16, dtype=bf16, seed=n) for n in range(3))).any(1).all()


def test_saved_statistics_are_those_of_the_saved_tensor():
    def function(x, y, mask):
        return functional.log_softmax(x * y + mask * 1.1, 1)

    x, y = (values(4, 8, dtype=bf16, seed=n, grad=not n) for n in range(2))
    mask = torch.full_like(y, -1e9)
    (gradient,) = torch.autograd.grad(strict(function)(x, y, mask)[:, 0].sum(), x)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(function(x, y, mask)[:, 0].sum(), x)[0], rtol=0.02, atol=0
    )


def test_zeros_of_either_sign_are_not_merged():
    def function(x):
        return (x * 0.0).signbit() ^ (x * -0.0).signbit(), x * 2

    assert strict(function)(values(4, grad=True))[0].all()
