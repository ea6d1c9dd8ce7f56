"""Results that get no gradient."""

import pytest
import torch
from torch.testing import assert_close

from tests.support import DEVICE
from tests.support.tracing import strict, tracers, values

pytestmark = pytest.mark.filterwarnings("error:jit ")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x * 2, x.sqrt() * w),
        lambda x, w: (x * 2, x.sqrt() * w, x[1:]),
        lambda x, w: [*torch.cat([x, x]).exp().chunk(2), x.log() @ w],
        lambda x, w: (x.mul_(2) + 1, w.sqrt()),
    ],
    ids=["plain", "with a view", "of pieces", "with an update"],
)
@tracers
def test_an_unused_result_adds_nothing(trace, function):
    fused = trace(function)
    for rows, used in [(3, 0), (3, 1), (4, 0)]:
        x, w = torch.zeros(rows, device=DEVICE, requires_grad=True), values(rows).abs().requires_grad_()
        found = [
            torch.autograd.grad(f(x * 1, w)[used].sum(), [x, w], allow_unused=True) for f in (fused, function)
        ]
        assert_close(*found)


@tracers
def test_absence_passes_from_one_function_to_another(trace):
    first, second = trace(lambda x: x.sqrt()), trace(lambda x, y: (x * 2, y * 2))
    x = torch.zeros(3, device=DEVICE, requires_grad=True)
    assert_close(torch.autograd.grad(second(x, first(x))[0].sum(), x)[0], torch.full_like(x, 2))


def test_compiled_autograd_gets_zeros():
    x = values(3).abs().requires_grad_()
    used, _ = strict(lambda x: (x * 2, x.sqrt()))(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="minifuser")):
        used.sum().backward()
    assert_close(x.grad, torch.full_like(x, 2))
