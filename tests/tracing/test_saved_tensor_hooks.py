"""Hooks that hand a saved tensor back in another layout, as `save_on_cpu` does."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.tracing import TRACERS, values


def attention(x, weight):
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2) @ weight


def shared_keys(x, weight):
    q, k, v = x.transpose(1, 2).split([2, 1, 1], 1)
    k, v = (each.expand_as(q) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ weight


def projection(x, weight):
    return (x.transpose(0, 1).flatten(0, 1) @ weight).sin() + x.sin().sum()


def window(x, weight):
    return x.as_strided((2, 4), (8, 1)) * weight + x.sin().sum()


PROGRAMS = {
    "attention": (attention, lambda: values(2, 8, 2, 8), (16, 8)),
    "shared keys": (shared_keys, lambda: values(2, 8, 4, 8), (16, 8)),
    "gaps": (projection, lambda: values(3, 5, 12).transpose(0, 1)[..., :6], (6, 7)),
    "repeats": (projection, lambda: values(1, 1, 6).expand(3, 5, 6), (6, 7)),
    "as_strided": (window, lambda: values(4, 8)[:, :6], (2, 4)),
}
FRONT_ENDS = {**TRACERS, "dynamic": lambda f: torch.compile(f, backend="minifuser", dynamic=True)}


def check(trace, function, inputs, hook):
    inputs = [x.requires_grad_() for x in inputs]
    with torch.autograd.graph.saved_tensors_hooks(hook, lambda x: x):
        loss = trace(function)(*inputs).sum()
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trace", FRONT_ENDS.values(), ids=FRONT_ENDS)
@pytest.mark.parametrize(("function", "make", "shape"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_hook_that_makes_them_contiguous(trace, function, make, shape):
    check(trace, function, [make(), values(*shape, seed=1)], torch.Tensor.contiguous)


def test_a_hook_that_reverses_their_strides():
    def reverse(x):
        dims = [*reversed(range(x.ndim))]
        return x.permute(dims).contiguous().permute(dims)

    def function(x, weight):
        return ((x @ weight).tanh() @ weight) + x.sin()

    check(FRONT_ENDS["dynamic"], function, [values(3, 5, 6), values(6, 6, seed=1)], reverse)
