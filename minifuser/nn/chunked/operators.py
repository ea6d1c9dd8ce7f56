"""The loop as an op that tracers do not look into, so that no compiler can keep one chunk for later."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from minifuser.errors import FusionError
from minifuser.ir.dtypes import compute_dtype
from minifuser.nn.chunked.function import Step, TokenFunction, Upstream
from minifuser.nn.chunked.loop import PER_TOKEN, Loop
from minifuser.nn.eligibility import is_recorded

# By name: what makes the function from its numbers.
FUNCTIONS: dict[str, Callable[..., TokenFunction]] = {}

LIBRARY = torch.library.Library("minifuser", "FRAGMENT")
LIBRARY.define(
    "token_chunks(str name, Scalar[] numbers, str roles, SymInt? chunk_size, ScalarType? autocast, "
    "Tensor[] tensors, bool[] wanted, Tensor?[] upstream) -> Tensor[]"
)


def run(loop: Loop, tensors: Sequence[Tensor], wanted: Sequence[bool], upstream: Upstream | None) -> Step:
    """`loop.run`, or under a tracer its op."""
    function = loop.function
    if function.name is None and torch.compiler.is_dynamo_compiling():  # a backward pass after a graph break
        return torch.compiler.disable(loop.run)(tensors, wanted, upstream)  # type: ignore[no-any-return]
    if function.name is None or not is_recorded():
        return loop.run(tensors, wanted, upstream)
    wanted = [keep and upstream is not None for keep in wanted]
    settings = function.name, function.numbers, loop.roles, loop.chunk_size, loop.autocast
    with torch.no_grad():
        found = torch.ops.minifuser.token_chunks(*settings, tensors, wanted, upstream or [])
    count = len(found) - sum(wanted)
    gradients = iter(found[count:])
    return found[:count], [next(gradients) if keep else None for keep in wanted]


def rebuild(name: str, numbers: Sequence[Any], *settings: Any) -> Loop:
    if name not in FUNCTIONS:
        raise FusionError("map_logits: its function was traced in another process; compile this graph again")
    return Loop(FUNCTIONS[name](*numbers), *settings)


def _empty_gradient(x: Tensor, role: str) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if role == PER_TOKEN else compute_dtype(x.dtype))


def _token_chunks(*arguments: Any) -> list[Tensor]:
    *settings, tensors, wanted, upstream = arguments
    loop = rebuild(*settings)
    with _as_outside_an_op(), torch.set_grad_enabled(bool(upstream)):
        results, gradients = loop.run(tensors, wanted, upstream or None)
    for x, role, keep, gradient in zip(tensors, loop.roles, wanted, gradients, strict=True):
        if keep:
            results.append(_empty_gradient(x, role).zero_() if gradient is None else gradient.contiguous())
    return results


def _describe(*arguments: Any) -> list[Tensor]:
    *settings, tensors, wanted, _ = arguments
    loop, first = rebuild(*settings), tensors[0]
    described = loop.function.describe(tensors, loop.logits_dtype(tensors))
    results = [first.new_empty(first.shape[0], *shape, dtype=dtype) for shape, dtype in described]
    return results + [
        _empty_gradient(x, role) for x, role, keep in zip(tensors, loop.roles, wanted, strict=True) if keep
    ]


@contextlib.contextmanager
def _as_outside_an_op() -> Iterator[None]:
    """The dispatcher turns off the layers that it has passed, but the function needs autograd and tracing."""
    included, nothing = torch._C._dispatch_tls_local_include_set(), DispatchKeySet(DispatchKey.Undefined)
    with (
        torch._C._ForceDispatchKeyGuard(included, nothing),
        torch._C._DisableAutocast(),
        torch.inference_mode(torch.is_inference_mode_enabled()),
    ):
        yield


LIBRARY.impl("token_chunks", _token_chunks, "CompositeExplicitAutograd")
torch.library.register_fake("minifuser::token_chunks", _describe, lib=LIBRARY)
