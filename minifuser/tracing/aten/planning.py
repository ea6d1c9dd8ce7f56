"""An ATen graph to one flat Python function, which calls fusions and PyTorch in turn."""

import copy
import math
import operator
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from minifuser.bounded import remember
from minifuser.compiler.pipeline import Heuristic
from minifuser.counters import counts
from minifuser.errors import FusionError
from minifuser.ir.fusion import Fusion, FusionGuard, makeConcreteTensor
from minifuser.ir.verifier import size_scalars
from minifuser.options import Options
from minifuser.runtime.batch import Batch, Member
from minifuser.runtime.executor import Executor, compile_ahead
from minifuser.scheduler.heuristics import pick_for_batch, pick_schedule
from minifuser.specialize.signature import Context, Signature
from minifuser.tracing.aten import nodes
from minifuser.tracing.aten.batches import batch_regions
from minifuser.tracing.aten.draws import seed_draws
from minifuser.tracing.aten.fallbacks import FLEX_ATTENTION, Fallback, classify, uses_gpu
from minifuser.tracing.aten.foreach import restore_lerps, unroll_foreach
from minifuser.tracing.aten.in_place import write_in_place
from minifuser.tracing.aten.matvecs import spell_matvecs
from minifuser.tracing.aten.nodes import aten, results, static, traced
from minifuser.tracing.aten.regions import Region, plan_steps
from minifuser.tracing.aten.reuse import find_reuse
from minifuser.tracing.aten.strides import honour_layout_tags, views_that_may_copy
from minifuser.tracing.aten.translate import describe_traced, translate

MAX_EXECUTORS = 1024

# Python's bindings take these ops' arguments as they are, and cost half the host time of `torch.ops`.
_BINDINGS: dict[Any, Any] = {
    aten._unsafe_view.default: torch.Tensor.view,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.detach.default: torch.Tensor.detach,
    aten.mm.default: torch.mm,
    aten.narrow.default: torch.narrow,
    aten.permute.default: torch.permute,
    aten.select.int: torch.select,
    aten.sym_size.int: torch.Tensor.size,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.view.default: torch.Tensor.view,
}
_CALLING_BODIES = ("cond", "while_loop", "while_loop_stack_output", "invoke_subgraph")
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)

_executors: dict[tuple[str, Options, Heuristic], Executor] = {}
_sharing = threading.Lock()


@dataclass(frozen=True)
class Call:
    """A region, ready to run. `anchors` follow its inputs."""

    region: Region
    executor: Executor
    inputs: list[Node]
    anchors: list[torch.Tensor]
    reused: dict[Node, Node]  # the outputs that are written to an input
    signature: Signature | None  # of a call like the traced one; None if that depends on data

    def shares_batch(self, other: "Call") -> bool:
        return self.region.batch is not None and self.region.batch == other.region.batch

    def count_segments(self) -> int:
        return len(self.executor.program_for(self.signature)[0].segments) if self.signature else 0


@dataclass(frozen=True)
class Plan:
    steps: list[Node | Call]
    fallbacks: list[Fallback]
    bodies: dict[str, tuple[GraphModule, "Plan"]]  # of branches, loops and nested regions, by attribute

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]


def plan_graph(module: GraphModule, on_cpu: bool, options: Options, donated: Sequence[int] = ()) -> Plan:
    """`donated` are the positions of the inputs that may be overwritten."""
    with _disable_current_modes():
        _compute_sizes_from_inputs(module.graph)
        seed_draws(module.graph, on_cpu)
        restore_lerps(module.graph)
        unroll_foreach(module.graph, on_cpu)
        if not options.batch_invariant:  # where a batch of 1 must take the same product as any other
            spell_matvecs(module.graph, on_cpu and not uses_gpu(module.graph))
        write_in_place(module.graph)
        honour_layout_tags(module.graph)
        if options.batch_invariant:
            nodes.round_every_result(module.graph)
        for update in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
            module.graph.output_node().replace_input_with(update, nodes.first_operand(update))
        fusable, fallbacks = classify(module.graph, on_cpu, options.batch_invariant)
        if refused := {
            each.op: each.reason for each in fallbacks.values() if options.strict and not each.by_design
        }:
            listed = "".join(f"\n  {op}: {reason}" for op, reason in refused.items())
            raise FusionError(f"strict mode is on, and these ops would run in PyTorch:{listed}")
        if any(each.reason == FLEX_ATTENTION for each in fallbacks.values()):
            warnings.warn(f"flex_attention runs unfused: {FLEX_ATTENTION}", stacklevel=1)
        module.recompile()
        steps = batch_regions(module.graph, plan_steps(module.graph, fusable, fallbacks))
        placeholders = module.graph.find_nodes(op="placeholder")
        reuse = find_reuse(module.graph, steps, {placeholders[position] for position in donated})
        prepared = [_prepare_with_reuse(x, reuse, options) if isinstance(x, Region) else x for x in steps]
        bodies = {name: (body, plan_graph(body, on_cpu, options)) for name, body in _bodies(module).items()}
        return Plan(prepared, list(fallbacks.values()), bodies)


