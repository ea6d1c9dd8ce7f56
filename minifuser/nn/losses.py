"""Losses of a projection to many classes that never hold all its logits. The work is in `chunked`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from minifuser.errors import InputError
from minifuser.ir.dtypes import compute_dtype
from minifuser.nn.chunked import cross_entropy
from minifuser.nn.chunked.autograd import apply
from minifuser.nn.chunked.checks import check_classes, check_projection, check_results, check_settings
from minifuser.nn.chunked.function import TokenFunction, autocast_dtype
from minifuser.nn.chunked.loop import BIAS, INPUT, PER_TOKEN, SHARED, WEIGHT, Loop
from minifuser.nn.chunked.operators import rebuild
from minifuser.nn.chunked.projection import product_dtype
from minifuser.nn.symbolic import is_symbolic, record_call

_HALF_RANGE = 2.0**14  # fp16 ends at 65504, and loses digits below 2 ** -14


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target, ...)`. Of `options`, which is torch's
    `LinearCrossEntropyOptions`, it reads only `batch_chunk_size`."""
    chunk_size = None if options is None else options.batch_chunk_size
    settings = weight, reduction, ignore_index, label_smoothing, chunk_size
    return _linear_cross_entropy(input, linear_weight, linear_bias, target, *settings)


def _linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    smoothing: float,
    chunk_size: int | None,
) -> Tensor:
    if is_symbolic(x, linear_weight, bias, target, weight):
        arguments = x, linear_weight, bias, target, weight, reduction, ignore_index, smoothing, chunk_size
        return record_call(_linear_cross_entropy, *arguments)
    op, projection = "linear_cross_entropy", [x, linear_weight] if bias is None else [x, linear_weight, bias]
    check_settings(op, reduction, chunk_size)
    check_projection(op, projection)
    is_soft = check_classes(x, linear_weight, target, weight, ignore_index, smoothing)
    classes, ignored = linear_weight.shape[:-1], -100 if ignore_index is None else ignore_index
    if is_single := x.ndim == 1:
        x, target = x[None], target[None] if is_soft else target.reshape(1)
    target = target if is_soft else target.long()
    tensors = [x, linear_weight.flatten(0, -2), *([] if bias is None else [bias.flatten()]), target]
    roles = (INPUT + WEIGHT + BIAS)[: len(projection)] + PER_TOKEN
    if weight is not None:
        tensors, roles = [*tensors, weight], roles + SHARED

    autocast, summed = autocast_dtype(x.device), reduction != "none"
    dtype, scale = product_dtype(x, autocast), None
    if dtype == torch.float16 and summed and torch.is_grad_enabled():
        scale = _half_scale(target, weight)
    loop = cross_entropy.NAME, [ignored, smoothing, *classes], roles, chunk_size, autocast
    if torch.compiler.is_dynamo_compiling():
        (loss,) = torch.ops.minifuser.map_tokens(*loop, tensors, summed, scale)
    else:
        (loss,) = apply(rebuild(*loop), tensors, summed, scale)
    if reduction == "mean" and is_soft:
        loss = _mean(loss, x.shape[0] * math.prod(classes[1:]))
    elif reduction == "mean":
        loss = _mean_of_labels(loss, target, ignored, weight)
    for each in (target, weight) if is_soft else ():
        dtype = dtype if each is None else torch.promote_types(dtype, each.dtype)
    result: Tensor = loss.to(dtype if autocast is None else compute_dtype(dtype))
    return result.reshape(()) if is_single else result


def _half_scale(target: Tensor, weight: Tensor | None) -> Tensor | None:
    """As large as it can be: no gradient of a logit exceeds the weighted sum of its token's targets. The
    gradients of the other arguments have no such bound."""
    if target.requires_grad or (weight is not None and weight.requires_grad):
        return None
    bound = torch.ones((), dtype=torch.float32, device=target.device)
    if target.is_floating_point() and target.numel():
        bound = torch.linalg.vector_norm(target, 1, dim=1).amax().float().clamp(min=1)
    if weight is not None:
        bound = bound * weight.abs().amax().float().clamp(min=1 / _HALF_RANGE)
    return _HALF_RANGE / bound


