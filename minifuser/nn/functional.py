"""Functions of `torch.nn.functional`, with the same arguments; `map_logits`; apex's `ln_fwd` and `ln_bwd`."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from minifuser.nn import formulas
from minifuser.nn.apex import ln_bwd, ln_fwd
from minifuser.nn.batch_statistics import fused_batch_norm, fused_instance_norm
from minifuser.nn.eligibility import can_fuse, in_pytorch
from minifuser.nn.losses import linear_cross_entropy, map_logits
from minifuser.nn.routes import normalize
from minifuser.nn.symbolic import is_symbolic, record_call

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "ln_bwd",
    "ln_fwd",
    "map_logits",
    "rms_norm",
]

_FLOAT_EPS, _DOUBLE_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    output = normalize(formulas.LayerNorm, (shape,), input, weight, bias, eps)
    if output is not None:
        return output
    return _unfused(layer_norm, F.layer_norm, input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, list) else normalized_shape
    default_eps = _DOUBLE_EPS if getattr(input, "dtype", None) is torch.float64 else _FLOAT_EPS
    output = normalize(formulas.RMSNorm, (shape,), input, weight, None, default_eps if eps is None else eps)
    return _unfused(rms_norm, F.rms_norm, input, normalized_shape, weight, eps) if output is None else output


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    output = normalize(formulas.GroupNorm, (num_groups,), input, weight, bias, eps)
    if output is not None:
        return output
    return _unfused(group_norm, F.group_norm, input, num_groups, weight, bias, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if can_fuse(input, weight, bias):
        output = fused_batch_norm(
            input, running_mean, running_var, None, weight, bias, training, momentum, eps
        )
        if output is not None:
            return output
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    return _unfused(batch_norm, F.batch_norm, *arguments)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    arguments = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    if can_fuse(input, weight, bias) and (output := fused_instance_norm(*arguments)) is not None:
        return output
    return _unfused(instance_norm, F.instance_norm, *arguments)


def _unfused(ours: Callable[..., Tensor], torchs: Callable[..., Tensor], *arguments: object) -> Tensor:
    return record_call(ours, *arguments) if is_symbolic(*arguments) else in_pytorch(torchs, *arguments)
