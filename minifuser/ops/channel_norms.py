"""Batch, instance and group norm: inputs are N x C x ..., with one weight and one bias a channel."""

from collections.abc import Sequence

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.primitives import SizeLike, as_size, convert, require
from minifuser.ir.sizes import Shape, Size
from minifuser.ir.value import Operand, Value, as_value
from minifuser.ops.checks import floating, scalar, shaped_float, widen
from minifuser.ops.norms import NormGradients, NormResult, check_mask, gradient_of, inverse_std
from minifuser.ops.pointwise import fma, reciprocal, where
from minifuser.ops.reductions import average, center_of, count, drop_dims, reduce_dims


class _Channels:
    """An input, and the dims over which its statistics and its parameters do not vary."""

    def __init__(self, op: str, x: Value, per_sample: bool, groups: Size | None = None) -> None:
        x = floating(x, f"{op}: x")
        if x.ndim < 2:
            raise GraphError(f"{op}: x: expected at least 2 dims (N, C, ...), got {x.ndim}")
        self.op, self.dtype, self.shape = op, x.dtype, x.shape
        self.channels: Shape = x.shape[1:2]
        if groups is not None:
            size = x.shape[1]
            x = require(x, groups, ">", 0, f"{op}: num_groups")
            self.channels = (groups, size // groups)
            x = require(x, size % groups, "==", 0, f"{op}: channels modulo num_groups")
        self.x = self.grouped(widen(x))
        self.parameter_dims = (0, *range(1 + len(self.channels), self.x.ndim))
        self.statistic_dims = (*([] if per_sample else [0]), *range(2, self.x.ndim))
        self.count = count(self.x, self.statistic_dims)

    def grouped(self, value: Value) -> Value:
        return _reshape(value, (self.shape[0], *self.channels, *self.shape[2:]))

    def ungrouped(self, value: Value) -> Value:
        return convert(_reshape(value, self.shape), self.dtype)

    def operand(self, value: Value, shape: Shape, name: str) -> Value:
        return shaped_float(value, shape, self.x.dtype, f"{self.op}: {name}")

    def parameter(self, value: Value, name: str) -> Value:
        return self._spread(self.operand(value, self.shape[1:2], name), self.parameter_dims)

    def statistic(self, value: Value, name: str) -> Value:
        shape = tuple(size for dim, size in enumerate(self.x.shape) if dim not in self.statistic_dims)
        return self._spread(self.operand(value, shape, name), self.statistic_dims)

    def _spread(self, value: Value, dims: Sequence[int]) -> Value:
        return _reshape(value, tuple(1 if dim in dims else size for dim, size in enumerate(self.x.shape)))

    def moments(self) -> tuple[Value, Value]:
        """The mean and the biased variance."""
        mean = center_of(self.x, self.statistic_dims)
        centered = self.x - mean
        return mean, average(centered * centered, self.statistic_dims)

    def normalize(
        self, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: Operand
    ) -> NormResult:
        invstd = inverse_std(variance, eps, self.op)
        # The NaN of no values must not reach the weight's gradient. Only one branch reaches a kernel.
        scale = where(as_value(sizes.call("min", 1, self.count)) == 1, invstd, 0)
        centered, scale = self.x - mean, scale if weight is None else scale * self.parameter(weight, "weight")
        output = centered * scale if bias is None else fma(centered, scale, self.parameter(bias, "bias"))
        dims = self.statistic_dims
        return NormResult(self.ungrouped(output), drop_dims(mean, dims), drop_dims(invstd, dims))

    def backward(
        self,
        dy: Value,
        mean: Value,
        rstd: Value,
        weight: Value | None,
        bias: Value | None,
        from_input: bool,
        output_mask: Sequence[bool],
    ) -> NormGradients:
        """`from_input` says that the statistics depend on the input."""
        check_mask(output_mask, 3, self.op)
        dy = self.grouped(self.operand(dy, self.shape, "dy"))
        centered, rstd = self.x - self.statistic(mean, "mean"), self.statistic(rstd, "rstd")
        gain = None if weight is None else self.parameter(weight, "weight")

        # Only these two sums read the large tensors. All the others are sums of their results.
        shared = [dim for dim in self.parameter_dims if dim in self.statistic_dims]
        dy_sum = reduce_dims("sum", dy, shared)
        dot = reduce_dims("sum", dy * centered, shared) * rstd
        dot = where(as_value(self.count) > 0, dot, 0)  # the rstd of no values is NaN

        def total(sums: Value, dims: Sequence[int]) -> Value:
            return reduce_dims("sum", sums, [dim for dim in dims if dim not in shared])

        def weighted_mean(sums: Value) -> Value:
            share = reciprocal(scalar(self.count, self.op, sums.dtype))  # no division in a pointwise kernel
            return total(sums if gain is None else sums * gain, self.statistic_dims) * share

        def parameter_gradient(sums: Value, parameter: Value | None, name: str) -> Value | None:
            gradient = _reshape(total(sums, self.parameter_dims), self.shape[1:2])
            return None if parameter is None else gradient_of(parameter, gradient, f"{self.op}: {name}")

        scale = rstd if gain is None else rstd * gain
        dx = dy * scale
        if from_input:
            dx = fma(
                centered, weighted_mean(dot) * -rstd * rstd, fma(dy, scale, weighted_mean(dy_sum) * -rstd)
            )
        return NormGradients(
            self.ungrouped(dx) if output_mask[0] else None,
            parameter_gradient(dot, weight, "weight") if output_mask[1] else None,
            parameter_gradient(dy_sum, bias, "bias") if output_mask[2] else None,
        )


def _reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else primitives.reshape(x, shape)


def _tracking_norm(
    view: _Channels,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    from_input: bool,
    momentum: Operand,
    eps: Operand,
) -> tuple[NormResult, list[Value]]:
    """The result, and the new running mean and variance if they change."""
    op = view.op
    given = {"running_mean": running_mean, "running_var": running_var}
    running = [view.parameter(value, name) for name, value in given.items() if value is not None]
    if len(running) == 1 or not (running or from_input):
        expected = "both or neither" if from_input else "both, to normalise with them"
        raise GraphError(f"{op}: running_mean and running_var: expected {expected}; got {len(running)}")
    if not from_input:
        return view.normalize(running[0], running[1], weight, bias, eps), []

    least = 2 * sizes.call("min", view.count, 1)  # as in torch, an empty input passes
    view.x = require(view.x, view.count, ">=", least, f"{op}: the values a channel in training")
    mean, variance = view.moments()
    result = view.normalize(mean, variance, weight, bias, eps)
    if running_mean is None or running_var is None:
        return result, []

    step = scalar(momentum, f"{op}: momentum", view.x.dtype)
    has_values = as_value(sizes.product(view.shape)) > 0

    def updated(old: Value, observed: Value) -> Value:
        if 0 not in view.statistic_dims:
            observed = average(observed, [0])
        return _reshape(where(has_values, old * (1 - step) + observed * step, old), view.shape[1:2])

    unbiased = variance * view.count / (view.count - 1)
    return result, [
        convert(updated(running[0], mean), running_mean.dtype),
        convert(updated(running[1], unbiased), running_var.dtype),
    ]


def _write_back(op: str, updates: Sequence[Value], **targets: Value | None) -> None:
    for update, (name, target) in zip(updates, targets.items(), strict=False):
        if target is None or target.op != "input" or target.attrs["fusion"]._position(target) is None:
            raise GraphError(f"{op}: {name} is updated in place: pass it to addInput first; got {target!r}")
        target.attrs["fusion"].aliasOutputToInput(update, target)


def batch_norm_functional(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> tuple[NormResult, list[Value]]:
    """`batch_norm` that writes nothing. It also returns the new running mean and variance, if they change."""
    view = _Channels("batch_norm", x, per_sample=False)
    return _tracking_norm(view, weight, bias, running_mean, running_var, training, momentum, eps)


def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> NormResult:
    """As `torch.batch_norm`: training updates the running statistics in place, so they must be inputs.
    `.mean` and `.invstd` have shape [C], and are the statistics that it normalised with."""
    result, updates = batch_norm_functional(
        x, weight, bias, running_mean, running_var, training, momentum, eps
    )
    _write_back("batch_norm", updates, running_mean=running_mean, running_var=running_var)
    return result


def batch_norm_backward(
    dy: Value,
    x: Value,
    mean: Value,
    rstd: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    output_mask: Sequence[bool] = (True, True, True),
) -> NormGradients:
    """`mean` and `rstd` are the `.mean` and `.invstd` of the forward pass, in either mode."""
    view = _Channels("batch_norm_backward", x, per_sample=False)
    return view.backward(dy, mean, rstd, weight, bias, training, output_mask)


def instance_norm(
    x: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    use_input_stats: bool = True,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> NormResult:
    """As `torch.instance_norm`. `.mean` and `.invstd` have shape [N, C], or [C] without `use_input_stats`."""
    view = _Channels("instance_norm", x, per_sample=use_input_stats)
    result, updates = _tracking_norm(
        view, weight, bias, running_mean, running_var, use_input_stats, momentum, eps
    )
    _write_back("instance_norm", updates, running_mean=running_mean, running_var=running_var)
    return result


def instance_norm_backward(
    dy: Value,
    x: Value,
    mean: Value,
    rstd: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    output_mask: Sequence[bool] = (True, True, True),
) -> NormGradients:
    """`mean` and `rstd` are the `.mean` and `.invstd` of the forward pass."""
    view = _Channels("instance_norm_backward", x, per_sample=use_input_stats)
    return view.backward(dy, mean, rstd, weight, bias, use_input_stats, output_mask)


def group_norm(
    x: Value,
    num_groups: SizeLike,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Operand = 1e-5,
) -> NormResult:
    """`.mean` and `.invstd` have shape [N, num_groups]."""
    view = _Channels("group_norm", x, per_sample=True, groups=as_size(num_groups, "group_norm: num_groups"))
    return view.normalize(*view.moments(), weight, bias, eps)


def group_norm_backward(
    dy: Value,
    x: Value,
    num_groups: SizeLike,
    mean: Value,
    rstd: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    output_mask: Sequence[bool] = (True, True, True),
) -> NormGradients:
    """`mean` and `rstd` are the `.mean` and `.invstd` of the forward pass."""
    groups = as_size(num_groups, "group_norm_backward: num_groups")
    view = _Channels("group_norm_backward", x, per_sample=True, groups=groups)
    return view.backward(dy, mean, rstd, weight, bias, True, output_mask)
