"""`explain`: what the backend makes of PyTorch code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from minifuser.diagnostics.explanation import Explanation
from minifuser.options import default

if TYPE_CHECKING:
    from minifuser.tracing.aten.fallbacks import Fallback
    from minifuser.tracing.aten.planning import Call

MAX_EXPLANATIONS = 1 << 20  # of one function; by default Dynamo gives up on it after 8 compilations


@dataclass(frozen=True)
class FusedGroup:
    ops: tuple[str, ...]  # views aside
    _call: Call = field(repr=False, compare=False)

    def kernels(self) -> Explanation | None:
        """As `FusionExecutorCache.explain` gives them; None if they depend on data."""
        call = self._call
        return call.executor.explain(call.signature) if call.signature else None

    def __str__(self) -> str:
        return ", ".join(_tally(op.removeprefix("aten.") for op in self.ops))


@dataclass(frozen=True)
class GraphReport:
    kind: str  # inference, forward or backward
    groups: tuple[FusedGroup, ...]
    fallbacks: tuple[Fallback, ...]

    def __str__(self) -> str:
        lines = [f"{self.kind}: fused groups {len(self.groups)}, ops left to PyTorch {len(self.fallbacks)}"]
        lines += [f"  fused    {line}" for line in _tally(f"[{group}]" for group in self.groups)]
        lines += [f"  PyTorch  {line}" for line in _tally(f"{x.op} ({x.reason})" for x in self.fallbacks)]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    graphs: tuple[GraphReport, ...]

    @property
    def groups(self) -> tuple[FusedGroup, ...]:
        return tuple(group for graph in self.graphs for group in graph.groups)

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(fallback for graph in self.graphs for fallback in graph.fallbacks)

    def __str__(self) -> str:
        return (
            "\n".join(map(str, self.graphs)) or "no graph: the function ran no tensor op that Dynamo traces"
        )


def _tally(names: Iterable[str]) -> list[str]:
    return [name + f" x{count}" * (count > 1) for name, count in Counter(names).items()]


def explain(function_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The fused groups, and each op that is left to PyTorch with the reason. It needs no GPU.

    The function runs once, in PyTorch, and what it changed in tensors, in Python objects and in the random
    state is then put back.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    from minifuser.tracing.aten import nodes
    from minifuser.tracing.aten.aot import aot_options, tracing_aten
    from minifuser.tracing.aten.planning import plan_graph
    from minifuser.tracing.dynamo.journal import Journal
    from minifuser.tracing.dynamo.snapshot import snapshot

    graphs: list[GraphReport] = []

    def record(kind: str, graph: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
        plan = plan_graph(graph, on_cpu=True, options=replace(default.options, strict=False))
        plans = [plan]
        for each in plans:
            plans += (inner for _, inner in each.bodies.values())
        groups = [FusedGroup(nodes.computing_ops(x.region.nodes), x) for each in plans for x in each.calls]
        graphs.append(GraphReport(kind, tuple(groups), tuple(x for each in plans for x in each.fallbacks)))

        def run(arguments: list[Any]) -> Any:
            return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def recorder(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        with tracing_aten():
            return aot_autograd(**aot_options(record, on_cpu=True))(graph, inputs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function_or_module(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps its cache on the code object
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], MAX_EXPLANATIONS)
    compiled = torch.compile(call, backend=recorder, dynamic=False)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as undo, torch.random.fork_rng(gpus):
        journal = Journal(undo)
        for tensor in snapshot([function_or_module, args, kwargs], undo):
            journal.watch(tensor)
        with torch._dynamo.config.patch(limits), config.patch(force_non_lazy_backward_lowering=True), journal:
            args, kwargs = tree_map_only(torch.Tensor, cache(_stand_in), (args, kwargs))
            compiled(*args, **kwargs)
    return Report(tuple(graphs))


def _stand_in(argument: torch.Tensor) -> torch.Tensor:
    """A copy, whose updates and gradients leave the argument's autograd history alone. A function of
    parameters may want their gradients, or look them up, so they stay."""
    if argument.is_leaf and (isinstance(argument, torch.nn.Parameter) or argument.grad is not None):
        return argument
    return argument.detach().requires_grad_(argument.requires_grad).clone()
