"""Cross entropy and its gradient."""

import math
from typing import NamedTuple

import torch

from minifuser.errors import GraphError
from minifuser.ir import primitives
from minifuser.ir.primitives import convert, with_size
from minifuser.ir.value import Operand, Value
from minifuser.ops.checks import check_choice, floating, integral, shaped_float, tensor, widen, with_shape
from minifuser.ops.creation import full, positions
from minifuser.ops.gathers import take
from minifuser.ops.pointwise import exp, isfinite, log, where
from minifuser.ops.reductions import count, drop_dims, reduce_dims


class CrossEntropyResult(NamedTuple):
    """Each row's log-sum-exp is `amax + log(sumexp)`. The parts are kept apart for the backward pass,
    since their sum loses the digits that the probabilities depend on when logits are large."""

    output: Value
    amax: Value
    sumexp: Value


class _Classes:
    """The logits and the class weights. Values of one row keep the class dim, with size 1."""

    def __init__(self, op: str, x: Value, weight: Value | None, reduction: str, smoothing: float) -> None:
        x = floating(x, f"{op}: x")
        if not x.ndim:
            raise GraphError(f"{op}: x: expected at least 1 dim, got a 0-d tensor")
        check_choice(reduction, ("none", "mean", "sum"), f"{op}: reduction")
        if not isinstance(smoothing, int | float) or not 0 <= smoothing <= 1:
            raise GraphError(
                f"{op}: label_smoothing: expected a Python number from 0 to 1, got {smoothing!r}"
            )
        self.op, self.dtype, self.smoothing = op, x.dtype, smoothing
        self.dim = min(1, x.ndim - 1)
        self.size = x.shape[self.dim]
        self.x = primitives.require(widen(x), self.size, ">", 0, f"{op}: the number of classes")
        self.batch_dims = [dim for dim in range(x.ndim) if dim != self.dim]
        self.batch_shape = tuple(x.shape[dim] for dim in self.batch_dims)
        self.weight = (
            None if weight is None else shaped_float(weight, (self.size,), self.x.dtype, f"{op}: weight")
        )

    def per_row(self, value: Value, name: str) -> Value:
        value = with_shape(value, self.batch_shape, f"{self.op}: {name}")
        return primitives.reshape(value, with_size(self.x.shape, self.dim, 1))

    def float_per_row(self, value: Value, name: str) -> Value:
        return convert(self.per_row(floating(value, f"{self.op}: {name}"), name), self.x.dtype)

    def weighted(self, value: Value) -> Value:
        if self.weight is None:
            return value
        return value * primitives.reshape(self.weight, with_size((1,) * self.x.ndim, self.dim, self.size))

    def row_sum(self, value: Value) -> Value:
        return reduce_dims("sum", value, [self.dim])

    def total_weight(self) -> Operand:
        if self.weight is None:
            return self.size
        # Summed beside each row, so that it does not need a kernel of its own.
        return self.row_sum(self.weighted(full(self.x.shape, 1, self.x.dtype)))


