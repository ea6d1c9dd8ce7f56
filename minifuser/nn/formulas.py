"""Each norm as a forward graph, a backward graph, and PyTorch ops for gradients of a higher order."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from minifuser import ops
from minifuser.ir.fusion import Fusion, makeScalar, makeSymbolicTensor
from minifuser.ir.sizes import Shape
from minifuser.ir.value import Value
from minifuser.nn.eligibility import is_channels_last
from minifuser.ops.checks import widen


@dataclass(frozen=True)
class Formula(ABC):
    channels_last: bool  # the format of the output; otherwise it is contiguous

    @classmethod
    def for_input(cls, x: Tensor, *settings: Any) -> Self | None:
        """None if PyTorch must decide. It may depend on the layout of `x`, which is guarded, and no more."""
        return cls(is_channels_last(x), *settings)

    def parameter_shape(self, x: Value) -> Shape:
        return x.shape[1:2]

    def output_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return dtype

    @abstractmethod
    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        """The output, then the statistics that `backward` needs. It may add more inputs to `fusion`."""

    @abstractmethod
    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        """The gradients of x, weight and bias."""

    @abstractmethod
    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor: ...


def _trailing_rank(x: Tensor, shape: object) -> int:
    """The length of `shape` if the shape of `x` ends with it, else 0."""
    return len(shape) if isinstance(shape, tuple) and x.shape[-len(shape) :] == shape else 0


def _sample(dtype: torch.dtype, device: torch.device) -> Tensor:
    """For asking torch what autocast makes of an op, which varies with its version and the device."""
    return torch.ones(2, 2, dtype=dtype, device=device)


@dataclass(frozen=True)
class LayerNorm(Formula):
    rank: int  # of the normalised shape

    @classmethod
    def for_input(cls, x: Tensor, *settings: Any) -> Self | None:
        rank = _trailing_rank(x, *settings)
        return cls(False, rank) if rank else None

    def parameter_shape(self, x: Value) -> Shape:
        return x.shape[-self.rank :]

    def output_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return F.layer_norm(_sample(dtype, device), [2]).dtype

    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        return ops.layer_norm(x, x.shape[-self.rank :], weight, bias, eps)

    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        mean, rstd = statistics
        return ops.layer_norm_backward(dy, x, x.shape[-self.rank :], mean, rstd, weight, bias)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor:
        return F.layer_norm(x, x.shape[-self.rank :], weight, bias, eps)


@dataclass(frozen=True)
class LayerNorm2d(Formula):
    def output_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return F.layer_norm(_sample(dtype, device), [2]).dtype

    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        y, *statistics = ops.layer_norm(ops.permute(x, (0, 2, 3, 1)), x.shape[1:2], weight, bias, eps)
        return ops.permute(y, (0, 3, 1, 2)), *statistics

    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        mean, rstd = statistics
        dy, x = ops.permute(dy, (0, 2, 3, 1)), ops.permute(x, (0, 2, 3, 1))
        dx, *others = ops.layer_norm_backward(dy, x, x.shape[-1:], mean, rstd, weight, bias)
        assert dx is not None
        return ops.permute(dx, (0, 3, 1, 2)), *others

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor:
        return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], weight, bias, eps).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class RMSNorm(Formula):
    rank: int
    offset: int = 0  # is added to the weight
    dtype: torch.dtype | None = None  # of the output, in place of torch's rule

    @classmethod
    def for_input(cls, x: Tensor, *settings: Any) -> Self | None:
        rank = _trailing_rank(x, settings[0])
        return cls(is_channels_last(x), rank, *settings[1:]) if rank else None

    def parameter_shape(self, x: Value) -> Shape:
        return x.shape[-self.rank :]

    def output_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return self.dtype or F.rms_norm(_sample(dtype, device), [2]).dtype

    def _gain(self, weight: Value | None) -> Value | None:
        return widen(weight) + self.offset if self.offset and weight is not None else weight

    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        return ops.rms_norm(x, x.shape[-self.rank :], self._gain(weight), eps)

    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        return *ops.rms_norm_backward(dy, x, x.shape[-self.rank :], statistics[0], self._gain(weight)), None

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor:
        return F.rms_norm(x, x.shape[-self.rank :], None if weight is None else weight + self.offset, eps)


@dataclass(frozen=True)
class GroupNorm(Formula):
    groups: int

    @classmethod
    def for_input(cls, x: Tensor, *settings: Any) -> Self | None:
        # torch refuses one sample with one value a group.
        return None if x.numel() == settings[0] else super().for_input(x, *settings)

    def output_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return F.group_norm(_sample(dtype, device), 1).dtype

    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        return ops.group_norm(x, self.groups, weight, bias, eps)

    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        mean, rstd = statistics
        return ops.group_norm_backward(dy, x, self.groups, mean, rstd, weight, bias)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor:
        # The weight is applied apart, since torch's backward fails on a bias with no weight.
        return _per_channel(torch.group_norm(x.contiguous(), self.groups, None, None, eps), weight, bias)


@dataclass(frozen=True)
class BatchNorm(Formula):
    """Its further inputs are: the running mean and variance, the count of batches, and the momentum."""

    training: bool
    running_dtype: torch.dtype | None  # None if there are no running statistics
    counts_batches: bool
    has_momentum: bool  # otherwise the count gives a cumulative average

    def _declare_state(self, fusion: Fusion, x: Value) -> tuple[Value | None, Value | None, Value]:
        """The running mean and variance, and the momentum."""
        mean = variance = None
        if self.running_dtype is not None:
            fusion.addInput(mean := makeSymbolicTensor(1, self.running_dtype))
            fusion.addInput(variance := makeSymbolicTensor(1, self.running_dtype))
        if self.counts_batches:
            fusion.addInput(batches := makeSymbolicTensor(0, torch.int64))
            fusion.aliasOutputToInput(batches + 1, batches)
        if self.has_momentum:
            fusion.addInput(momentum := makeScalar())
        else:
            momentum = 1 / (batches + 1).to(widen(x).dtype)
        return mean, variance, momentum

    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        mean, variance, momentum = self._declare_state(fusion, x)
        return ops.batch_norm(x, weight, bias, mean, variance, self.training, momentum, eps)

    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        mean, rstd = statistics
        return ops.batch_norm_backward(dy, x, mean, rstd, weight, bias, self.training)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor:
        if self.training:
            return _per_channel(F.batch_norm(x, None, None, training=True, eps=eps), weight, bias)
        mean, rstd = statistics
        return _per_channel(_per_channel(x, rstd, -mean * rstd), weight, bias)


@dataclass(frozen=True)
class InstanceNorm(BatchNorm):
    """A batch norm that, in training, takes the statistics of each sample apart."""

    @classmethod
    def for_input(cls, x: Tensor, *settings: Any) -> Self | None:
        return cls(False, *settings)  # torch's output is contiguous, on every device

    def forward(
        self, fusion: Fusion, x: Value, weight: Value | None, bias: Value | None, eps: Value
    ) -> Sequence[Value]:
        mean, variance, momentum = self._declare_state(fusion, x)
        return ops.instance_norm(x, weight, bias, mean, variance, self.training, momentum, eps)

    def backward(
        self, dy: Value, x: Value, weight: Value | None, bias: Value | None, statistics: Sequence[Value]
    ) -> Sequence[Value | None]:
        mean, rstd = statistics
        return ops.instance_norm_backward(dy, x, mean, rstd, weight, bias, self.training)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, statistics: Sequence[Tensor]
    ) -> Tensor:
        if not self.training:
            return super().reference(x, weight, bias, eps, statistics)
        dims = tuple(range(2, x.ndim))
        centered = x - x.mean(dims, keepdim=True)
        return _per_channel(
            centered * (centered.square().mean(dims, keepdim=True) + eps).rsqrt(), weight, bias
        )


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    scaled = x if weight is None else x * weight.view(shape)
    return scaled if bias is None else scaled + bias.view(shape)
