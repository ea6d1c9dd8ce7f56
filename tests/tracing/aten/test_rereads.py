"""A backward kernel computes a saved value again where reading it would move more bytes."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import minifuser as mf
from tests.support import DEVICE
from tests.support.tracing import check_compiled, saved_bytes, strict, tracers, values

f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32


def image(dtype=bf16, seed=0):
    return values(8, 4, 8, 8, dtype=dtype, seed=seed, grad=True)


def affine(dtype=f32):
    return [values(4, dtype=dtype, seed=seed, grad=True) for seed in (1, 2)]


def batch_norm(x, weight, bias):
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def batch_norm_relu(*inputs):
    return batch_norm(*inputs).relu()


def traffic(function, *inputs):
    """Of the forward and the backward pass: the bytes of each kernel, in whole first inputs, if any."""
    graphs = mf.explain(function, *inputs).graphs
    kernels = [[x for group in graph.groups for x in group.kernels().segments] for graph in graphs]
    counts = [[round((x.bytes_read + x.bytes_written) / inputs[0].nbytes) for x in each] for each in kernels]
    return [list(filter(None, each)) for each in counts]


def repeats_relu(function, *inputs):
    return any("aten.relu" in group.ops for group in mf.explain(function, *inputs).graphs[1].groups)


LAYERS = {
    "relu": batch_norm_relu,
    "leaky relu in place": lambda *inputs: functional.leaky_relu_(batch_norm(*inputs)),
    "elu in place": lambda *inputs: functional.elu_(batch_norm(*inputs)),
    "instance norm, tanh": lambda x, w, b: functional.instance_norm(x, weight=w, bias=b).tanh(),
    "layer norm, sigmoid": lambda x, w, b: functional.layer_norm(x.view(8, -1), [256]).sigmoid(),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_gradient_of_a_norm_does_not_read_its_activation(layer):
    assert traffic(layer, image(), *affine()) == [[2], [3]]


@pytest.mark.parametrize(
    ("layer", "dtype", "dynamic"),
    [
        (batch_norm_relu, f32, False),
        (lambda x, w, b: functional.group_norm(x, 2, w, b).tanh(), bf16, True),
    ],
    ids=["batch norm", "group norm"],
)
def test_an_activation_is_not_saved(layer, dtype, dynamic):
    compiled, inputs = strict(layer, dynamic=dynamic), [image(dtype), *affine(dtype)]
    check_compiled(compiled, layer, inputs, largest_term=64)
    assert saved_bytes(compiled, *inputs) < 1.1 * inputs[0].nbytes


def test_an_activation_that_a_convolution_saves_is_not_read_either():
    def block(x, weight, bias, kernel):
        with torch.autocast(DEVICE, bf16):
            return functional.conv2d(batch_norm(x, weight, bias).relu_(), kernel)

    assert traffic(block, image(), *affine(), values(4, 4, 1, 1, grad=True)) == [[2], [3]]


def test_the_output_is_read_where_a_second_input_would_have_to_be():
    def residual(x, shortcut, weight, bias):
        return (batch_norm(x, weight, bias) + shortcut).relu()

    def projected(x, shortcut, weight, bias):
        return residual(x, batch_norm(shortcut, weight, bias), weight, bias)

    inputs = [image(), image(seed=3), *affine()]
    assert not repeats_relu(residual, *inputs)
    assert traffic(projected, *inputs)[1] == [5]


@pytest.mark.parametrize("costly", [3, 4])
def test_only_a_few_costly_ops_are_repeated(costly):
    def function(x):
        return (x * x + functools.reduce(lambda h, _: h.erf(), range(costly), x.detach())).relu()

    assert repeats_relu(function, image()) == (costly == 3)


@tracers
def test_a_mask_is_that_of_the_output_as_rounded(trace):
    """A part of the output underflows to zero. The gradient of the bias counts the rest."""
    x, weight, bias = image(f16), *(torch.full([4], n, device=DEVICE).requires_grad_() for n in (1e-7, 0.0))
    compiled = trace(batch_norm_relu)
    y = compiled(x, weight, bias)
    (counted,) = torch.autograd.grad(y, bias, torch.ones_like(y))
    assert (y > 0).sum() < (batch_norm(x.float(), weight, bias) > 0).sum()
    assert torch.equal(counted, (y > 0).sum((0, 2, 3)).float())


def test_no_value_on_the_way_to_a_mask_is_rounded_in_one_pass_only():
    """The sum waits for a product, and the shift leaves only what rounding the sum would lose."""

    def function(a, b, c, shift):
        total = a + b + c
        product = total.amax(1, keepdim=True).detach().sort(0).values
        return (total - shift + product * 0).relu(), (a * b * c * shift).sum()

    inputs = [values(8, 256, dtype=bf16, seed=n, grad=True) for n in range(3)]
    shift = sum(x.detach().float() for x in inputs).to(bf16).requires_grad_()
    assert repeats_relu(function, *inputs, shift)
    y, other = strict(function)(*inputs, shift)
    (gradient,) = torch.autograd.grad([y, other], inputs[0], [torch.ones_like(y), torch.zeros_like(other)])
    assert (y > 0).any()
    assert torch.equal(gradient, (y > 0).to(bf16))


def test_a_wide_softmax_comes_from_its_narrow_scores():
    def attend(q, k):
        return (q @ k.T / 4).softmax(1, dtype=torch.promote_types(q.dtype, f32)).to(q.dtype) @ k

    compiled, inputs = strict(attend), [values(64, 2, dtype=bf16, seed=n, grad=True) for n in range(2)]
    check_compiled(compiled, attend, inputs, largest_term=16)
    assert saved_bytes(compiled, *inputs) < 64 * 64 * (2 + 2 + 1)


def test_what_a_checkpoint_says_to_save_is_read():
    def policy(_context, op, *_args, **_kwargs):
        saves = op is torch.ops.aten.relu.default
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(lambda x: (x * x).relu(), x, use_reentrant=False, context_fn=contexts)

    assert not repeats_relu(layer, image())


@pytest.mark.parametrize("rows", [8, 256])
def test_a_further_tensor_is_saved_only_if_it_is_small(rows):
    def function(x, bias):
        return (x * x + bias).relu()

    assert repeats_relu(function, values(rows, 4, grad=True), values(4)) == (rows == 256)
