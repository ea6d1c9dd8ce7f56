"""`explain`: what the backend makes of PyTorch code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from minifuser.diagnostics.explanation import Explanation, bytes_moved
from minifuser.options import default
from minifuser.runtime.inputs import byte_reach
from minifuser.specialize.signature import VECTOR_BYTES
from minifuser.tracing.dynamo.origins import GraphBreak, SourceLine, noting_graph_breaks, source_lines

if TYPE_CHECKING:
    from minifuser.tracing.aten.planning import Call

MAX_EXPLANATIONS = 1 << 20  # of one function; by default Dynamo gives up on it after 8 compilations


@dataclass(frozen=True)
class FusedGroup:
    ops: tuple[str, ...]  # views aside
    lines: tuple[SourceLine, ...]
    launches: int | None  # in a batch, those that it is the first to need; None if they depend on data
    bytes_moved: int | None
    _call: Call = field(repr=False, compare=False)

    def kernels(self) -> Explanation | None:
        """As `FusionExecutorCache.explain` gives them; None if they depend on data."""
        call = self._call
        return call.executor.explain(call.signature) if call.signature else None

    def __str__(self) -> str:
        ops = Counter(op.removeprefix("aten.") for op in self.ops)
        return ", ".join(_times(op, count) for op, count in ops.items())


@dataclass(frozen=True)
class UnfusedOp:
    op: str
    reason: str
    by_design: bool  # strict mode allows it
    lines: tuple[SourceLine, ...]
    bytes_moved: int | None  # of its operands and results; None if that depends on data


@dataclass(frozen=True)
class GraphReport:
    kind: str  # inference, forward or backward
    groups: tuple[FusedGroup, ...]
    fallbacks: tuple[UnfusedOp, ...]

    def __str__(self) -> str:
        """Like steps from the same lines, as in repeated layers, share a row and add up."""
        rows: dict[tuple[str, tuple[SourceLine, ...]], list[Any]] = {}
        for group in self.groups:
            rows.setdefault((f"fused    [{group}]", group.lines), []).append(group)
        for each in self.fallbacks:
            rows.setdefault((f"PyTorch  {each.op} ({each.reason})", each.lines), []).append(each)
        text = [f"{self.kind}: fused groups {len(self.groups)}, ops left to PyTorch {len(self.fallbacks)}"]
        for (title, lines), steps in rows.items():
            text += [f"  {_times(title, len(steps))}", *(f"{'':11}{x}" for x in (_costs(steps), *lines))]
        return "\n".join(text)


@dataclass(frozen=True)
class Report:
    graphs: tuple[GraphReport, ...]
    breaks: tuple[GraphBreak, ...]

    @property
    def groups(self) -> tuple[FusedGroup, ...]:
        return tuple(group for graph in self.graphs for group in graph.groups)

    @property
    def fallbacks(self) -> tuple[UnfusedOp, ...]:
        return tuple(fallback for graph in self.graphs for fallback in graph.fallbacks)

    def __str__(self) -> str:
        graphs = self.graphs or ["no graph: the function ran no tensor op that Dynamo traces"]
        totals = [f"in all: {_costs([*self.groups, *self.fallbacks])}"] if self.graphs else []
        return "\n".join(map(str, [*graphs, *self.breaks, *totals]))


def _times(name: str, count: int) -> str:
    return name + f" x{count}" * (count > 1)


def _costs(steps: Sequence[FusedGroup | UnfusedOp]) -> str:
    """How many kernels one of PyTorch's ops launches is not known before it runs."""
    launches = [x.launches or 0 for x in steps if isinstance(x, FusedGroup)]
    calls, known = len(steps) - len(launches), [x.bytes_moved for x in steps if x.bytes_moved is not None]
    parts = [f"launches {sum(launches)}"] * bool(launches) + [f"PyTorch calls {calls}"] * bool(calls)
    text = ", ".join([*parts, f"bytes moved {sum(known):,}"])
    return text if len(known) == len(steps) else f"{text}, and more that depends on data"


