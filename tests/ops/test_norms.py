"""Layer, RMS, batch, instance and group norm, forward and backward, against torch and its autograd."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import (
    DEVICE,
    assert_refused,
    assert_within_contract,
    build,
    check,
    check_graph,
    check_run,
    copy_of,
    randn,
    run,
)

EPS = 1e-5
GROUPS = 2


@dataclass(frozen=True)
class Norm:
    forward: Callable  # (x, weight, bias, eps)
    backward: Callable  # (dy, x, statistics, weight, bias, output_mask)
    oracle: Callable  # (x, weight, bias, eps)
    rows: Callable  # x, with the values that share statistics along the last dim
    parameter_dim: int = 1
    centered: bool = True


NORMS = {
    "layer": Norm(
        lambda x, w, b, eps: mf.layer_norm(x, [1], w, b, eps),
        lambda dy, x, stats, w, b, mask: mf.layer_norm_backward(dy, x, [1], *stats, w, b, mask),
        lambda x, w, b, eps: F.layer_norm(x, x.shape[-1:], w, b, eps),
        lambda x: x.unsqueeze(-2),
        parameter_dim=-1,
    ),
    "rms": Norm(
        lambda x, w, b, eps: mf.rms_norm(x, [1], w, eps),
        lambda dy, x, stats, w, b, mask: mf.rms_norm_backward(dy, x, [1], *stats, w, mask[:2]),
        lambda x, w, b, eps: F.rms_norm(x, x.shape[-1:], w, eps),
        lambda x: x.unsqueeze(-2),
        parameter_dim=-1,
        centered=False,
    ),
    "batch": Norm(
        lambda x, w, b, eps: mf.batch_norm(x, w, b, None, None, True, eps=eps),
        lambda dy, x, stats, w, b, mask: mf.batch_norm_backward(dy, x, *stats, w, b, True, mask),
        lambda x, w, b, eps: F.batch_norm(x, None, None, w, b, True, eps=eps),
        lambda x: x.transpose(0, 1).flatten(1),
    ),
    "instance": Norm(
        lambda x, w, b, eps: mf.instance_norm(x, w, b, eps=eps),
        lambda dy, x, stats, w, b, mask: mf.instance_norm_backward(dy, x, *stats, w, b, output_mask=mask),
        lambda x, w, b, eps: F.instance_norm(x, None, None, w, b, eps=eps),
        lambda x: x.flatten(2),
    ),
    "group": Norm(
        lambda x, w, b, eps: mf.group_norm(x, GROUPS, w, b, eps),
        lambda dy, x, stats, w, b, mask: mf.group_norm_backward(dy, x, GROUPS, *stats, w, b, mask),
        lambda x, w, b, eps: F.group_norm(x, GROUPS, w, b, eps),
        lambda x: x.unflatten(1, (GROUPS, x.shape[1] // GROUPS)).flatten(2),
    ),
}
every_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


def statistics(norm, x, eps=EPS):
    """The mean, if the norm has one, and the inverse standard deviation. Never half."""
    rows = norm.rows(x.to(torch.promote_types(x.dtype, torch.float32)))
    mean = rows.mean(-1, keepdim=True) * norm.centered
    invstd = ((rows - mean).square().mean(-1) + eps).rsqrt()
    return [mean.squeeze(-1), invstd] if norm.centered else [invstd]


def parameters(norm, x, has_weight=True, has_bias=True, dtype=None):
    size, dtype = x.shape[norm.parameter_dim], dtype or x.dtype
    weight = randn(size, dtype=dtype, seed=1) if has_weight else None
    return weight, randn(size, dtype=dtype, seed=2) if has_bias and norm.centered else None


def oracle_output(norm, x, weight, bias, eps=EPS):
    """In one dtype and one layout, since eager's kernels take different mixtures on each device."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    x_wide, weight, bias = (None if t is None else t.to(dtype).contiguous() for t in (x, weight, bias))
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    return norm.oracle(x_wide, weight, bias, eps).to(x.dtype)


def gradients(forward, dy, *operands, mask=(True, True, True)):
    leaves = [None if operand is None else operand.detach().requires_grad_() for operand in operands]
    wanted = [leaf for leaf, is_wanted in zip(leaves, mask, strict=False) if leaf is not None and is_wanted]
    return torch.autograd.grad(forward(*leaves), wanted, dy)


def forward_case(norm, x, weight, bias, eps=EPS):
    def oracle(x, weight, bias, eps):
        return oracle_output(norm, x, weight, bias, eps), statistics(norm, x, eps)

    return norm.forward, oracle, [x, weight, bias, eps]


