"""Batch and instance norm with their state: the kernels also update the running statistics and the count."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minifuser.nn import formulas
from minifuser.nn.routes import normalize


def fused_batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    kind: type[formulas.BatchNorm] = formulas.BatchNorm,
) -> Tensor | None:
    """None, with nothing changed, where PyTorch must decide."""
    if not eps > 0 or (momentum is None and batches is None):
        return None
    further: list[Any] = []
    dtype = None
    if mean is not None or variance is not None:
        if (
            type(mean) is not Tensor
            or type(variance) is not Tensor
            or mean.requires_grad
            or variance.requires_grad
        ):
            return None
        further, dtype = [mean, variance], mean.dtype
    if batches is not None:
        further.append(batches)
    if momentum is not None:
        further.append(momentum)
    settings = training, dtype, batches is not None, momentum is not None
    return normalize(kind, settings, x, weight, bias, eps, *further)


def fused_instance_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    from_input: bool,
    momentum: float,
    eps: float,
) -> Tensor | None:
    # Given no samples, torch refuses parameters, and makes the running statistics NaN.
    if x.numel() == 0 and not (mean is None and weight is None and bias is None):
        return None
    return fused_batch_norm(
        x, mean, variance, None, weight, bias, from_input, momentum, eps, formulas.InstanceNorm
    )


def cumulative_batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """`momentum=None` under `torch.compile`, where the read of the count in torch breaks the graph."""
    observed = mean.clone(), variance.clone()
    output = F.batch_norm(x, *observed, weight, bias, True, 1.0, eps)
    with torch.no_grad():
        batches.add_(1)
        for running, new in zip((mean, variance), observed, strict=True):
            running.add_((new - running) / batches)
    return output
