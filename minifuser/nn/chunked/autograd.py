"""When a loop computes its gradients. A sum's gradient is the same for every token, so the forward pass finds
them all up to that factor. Per-token results make the logits again in the backward pass."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from minifuser.errors import InputError
from minifuser.ir.dtypes import compute_dtype
from minifuser.ir.fusion import Fusion, FusionGuard, makeSymbolicTensor
from minifuser.nn.chunked.function import Upstream, under_autocast
from minifuser.nn.chunked.loop import Loop, whole_arguments
from minifuser.nn.chunked.operators import LIBRARY, rebuild, run
from minifuser.nn.eligibility import can_fuse, in_pytorch, is_recorded
from minifuser.options import Options, default
from minifuser.runtime.executor import Executor
from minifuser.runtime.inputs import PLAIN_TENSORS

MAX_DRIFT = 1e-4  # of a result that is computed again, relative to its norm; sums by atomics differ a little


def apply(loop: Loop, tensors: Sequence[Tensor], summed: bool, scale: Tensor | None = None) -> list[Tensor]:
    """The differentiable results, or with `summed` the total of the only one. `scale` is a factor that keeps
    the gradient of fp16 logits in range. Without one, those wait for the loss's own scale."""
    if _needs_plain_ops(tensors):
        return in_pytorch(_unchunked, loop, tensors, summed)
    wanted = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    if not any(wanted):
        return _finish(run(loop, tensors, wanted, None)[0], summed)
    dtypes = [loop.logits_dtype(tensors), *(x.dtype for x in tensors if x.requires_grad)]
    if summed and scale is None and torch.float16 not in dtypes:
        scale = tensors[0].new_ones((), dtype=torch.float32)
    return list(_Chunked.apply(loop, summed, scale if summed else None, *tensors))  # type: ignore[no-untyped-call]


def _needs_plain_ops(tensors: Sequence[Tensor]) -> bool:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not is_recorded() and (
        torch._C._is_tracing() or any(type(x) not in PLAIN_TENSORS for x in tensors)
    )


def _finish(results: list[Tensor], summed: bool) -> list[Tensor]:
    return [y.sum(dtype=compute_dtype(y.dtype)) for y in results] if summed else results


def _unchunked(loop: Loop, tensors: Sequence[Tensor], summed: bool) -> list[Tensor]:
    with under_autocast(tensors[0].device, loop.autocast):
        return _finish(loop.function.results(whole_arguments(tensors, loop.roles), loop.autocast), summed)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, summed: bool, scale: Tensor | None, *tensors: Tensor) -> Any:
        ctx.loop, ctx.summed, ctx.wanted = loop, summed, [x.requires_grad for x in tensors]
        # A function that a graph can call reads only its arguments. Any other is run as it will be again.
        is_watched = scale is None and loop.function.name is None
        with torch.set_grad_enabled(is_watched or scale is not None):
            results, gradients = run(loop, tensors, ctx.wanted, None if scale is None else [scale])
        kept = gradients if scale is not None else [y.clone() for y in results if is_watched]
        ctx.save_for_backward(scale, *tensors, *kept)
        ctx.set_materialize_grads(False)
        return tuple(_finish(results, summed))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        scale, *saved = ctx.saved_tensors
        tensors, kept = saved[: len(ctx.wanted)], saved[len(ctx.wanted) :]
        given = [dy for dy in upstream if dy is not None]
        if not given:
            return (None,) * (3 + len(tensors))
        if torch.is_grad_enabled() or not (is_recorded() or all(map(torch._C._has_storage, given))):
            return None, None, None, *in_pytorch(_differentiable_backward, ctx, tensors, upstream)
        if scale is not None:
            factor = upstream[0] / scale
            pairs = zip(kept, tensors, strict=True)
            return None, None, None, *[g if g is None else _scaled(g, factor, x.dtype) for g, x in pairs]
        with torch.enable_grad():
            results, gradients = run(ctx.loop, tensors, ctx.wanted, upstream)
        if kept:
            _check_repeated(kept, results)
        return None, None, None, *gradients  # autograd rounds them


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch would round in a second pass, with a second copy of a weight's gradient in fp32."""
    if not can_fuse(gradient, factor, None):
        return (gradient * factor).to(dtype)
    return _scaling(default.options, gradient.ndim, gradient.dtype, factor.dtype, dtype).run(
        [gradient, factor]
    )[0]


@functools.cache
def _scaling(options: Options, rank: int, *dtypes: torch.dtype) -> Executor:
    with FusionGuard(Fusion()) as fusion:
        fusion.addInput(gradient := makeSymbolicTensor(rank, dtypes[0]))
        fusion.addInput(factor := makeSymbolicTensor(0, dtypes[1]))
    fusion.addOutput((gradient.to(compute_dtype(dtypes[0])) * factor).to(dtypes[2]))
    return Executor(fusion, options)


def _check_repeated(before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    """It waits for the GPU, which a stream may not while it is captured."""
    if is_recorded() or after[0].is_meta or (after[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    for old, new in zip(before, after, strict=True):
        if old.is_floating_point():
            limit = max(MAX_DRIFT, torch.finfo(old.dtype).eps)
            old, new = (y.double().nan_to_num(0, 0, 0) for y in (old, new))
            if (old - new).norm() > limit * old.norm():
                raise InputError(
                    "map_logits: the backward pass called the function again, and got other results. It must "
                    "not draw random numbers, or read anything that has changed since the forward pass."
                )


def _differentiable_backward(ctx: Any, tensors: Sequence[Tensor], upstream: Upstream) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [x.view_as(x) for x in tensors]  # so that no other path between them takes part
        pairs = zip(_unchunked(ctx.loop, tensors, ctx.summed), upstream, strict=True)
    used = [(y, dy) for y, dy in pairs if y.requires_grad and dy is not None]
    tracked = [x for x, keep in zip(tensors, ctx.wanted, strict=True) if keep]
    results, dys = [y for y, _ in used], [dy for _, dy in used]
    found = iter(torch.autograd.grad(results, tracked, dys, create_graph=create_graph, allow_unused=True))
    return [next(found) if keep else None for keep in ctx.wanted]


def _apply_by_name(*arguments: Any) -> list[Tensor]:
    *settings, tensors, summed, scale = arguments
    return apply(rebuild(*settings), tensors, summed, scale)


# Dynamo records this op, and AOTAutograd looks into it.
LIBRARY.define(
    "map_tokens(str name, Scalar[] numbers, str roles, SymInt? chunk_size, ScalarType? autocast, "
    "Tensor[] tensors, bool summed, Tensor? scale) -> Tensor[]"
)
LIBRARY.impl("map_tokens", _apply_by_name, "CompositeImplicitAutograd")
