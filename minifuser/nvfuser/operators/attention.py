"""Scaled dot-product attention, which goes to torch's flash attention unless it has a bias or a mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from minifuser import ops
from minifuser.errors import GraphError, InputError
from minifuser.ir.value import Value
from minifuser.nvfuser.arguments import Scalar, Tensor
from minifuser.nvfuser.datatypes import rounded
from minifuser.nvfuser.leaves import in_torch
from minifuser.ops.checks import widen

aten = torch.ops.aten

_RANDOM_STATE = ((1, torch.uint64), (0, torch.uint64))


def _for_flash(x: torch.Tensor) -> torch.Tensor:
    """With one batch dim, and dense heads whose width is a multiple of 8."""
    x = x.flatten(0, -4)
    if x.shape[-1] % 8:
        x = functional.pad(x, (0, -x.shape[-1] % 8))
    return x if x.stride(-1) == 1 else x.contiguous()


def _from_flash(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(x[..., : like.shape[-1]], 0, like.shape[:-3])


def _scale(query: torch.Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _no_random_state(query: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(query.new_zeros([2] * ndim, dtype=dtype) for ndim, dtype in _RANDOM_STATE)


def _flash(*given: Any) -> tuple[torch.Tensor, ...]:
    query, key, value, dropout_p, is_causal, scale = given
    arguments = (*map(_for_flash, (query, key, value)), dropout_p or 0.0, bool(is_causal))
    if query.is_cpu:
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(
            *arguments, scale=_scale(query, scale)
        )
        state = _no_random_state(query)
    else:
        found = aten._scaled_dot_product_flash_attention(*arguments, scale=_scale(query, scale))
        (output, sums), state = found[:2], found[6:8]
    return _from_flash(output, value), sums.float().unflatten(0, query.shape[:-3]), *state


def _flash_backward(*given: Any) -> tuple[torch.Tensor, ...]:
    *tensors, sums, dropout_p, is_causal, seed, offset, scale = given
    _, query, key, value, _ = tensors
    arguments = (*map(_for_flash, tensors), sums.flatten(0, -3).contiguous())
    options, scale = (dropout_p or 0.0, bool(is_causal)), _scale(query, scale)
    if query.is_cpu:
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(*arguments, *options, scale=scale)
    else:
        lengths = (None, None, query.shape[-2], key.shape[-2])
        found = aten._scaled_dot_product_flash_attention_backward(
            *arguments, *lengths, *options, seed, offset, scale=scale
        )
    return tuple(map(_from_flash, found, (query, key, value)))


def _with_causal(
    bias: torch.Tensor, query: torch.Tensor, key: torch.Tensor, is_causal: bool | None
) -> torch.Tensor:
    return bias + bias.new_full((query.shape[-2], key.shape[-2]), -math.inf).triu(1) if is_causal else bias


def _biased(*given: Any) -> tuple[torch.Tensor, ...]:
    query, key, value, bias, dropout_p, is_causal, scale = given
    if dropout_p:
        raise InputError(f"sdpfa_fwd: dropout_p: expected 0 with a bias or a mask, got {dropout_p}")
    bias = _with_causal(bias, query, key, is_causal)
    output = functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    order = sorted(range(query.ndim), key=lambda dim: -query.stride(dim))  # flash attention follows it too
    output = output.permute(order).contiguous().movedim(list(range(query.ndim)), order)
    return output, *_no_random_state(query)


def _biased_sums(*given: Any) -> torch.Tensor:
    query, key, bias, is_causal, scale = given
    scores: torch.Tensor = query.float() @ key.float().mT * _scale(query, scale)
    return (scores + _with_causal(bias, query, key, is_causal).float()).logsumexp(-1)


def _check_heads(name: str, query: Value, *others: Value) -> None:
    if query.ndim < 4 or any((x.ndim, x.dtype) != (query.ndim, query.dtype) for x in others):
        found = ", ".join(map(repr, (query, *others)))
        raise GraphError(f"{name}: expected tensors of one dtype and rank, with at least 4 dims; got {found}")


def sdpfa_fwd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: Scalar | None = None,
    is_causal: Scalar | None = None,
    scale: Scalar | None = None,
) -> tuple[Value, ...]:
    """The output, the log-sum-exp of each row of scores, and the seed and the offset of the dropout."""
    _check_heads("sdpfa_fwd", query, key, value)
    output, sums = (query.ndim, query.dtype), (query.ndim - 1, torch.float32)
    if mask is not None:
        bias = ops.where(mask, 0.0 if bias is None else widen(bias), -math.inf)
    if bias is None:
        arguments = [query, key, value, dropout_p, is_causal, scale]
        return tuple(in_torch(_flash, arguments, output, sums, *_RANDOM_STATE))
    bias = bias if bias.dtype == query.dtype else rounded(bias, query.dtype)
    arguments = [query, key, value, bias, dropout_p, is_causal, scale]
    result, *state = in_torch(_biased, arguments, output, *_RANDOM_STATE)
    # A call of its own, which does not run unless its result is used.
    return result, *in_torch(_biased_sums, [query, key, bias, is_causal, scale], sums), *state


def sdpfa_bwd(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: Scalar | None,
    is_causal: Scalar | None,
    philox_seed: Tensor,
    philox_offset: Tensor,
    scale: Scalar | None,
) -> tuple[Value, ...]:
    """The gradients of the query, the key and the value."""
    _check_heads("sdpfa_bwd", query, key, value, output, grad_output)
    tensors = [grad_output, query, key, value, output, logsumexp]
    arguments = [*tensors, dropout_p, is_causal, philox_seed, philox_offset, scale]
    return tuple(in_torch(_flash_backward, arguments, *[(query.ndim, query.dtype)] * 3))


OPS: dict[str, Callable[..., Any]] = {"sdpfa_fwd": sdpfa_fwd, "sdpfa_bwd": sdpfa_bwd}