def backward_case(norm, dy, x, weight, bias, mask=(True, True, True)):
    def program(dy, x, weight, bias, *stats):
        return norm.backward(dy, x, stats, weight, bias, mask)

    def oracle(dy, x, weight, bias, *_):
        return gradients(lambda *leaves: oracle_output(norm, *leaves), dy, x, weight, bias, mask=mask)

    return program, oracle, [dy, x, weight, bias, *statistics(norm, x)]


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@every_norm
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype", "layout"),
    [
        (torch.float32, torch.float32, torch.clone),
        (torch.float16, torch.float32, channels_last),
        (torch.bfloat16, torch.bfloat16, torch.clone),
    ],
    ids=["float32", "float16 channels-last with float32 parameters", "bfloat16"],
)
def test_forward_and_backward(norm, dtype, parameter_dtype, layout):
    shape = (3, 8, 5, 7) if dtype == torch.float32 else (3, 16, 4, 8)
    x, dy = (layout(randn(*shape, dtype=dtype, seed=seed)) for seed in (0, 3))
    weight, bias = parameters(norm, x, dtype=parameter_dtype)
    check(*forward_case(norm, x, weight, bias), largest_term=x.abs().max())
    check(*backward_case(norm, dy, x, weight, bias))


@every_norm
@pytest.mark.parametrize(("has_weight", "has_bias"), list(itertools.product([False, True], repeat=2)))
def test_optional_operands_and_masks(norm, has_weight, has_bias):
    x, dy = (randn(3, 4, 5, dtype=torch.float64, seed=seed) for seed in (0, 3))
    weight, bias = parameters(norm, x, has_weight, has_bias)
    check_graph(*forward_case(norm, x, weight, bias), largest_term=x.abs().max())
    present = (True, has_weight, bias is not None)
    for mask in itertools.product([False, True], repeat=3):
        expected = [a and b for a, b in zip(mask, present, strict=True)]
        program, oracle, inputs = backward_case(norm, dy, x, weight, bias, mask)

        def checked(*values, program=program, expected=expected):
            result = program(*values)
            assert [gradient is not None for gradient in result] == expected[: len(result)]
            return result

        if any(expected):
            check_graph(checked, oracle, inputs, largest_term=dy.abs().max())


@pytest.mark.parametrize("name", ["layer", "batch", "group"])
def test_a_broadcast_gradient_without_parameters(name):
    norm, x = NORMS[name], randn(3, 4, 9)
    program, oracle, inputs = backward_case(norm, randn(3, 1, 1).expand_as(x), x, None, None)
    check(program, oracle, inputs, largest_term=inputs[0].abs().max() * inputs[-1].max())


@pytest.mark.parametrize("name", ["layer", "batch", "group"])
def test_two_dims(name):
    norm, x = NORMS[name], randn(5, 8)
    check_graph(*forward_case(norm, x, *parameters(norm, x)))
    check_graph(*backward_case(norm, randn(5, 8, seed=3), x, *parameters(norm, x)))


@pytest.mark.parametrize("normalized", [2, 3])
def test_several_normalized_dims(normalized):
    x, dy = randn(4, 3, 5), randn(4, 3, 5, seed=3)
    shape = x.shape[-normalized:]

    def program(x, dy, weight, bias):
        layer, rms = mf.layer_norm(x, shape, weight, bias), mf.rms_norm(x, shape, weight)
        return (
            (layer.output, mf.layer_norm_backward(dy, x, shape, layer.mean, layer.invstd, weight, bias)),
            (rms.output, mf.rms_norm_backward(dy, x, shape, rms.invstd, weight)),
        )

    def oracle(x, dy, weight, bias):
        def layer(x, weight, bias):
            return F.layer_norm(x, shape, weight, bias)

        def rms(x, weight):
            return F.rms_norm(x, shape, weight, torch.finfo(torch.float32).eps)

        return (
            (layer(x, weight, bias), gradients(layer, dy, x, weight, bias)),
            (rms(x, weight), gradients(rms, dy, x, weight)),
        )

    check(program, oracle, [x, dy, randn(*shape, seed=1), randn(*shape, seed=2)])


@pytest.mark.parametrize("declared", [[4, 5, 1], [-1, -1, 1], [-1, -1, -1]], ids=str)
def test_layer_norm_backward_takes_statistics_however_they_are_declared(declared):
    norm, x = NORMS["layer"], randn(4, 5, 7)
    program, oracle, inputs = backward_case(norm, randn(4, 5, 7, seed=3), x, *parameters(norm, x))
    with mf.FusionGuard(mf.Fusion()) as fusion:
        for shape in ([-1] * 3, [-1] * 3, [-1], [-1], declared, declared):
            fusion.addInput(mf.makeConcreteTensor(shape))
        for gradient in program(*fusion.inputs):
            fusion.addOutput(gradient)
    check_run(mf.FusionExecutorCache(fusion), oracle, inputs, launches=2)