def _bodies(module: GraphModule) -> dict[str, GraphModule]:
    """Copies, since planning edits a graph, and other graphs may share these."""
    found = {}
    for node in module.graph.find_nodes(op="get_attr"):
        body = getattr(module, str(node.target), None)
        if isinstance(body, GraphModule) and all(nodes.op_name(x) in _CALLING_BODIES for x in node.users):
            found[str(node.target)] = GraphModule(body, copy.deepcopy(body.graph))
    return found


def _compute_sizes_from_inputs(graph: Graph) -> None:
    """Asking a computed tensor for its size would have it stored for that alone."""
    sources: dict[Any, tuple[Node, str]] = {}
    for node in graph.find_nodes(op="placeholder"):
        fake = traced(node)
        sizes = enumerate(fake.shape) if isinstance(fake, torch.Tensor) else [(None, fake)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                sources.setdefault(size.node.expr, (node, "" if dim is None else f".size({dim})"))
    for node in graph.nodes:
        if node.target in _SIZE_QUERIES and _may_fuse(node.args[0]):
            size = traced(node)
            symbols = sorted(size.node.expr.free_symbols, key=str) if isinstance(size, torch.SymInt) else []
            if all(symbol in sources for symbol in symbols):
                formula = PythonPrinter().doprint(size.node.expr) if symbols else static(size)
                reads = "".join(f"{symbol} = {symbol}{sources[symbol][1]}; " for symbol in symbols)
                scope = {"__name__": __name__, "math": math, "torch": torch}
                exec(f"def size({', '.join(map(str, symbols))}): {reads}return {formula}", scope)
                node.target, node.args = scope["size"], tuple(sources[symbol][0] for symbol in symbols)


def _may_fuse(node: Node) -> bool:
    """A check may have told tracing a size that depends on data. That must still be read, to be checked."""
    return node.op != "placeholder" and not any(
        isinstance(size, torch.SymInt) and free_unbacked_symbols(size.node._expr)
        for size in traced(node).shape
    )


def _prepare_with_reuse(region: Region, reuse: dict[Node, Node], options: Options) -> Call:
    """A write in place that some read might see takes another kernel, and then it saves nothing."""
    plain = _prepare(region, {}, options)
    if plain.signature and (reused := {node: reuse[node] for node in region.outputs if node in reuse}):
        in_place = _prepare(region, reused, options)
        if in_place.count_segments() <= plain.count_segments():
            return in_place
    return plain


def _prepare(region: Region, reused: dict[Node, Node], options: Options) -> Call:
    fusion, inputs = translate(region.nodes, region.outputs, region.rounded, reused)
    anchors = []
    if not any(x.device == region.device for node in inputs for x in results(node)):
        anchors.append(torch.empty(0, dtype=torch.uint8, device=region.device))  # says where to run
        with FusionGuard(fusion):
            fusion.addInput(makeConcreteTensor([0], torch.uint8))
    executor = shared_executor(fusion, options, pick_schedule if region.batch is None else pick_for_batch)
    entries = tuple(map(describe_traced, [*map(traced, inputs), *anchors]))
    is_known = all(entries[position][1] is not None for position in size_scalars(fusion))
    signature = (entries, Context(region.device, frozenset())) if is_known else None
    return Call(region, executor, inputs, anchors, reused, signature)


def shared_executor(fusion: Fusion, options: Options, heuristic: Heuristic) -> Executor:
    key = str(fusion), options, heuristic  # repeated layers print alike, and so are planned once
    with _sharing:
        if (executor := _executors.get(key)) is None:
            executor = remember(_executors, key, Executor(fusion, options, heuristic), MAX_EXECUTORS)
        return executor


def _count_fallbacks(count: int) -> None:
    counts.fallbacks += count


def generate(module: GraphModule, plan: Plan) -> Callable[[list[Any]], Any]:
    """The function empties the list that it is passed, and drops each tensor after its last use."""
    graph, names = Graph(), dict[Node, Node]()
    arguments = graph.placeholder("arguments")
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        names[node] = graph.create_node(
            "call_function", operator.getitem, (arguments, position), name=node.name
        )
    graph.call_method("clear", (arguments,))
    reshapes = views_that_may_copy(module.graph)
    if plan.fallbacks:
        graph.call_function(_count_fallbacks, (len(plan.fallbacks),))
    for step in _in_batches(plan.steps):
        if isinstance(step, list):
            inputs = {x: n for n, x in enumerate(dict.fromkeys(x for call in step for x in call.inputs))}
            outputs = graph.call_function(_runner(step, inputs), ([names[node] for node in inputs],))
            fresh = (x for call in step for x in call.region.outputs if x not in call.reused)
            for position, node in enumerate(fresh):
                output = graph.call_function(operator.getitem, (outputs, position))
                names[node] = _restride(output, traced(node))
            for node, target in (pair for call in step for pair in call.reused.items()):
                names[node] = names[target]
                if not nodes.same_elements(traced(node), traced(target)):
                    shape = [*map(static, traced(node).shape)]
                    names[node] = graph.call_method("reshape", (names[node], shape))
        elif step.op != "placeholder":
            kept = names[step] = graph.node_copy(step, names.__getitem__)
            kept.type = None
            is_returned = any(user.op == "output" for user in step.users)  # autograd tells the views apart
            if step in reshapes:
                kept.op, kept.target = "call_method", "reshape"
            elif not is_returned and (binding := _BINDINGS.get(step.target)):
                is_method = binding is getattr(torch.Tensor, binding.__name__)
                kept.op, kept.target = ("call_method", binding.__name__) if is_method else (kept.op, binding)
    for node in graph.nodes:
        node.meta = {}
    with _disable_current_modes():
        compile_ahead((call.executor, call.signature) for call in plan.calls if call.signature)
    generated = GraphModule(module, graph)
    for name, body in plan.bodies.items():
        setattr(generated, name, _Body(generate(*body)))
    forward = generated.forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Body(torch.nn.Module):
    def __init__(self, run: Callable[[list[Any]], Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self, *arguments: Any) -> Any:
        return self.run(list(arguments))


def _in_batches(steps: Sequence[Node | Call]) -> list[Node | list[Call]]:
    """A call that is in no batch is alone in its list."""
    grouped: list[Node | list[Call]] = []
    for step in steps:
        if isinstance(step, Node):
            grouped.append(step)
        elif grouped and isinstance(last := grouped[-1], list) and last[0].shares_batch(step):
            last.append(step)
        else:
            grouped.append([step])
    return grouped


def _runner(calls: list[Call], inputs: dict[Node, int]) -> Callable[[list[Any]], list[torch.Tensor]]:
    if len(calls) > 1:
        return Batch([Member(call.executor, [inputs[x] for x in call.inputs]) for call in calls]).run
    run, anchors = calls[0].executor.run, calls[0].anchors
    return (lambda inputs: run([*inputs, *anchors])) if anchors else run


def _restride(output: Node, fake: torch.Tensor) -> Node:
    """The stride of a dim of size 1 moves nothing, but convolutions pick their memory format by it."""
    shape, strides = list(map(static, fake.shape)), list(map(static, fake.stride()))
    if nodes.misplaced_dims(fake) and nodes.is_dense(fake) and None not in shape + strides:
        return output.graph.call_method("as_strided_", (output, shape, strides))
    return output
