"""Dynamo's graph to a function that runs both passes through one lean `autograd.Function`.

AOTAutograd's own wrapper costs more host time than a small kernel takes. It is kept for the traces that need
it: those that return views of their inputs, or write to an input that has a history.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule

from minifuser.devices.emulator import is_emulating
from minifuser.options import Options
from minifuser.tracing.aten.absent_gradients import Runner
from minifuser.tracing.aten.aot import aot_options, tracing_aten
from minifuser.tracing.aten.aot_node import mending_nodes
from minifuser.tracing.dynamo import streams
from minifuser.tracing.dynamo.guards import guard_equal_numbers, guard_memory, held_tensors
from minifuser.tracing.dynamo.updates import repair_updates
from minifuser.tracing.jit.native import NativeSteps, is_one_call
from minifuser.tracing.jit.passes import Graphs, Passes, apply_fused


def compile_graph(options: Options, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """The Dynamo backend of `jit`."""
    guard_equal_numbers()
    if streams.uses_streams(module):
        return streams.run_on_streams(module, options)
    repair_updates(module)
    graphs = Graphs(is_emulating(), options)
    with (
        tracing_aten(),
        mending_nodes(),
        # As in eager, the backward pass is outside autocast.
        config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off"),
        # Floats that come from sizes stay Python numbers.
        mock.patch.object(graph_compile, "tensorify_python_scalars"),
    ):
        stand_ins = [_stand_in(x) if isinstance(x, Tensor) else x for x in inputs]
        general = aot_module_simplified(module, stand_ins, **aot_options(graphs.compile, graphs.on_cpu))
    direct = _direct_runner(graphs, module, TracingContext.get().fw_metadata)
    return guard_memory(direct or general, module, inputs, traced_apart=True)


def _stand_in(x: Tensor) -> Tensor:
    """A fake tensor that shares memory with no other, and has no history."""
    context = TracingContext.get()
    mode: Any = context.fake_mode
    symbols = context.tensor_to_context.get(x)
    like = mode.from_tensor(
        x, static_shapes=symbols is None, symbolic_context=symbols, source=symbols and symbols.tensor_source
    )
    with mode, enable_python_dispatcher():
        fake = torch.empty_strided(like.shape, like.stride(), dtype=x.dtype, device=x.device)
        torch._C._set_conj(fake, x.is_conj())
        torch._C._set_neg(fake, x.is_neg())
        fake.requires_grad_(x.requires_grad)
        if x.requires_grad and not x.is_leaf:  # it may be written in place
            with torch.enable_grad():
                fake = torch._C._functions.DelayedError("a traced input has no history", 1)(fake)
    return fake


def _direct_runner(graphs: Graphs, module: GraphModule, metadata: Any) -> Callable[..., Any] | None:
    """From the inputs to the outputs; None if that takes AOTAutograd's wrapper."""
    fresh = (OutputType.non_alias, OutputType.unsafe_view_alias)
    if (
        any(info.output_type not in fresh for info in metadata.output_info)
        or metadata.num_mutated_inp_runtime_indices
        or metadata.tokens
        or metadata.grad_enabled_mutation is not None
        or getattr(metadata, "num_graphsafe_rng_states", 0)
        or held_tensors(module)
    ):
        return None
    if "inference" in graphs.runners:
        return _without_grad(graphs.runners["inference"])
    if any(not issubclass(info.raw_type, Tensor) for info in metadata.output_info):
        return None
    passes = Passes(graphs, module, metadata)
    if len(passes.differentiable) != len(passes.orders):
        return None
    plans, options = (graphs.plans["forward"], graphs.plans["backward"]), graphs.options
    if options.cpp_node and not (options.cuda_graphs or passes.constant) and all(map(is_one_call, plans)):
        return NativeSteps(passes, *plans).call
    return functools.partial(apply_fused, passes)


def _without_grad(run: Runner) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return run([*inputs])
        torch._C._set_grad_enabled(False)
        try:
            return run([*inputs])
        finally:
            torch._C._set_grad_enabled(True)

    return call
