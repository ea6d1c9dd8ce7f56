"""Ops that would cut a graph in two for no reason."""

import math

import pytest
import torch

from tests.support import DEVICE, to_device
from tests.support.tracing import check_compiled, counted, strict, values


def test_an_expert_router_is_one_region():
    def router(logits):
        weights, experts = torch.softmax(logits, -1).topk(4, -1)
        return weights / weights.sum(-1, keepdim=True), experts

    with counted() as growth:
        check_compiled(strict(router), router, [values(10, 32, grad=True)], largest_term=4)
    assert not growth.fallbacks


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    def normalized(v, g):
        return torch._weight_norm(v, g, dim)

    g = values(*(size if d == dim else 1 for d, size in enumerate((6, 4, 5))), seed=1, grad=True)
    check_compiled(strict(normalized), normalized, [values(6, 4, 5, grad=True), g], largest_term=16)


def test_linspace_has_exact_ends():
    def ramps(x):
        return [x + torch.linspace(-0.3, 7.7, steps, device=DEVICE, dtype=x.dtype) for steps in (1, 2, 9, 10)]

    actual, _ = check_compiled(strict(ramps), ramps, [values() * 0])
    assert actual[-1][[0, -1]].tolist() == torch.tensor([-0.3, 7.7]).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_functions(dtype):
    def functions(x):
        return torch.lgamma(x), torch.digamma(x.detach()), torch.erfinv(x.tanh() * 0.99)

    x = to_device(torch.linspace(-7.3, 30, 97, dtype=dtype)).requires_grad_()
    check_compiled(strict(functions), functions, [x], largest_term=16)
    poles = to_device(torch.tensor([0.0, -0.0, -3.0, math.inf, -math.inf, math.nan], dtype=dtype))
    torch.testing.assert_close(strict(torch.digamma)(poles), poles.digamma(), equal_nan=True)


def test_randint_is_uniform_over_any_range():
    def draws():
        return [torch.randint(low, high, (30000,), device=DEVICE) for low, high in ((-2, 5), (0, 3 << 29))]

    small, large = strict(draws)()
    counts = torch.bincount(small + 2)
    assert len(counts) == 7 and (counts - 30000 / 7).abs().max() < 300
    assert large.min() >= 0 and large.max() < 3 << 29 and large.max() > 2.99 * 2**29
    assert ((large % 3).bincount() - 10000).abs().max() < 400 and abs((large % 2).sum() - 15000) < 400
