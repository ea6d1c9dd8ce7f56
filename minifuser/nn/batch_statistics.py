"""Batch norm with its state: the running statistics and the count of batches change in the same kernel."""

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
    return normalize(formulas.BatchNorm, settings, x, weight, bias, eps, *further)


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
