"""What `linear_cross_entropy` and `map_logits` refuse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minifuser.errors import InputError
from minifuser.nn.chunked.function import autocast_dtype
from minifuser.nn.chunked.projection import product_dtype

_REDUCTIONS = ("none", "mean", "sum")


def check_settings(op: str, reduction: str, chunk_size: int | None) -> None:
    if reduction not in _REDUCTIONS:
        raise InputError(f"{op}: reduction: expected one of {_REDUCTIONS}, got {reduction!r}")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise InputError(f"{op}: expected a chunk size of at least 1, or None, got {chunk_size!r}")


def check_projection(op: str, projection: Sequence[Tensor]) -> None:
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in projection):
        raise InputError(f"{op}: expected floating-point tensors for a projection's input, weight and bias")
    x, weight, *bias = projection
    shapes = [each.shape for each in projection]
    if (
        not x.ndim
        or weight.ndim < 2
        or x.shape[-1] != weight.shape[-1]
        or (bias and shapes[2] != shapes[1][:-1])
    ):
        raise InputError(
            f"{op}: expected an input of [..., features], a weight of [classes, features] and a bias of "
            f"[classes], got {[list(shape) for shape in shapes]}"
        )
    autocast = autocast_dtype(x.device)
    if any(
        product_dtype(y, autocast) != product_dtype(x, autocast) or y.device != x.device for y in projection
    ):
        found = [f"{y.dtype} on {y.device}" for y in projection]
        raise InputError(f"{op}: expected a projection's tensors to have one dtype and device, got {found}")


def check_classes(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int | None,
    smoothing: float,
) -> bool:
    """Whether the target holds probabilities."""
    op, batch, classes = "linear_cross_entropy", x.shape[:-1], linear_weight.shape[:-1]
    if x.ndim > 2 or (x.ndim == 1 and len(classes) > 1):
        raise InputError(
            f"{op}: expected an input of [tokens, features], or of [features] if linear_weight has 2 dims, "
            f"got shape {list(x.shape)}"
        )
    if not 0 <= smoothing <= 1:
        raise InputError(f"{op}: label_smoothing: expected a number from 0 to 1, got {smoothing}")
    if weight is not None and (weight.shape != classes[:1] or not weight.is_floating_point()):
        raise InputError(
            f"{op}: weight: expected {classes[0]} floats, got {weight.dtype} {list(weight.shape)}"
        )
    soft_shape, label_shape = (*batch, *classes), (*batch, *classes[1:])
    if target.is_floating_point() and target.shape == soft_shape:
        if ignore_index is not None:
            raise InputError(f"{op}: ignore_index cannot be specified when target contains probabilities")
        return True
    fits = target.shape == label_shape or (x.ndim == 1 and target.shape == (1,))
    if target.dtype not in (torch.int64, torch.uint8) or not fits:
        raise InputError(
            f"{op}: target: expected int64 labels of shape {list(label_shape)} or probabilities of shape "
            f"{list(soft_shape)}, got {target.dtype} {list(target.shape)}"
        )
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise InputError(f"{op}: weight: as in torch, it has no gradient where the target holds labels")
    return False


def check_results(results: Sequence[Any], tokens: int, reduction: str) -> None:
    if not results or not all(isinstance(y, Tensor) and y.ndim > 0 and y.shape[0] == tokens for y in results):
        found = [list(y.shape) if isinstance(y, Tensor) else type(y).__name__ for y in results]
        raise InputError(
            f"map_logits: expected the function to return tensors with a row for each of the {tokens} tokens "
            f"that it was given, got {found}"
        )
    if reduction != "none" and (
        len(results) > 1 or results[0].ndim > 1 or not results[0].is_floating_point()
    ):
        raise InputError(f"map_logits: reduction={reduction!r} needs one result, with a float for each token")
