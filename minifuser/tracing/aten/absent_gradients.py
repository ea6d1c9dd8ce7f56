"""Backward passes in which some results got no gradient.

Eager skips what only those results reach. A gradient of zeros is not the same: it makes NaN of an infinite
slope, and gives zeros to an input that should get None.
"""

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from minifuser.tracing.aten.nodes import aten, dim_order, op_name, static, traced, writes

Runner: TypeAlias = Callable[[list[Any]], Any]
_Compiled = TypeVar("_Compiled")

_compiling = threading.Lock()


class Absent:
    """Stands for the gradient of an unused result."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = shape


def mark_absent(ctx: Any, gradients: Sequence[Tensor | None]) -> list[Any]:
    results = ctx._input_metadata
    return [Absent(results[n].shape) if x is None else x for n, x in enumerate(gradients)]


class Zeros(NamedTuple):
    """An absent gradient that is still read."""

    position: int
    dim_order: list[int]
    dtype: torch.dtype
    device: torch.device


class Variants:
    """Runs a backward pass whose inputs at `gradients` may be `Absent`. `build` takes the absent ones."""

    def __init__(
        self, gradients: list[int], build: Callable[[tuple[int, ...]], tuple[Runner, list[Zeros]]]
    ) -> None:
        self._gradients, self._build = gradients, build
        self._boxed_call = True  # on the instance, so that wrappers copy it
        self._runners: dict[tuple[int, ...], tuple[Runner, list[Zeros]]] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        absent = tuple(n for n in self._gradients if type(arguments[n]) is Absent)
        run, still_read = self._runners.get(absent) or self.compile(absent)
        for position, order, dtype, device in still_read:
            zeros = torch.empty_permuted(arguments[position].shape, order, dtype=dtype, device=device)
            arguments[position] = zeros.zero_()
        return run(arguments)

    def compile(self, absent: tuple[int, ...] = ()) -> tuple[Runner, list[Zeros]]:
        with _compiling:
            return self._runners.setdefault(absent, self._build(absent))


class Backward(Variants):
    """The variants of a backward graph. `compiler` may change the graph that it gets."""

    def __init__(self, module: GraphModule, compiler: Callable[[GraphModule], Runner]) -> None:
        whole = GraphModule(module, copy.deepcopy(module.graph))
        super().__init__(gradient_positions(whole), partial(compile_variant, whole, compiler))


def gradient_positions(module: GraphModule) -> list[int]:
    inputs = module.graph.find_nodes(op="placeholder")
    return [position for position, x in enumerate(inputs) if x.name.startswith("tangents")]


def compile_variant(
    whole: GraphModule, compiler: Callable[[GraphModule], _Compiled], absent: tuple[int, ...]
) -> tuple[_Compiled, list[Zeros]]:
    graph = copy.deepcopy(whole.graph)
    if absent:
        _prune(graph, absent, gradient_positions(whole))
    compiled = compiler(GraphModule(whole, graph))
    inputs = graph.find_nodes(op="placeholder")
    still_read = {n: traced(inputs[n]) for n in absent if inputs[n].users}
    return compiled, [Zeros(n, dim_order(x), x.dtype, x.device) for n, x in still_read.items()]


def _prune(graph: Graph, absent_inputs: Sequence[int], gradients: Sequence[int]) -> None:
    """A node is absent if it depends on absent gradients, and on no other."""
    inputs = graph.find_nodes(op="placeholder")
    absent = {inputs[position] for position in absent_inputs}
    present = {inputs[position] for position in gradients} - absent
    zeros: dict[Node, Node] = {}
    for node in list(graph.nodes):
        operands = node.all_input_nodes
        if node.op == "output":
            node.args = ([None if x in absent else x for x in node.args[0]],)
        elif _reads_only_metadata(node):
            continue
        elif not present.isdisjoint(operands) or writes(node):
            present.add(node)
            for operand in operands:
                if operand in absent and operand.op != "placeholder" and _is_differentiable(operand):
                    zeros[operand] = zeros.get(operand) or _zeros_like(operand)
                    node.replace_input_with(operand, zeros[operand])
        elif not absent.isdisjoint(operands):
            absent.add(node)
    graph.eliminate_dead_code()


def _reads_only_metadata(node: Node) -> bool:
    name = op_name(node).rpartition(".")[2]
    return node.op == "call_function" and (name.startswith(("sym_", "new_")) or name.endswith("_like"))


def _is_differentiable(node: Node) -> bool:
    fake = traced(node)
    return isinstance(fake, Tensor) and (fake.is_floating_point() or fake.is_complex())


def _zeros_like(node: Node) -> Node:
    fake, graph = traced(node), node.graph
    shape = list(map(static, fake.shape))
    with graph.inserting_after(node):
        if None in shape or not fake.is_contiguous():
            zeros = graph.call_function(aten.full_like.default, (node, 0))
        else:
            zeros = graph.call_function(
                aten.full.default, (shape, 0), {"dtype": fake.dtype, "device": fake.device}
            )
    with fake.fake_mode:
        zeros.meta["val"] = torch.empty_like(fake)
    return zeros
