"""A plain graph's steps skip AOTAutograd's wrappers, and act as they would through them."""

import cProfile
import weakref
from threading import Event, Thread

import pytest
import torch
import torch._dynamo  # the wrappers cannot be imported before it
from torch._functorch import config
from torch._functorch._aot_autograd import runtime_wrappers
from torch.testing import assert_close

from minifuser.tracing.dynamo.lean import lean_wrappers
from tests.support import DEVICE
from tests.support.tracing import lenient, strict, values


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


def test_a_backward_pass_under_autocast_keeps_the_traced_dtypes():
    ours, eagers = operands(), operands()
    layer(*eagers)[1].sum().backward()
    _, y = strict(layer)(*ours)
    with torch.autocast(DEVICE, torch.bfloat16):
        y.sum().backward()
    assert_close([x.grad for x in ours], [x.grad for x in eagers])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="AOTAutograd cannot trace it")
def test_a_result_that_is_a_view_taken_without_gradients():
    def logged(x, weight):
        y = x @ weight
        with torch.no_grad():
            flat = y.flatten()
        return y.square().mean(), flat

    ours, eagers = operands(), operands()
    found, expected = strict(logged)(*ours), logged(*eagers)
    assert_close(torch.autograd.grad(found[0], ours), torch.autograd.grad(expected[0], eagers))


def test_torch_still_checks_that_a_custom_op_returns_no_view():
    with torch.library._scoped_library("lean", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x, DEVICE.upper())
        library.impl("same", torch.empty_like, "Meta")
        compiled = lenient(lambda x, y: x * (torch.ops.lean.same(y) + 1))
        with config.patch(error_on_custom_op_aliasing=True), pytest.raises(RuntimeError, match="lean::same"):
            compiled(values(4, grad=True), values(4))


def test_threads_that_wrap_graphs_leave_torch_as_it_was():
    stock, is_inside, has_left = runtime_wrappers._create_runtime_wrapper, Event(), Event()

    def second():
        with lean_wrappers([]):
            is_inside.set()
            has_left.wait()

    with lean_wrappers([]):
        (thread := Thread(target=second)).start()
        is_inside.wait(0.1)
    has_left.set()
    thread.join()
    assert runtime_wrappers._create_runtime_wrapper is stock
