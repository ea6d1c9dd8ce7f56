"""The ops that are traced as smaller ones, by PyTorch's own decompositions.

The forward norms are among them, so that the partitioner can save their statistics and compute their outputs
again. Their backward ops, and the common activations, have rules instead. Attention stays whole.
"""

from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves

from minifuser.ir.dtypes import compute_dtype
from minifuser.tracing.aten.fallbacks import is_fusable_tensor
from minifuser.tracing.aten.library_calls import LIBRARY_CALLS
from minifuser.tracing.aten.nodes import aten
from minifuser.tracing.aten.unread_inputs import UNREAD_INPUTS

DECOMPOSED = """
    _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _prelu_kernel _prelu_kernel_backward _safe_softmax _weight_norm_interface aminmax batch_norm_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu count_nonzero
    cudnn_batch_norm cudnn_batch_norm_backward deg2rad elu elu_backward expand_copy eye glu
    glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward heaviside huber_loss huber_loss_backward log_sigmoid_backward log_sigmoid_forward
    logaddexp logit logit_backward mish mish_backward mse_loss mse_loss_backward nansum native_batch_norm
    native_layer_norm new_full new_ones new_zeros nll_loss2d_forward nll_loss_forward
    pixel_shuffle pixel_unshuffle rad2deg rot90 select_backward slice_backward smooth_l1_loss
    smooth_l1_loss_backward softshrink split std_mean threshold tril triu unbind unsafe_split xlogy
"""


@cache
def decompositions(on_cpu: bool) -> dict[Any, Callable[..., Any]]:
    stock = get_decompositions([getattr(aten, name) for name in DECOMPOSED.split()])
    table = stock | LIBRARY_CALLS | UNREAD_INPUTS | {aten.native_group_norm.default: _group_norm}
    return {op: _without_rounding(decompose, on_cpu) for op, decompose in table.items()}


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's version scales before it subtracts the mean, which cancels."""
    samples, channels, _, groups, eps = sizes_and_eps
    grouped = x.to(compute_dtype(x.dtype)).view(samples, groups, channels // groups, *x.shape[2:])
    variance, mean = torch.var_mean(grouped, list(range(2, grouped.ndim)), correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    per_channel = (groups, channels // groups, *[1] * (x.ndim - 2))
    output = (grouped - mean) * (rstd if weight is None else rstd * weight.view(per_channel))
    if bias is not None:
        output = output + bias.view(per_channel)
    statistics = x.dtype if weight is None else weight.dtype
    mean, rstd = (each.view(samples, groups).to(statistics) for each in (mean, rstd))
    return output.reshape(x.shape).to(x.dtype), mean, rstd


def _without_rounding(decompose: Callable[..., Any], on_cpu: bool) -> Callable[..., Any]:
    """A decomposition casts half types to fp32 and back. Those casts are not the user's, so they are
    recorded as an op of their own, which does not round."""

    def decomposed(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not all(is_fusable_tensor(x, on_cpu) for x in tensors[:1]):
            return NotImplemented
        mode = get_proxy_mode()
        if mode is None:
            return decompose(*args, **kwargs)
        nodes = mode.tracer.graph.nodes
        before = len(nodes)
        result = decompose(*args, **kwargs)
        for node in islice(reversed(nodes), len(nodes) - before):
            if node.target is aten.view.default and not node.users:  # eager's result is no view
                node.target = aten._unsafe_view.default
            if node.target is aten._to_copy.default:
                source, cast = node.args[0].meta["val"], node.meta["val"]
                if source.device == cast.device and node.kwargs.get("memory_format") is None:
                    node.target = torch.ops.prims.convert_element_type.default
                    node.args, node.kwargs = (node.args[0], cast.dtype), {}
        return result

    return decomposed
