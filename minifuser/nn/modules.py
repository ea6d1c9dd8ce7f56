"""Subclasses of torch's norm modules. They hold no state of their own, so they save and load as those do."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.modules.batchnorm import _BatchNorm

from minifuser.errors import InputError
from minifuser.nn import formulas
from minifuser.nn.autograd import normalize
from minifuser.nn.batch_statistics import cumulative_batch_norm, fused_batch_norm
from minifuser.nn.eligibility import can_fuse, in_pytorch, is_channels_last
from minifuser.nn.functional import group_norm, layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm2d(torch.nn.LayerNorm):
    """Layer norm over the channels of N x C x H x W. The output has the memory format of the input."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or (input.shape[1],) != self.normalized_shape:
            raise InputError(
                f"LayerNorm2d: expected N x C x H x W with [C] = {list(self.normalized_shape)}, "
                f"got shape {list(input.shape)}"
            )
        weight, bias = self.weight, self.bias
        if (output := normalize(formulas.LayerNorm2d, (), input, weight, bias, self.eps)) is not None:
            return output
        rows = input.permute(0, 2, 3, 1)
        output = in_pytorch(F.layer_norm, rows, self.normalized_shape, weight, bias, self.eps).permute(
            0, 3, 1, 2
        )
        return output if is_channels_last(input) else output.contiguous()


class _FusedBatchNorm(_BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        weight, bias, training = self.weight, self.bias, self.training
        mean = variance = batches = None
        if self.track_running_stats or not training:
            mean, variance = self.running_mean, self.running_var
            batches = self.num_batches_tracked if training else None
        momentum = 0.0 if self.momentum is None and batches is None else self.momentum
        if can_fuse(input, weight, bias):
            from_input = training or (mean is None and variance is None)
            output = fused_batch_norm(
                input, mean, variance, batches, weight, bias, from_input, momentum, self.eps
            )
            if output is not None:
                return output
        elif (
            is_compiling() and momentum is None and not (mean is None or variance is None or batches is None)
        ):
            return cumulative_batch_norm(input, mean, variance, batches, weight, bias, self.eps)
        return in_pytorch(super().forward, input)


class BatchNorm1d(_FusedBatchNorm, torch.nn.BatchNorm1d):
    pass


class BatchNorm2d(_FusedBatchNorm, torch.nn.BatchNorm2d):
    pass


class BatchNorm3d(_FusedBatchNorm, torch.nn.BatchNorm3d):
    pass


class _ApexArguments(torch.nn.Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient


class FusedLayerNorm(_ApexArguments, LayerNorm):
    """With the arguments of apex's module. `memory_efficient` changes nothing: the input is always saved."""


class FusedRMSNorm(_ApexArguments, RMSNorm):
    """With the arguments of apex's module. `memory_efficient` changes nothing: the input is always saved."""
