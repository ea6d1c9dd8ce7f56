"""One of Dynamo's graphs to a function: from the disk cache, or else through AOTAutograd and planning."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from minifuser.options import Options
from minifuser.tracing.aten.absent_gradients import Runner
from minifuser.tracing.aten.aot import aot_options, take_donated_inputs, tracing_aten
from minifuser.tracing.dynamo import passes, wrappers
from minifuser.tracing.dynamo.guards import held_tensors
from minifuser.tracing.dynamo.keys import graph_key
from minifuser.tracing.dynamo.lean import lean_wrappers
from minifuser.tracing.dynamo.passes import BackwardPass, Planned
from minifuser.tracing.dynamo.updates import repair_updates


@dataclass(frozen=True)
class Traced:
    """All that is stored of a graph, but for the variants of its backward pass."""

    description: Any  # of AOTAutograd's wrappers
    forward: Planned
    backward: BackwardPass | None

    def wrap(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        backward = self.backward.runner() if self.backward else None
        return wrappers.wrap(self.description, self.forward.runner(), backward, inputs)


def compile_module(
    module: GraphModule, inputs: Sequence[Any], options: Options, on_cpu: bool
) -> Callable[..., Any]:
    key = graph_key(module, inputs, options, on_cpu)
    repair_updates(module)
    if key is None:
        return trace(module, inputs, options, on_cpu, describe=False)[0]
    if compiled := passes.load([key], partial(_resume, module, inputs)):
        return compiled
    before = _guards()
    compiled, traced = trace(module, inputs, options, on_cpu, describe=True)
    if traced and _restores_all(_guards() - before, inputs):
        if traced.backward:
            # Two traces of one graph may save different tensors, so each has variants of its own.
            traced.backward.key = uuid.uuid4().hex
        passes.store([key], traced)
    return compiled


def trace(
    module: GraphModule, inputs: Sequence[Any], options: Options, on_cpu: bool, describe: bool
) -> tuple[Callable[..., Any], Traced | None]:
    found: dict[str, Any] = {"backward": None}

    def compile_graph(kind: str, graph: GraphModule) -> Runner:
        if kind == "backward":
            backward = found[kind] = BackwardPass.of(graph, take_donated_inputs(), on_cpu, options)
            return backward.runner()
        forward = found["forward"] = passes.plan(kind, on_cpu, options, (), graph)
        return forward.runner()

    describing: Any = wrappers.describing() if describe else nullcontext([])
    with tracing_aten(), lean_wrappers(inputs), describing as descriptions:
        compiled = aot_autograd(**aot_options(compile_graph, on_cpu))(module, inputs)
    return compiled, Traced(descriptions[0], **found) if descriptions else None


def _resume(module: GraphModule, inputs: Sequence[Any], traced: Traced) -> Callable[..., Any]:
    """Leaves Dynamo's context as tracing would have."""
    compiled, held = traced.wrap(inputs), held_tensors(module)
    TracingContext.get().fw_metadata = traced.description.runtime_metadata
    return partial(compiled, *held) if held else compiled


def _guards() -> set[Any]:
    """Conditions on symbols, and the ids of those on how inputs share memory."""
    context: Any = TracingContext.get()
    on_memory = map(id, context.guards_context.aotautograd_guards)
    return {*on_memory, *(guard.expr for guard in context.fake_mode.shape_env.guards)}


def _restores_all(guards: set[Any], inputs: Sequence[Any]) -> bool:
    """AOTAutograd's description has only the guards on the sizes that are inputs."""
    sizes = {x.node._expr for x in inputs if isinstance(x, torch.SymInt)}
    return all(not isinstance(guard, int) and guard.free_symbols <= sizes for guard in guards)