def _report_graph(kind: str, module: torch.fx.GraphModule) -> GraphReport:
    from minifuser.tracing.aten import nodes
    from minifuser.tracing.aten.fallbacks import classify
    from minifuser.tracing.aten.planning import plan_graph

    options = replace(default.options, strict=False)
    plans, groups, fallbacks = [(module, plan_graph(module, on_cpu=True, options=options))], [], []
    for body, plan in plans:
        plans += plan.bodies.values()
        tables = Counter[Any]()
        for call in plan.calls:
            computing = [node for node in call.region.nodes if nodes.computing_ops([node])]
            lines = source_lines(computing or call.region.nodes)
            groups.append(FusedGroup(nodes.computing_ops(computing), lines, *_measure(call, tables), call))
        for node, each in classify(body.graph, True, options.batch_invariant)[1].items():
            tensors = [x for source in (node, *node.all_input_nodes) for x in nodes.results(source)]
            is_known = all(nodes.example(x.numel()) is not None for x in tensors)
            moved = sum(map(nodes.tensor_bytes, tensors)) if is_known else None
            fallbacks.append(UnfusedOp(each.op, each.reason, each.by_design, source_lines([node]), moved))
    return GraphReport(kind, tuple(groups), tuple(fallbacks))


def _measure(call: Call, tables: Counter[Any]) -> tuple[int | None, int | None]:
    """Its launches and bytes. `tables` counts the calls so far that each kernel of a batch serves."""
    from minifuser.tracing.aten.nodes import example, results

    tensors = (x for node in (*call.inputs, *call.region.nodes) for x in results(node))
    if not call.signature or any(example(x.numel()) is None for x in tensors):
        return None, None
    program, bindings = call.executor.program_for(call.signature)
    launches = sum(segment.launches for segment in program.segments)
    if (batch := call.region.batch) is not None:
        for turn, kernel in enumerate(program.kernels(bindings, program.schedules(bindings))):
            launches -= bool(kernel.table_calls and tables[batch, turn, kernel.source] % kernel.table_calls)
            tables[batch, turn, kernel.source] += 1
    return launches, bytes_moved(program, bindings)


def explain(function_or_module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The fused groups, the ops that are left to PyTorch and the graph breaks, with their costs, reasons and
    source lines. It needs no GPU, and with meta tensors no memory.

    The function runs once, in PyTorch, and what it changed in tensors, in Python objects and in the random
    state is then put back.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    from minifuser.tracing.aten.aot import aot_options, tracing_aten
    from minifuser.tracing.dynamo import meta_device
    from minifuser.tracing.dynamo.journal import Journal
    from minifuser.tracing.dynamo.snapshot import snapshot

    graphs: list[GraphReport] = []

    def record(kind: str, graph: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
        graphs.append(_report_graph(kind, graph))

        def run(arguments: list[Any]) -> Any:
            return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def recorder(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        with tracing_aten():
            compile_graph = aot_autograd(**aot_options(record, on_cpu=True))
            if not meta_device.uses_meta(graph):
                return compile_graph(graph, inputs)
            compile_graph(*meta_device.on_cpu(graph, inputs))
        return graph.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        return function_or_module(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo keeps its cache on the code object
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], MAX_EXPLANATIONS)
    compiled = torch.compile(call, backend=recorder, dynamic=False)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as undo, torch.random.fork_rng(gpus), noting_graph_breaks() as breaks:
        undo.enter_context(meta_device.taking_meta_constants())
        journal = Journal(undo)
        for tensor in snapshot([function_or_module, args, kwargs], undo):
            journal.watch(tensor)
        with torch._dynamo.config.patch(limits), config.patch(force_non_lazy_backward_lowering=True), journal:
            args, kwargs = tree_map_only(torch.Tensor, cache(_stand_in), (args, kwargs))
            compiled(*args, **kwargs)
    return Report(tuple(graphs), tuple(breaks))


def _stand_in(argument: torch.Tensor) -> torch.Tensor:
    """A copy, whose updates and gradients leave the argument's autograd history alone. A function of
    parameters may want their gradients, or look them up, so they stay."""
    if argument.is_leaf and (isinstance(argument, torch.nn.Parameter) or argument.grad is not None):
        return argument
    x = argument.detach().requires_grad_(argument.requires_grad)
    copy = x.clone()
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or not x.numel():
        return copy
    offset = x.storage_offset() % VECTOR_BYTES
    if (copy.stride(), 0) == (x.stride(), offset):
        return copy
    # Gaps, repeats and alignment all change the kernels.
    memory = x.detach().as_strided([offset + byte_reach(x) // x.itemsize], [1], x.storage_offset() - offset)
    return memory.requires_grad_(x.requires_grad).clone().as_strided(x.shape, x.stride(), offset)
