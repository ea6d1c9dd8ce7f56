"""Subclasses of torch's norm modules. They hold no state of their own, so they save and load as those do."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from minifuser.errors import InputError
from minifuser.nn import formulas
from minifuser.nn.batch_statistics import cumulative_batch_norm, fused_batch_norm
from minifuser.nn.eligibility import can_fuse, in_pytorch, is_channels_last, is_recorded
from minifuser.nn.functional import group_norm, instance_norm, layer_norm, rms_norm
from minifuser.nn.routes import normalize
from minifuser.nn.symbolic import is_symbolic, record_call, record_module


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
        return _layer_norm_2d(input, self.normalized_shape, self.weight, self.bias, self.eps)


def _layer_norm_2d(
    x: Tensor, shape: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if isinstance(x, Proxy):
        return record_call(_layer_norm_2d, x, shape, weight, bias, eps)
    if x.ndim != 4 or (x.shape[1],) != shape:
        raise InputError(
            f"LayerNorm2d: expected N x C x H x W with [C] = {list(shape)}, got shape {list(x.shape)}"
        )
    if (output := normalize(formulas.LayerNorm2d, (), x, weight, bias, eps)) is not None:
        return output
    if is_symbolic(weight, bias):
        return record_call(_layer_norm_2d, x, shape, weight, bias, eps)
    output = in_pytorch(F.layer_norm, x.permute(0, 2, 3, 1), shape, weight, bias, eps).permute(0, 3, 1, 2)
    return output if is_channels_last(x) else output.contiguous()


class _FusedBatchNorm(_BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return record_module(self, input, input.tracer)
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
        elif isinstance(weight, Proxy):
            return record_module(self, input, weight.tracer)
        elif is_recorded() and momentum is None and not (mean is None or variance is None or batches is None):
            return cumulative_batch_norm(input, mean, variance, batches, weight, bias, self.eps)
        return in_pytorch(super().forward, input)


class BatchNorm1d(_FusedBatchNorm, torch.nn.BatchNorm1d):
    pass


class BatchNorm2d(_FusedBatchNorm, torch.nn.BatchNorm2d):
    pass


class BatchNorm3d(_FusedBatchNorm, torch.nn.BatchNorm3d):
    pass


class _FusedInstanceNorm(_InstanceNorm):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return record_module(self, input, input.tracer)
        return super().forward(input)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        """torch's `forward` calls this, once it has checked the input and given it a batch dim."""
        if isinstance(weight := self.weight, Proxy):
            return record_module(self, input, weight.tracer)
        from_input = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        return instance_norm(
            input, self.running_mean, self.running_var, weight, self.bias, from_input, momentum, self.eps
        )


class InstanceNorm1d(_FusedInstanceNorm, torch.nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_FusedInstanceNorm, torch.nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_FusedInstanceNorm, torch.nn.InstanceNorm3d):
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