@every_norm
@pytest.mark.parametrize("shape", [(0, 4, 6), (3, 4, 0, 6)], ids=str)
def test_empty_inputs_give_zero_parameter_gradients(norm, shape):
    def program(x, weight, bias):
        output, *stats = norm.forward(x, weight, bias, EPS)
        return output, norm.backward(x, x, stats, weight, bias, (True, True, True))

    x = randn(*shape)
    output, grad_input, *parameter_gradients = run(program, [x, *parameters(norm, x)])
    assert output.shape == grad_input.shape == shape
    assert [gradient.tolist() for gradient in parameter_gradients] == [[0] * shape[norm.parameter_dim]] * (
        1 + norm.centered
    )


def test_a_size_of_one_then_a_larger_one():
    norm = NORMS["layer"]
    cases = [forward_case(norm, x, *parameters(norm, x)) for x in (randn(1, 1), randn(1, 9), randn(5, 9))]
    executor = check(*cases[0])
    for _, oracle, inputs in cases[1:]:
        check_run(executor, oracle, inputs, largest_term=inputs[0].abs().max())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("layer", (2, 32768)),
        ("rms", (2, 32768)),
        ("batch", (8, 2, 4096)),
        ("instance", (1, 2, 32768)),
        ("group", (1, 8, 8192)),
    ],
)
def test_a_large_mean_does_not_cancel(name, shape):
    norm, x = NORMS[name], randn(*shape) * 0.01 + 100
    (output,) = run(lambda x: norm.forward(x, None, None, EPS).output, [x])
    assert (output.cpu() - norm.oracle(x.double(), None, None, EPS)).abs().max() < 2e-3


@every_norm
def test_eps_is_inside_the_square_root_and_read_at_each_call(norm):
    x = randn(3, 8, 5, 7) * 0.01
    program, oracle, inputs = forward_case(norm, x, *parameters(norm, x))
    executor = check(program, oracle, inputs, largest_term=x.abs().max())
    check_run(executor, oracle, [*inputs[:-1], 1e-2], largest_term=x.abs().max())


