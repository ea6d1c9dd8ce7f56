"""A plain graph's steps skip AOTAutograd's wrappers, and act as they would through them."""

import cProfile
import weakref

import pytest
import torch
from torch.testing import assert_close

from tests.support import DEVICE
from tests.support.tracing import strict, values


def layer(x, weight):
    y = (x @ weight).tanh()
    return y.detach() > 0, y @ weight


def operands():
    return values(2, 3, 4, grad=True), values(4, 4, seed=1, grad=True)


def test_a_usual_step_runs_none_of_the_wrappers():
    compiled, inputs = strict(layer), operands()
    compiled(*inputs)[1].sum().backward()
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        compiled(*inputs)[1].sum().backward()
    codes = [x.code for x in profile.getstats() if not isinstance(x.code, str)]
    wrappers = {code.co_name for code in codes if code.co_filename.endswith("runtime_wrappers.py")}
    assert "coerce_to_expected_memory_format" in wrappers
    assert wrappers.isdisjoint({"runtime_wrapper", "forward", "backward"})


def twice(y):
    y.sum().backward(retain_graph=True)
    y.backward(y.detach().mT.contiguous().mT)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    "finish", [twice, lambda y: y.sum().backward(create_graph=True), lambda y: y.mul_(3).sum().backward()]
)
def test_later_steps_give_eagers_gradients(finish):
    def gradients(function):
        inputs = operands()
        signs, y = function(*inputs)
        assert not signs.requires_grad
        finish(y)
        return [x.grad for x in inputs]

    compiled = strict(layer)
    compiled(*operands())[1].sum().backward()
    assert_close(gradients(compiled), gradients(layer))


def test_autocast_is_not_applied_twice():
    def product(x, weight):
        with torch.autocast(DEVICE, enabled=False):
            return x @ weight

    compiled, inputs = strict(product), operands()
    with torch.autocast(DEVICE, torch.bfloat16):
        for _ in range(2):
            assert_close(compiled(*inputs), product(*inputs))


def test_the_history_of_an_input_with_no_gradient_is_left_alone():
    x, leaf = operands()[0], values(2, 3, 4, grad=True)
    (scale := leaf.exp()).sum().backward()  # which frees that history
    compiled = strict(lambda x, scale: x * scale.detach())
    for _ in range(2):
        compiled(x, scale).sum().backward()
    assert_close(x.grad, 2 * scale.detach())


def test_saved_tensors_are_checked_and_freed():
    compiled = strict(lambda x: x.sin())
    for _ in range(2):
        x = values(3, grad=True) * 1
        saved, y = weakref.ref(x.untyped_storage()), compiled(x)
        del x
        y.sum().backward()
        assert saved() is None
    y = compiled(x := values(3, grad=True) * 1)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
