"""ATen passes the input of a pool or a pad to its gradient, which needs only the shape and layout. These
decompositions pass zeros instead, so that the forward pass need not store that input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from minifuser.ops import windows
from minifuser.tracing.aten.nodes import aten

_MARK = "_minifuser_stand_in"


def _without_input(op: OpOverload, dy: Tensor, x: Tensor, *settings: Any) -> Any:
    if hasattr(x, _MARK):  # the call below
        return NotImplemented
    zeros = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    zeros = zeros.contiguous(memory_format=suggest_memory_format(x))
    setattr(zeros, _MARK, True)
    return op(dy, zeros, *settings)


def _avg_pool(op: OpOverload, rank: int, dy: Tensor, x: Tensor, *settings: Any) -> Any:
    """PyTorch's kernel would need the zeros in memory."""
    size, stride, padding, ceil_mode = settings[:4]
    if not windows.is_few_taps(windows.windows_of("avg_pool", rank, size, stride, padding, 1, ceil_mode)):
        return NotImplemented
    return _without_input(op, dy, x, *settings)


def _backward(name: str, rank: int) -> Any:
    return getattr(aten, f"{name}{rank}d_backward").default


UNREAD_INPUTS: dict[Any, Callable[..., Any]] = {
    (op := _backward(name, rank)): partial(_without_input, op)
    for name, ranks in {
        "_adaptive_avg_pool": (2, 3),
        "adaptive_max_pool": (2, 3),
        "reflection_pad": (1, 2, 3),
        "replication_pad": (1, 2, 3),
    }.items()
    for rank in ranks
} | {(op := _backward("avg_pool", rank)): partial(_avg_pool, op, rank) for rank in (2, 3)}