class _Labels:
    """Targets that are class indices."""

    def __init__(self, classes: _Classes, target: Value, ignore_index: Operand) -> None:
        label = convert(classes.per_row(integral(target, f"{classes.op}: target"), "target"), torch.int64)
        in_range = (label >= 0) & (label < classes.size)
        self.classes = classes
        self.counts = label != integral(ignore_index, f"{classes.op}: ignore_index")
        self.label = where(in_range, label, 0)
        weight = (
            full((), 1, classes.x.dtype) if classes.weight is None else take(classes.weight, 0, self.label)
        )
        # The loss of an ignored row is dropped, but a NaN in it would reach the gradient.
        self.weight = where(in_range, weight, where(self.counts, math.nan, 0.0).to(weight.dtype))

    def divisor(self) -> Operand:
        return reduce_dims("sum", where(self.counts, self.weight, 0), self.classes.batch_dims)

    def loss(self, amax: Value, log_sum: Value) -> Value:
        classes, smoothing = self.classes, self.classes.smoothing
        picked = primitives.gather(classes.x, self.label, classes.dim)
        loss = self.weight * (amax - picked + log_sum)
        if smoothing:
            # Measured from the label's logit: that avoids cancellation, and needs no second lap.
            pivot = where(isfinite(picked), picked, 0)
            uniform = classes.row_sum(classes.weighted(pivot - classes.x))
            uniform = uniform + (amax - pivot + log_sum) * classes.total_weight()
            loss = (1 - smoothing) * loss + smoothing * uniform / classes.size
        return where(self.counts, loss, 0)

    def masses(self, dy: Value) -> tuple[Value, Value]:
        """The weighted target distribution times `dy`, and its sum over the row."""
        classes, smoothing = self.classes, self.classes.smoothing
        peak = where(self.counts, dy * self.weight * (1 - smoothing), 0)
        mass = where(positions(classes.size, classes.dim, classes.x.ndim) == self.label, peak, 0)
        if not smoothing:
            return mass, peak
        floor = where(self.counts, dy * smoothing / classes.size, 0)
        return mass + classes.weighted(floor), peak + floor * classes.total_weight()


class _Probabilities:
    """Targets that are a distribution over the classes."""

    def __init__(self, classes: _Classes, target: Value) -> None:
        target = shaped_float(target, classes.x.shape, classes.x.dtype, f"{classes.op}: target")
        if classes.smoothing:
            target = (
                target * (1 - classes.smoothing) + full((), classes.smoothing, target.dtype) / classes.size
            )
        self.classes, self.mass = classes, classes.weighted(target)

    def divisor(self) -> Operand:
        return count(self.classes.x, self.classes.batch_dims)

    def loss(self, amax: Value, log_sum: Value) -> Value:
        return self.classes.row_sum(self.mass * (amax - self.classes.x + log_sum))

    def masses(self, dy: Value) -> tuple[Value, Value]:
        return self.mass * dy, self.classes.row_sum(self.mass) * dy


def _targets(classes: _Classes, target: Value, ignore_index: Operand) -> _Labels | _Probabilities:
    if tensor(target, f"{classes.op}: target").dtype.is_floating_point:
        return _Probabilities(classes, target)
    return _Labels(classes, target, ignore_index)


def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: Operand = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> CrossEntropyResult:
    """As `torch.nn.functional.cross_entropy`. A label that is out of range, and not ignored, gives NaN."""
    classes = _Classes("cross_entropy", x, weight, reduction, label_smoothing)
    targets, row = _targets(classes, target, ignore_index), [classes.dim]
    amax = reduce_dims("amax", classes.x, row)
    sumexp = classes.row_sum(exp(classes.x - amax))
    loss = targets.loss(amax, log(sumexp))
    if reduction != "none":
        loss = reduce_dims("sum", loss, classes.batch_dims)
    if reduction == "mean":
        loss = loss / targets.divisor()
    loss = drop_dims(loss, row if reduction == "none" else range(loss.ndim))
    return CrossEntropyResult(convert(loss, classes.dtype), drop_dims(amax, row), drop_dims(sumexp, row))


def cross_entropy_backward(
    dy: Value,
    x: Value,
    target: Value,
    amax: Value,
    sumexp: Value,
    weight: Value | None = None,
    *,
    ignore_index: Operand = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The gradient of the logits. `amax` and `sumexp` come from the forward pass."""
    classes = _Classes("cross_entropy_backward", x, weight, reduction, label_smoothing)
    targets = _targets(classes, target, ignore_index)
    if reduction == "none":
        dy = classes.float_per_row(dy, "dy")
    else:
        dy = shaped_float(dy, (), classes.x.dtype, f"{classes.op}: dy")
    mass, row_mass = targets.masses(dy / targets.divisor() if reduction == "mean" else dy)
    unnormalized = exp(classes.x - classes.float_per_row(amax, "amax"))
    return convert(unnormalized * (row_mass / classes.float_per_row(sumexp, "sumexp")) - mass, classes.dtype)
