"""Cross entropy as a per-token function, whose kernel overwrites the logits with their gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minifuser import ops
from minifuser.ir.dtypes import compute_dtype
from minifuser.ir.fusion import Fusion, FusionGuard, makeSymbolicTensor
from minifuser.ir.value import Value
from minifuser.nn.chunked.function import Step, TokenFunction, Upstream
from minifuser.nn.chunked.operators import FUNCTIONS
from minifuser.nn.eligibility import can_fuse, in_pytorch
from minifuser.ops.gathers import take
from minifuser.options import Options, default
from minifuser.runtime.executor import Executor

NAME = "cross_entropy"
IGNORED = -100  # the kernel's own mark
MAX_FUSIONS = 256


class CrossEntropy(TokenFunction):
    """Its arguments are the logits, the target and perhaps the class weights. Each token has a loss for each
    position in `extents`, and it is fp32 at least."""

    name = NAME

    def __init__(self, ignore_index: int, smoothing: float, classes: int, *extents: int) -> None:
        super().__init__(self._in_pytorch)
        self.numbers = [ignore_index, smoothing, classes, *extents]
        self._ignore_index, self._smoothing = ignore_index, smoothing
        self._shape = classes, *extents

    def _in_pytorch(self, logits: Tensor, target: Tensor, weight: Tensor | None = None) -> list[Tensor]:
        wide = compute_dtype(logits.dtype)
        losses = F.cross_entropy(
            logits.unflatten(1, self._shape).to(wide),
            target.to(wide) if target.is_floating_point() else target,
            None if weight is None else weight.to(wide),
            ignore_index=self._ignore_index,
            reduction="none",
            label_smoothing=self._smoothing,
        )
        return [losses]

    def describe(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[tuple[Sequence[Any], Any]]:
        return [(self._shape[1:], compute_dtype(dtype))]

    def is_fused(self, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> bool:
        return can_fuse(tensors[0], None, None) and not any(wanted[1:])

    def step(
        self,
        arguments: Sequence[Tensor],
        wanted: Sequence[bool],
        upstream: Upstream | None,
        autocast: torch.dtype | None,
    ) -> Step:
        if not self.is_fused(arguments, wanted):
            return in_pytorch(super().step, arguments, wanted, upstream, autocast)
        inputs = {"logits": arguments[0].unflatten(1, self._shape), "target": arguments[1]}
        if not (target := arguments[1]).is_floating_point():
            # A kernel that gathered from the logits could not overwrite them. This also checks the labels.
            ignored = target == self._ignore_index
            labels = target.masked_fill(ignored, 0).unsqueeze(1)
            inputs |= {
                "picked": inputs["logits"].gather(1, labels),
                "target": target.masked_fill(ignored, IGNORED),
            }
        if len(arguments) > 2:
            inputs["weight"] = arguments[2]
        if upstream and (dy := upstream[0]) is not None:
            inputs["dy"] = dy.expand(target.shape[0], *self._shape[1:])
        kinds = tuple((name, x.ndim, x.dtype) for name, x in inputs.items())
        results = _executor(default.options, self._smoothing, kinds).run([*inputs.values()])
        return results, [arguments[0] if "dy" in inputs else None, *[None] * (len(arguments) - 1)]


FUNCTIONS[NAME] = CrossEntropy


@functools.lru_cache(MAX_FUSIONS)
def _executor(
    options: Options, smoothing: float, kinds: tuple[tuple[str, int, torch.dtype], ...]
) -> Executor:
    with FusionGuard(Fusion()) as fusion:
        inputs = {name: makeSymbolicTensor(rank, dtype) for name, rank, dtype in kinds}
        for value in inputs.values():
            fusion.addInput(value)
    logits, target, weight = inputs["logits"], inputs["target"], inputs.get("weight")
    x = logits.to(compute_dtype(logits.dtype))
    settings: dict[str, Any] = {"ignore_index": IGNORED, "reduction": "none", "label_smoothing": smoothing}
    losses, amax, sumexp = ops.cross_entropy(x, target, weight, **settings)
    if "picked" in inputs:
        losses = _label_losses(x, target, weight, inputs["picked"].to(x.dtype), amax, sumexp, smoothing)
    fusion.addOutput(losses, range(losses.ndim))
    if "dy" in inputs:
        gradient = ops.cross_entropy_backward(inputs["dy"], x, target, amax, sumexp, weight, **settings)
        fusion.aliasOutputToInput(gradient, logits)
    return Executor(fusion, options)


def _label_losses(
    x: Value, label: Value, weight: Value | None, picked: Value, amax: Value, sumexp: Value, smoothing: float
) -> Value:
    counts, log_sum = label != IGNORED, ops.log(sumexp)
    losses = amax - picked[:, 0] + log_sum
    if weight is not None:
        weight = weight.to(x.dtype)
        losses = losses * take(weight, 0, ops.where(counts, label, 0))
    if smoothing:
        # Measured from the label's logit: that avoids cancellation, and needs no second lap.
        pivot = ops.where(ops.isfinite(picked), picked, 0)
        each = ops.full(x.shape, 1, x.dtype)
        each = each if weight is None else each * weight[(slice(None), *[None] * (x.ndim - 2))]
        total = x.shape[1] if weight is None else ops.sum(each, [1])
        uniform = ops.sum(each * (pivot - x), [1]) + (amax - pivot[:, 0] + log_sum) * total
        losses = (1 - smoothing) * losses + smoothing * uniform / x.shape[1]
    return ops.where(counts, losses, 0)