def test_half_squares_do_not_overflow():
    def program(x):
        return mf.rms_norm(x, [4096]).output, x * mf.rsqrt(mf.mean(x * x, -1, keepdim=True) + 1e-6)

    for output in run(program, [torch.full((2, 4096), 300.0).half()]):
        assert output.unique().tolist() == [1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_the_default_eps_of_rms_norm(dtype):
    x = (randn(3, 8, dtype=torch.float64) * (1e-8 if dtype == torch.float64 else 1e-3)).to(dtype)
    check_graph(lambda x: mf.rms_norm(x, [8]).output, lambda x: F.rms_norm(x.to(dtype), [8]), [x])


def running_statistics(channels):
    return [randn(channels, seed=4) * 0.01, randn(channels, seed=5).abs() * 1e-4]


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_state_over_three_steps(momentum):
    def program(x, weight, bias, running_mean, running_var, batches):
        batches.attrs["fusion"].aliasOutputToInput(batches + 1, batches)
        step = 1 / (batches + 1) if momentum is None else momentum
        return mf.batch_norm(x, weight, bias, running_mean, running_var, True, step).output

    eager, wide = (
        torch.nn.BatchNorm2d(4, momentum=momentum).to(dtype) for dtype in (torch.float32, torch.float64)
    )
    state = [tensor.to(DEVICE, copy=True) for tensor in eager.state_dict().values()]
    executor = mf.FusionExecutorCache(build(program, [randn(2, 4, 3, 3), *state]))
    for step in range(3):
        x = randn(2, 4, 3, 3, seed=step) + step
        (output,) = executor.runFusionWithInputs([x.to(DEVICE), *state])
        assert_within_contract(output, wide(x.double()), eager(x))
        for name, tensor in zip(eager.state_dict(), state, strict=True):
            assert_within_contract(tensor, wide.state_dict()[name], eager.state_dict()[name], name=name)


def test_instance_norm_updates_its_running_statistics():
    check(
        lambda x, mean, var: mf.instance_norm(x, None, None, mean, var, momentum=0.3).output,
        lambda x, mean, var: F.instance_norm(x, mean, var, momentum=0.3),
        [randn(3, 4, 6) + 1, *running_statistics(4)],
    )


def test_an_empty_batch_leaves_the_running_statistics():
    state = [tensor.to(DEVICE) for tensor in running_statistics(4)]
    before = [copy_of(tensor) for tensor in state]
    run(lambda x, *state: mf.batch_norm(x, None, None, *state, True).output, [randn(0, 4, 3), *state])
    assert all(map(torch.equal, state, before))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_inference_uses_the_running_statistics(name):
    def program(x, dy, weight, bias, mean, var):
        result = getattr(mf, name)(x, weight, bias, mean, var, False)
        backward = getattr(mf, f"{name}_backward")
        return result.output, backward(dy, x, result.mean, result.invstd, weight, bias, False)

    def oracle(x, dy, weight, bias, mean, var):
        def forward(x, weight, bias):
            return getattr(F, name)(x, mean, var, weight, bias, False)

        return forward(x, weight, bias), gradients(forward, dy, x, weight, bias)

    x = randn(3, 4, 5) * 0.01
    check(
        program, oracle, [x, randn(3, 4, 5, seed=3), *parameters(NORMS["batch"], x), *running_statistics(4)]
    )


def test_the_number_of_groups_may_be_a_scalar_input():
    for groups in (1, 3, 6):
        check_graph(lambda x, groups: mf.group_norm(x, groups).output, F.group_norm, [randn(2, 6, 5), groups])


@every_norm
@pytest.mark.parametrize("size", [1, 5])
def test_parameters_of_the_wrong_size(norm, size):
    x, good, bad = randn(3, 4, 4), randn(4), randn(size)
    message = f"weight: the size of dim 0: expected 4, got {size}"
    assert_refused(norm.forward, [x, bad, good, EPS], message)
    program, _, inputs = backward_case(norm, x, x, bad, good)
    assert_refused(program, inputs, message)
    if norm.centered:
        assert_refused(norm.forward, [x, good, bad, EPS], message.replace("weight", "bias"))
        assert_refused(program, [x, x, good, bad, *inputs[4:]], message.replace("weight", "bias"))


@every_norm
def test_saved_tensors_of_the_wrong_size(norm):
    x = randn(3, 4, 4)
    program, _, inputs = backward_case(norm, x, x, None, None)
    assert_refused(program, [x[:1], *inputs[1:]], "dy: the size of dim 0: expected 3, got 1")
    assert_refused(program, [*inputs[:-1], inputs[-1][:1]], "rstd: the size of dim 0: expected ., got 1")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("batch", (1, 4, 1), "the values a channel in training: expected >= 2, got 1"),
        ("instance", (3, 4, 1), "the values a channel in training: expected >= 2, got 1"),
        ("group", (3, 5, 2), "channels modulo num_groups: expected 0, got 1"),
    ],
)
def test_inputs_of_the_wrong_size(name, shape, message):
    assert_refused(NORMS[name].forward, [randn(*shape), None, None, EPS], message)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, v: mf.layer_norm(x, 4), "norm_shape: expected a list of 1 to 2 sizes, got 4"),
        (lambda x, v: mf.layer_norm(x, [1, 2, 3]), "norm_shape: expected a list of 1 to 2 sizes"),
        (lambda x, v: mf.layer_norm(x > 0, [4]), "x: expected a floating-point tensor, got torch.bool"),
        (lambda x, v: mf.layer_norm(x, [4], x), "weight: expected 1 dims, got 2"),
        (lambda x, v: mf.layer_norm(x, [4], eps=-1.0), "eps: expected a number of at least 0, got -1.0"),
        (lambda x, v: mf.rms_norm(x, [4], eps=v), "eps: expected a number or a 0-d value"),
        (lambda x, v: mf.layer_norm_backward(x, x, [4], v, v), "rstd: expected 2 dims, got 1"),
        (lambda x, v: mf.rms_norm_backward(x, x, [4], x, v, [True] * 3), "output_mask: expected 2 bools"),
        (lambda x, v: mf.group_norm(v, 2), "x: expected at least 2 dims"),
        (lambda x, v: mf.group_norm(x, 0), "num_groups: expected > 0, got 0"),
        (lambda x, v: mf.batch_norm(x, v, v, None, None, False), "expected both, to normalise with them"),
        (lambda x, v: mf.batch_norm(x, v, v, v, None, True), "expected both or neither"),
        (lambda x, v: mf.batch_norm(x, v, v, v * 2, v, True), "running_mean is updated in place"),
        (lambda x, v: mf.batch_norm(x, v, v, v, v, True, None), "momentum: expected a symbolic value or a"),
    ],
)
def test_errors(program, message):
    with pytest.raises(mf.GraphError, match=message):
        build(program, [randn(3, 4), randn(4)])
