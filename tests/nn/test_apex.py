"""The spellings that apex's users know."""

import pytest
import torch

import minifuser as mf
from minifuser.nn.functional import ln_bwd, ln_fwd
from tests.support import DEVICE, assert_within_contract
from tests.support.nn import check_step, fused, randomize, sample


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_modules_take_the_arguments_of_apex(name):
    kind, torch_kind = getattr(mf.nn, "Fused" + name), getattr(torch.nn, name)
    ours, theirs = kind(8, memory_efficient=True), torch_kind(8, eps=1e-5)
    check_step(randomize(ours).to(DEVICE), randomize(theirs).to(DEVICE), sample() * 0.01)
    plain = kind((4, 8), 1e-3, False, False)
    assert (plain.normalized_shape, plain.eps, plain.weight) == ((4, 8), 1e-3, None)


def operands(cols, dtype, parameter_dtype):
    dy, x = (sample(10, cols, dtype=dtype, seed=seed) for seed in range(2))
    return dy, x, *(sample(cols, dtype=parameter_dtype, seed=seed) for seed in (2, 3))


def both_kernels(dy, x, gamma, beta):
    y, mu, rsigma = ln_fwd(x, gamma, beta, 1e-3)
    return y, mu, rsigma, *ln_bwd(dy, x, mu, rsigma, gamma)


def assert_right(results, tensors):
    def formula(dtype):
        dy, *leaves = (tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors)
        y, mu, rsigma = torch.native_layer_norm(leaves[0], dy.shape[1:], leaves[1], leaves[2], 1e-3)
        return y, mu[:, 0], rsigma[:, 0], *torch.autograd.grad(y, leaves, dy)

    _, x, gamma, _ = tensors
    dtypes = x.dtype, torch.float32, torch.float32, x.dtype, gamma.dtype, gamma.dtype
    for actual, reference, eager, dtype in zip(
        results, formula(torch.float64), formula(torch.float32), dtypes, strict=True
    ):
        assert_within_contract(actual, reference, eager.to(dtype), largest_term=8)


@pytest.mark.parametrize(
    ("cols", "dtype", "parameter_dtype"),
    [
        (1024, torch.float16, torch.float16),
        (67, torch.float32, torch.float32),
        (40, torch.bfloat16, torch.float32),
    ],
)
def test_ln_fwd_and_ln_bwd(cols, dtype, parameter_dtype):
    tensors = operands(cols, dtype, parameter_dtype)
    with fused(launches=3):
        assert_right(both_kernels(*tensors), tensors)


def test_cpu_tensors_run_in_pytorch(monkeypatch):
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)
    tensors, before = [x.cpu() for x in operands(40, torch.bfloat16, torch.float32)], mf.stats()
    assert_right(both_kernels(*tensors), tensors)
    assert (mf.stats().launches, mf.stats().fallbacks) == (before.launches, before.fallbacks + 2)


BAD_CALLS = {
    r"ln_fwd: x: expected rows x cols, got shape \[1, 10, 8\]": lambda x, w, s: ln_fwd(x[None], w, w, 1e-5),
    r"ln_fwd: x: expected a floating-point tensor, got torch.int64": lambda x, w, s: ln_fwd(
        x.long(), w, w, 1e-5
    ),
    r"ln_fwd: gamma: expected shape \[8\], got \[7\]": lambda x, w, s: ln_fwd(x, w[:7], w, 1e-5),
    r"ln_fwd: beta: expected a floating-point tensor, got NoneType": lambda x, w, s: ln_fwd(x, w, None, 1e-5),
    r"ln_fwd: epsilon: expected a number of at least 0, got -1": lambda x, w, s: ln_fwd(x, w, w, -1e-5),
    r"ln_bwd: dy: expected shape \[10, 8\], got \[1, 8\]": lambda x, w, s: ln_bwd(x[:1], x, s, s, w),
    r"ln_bwd: mu: expected shape \[10\], got \[10, 1\]": lambda x, w, s: ln_bwd(x, x, s[:, None], s, w),
    r"ln_bwd: rsigma: expected shape \[10\], got \[8\]": lambda x, w, s: ln_bwd(x, x, s, w, w),
    r"ln_bwd: gamma: expected shape \[8\], got \[10\]": lambda x, w, s: ln_bwd(x, x, s, s, s),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises(mf.InputError, match=message):
        BAD_CALLS[message](sample(10, 8), sample(8), sample(10))
