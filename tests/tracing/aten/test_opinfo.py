"""PyTorch's OpInfo samples through the backend in strict mode, gradients included.

By default a seeded choice of samples runs. MINIFUSER_OPINFO=float32 runs every sample of that dtype; it takes
a list, such as float32,bfloat16,int64,bool. Ops that do not take float32 run in int64 in its place.
"""

import importlib.util
import os
import random
import sys
import types
import unittest
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import DEVICE, assert_within_contract
from tests.support.tracing import results_and_gradients, strict, widened

TORCH_OPS = """
    T __radd__ __rdiv__ __rmul__ __rpow__ __rsub__ _softmax_backward_data abs acos acosh add addcdiv addcmul
    all amax amin aminmax any arange argmax argmin asin asinh atan atan2 atanh bfloat16 bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bool broadcast_to cat ceil chunk
    clamp clamp_max clamp_min clone constant_pad_nd contiguous copysign cos cosh count_nonzero deg2rad
    div.floor_rounding div.no_rounding_mode div.trunc_rounding double eq erf erfc exp exp2 expand expm1 eye
    fill flatten flip float floor floor_divide fmax fmin fmod frac full full_like gather ge gt half heaviside
    hstack index_select int isfinite isinf isnan isneginf isposinf le lerp linalg.vector_norm log log10 log1p
    log2 log_softmax log_softmax.with_dtype logaddexp logical_and logical_not logical_or logical_xor logit
    logsumexp long lt masked_fill max.binary max.reduction_no_dim max.reduction_with_dim maximum mean
    min.binary min.reduction_no_dim min.reduction_with_dim minimum movedim mul nan_to_num nansum narrow
    native_batch_norm native_dropout_backward native_layer_norm ne neg new_full new_ones new_zeros ones
    ones_like permute pow prod rad2deg reciprocal remainder repeat reshape roll round round.decimals_3 rsqrt
    rsub scalar_tensor select select_scatter sgn sigmoid sign signbit sin sinh slice slice_scatter softmax
    softmax.with_dtype split split_with_sizes sqrt square squeeze stack std std_mean sub sum t tan tanh tile
    transpose tril triu true_divide trunc unbind unflatten unsqueeze var var_mean view where xlogy zeros
    zeros_like bucketize cummax cummin cumprod cumsum logcumsumexp erfinv lgamma topk unfold unfold_copy
    __getitem__ index_add index_copy index_fill index_put scatter scatter_add
"""
FUNCTIONAL_OPS = """
    batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu cross_entropy elu embedding gelu glu
    group_norm hardshrink hardsigmoid hardswish hardtanh huber_loss instance_norm kl_div l1_loss layer_norm
    leaky_relu logsigmoid mish mse_loss nll_loss normalize pad.constant pixel_shuffle pixel_unshuffle prelu
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d pairwise_distance triplet_margin_loss
    relu relu6 rms_norm selu silu smooth_l1_loss softmin softplus softshrink softsign tanhshrink threshold
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d interpolate.area interpolate.bilinear interpolate.linear interpolate.nearest
    interpolate.nearest-exact interpolate.trilinear pad.circular pad.reflect pad.replicate
    pad.replicate_negative unfold upsample_bilinear upsample_nearest
"""
CLAIMED = TORCH_OPS.split() + [f"nn.functional.{name}" for name in FUNCTIONAL_OPS.split()]
CHOSEN_OPS = 24
EVERY_SAMPLE = [getattr(torch, name) for name in os.environ.get("MINIFUSER_OPINFO", "").split(",") if name]


def chosen_cases():
    if EVERY_SAMPLE:
        return [(name, dtype) for dtype in EVERY_SAMPLE for name in CLAIMED]
    return [(name, torch.float32) for name in sorted(random.Random(0).sample(CLAIMED, CHOSEN_OPS))]


@cache
def op_infos():
    if importlib.util.find_spec("expecttest") is None:  # PyTorch's test cases derive from it; none runs here
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze torch.backends' flags
        from torch.testing._internal.common_methods_invocations import op_db
    return {".".join(filter(None, [info.name, info.variant_test_name])): info for info in op_db}


def samples_of(name, dtype):
    info = op_infos()[name]
    supported = info.supported_dtypes(DEVICE)
    if dtype == torch.float32 and dtype not in supported:
        dtype = torch.int64
    if dtype not in supported:
        pytest.skip(f"PyTorch's {name} does not take {dtype}")
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)
    samples = info.sample_inputs(DEVICE, dtype, requires_grad=has_gradient and dtype.is_floating_point)
    return info, [sample for sample in samples if is_claimed(name, sample)]


def is_claimed(name, sample):
    """Left to PyTorch: complex numbers, other devices, an embedding's sparse gradients and `max_norm`,
    and what has a size that depends on data: a read at a mask, and the gradient of `index_fill`'s value."""
    if torch.device(sample.kwargs.get("device") or DEVICE).type != DEVICE:
        return False
    leaves = tree_leaves([sample.input, sample.args, sample.kwargs])
    dtypes = [x if isinstance(x, torch.dtype) else getattr(x, "dtype", torch.bool) for x in leaves]
    if any(isinstance(x, complex) for x in leaves) or any(getattr(x, "is_complex", False) for x in dtypes):
        return False
    if name in ("__getitem__", "index_put") and any(
        torch.is_tensor(x) and x.dtype == torch.bool for x in tree_leaves(sample.args[0])
    ):
        return False
    if name == "index_fill" and getattr(sample.args[-1], "requires_grad", False):
        return False
    return not (name == "nn.functional.embedding" and {"max_norm", "sparse"} & set(sample.kwargs))


def check_sample(info, sample):
    op = info.get_op()

    def function(x, args, kwargs):
        return op(x, *args, **kwargs)

    def fresh(convert=lambda x: x):
        """Batch norm writes to its running statistics."""
        given = [sample.input, list(sample.args), sample.kwargs]
        return tree_map(lambda x: convert(x.clone() if is_state(x) else x), given)

    def is_state(x):
        return "_norm" in info.name and isinstance(x, torch.Tensor) and not x.requires_grad

    def to_fp64(x):
        return torch.float64 if x is torch.float32 else widened(x)

    eager = results_and_gradients(function, fresh())
    exact = results_and_gradients(function, fresh(to_fp64), [x.dtype for x in eager])
    actual = results_and_gradients(strict(function, dynamic=False), fresh())
    assert len(actual) == len(eager)
    tensors = [x.detach().double() for x in (*tree_leaves(fresh()), *exact) if isinstance(x, torch.Tensor)]
    largest_term = max(x.nan_to_num(0, 0, 0).abs().sum().item() for x in tensors)
    for position, results in enumerate(zip(actual, exact, eager, strict=True)):
        assert_within_contract(*results, largest_term, f"result {position}")


@pytest.mark.parametrize(("name", "dtype"), chosen_cases(), ids=str)
def test_opinfo(name, dtype, record_property):
    info, samples = samples_of(name, dtype)
    assert samples
    if not EVERY_SAMPLE:
        samples = [random.Random(name).choice(samples)]
    failures = []
    for sample in samples:
        try:
            check_sample(info, sample)
        except Exception as error:  # the other samples still count
            failures.append((sample, error))
    record_property("samples", len(samples))
    record_property("failed", len(failures))
    if failures:
        sample, error = failures[0]
        raise AssertionError(
            f"{len(failures)} of {len(samples)} samples fail; first {sample.summary()}"
        ) from error
