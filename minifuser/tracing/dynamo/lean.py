"""Takes the usual call of a plain graph past AOTAutograd's wrappers, which cost more than a small kernel.

The autograd node stays torch's, and holds what torch's own forward pass would put in it. So torch's backward
pass can take over whenever a call is unusual, and so can compiled autograd.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _DisableAutocast,
    _get_deterministic_algorithms,
    _has_storage,
    _is_any_autocast_enabled,
)
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.runtime_wrappers import coerce_to_expected_memory_format
from torch._functorch._aot_autograd.schemas import OutputType

from minifuser.runtime.lean_autograd import hide_from_dynamo
from minifuser.tracing.aten.absent_gradients import Runner
from minifuser.tracing.aten.aot_node import mending_nodes

_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias)


@contextlib.contextmanager
def lean_wrappers(inputs: Sequence[Any]) -> Iterator[None]:
    """Open while AOTAutograd wraps a graph with these inputs. It includes `mending_nodes`."""
    functions: list[Any] = []

    def create_lean(compiled: Any, **settings: Any) -> Runner:
        stock: Runner = create(compiled, **settings)
        if not (settings["trace_joint"] and _is_plain(compiled.__self__)) or any(map(_is_special, inputs)):
            return stock
        functions.append(compiled.__self__)
        return _lean_call(compiled.__self__, stock, settings["indices_of_inps_to_detach"])

    with compile_lock:  # a saved function is loaded outside it
        create = runtime_wrappers._create_runtime_wrapper
        with (
            mock.patch.object(runtime_wrappers, "_create_runtime_wrapper", create_lean),
            mending_nodes(),
        ):
            yield
    for function in functions:
        function.forward, function.backward = map(staticmethod, (_forward(function), _backward(function)))
        for empty in ("symints", "opaque_objects", "_tensors_no_vc_check"):
            setattr(function._backward_cls, empty, ())


def _is_special(x: Any) -> bool:
    """As the state of compiled autograd is, or a tensor that a finished transform has wrapped."""
    return not isinstance(x, Tensor) or not _has_storage(x)


def _is_plain(function: Any) -> bool:
    """It writes no input, gives new tensors of fixed sizes, and saves only tensors."""
    metadata = function.metadata
    return (
        function.maybe_subclass_metadata is None
        and not any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
        and all(x.output_type in _FRESH and issubclass(x.raw_type, Tensor) for x in metadata.output_info)
        and metadata.tensors_saved_for_backwards_with_vc_check_slice == slice(metadata.num_outputs, None)
        and sum(x.requires_grad for x in metadata.output_info) == len(metadata.subclass_tangent_meta)
        and metadata.grad_enabled_mutation is None
        and not (metadata.dynamic_outputs or metadata.dynamic_saved_tensors_idxs)
        and not (metadata.tokens or metadata.num_backward_tokens)
        and not (metadata.is_rng_op_functionalized or metadata.num_graphsafe_rng_states)
        and not runtime_wrappers._should_disable_saved_tensors_hooks()
    )


def _lean_call(function: Any, stock: Runner, without_gradient: Sequence[int]) -> Runner:
    apply = super(torch.autograd.Function, function).apply
    is_first = True  # in that call, torch checks that no custom op returns a view

    def call(arguments: list[Any]) -> Any:
        nonlocal is_first
        if is_first or not is_grad_enabled() or _are_functorch_transforms_active():
            is_first = False
            return stock(arguments)
        for position in without_gradient:
            if isinstance(x := arguments[position], Tensor):
                arguments[position] = x.detach()
        return [*apply(*arguments)]

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _forward(function: Any) -> Callable[..., tuple[Tensor, ...]]:
    run, metadata = function.compiled_fw, function.metadata
    count, views = metadata.num_outputs, metadata.unsafe_view_out_indices
    constant = [position for position, x in enumerate(metadata.output_info) if not x.requires_grad]

    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        if _is_any_autocast_enabled():  # its casts are in the graph already
            with _DisableAutocast():
                results = [*run([*inputs])]
        else:
            results = [*run([*inputs])]
        # A saved view of an output would be a reference cycle.
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in results[count:]])
        ctx.set_materialize_grads(False)
        for position in views:
            results[position] = torch.ops.aten._unsafe_view.default(
                results[position], results[position].shape
            )
        if constant:
            ctx.mark_non_differentiable(*[results[position] for position in constant])
            ctx._materialize_non_diff_grads = False
        return tuple(results[:count])

    return forward


def _backward(function: Any) -> Callable[..., Any]:
    stock, metadata = function.backward, function.metadata
    differentiable = [position for position, x in enumerate(metadata.output_info) if x.requires_grad]
    layouts = [*zip(differentiable, (x.memory_format for x in metadata.subclass_tangent_meta), strict=True)]
    is_boxed = getattr(function, "boxed_grads_call", False)  # in one list, so that they can be freed

    def backward(ctx: Any, *given: Any) -> Any:
        gradients, run = given[0] if is_boxed else [*given], function.compiled_bw
        if (
            run is None
            or is_grad_enabled()
            or _is_any_autocast_enabled()
            or _are_functorch_transforms_active()
            or (not metadata.deterministic and _get_deterministic_algorithms())
        ):
            return stock(ctx, *given)
        for position in differentiable:
            if type(gradients[position]) is not Tensor or not _has_storage(gradients[position]):
                return stock(ctx, *given)
        arguments = [*ctx.saved_tensors]
        for position, layout in layouts:
            arguments.append(coerce_to_expected_memory_format(gradients[position], layout))
        gradients.clear()
        ctx.maybe_clear_saved_tensors()
        return tuple(run(arguments))

    hide_from_dynamo(backward)
    return backward
