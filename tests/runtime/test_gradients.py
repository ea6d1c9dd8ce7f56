"""Calling an executor under autograd. Most calls share one layer norm, and so its kernels."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from tests.support import DEVICE, build
from tests.support.executors import executor_for, write
from tests.support.gradients import check_derivatives, evaluated, layer_norm, leaf, torch_layer_norm
from tests.support.tracing import check_compiled, counted, saved_bytes, values


def norm_inputs(rows=5, dtype=torch.float32):
    return [values(*shape, dtype=dtype, seed=n, grad=True) for n, shape in enumerate([(rows, 8), (8,), (8,)])]


@pytest.fixture(scope="module")
def norm():
    return executor_for(layer_norm, norm_inputs())


def test_a_training_step(norm):
    inputs = norm_inputs()
    check_compiled(norm, torch_layer_norm, inputs)
    with counted() as growth:
        check_compiled(norm, torch_layer_norm, inputs)
    assert (growth.launches, growth.compiles) == (3, 0)
    assert saved_bytes(norm, *inputs) == 4 * (5 * 8 + 8 + 2 * 5)  # x, the weight, a mean and a deviation


def test_half_types_accumulate_in_fp32():
    inputs = norm_inputs(rows=600, dtype=torch.bfloat16)
    check_compiled(executor_for(layer_norm, inputs), torch_layer_norm, inputs)


def test_calls_that_need_no_gradient(norm):
    inputs = norm_inputs()
    for mode in (torch.no_grad, torch.inference_mode):
        assert norm(*inputs)[0].requires_grad
        with mode():
            (output,) = norm(*inputs)
        assert not output.requires_grad
        assert_close(output, torch_layer_norm(*inputs))
    assert not norm(*(x.detach() for x in inputs))[0].requires_grad


def test_checkpoints_hooks_and_autocast(norm):
    def offloaded(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().cpu(), lambda x: x.to(DEVICE)):
            return norm(*inputs)

    for function in (
        offloaded,
        torch.autocast(DEVICE, torch.bfloat16)(lambda *inputs: norm(*inputs)),
        lambda *inputs: checkpoint(norm, *inputs, use_reentrant=False),
    ):
        check_compiled(function, torch_layer_norm, norm_inputs())


def test_a_saved_input_that_changes_is_noticed(norm):
    x, weight, bias = norm_inputs()
    (output,) = norm(x := x * 1, weight, bias)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_the_reverse_transforms_of_torch_func():
    x, weight = values(8, dtype=torch.float64), values(8, dtype=torch.float64, seed=1, grad=True)

    def results(energy):
        def penalty(weight):
            return torch.func.grad(lambda x: energy(x, weight)[0].sum())(x).square().sum()

        pulled = torch.func.vjp(lambda x: energy(x, weight)[0], x)[1](x)[0]
        through_autograd = torch.autograd.grad(penalty(weight) + pulled.sum(), weight)
        return pulled, through_autograd, torch.func.grad(penalty)(weight)

    executor = executor_for(lambda x, weight: mf.sin(x * weight), [x, weight])
    assert_close(results(executor), results(lambda x, weight: [torch.sin(x * weight)]))


def test_transforms_and_bad_inputs_are_refused(norm):
    x, weight, bias = norm_inputs()
    for transform in (torch.vmap, torch.func.jacrev):
        with pytest.raises(mf.InputError, match="cannot run under vmap"):
            transform(lambda x: norm(x, weight, bias)[0].sum())(x[None] if transform is torch.vmap else x)
    with forward_ad.dual_level(), pytest.raises(mf.InputError, match="no forward-mode derivative"):
        norm(forward_ad.make_dual(x, x), weight, bias)
    with pytest.raises(mf.InputError, match=r"vmap|torch\.func"):
        torch.autograd.grad(norm(x, weight, bias), x, values(2, 5, 8), is_grads_batched=True)
    for inputs, message in [
        ((x, weight), "expected 3, got 2"),
        (([x, weight, bias],), "expected 3, got 1"),
        ((x, weight, bias.double()), "input 2: expected torch.float32"),
        ((x, weight, bias[:3]), "expected shapes that broadcast"),
        ((x, weight, 1.0), "input 2: expected a tensor"),
    ]:
        with pytest.raises(mf.InputError, match=message):
            norm(*inputs)


def test_one_executor_serves_every_pattern_of_broadcasts():
    def formula(x, y, scale, count):
        return (x * y * scale)[:, :count] ** 3

    function = evaluated(build(formula, [leaf(3, 4), leaf(3, 4), 0.5, 2]))
    for first, second in [((3, 4), (3, 4)), ((3, 4), (1, 4)), ((3, 1), (1, 4)), ((1, 1), (0, 4))]:
        check_derivatives(function, formula, [leaf(*first), leaf(*second, seed=1), first[1] / 3, first[0]])


def test_only_what_is_needed_is_computed():
    x, y, z = inputs = [leaf(4, seed=n) for n in range(3)]
    fusion = build(lambda x, y, z: [x * 2, mf.sqrt(y - y), z * 2, x > 0], inputs)
    doubled, _, plain, mask = evaluated(fusion)(x, y, z.detach())
    assert not plain.requires_grad and not mask.requires_grad
    doubled.sum().backward()
    assert x.grad.tolist() == [2] * 4 and y.grad is None


EXTREMES = {
    "their gradients": lambda m, x: m.amax(x, 1, True) + m.cummax(x, 1)[0],
    "a mask": lambda m, x: m.where(x == m.amax(x, 1, True), x * x, 0.0),
    "a mask of a bound": lambda m, x: m.where(x <= m.amin(x, 1, True), x * x, 0.0),
    "a mask of a difference": lambda m, x: m.where(x - m.amax(x, 1, True) == 0, x * x, 0.0),
    "a running mask": lambda m, x: m.where(x == m.cummax(x, 1)[0], x * x, 0.0),
}


@pytest.mark.parametrize("formula", EXTREMES.values(), ids=EXTREMES)
def test_extremes_are_found_in_an_input_that_was_computed_again_with_other_roundings(formula):
    x = leaf(3, 5)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y + 1e-9 if y is x else y, lambda y: y):
        (output,) = evaluated(build(lambda x: formula(mf, x), [x]))(x)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (output, formula(torch, x))))


def test_a_gradient_with_no_memory():
    x = leaf(3)
    evaluated(build(lambda x: x * x, [x]))(x)[0].sgn().sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_gradients_have_the_strides_of_their_inputs():
    x = values(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = values(4, 3, 2, 5).transpose(0, 2).requires_grad_()
    backward = executor_for(lambda x, y: x * y, [x, y]).backward([x, y])
    assert [output.dim_order for output in backward.fusion.outputs] == [x.dim_order(), y.dim_order()]


def test_the_backward_pass_sees_the_same_random_numbers():
    x = values(64, grad=True)
    executor = executor_for(lambda x: mf.dropout(x, 0.5).output, [x])
    first, second = executor(x)[0], executor(x)[0]
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first, x, x)[0], first)
    torch.manual_seed(0)
    assert torch.equal(executor(x.detach())[0], first)


def test_running_statistics():
    x, weight = leaf(6, 3), leaf(3, seed=1)
    ours, theirs = ([torch.zeros(3).double(), torch.ones(3).double()] for _ in range(2))
    fusion = build(
        lambda x, w, *running: mf.batch_norm(x, w, None, *running, True).output, [x, weight, *ours]
    )
    check_derivatives(
        lambda *inputs: evaluated(fusion)(*inputs, *ours),
        lambda x, weight: F.batch_norm(x, *theirs, weight, training=True),
        [x, weight],
    )
    assert_close(ours, theirs)
    assert not ours[0].requires_grad


def test_the_backward_pass_reads_written_inputs_as_they_were():
    def formula(x, state, alias):
        write(state + 1, state)
        return x * state * alias

    x, state = leaf(3), torch.full((3,), 2.0).double()
    function = evaluated(build(formula, [x, state, state]))
    (function(x, state, state)[0] + function(x, state, state)[0]).sum().backward()
    assert x.grad.tolist() == [2 * 2 + 3 * 3] * 3


def test_a_write_that_would_lose_a_gradient_is_refused():
    x, target = leaf(3), torch.zeros(3).double()
    function = evaluated(build(lambda x, target: write(x * 2, target), [x, target]))
    with pytest.raises(mf.InputError, match="input 1 is written in place from input 0, which requires grad"):
        function(x, target)
    with pytest.raises(mf.InputError, match="input 1 requires grad and is written in place"):
        function(target, x)
    with torch.no_grad():
        assert function(x, target) == ()
    assert_close(target, x * 2)
    with pytest.raises(mf.InputError, match="written in place from input 0"):
        evaluated(build(lambda x, y: write(mf.pad(x, [1, -1], "replicate"), y), [x, target]))(x, target)


def _saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, _saved_and_loaded])
def test_copies(norm, copier):
    check_compiled(copier(norm), torch_layer_norm, norm_inputs())


def test_a_pickle_has_the_options_and_no_kernels(norm, monkeypatch):
    before = pickle.dumps(executor_for(layer_norm, norm_inputs()))
    norm(*norm_inputs())
    assert pickle.dumps(norm) == before
    strict = pickle.dumps(executor_for(layer_norm, norm_inputs(), options={"strict": True}))
    monkeypatch.setattr(mf.options.default, "options", mf.Options(autotune=True))
    assert pickle.loads(strict)._executor.options == mf.Options(strict=True)
    with pytest.raises(mf.GraphError, match="saved in format 9"):
        pickle.loads(before.replace(b'"version":1', b'"version":9'))


@pytest.mark.gpu
def test_a_second_derivative_on_kernels():
    inputs = norm_inputs(dtype=torch.float64)
    check_derivatives(executor_for(layer_norm, inputs), torch_layer_norm, inputs)


@pytest.mark.gpu
def test_a_0d_input_on_the_cpu_gets_its_gradient_there():
    x, scale = values(8, grad=True), torch.tensor(2.0, requires_grad=True)
    executor_for(lambda x, scale: x * scale, [x, scale])(x, scale)[0].sum().backward()
    assert_close(scale.grad, x.sum().cpu())