def _mean(total: Tensor, count: int) -> Tensor:
    """Of nothing it is NaN, and its gradients are zeros."""
    return total / count if count else total + math.nan


def _mean_of_labels(total: Tensor, labels: Tensor, ignored: int, weight: Tensor | None) -> Tensor:
    """Likewise, if all are ignored."""
    counts = labels != ignored
    shares = counts if weight is None else weight[labels.masked_fill(~counts, 0)].masked_fill(~counts, 0)
    return torch.where(counts.any(), total, 0) / shares.sum(dtype=total.dtype)


def map_logits(
    function: Callable[..., Any],
    /,
    *arguments: Tensor | tuple[Tensor | None, ...],
    shared: Sequence[Tensor] = (),
    reduction: str = "none",
    chunk_size: int | None = None,
) -> Any:
    """`function(*arguments, *shared)`, for a few tokens at a time.

    An argument `(input, weight)` or `(input, weight, bias)` stands for its logits. Any other is a tensor
    whose first dims are the tokens', as are all but the last of each `input`. The function sees those dims
    as one, and returns tensors that start with it. With a `reduction`, it returns one.
    """
    check_settings("map_logits", reduction, chunk_size)
    shape, tensors, roles = _flatten_tokens(arguments, shared)
    summed = reduction != "none"

    def call(*pieces: Tensor) -> Any:
        results = function(*pieces)
        check_results(tree_leaves(results), pieces[0].shape[0], reduction)
        return results

    def untraced() -> Any:
        structures = []

        def flat_call(*pieces: Tensor) -> list[Tensor]:
            leaves, structure = tree_flatten(call(*pieces))
            structures.append(structure)
            return leaves

        loop = Loop(TokenFunction(flat_call), roles, chunk_size, autocast_dtype(tensors[0].device))
        return tree_unflatten(apply(loop, tensors, summed), structures[0])

    if torch.compiler.is_dynamo_compiling():
        from minifuser.nn.chunked.capture import trace_and_apply

        results = trace_and_apply(call, tensors, roles, chunk_size, summed, untraced)
    else:
        results = untraced()
    if summed:
        return tree_map(lambda y: _mean(y, tensors[0].shape[0]), results) if reduction == "mean" else results
    return results if len(shape) == 1 else tree_map(lambda y: y.reshape((*shape, *y.shape[1:])), results)


def _flatten_tokens(arguments: Sequence[Any], shared: Sequence[Tensor]) -> tuple[Any, list[Tensor], str]:
    """The tokens' shape, all the tensors with that as one dim, and the role of each."""
    groups = [_as_group(each) for each in arguments]
    projections = [group for group in groups if len(group) > 1]
    if not projections:
        raise InputError(
            "map_logits: expected at least one argument (input, weight) or (input, weight, bias)"
        )
    if not isinstance(shared, list | tuple) or not all(isinstance(x, Tensor) for x in shared):
        raise InputError("map_logits: shared: expected a list or a tuple of tensors")
    for projection in projections:
        check_projection("map_logits", projection)
        if projection[1].ndim != 2:
            raise InputError(f"map_logits: expected a weight with 2 dims, got {projection[1].ndim}")
    shape, tensors, roles = projections[0][0].shape[:-1], [], ""
    for position, (x, *parameters) in enumerate(groups):
        if (x.shape[:-1] if parameters else x.shape[: len(shape)]) != shape:
            raise InputError(
                f"map_logits: argument {position}: expected the tokens' dims {list(shape)} first, got shape "
                f"{list(x.shape)}. A tensor that every token reads whole goes in shared=."
            )
        tensors += [x.reshape(math.prod(shape), *x.shape[len(shape) :]), *parameters]
        roles += (INPUT + WEIGHT + BIAS)[: 1 + len(parameters)] if parameters else PER_TOKEN
    return shape, [*tensors, *shared], roles + SHARED * len(shared)


def _as_group(argument: Any) -> list[Tensor]:
    if isinstance(argument, Tensor):
        return [argument]
    if isinstance(argument, list | tuple) and len(argument) in (2, 3):
        return [*argument[:2]] if argument[-1] is None and len(argument) == 3 else [*argument]
    raise InputError(
        "map_logits: expected each argument to be a tensor, (input, weight) or (input, weight, bias), got a "
        f"{type(argument).__name__}"
    )
