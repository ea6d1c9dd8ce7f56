"""What AOTAutograd gets wrong for every backend. Where `jit` can see it coming, PyTorch runs that part."""

import pytest
import torch
from torch.testing import assert_close

import minifuser as mf
from tests.support import DEVICE
from tests.support.tracing import lenient, values

pytestmark = pytest.mark.filterwarnings("ignore:jit runs")


def failing(trace):
    return pytest.param(trace, marks=pytest.mark.xfail(reason="it comes with PyTorch's tracing", strict=True))


fails_in_both = pytest.mark.parametrize("trace", [failing(lenient), failing(mf.jit)])
fails_in_the_backend = pytest.mark.parametrize("trace", [failing(lenient), mf.jit])


@fails_in_both
def test_the_gradient_of_one_result_by_another(trace):
    def function(x):
        y = x * 2
        return y, (y * y).sum()

    y, loss = trace(function)(values(4, grad=True))
    assert_close(torch.autograd.grad(loss, y, allow_unused=True)[0], y * 2)


@fails_in_both
def test_a_view_is_returned_with_its_detached_twin_and_its_base(trace):
    def function(x, row):
        t = x.cumsum(0)
        t[0] = row
        t[1] = row
        return t[0], t[0].detach(), t

    x, row = values(3, 2, grad=True), values(2, grad=True)
    assert_close(trace(function)(x, row), function(x, row))


@fails_in_the_backend
def test_a_handler_for_an_error_that_depends_on_values(trace):
    def function(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x * 2

    x = -torch.eye(2, device=DEVICE)
    assert_close(trace(function)(x), function(x))


@pytest.mark.parametrize("trace", [lenient, mf.jit])
def test_an_error_of_linear_algebra_is_raised(trace):
    compiled, x = (
        trace(lambda x: torch.linalg.cholesky(x * 2)),
        torch.eye(2, device=DEVICE, requires_grad=True),
    )
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled(x), torch.linalg.cholesky(x * 2))))
    with pytest.raises(RuntimeError, match="not positive-definite"):
        compiled(-x)


@fails_in_the_backend
def test_a_tensor_is_formatted_and_then_written(trace):
    def function(x):
        text = f"{x}"
        x.add_(1)
        return text

    assert trace(function)(values(4)) == function(values(4))


@fails_in_the_backend
def test_a_switch_of_deterministic_algorithms(trace):
    def function(x):
        torch.use_deterministic_algorithms(True)
        return x * 2

    try:
        trace(function)(values(4))
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, eager's one kernel races")
@fails_in_the_backend
def test_a_list_op_reads_what_it_has_written(trace):
    def function(a, b):
        torch._foreach_add_([a, b], [b, a])
        return a, b

    assert_close(*(f(values(4), values(4, seed=1)) for f in (trace(function), function)))


@pytest.mark.parametrize("trace", [failing(lambda f: lenient(f, dynamic=True)), mf.jit])
def test_the_sign_of_a_symbolic_zero(trace):
    compiled, x = trace(lambda x, fill: torch.full_like(x, fill)), values(4)
    assert [bool(compiled(x, fill).signbit().all()) for fill in (0.0, -0.0)] == [False, True]
