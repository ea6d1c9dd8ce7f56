"""Work fuses inside branches, loops and nested regions, and on sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import while_loop

import minifuser as mf
from tests.support import DEVICE, to_device
from tests.support.tracing import check_compiled, counted, lenient, results_and_gradients, strict, values


def branching(x, w):
    return (
        torch.cond(x[0, 0] > 0, lambda x, w: F.rms_norm(x, [8], w), lambda x, w: (x * w).tanh(), [x, w]) * 2
    )


def unbranched(x, w):
    return (F.rms_norm(x, [8], w) if x[0, 0] > 0 else (x * w).tanh()) * 2


def test_branches():
    compiled = strict(branching)
    for sign in (1, -1):
        x = (values(4, 8).abs() * sign).requires_grad_()
        check_compiled(compiled, unbranched, [x, values(8, seed=1, grad=True)], largest_term=8)
    assert {each.op for each in mf.explain(branching, x, values(8)).fallbacks} == {"cond"}


def test_a_loop():
    def body(n, x):
        return n + 1, (x * 1.5).softmax(-1)

    def looping(x):
        return while_loop(lambda n, _: n < 3, body, (torch.zeros((), dtype=torch.int64, device=DEVICE), x))[1]

    with counted() as growth:
        check_compiled(strict(looping), lambda x: body(*body(*body(0, x)))[1], [values(4, 8)])
    assert growth.launches >= 3


def three_sines(x, start):
    return while_loop(lambda n, _: n < 3, lambda n, x: (n + 1, (x * 1.5).sin()), (start, x))[1]


@pytest.mark.filterwarnings("error:jit ")
def test_a_loop_under_jit():
    x, start = values(4, 8), torch.zeros((), dtype=torch.int64, device=DEVICE)
    with counted() as growth:
        result = mf.jit(three_sines)(x, start)
    assert growth.launches >= 3
    torch.testing.assert_close(result, three_sines(x, start))


def test_jit_leaves_a_loop_that_carries_an_int_to_pytorch():
    with pytest.warns(UserWarning, match="carries a Python int"):
        result = mf.jit(three_sines)(x := values(4, 8), 0)
    torch.testing.assert_close(result, three_sines(x, 0))


def test_a_nested_region():
    def block(x, w):
        return F.gelu(F.layer_norm(x, [8], w)) + x

    def stack(each):
        return lambda x, w: each(each(x, w), w).sin()

    inputs = [values(4, 8, grad=True), values(8, seed=1, grad=True)]
    compiled = strict(stack(torch.compiler.nested_compile_region(block)))
    check_compiled(compiled, stack(block), inputs, largest_term=8)


def test_strict_mode_looks_inside_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, torch.special.bessel_j0, torch.cos, [x])

    with pytest.raises(Exception, match="bessel_j0"):
        strict(function)(values(4))


def experts(x, choice, w):
    mixed = torch.zeros_like(x)
    for expert in range(2):
        (rows,) = torch.where(choice == expert)
        hidden = F.layer_norm(F.silu(x[rows] @ w[expert]) * 2, [8])
        mixed = mixed.index_add(0, rows, hidden - hidden.mean(-1, keepdim=True).tanh())
    return mixed


def test_experts_with_any_count_of_tokens():
    compiled, x, w = lenient(experts), values(6, 8, grad=True), values(2, 8, 8, seed=1, grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for choice in ([0, 1, 0, 0, 1, 1], [0] * 6, [1, 1, 1, 0, 1, 1]):
            check_compiled(compiled, experts, [x, to_device(torch.tensor(choice)), w], largest_term=32)
        with counted() as growth:
            results_and_gradients(compiled, [x, to_device(torch.tensor(choice)), w])
        left = {each.op for each in mf.explain(experts, x, to_device(torch.tensor(choice)), w).fallbacks}
    assert growth.launches and left <= {"aten.nonzero", "aten.mm", "aten.index_add_", "aten._index_put_impl_"}


def test_a_softmax_over_the_rows_that_a_mask_leaves():
    def function(x, mask):
        return x[mask].softmax(0)

    compiled, x = lenient(function), values(3, 4, grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(x, to_device(torch.zeros(3, dtype=torch.bool))).shape == (0, 4)
        check_compiled(compiled, function, [x, to_device(torch.tensor([True, False, True]))], largest_term=8)
