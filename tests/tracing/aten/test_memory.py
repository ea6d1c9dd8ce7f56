"""What the backend saves, frees and overwrites."""

import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from minifuser.tracing.aten import planning, reuse
from tests.support import DEVICE
from tests.support.tracing import check_compiled, counted, lenient, saved_bytes, strict, values


def test_cheap_values_are_not_saved_for_the_backward_pass():
    x, labels = values(8, 256, dtype=torch.bfloat16, grad=True), torch.arange(8, device=DEVICE)
    loss = strict(lambda x: functional.cross_entropy(functional.silu(x.float()), labels))
    assert saved_bytes(loss, x) < 1.1 * x.nbytes


def test_checkpointing():
    def block(x, weight):
        return torch.tanh(torch.tanh(x @ weight) @ weight)

    def function(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False)

    inputs = [values(16, 4, grad=True), values(4, 4, grad=True)]
    compiled = strict(function)
    check_compiled(compiled, function, inputs, largest_term=32)
    assert saved_bytes(compiled, *inputs) == sum(x.nbytes for x in inputs)


def test_intermediates_are_freed_after_their_last_use():
    seen, alive = [], []

    @torch.library.custom_op("minifuser_tests::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(x))
        return x.clone()

    watch.register_fake(torch.empty_like)
    torch.compile(lambda x: watch(watch(watch(x + 1) + 1) + 1), backend=mf.backend)(values(4))
    assert alive == [0, 0, 0]


@pytest.fixture
def products(monkeypatch):
    """The address of each matrix product, with tensors of any size open to reuse."""
    monkeypatch.setattr(reuse, "MIN_BYTES", 0)
    seen = []

    def mm(a, b):
        result = torch.mm(a, b)
        seen.append((a.data_ptr(), result))
        return result

    monkeypatch.setitem(planning._BINDINGS, torch.ops.aten.mm.default, mm)
    return seen


def test_a_result_overwrites_a_product_that_nothing_else_reads(products):
    def function(x, weight):
        return torch.sigmoid(x @ weight) @ weight + 1

    check_compiled(strict(function), function, [values(6, 4), values(4, 4, seed=1)], largest_term=4)
    (_, first), (second_operand, _) = products
    assert second_operand == first.data_ptr()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (h := x @ w).sigmoid() @ w + h,
        lambda x, w: ((h := x @ w).sigmoid() @ w + 1, h.t()),
        lambda x, w: ((h := x @ w) + h.flip(0)) @ w + 1,
        lambda x, w: (x @ w).flip(0) @ w + 1,
    ],
    ids=["read later", "returned as a view", "read twice", "read elsewhere"],
)
def test_a_product_that_is_still_needed_is_not_overwritten(products, function):
    with counted() as growth:
        check_compiled(strict(function), function, [values(6, 4), values(4, 4, seed=1)], largest_term=16)
    assert products[1][0] != products[0][1].data_ptr()
    assert growth.launches == 2


@pytest.mark.parametrize("retain", [False, True])
def test_the_gradient_of_logits_overwrites_them_unless_the_graph_is_retained(products, retain):
    def loss(x):
        return functional.cross_entropy(x.sin() @ weight, labels)

    x, weight, labels = values(6, 4, grad=True), values(4, 16, seed=1), torch.arange(6, device=DEVICE)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = strict(loss)(x)
    (logits,) = (each for each in saved if each.shape == (6, 16))
    for _ in range(1 + retain):
        found = torch.autograd.grad(result, x, retain_graph=retain)
        torch.testing.assert_close(found, torch.autograd.grad(loss(x), x))
    assert (products[-1][0] == logits.data_ptr()) != retain


def test_a_saved_tensor_is_not_overwritten_while_a_saved_view_of_it_waits(products):
    def function(x, weight):
        h = x @ weight
        return (h @ weight + h).tanh() * h.sin()

    inputs = [values(6, 4, grad=True), values(4, 4, seed=1, grad=True)]
    check_compiled(strict(function), function, inputs, largest_term=64)


def test_logits_are_saved_and_their_logarithms_are_not():
    def loss(x):
        logits = x.view(2, 3, 40)[:, :].view(6, 40).view(2, 3, 40).view(6, 40)
        return functional.nll_loss(logits.log_softmax(1).float(), torch.arange(6, device=DEVICE))

    x = values(6, 40, dtype=torch.bfloat16, grad=True)
    check_compiled(strict(loss), loss, [x])
    forward, backward = (group.kernels() for group in mf.explain(loss, x).groups)
    assert sum(segment.bytes_written for segment in forward.segments) < x.nbytes
    assert [segment.kind for segment in backward.segments] == ["pointwise"]


def test_a_view_of_a_repeated_product_is_not_overwritten(products):
    def function(x, weight):
        h, diagonal = x @ weight, (x @ weight).diagonal()
        return (h.relu() @ weight) * diagonal

    inputs = [values(4, 4, grad=True), values(4, 4, seed=1)]
    check_compiled(lenient(function), function, inputs, largest_term=32)
    assert len(products) == 4
