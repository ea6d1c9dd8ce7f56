"""`map_logits` under Dynamo, which traces the function on one piece as a graph of its own, whose inputs are
all that it closes over. When AOTAutograd reaches that graph, the loop's op takes its place.

Only Dynamo imports this module, since `allow_in_graph` would import Dynamo.
"""

import hashlib
import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_map

from minifuser.errors import InputError
from minifuser.ir.dtypes import compute_dtype
from minifuser.nn.chunked.autograd import apply
from minifuser.nn.chunked.function import TokenFunction, autocast_dtype
from minifuser.nn.chunked.loop import (
    INPUT,
    PER_TOKEN,
    SHARED,
    Loop,
    argument_spans,
    count_piece_tokens,
    whole_arguments,
)
from minifuser.nn.chunked.operators import FUNCTIONS
from minifuser.nn.eligibility import can_fuse
from minifuser.tracing.jit import jit

_KEY = "minifuser_traced"
_ARITHMETIC = {getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "neg")}
_counter = itertools.count()


def trace_and_apply(
    call: Callable[..., Any],
    tensors: Sequence[Tensor],
    roles: str,
    chunk_size: int | None,
    summed: bool,
    untraced: Callable[[], Any],
) -> Any:
    def on_one_piece(is_traced: bool = True) -> Any:
        if not is_traced:
            return untraced()
        results = call(*_first_piece(tensors, roles, chunk_size, summed))
        return tree_map(lambda y: _for_all_tokens(y, tensors[0], summed), results)

    return dynamo_bypassing_wrapper(_as_loop, on_one_piece)


# These two mark where the function's own nodes begin and end, and show Dynamo the shapes. They see no data.
def _first_piece(tensors: Sequence[Tensor], roles: str, chunk_size: int | None, summed: bool) -> list[Tensor]:
    tokens = count_piece_tokens(tensors, roles, chunk_size)
    pairs = zip(tensors, roles, strict=True)
    return whole_arguments(
        [x.narrow_copy(0, 0, tokens) if role in (INPUT, PER_TOKEN) else x for x, role in pairs], roles
    )


def _for_all_tokens(y: Tensor, first: Tensor, summed: bool) -> Tensor:
    if summed:
        return y.sum(dtype=compute_dtype(y.dtype))
    return (
        y.sum(0, dtype=y.dtype)
        .expand(first.shape[0], *y.shape[1:])
        .clone(memory_format=torch.contiguous_format)
    )


torch.compiler.allow_in_graph([_first_piece, _for_all_tokens])


def _as_loop(module: Any) -> Callable[..., Any]:
    if not isinstance(module, GraphModule):  # Dynamo could not trace the function, and has ended its graph
        return partial(module, is_traced=False)
    start = next(node for node in module.graph.nodes if node.target is _first_piece)
    if _KEY not in start.meta:
        start.meta[_KEY] = _Traced(module, start)
    traced: _Traced = start.meta[_KEY]

    def call(*inputs: Any) -> tuple[Tensor, ...]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        tensors, roles, chunk_size, summed = torch.fx.map_arg(start.args, values.__getitem__)
        piece, autocast = count_piece_tokens(tensors, roles, chunk_size), autocast_dtype(tensors[0].device)
        function = _TracedFunction(traced, piece, *[inputs[position] for position in traced.numbers])
        loop = Loop(function, roles + SHARED * len(traced.tensors), chunk_size, autocast)
        return tuple(apply(loop, [*tensors, *[inputs[position] for position in traced.tensors]], summed))

    return call


class _Traced:
    """The nodes between the marks. They take the function's arguments, and then the `tensors` and `numbers`
    that it closes over, which are positions among the inputs of Dynamo's graph."""

    def __init__(self, whole: GraphModule, start: Node) -> None:
        roles: Any = start.args[1]
        ends: Any = whole.graph.output_node().args[0]
        inputs = whole.graph.find_nodes(op="placeholder")
        marks = {start, *start.users, *ends}
        own = [x for x in whole.graph.nodes if x not in marks and x.op not in ("placeholder", "output")]
        results = [end.args[0] for end in ends]
        read = {*results, *(operand for node in own for operand in node.all_input_nodes)}
        self.tensors = [n for n, x in enumerate(inputs) if x in read and isinstance(_example(x), Tensor)]
        self.numbers = [n for n, x in enumerate(inputs) if x in read and n not in self.tensors]
        self.is_per_token = [roles[span.start] != SHARED for span in argument_spans(roles)]
        self.results = [(_example(y).shape[1:], _example(y).dtype) for y in results]

        graph = Graph()
        arguments = [graph.placeholder(f"argument{n}") for n in range(len(self.is_per_token))]
        copies = {item: arguments[cast(int, item.args[1])] for item in start.users}
        copies |= {inputs[n]: graph.placeholder(f"free{n}") for n in (*self.tensors, *self.numbers)}
        piece = _example(start)[0].shape[0]
        floats = {x for x in own if x.target == "item" and _can_stay_a_tensor(x)}
        for node in own:
            if _is_same_size(
                node.meta.get("example_value"), piece
            ):  # torch 2.11 cannot trace its formula again
                copies[node] = graph.call_method("size", (arguments[0], 0))
            elif node in floats:
                copies[node] = copies[cast(Node, node.args[0])]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        graph.output([copies[y] for y in results])
        self.plain = GraphModule(whole, graph).forward
        reads_values = any(x.meta.get("unbacked_bindings") or x.target == "item" for x in set(own) - floats)
        self.fused = self.plain if reads_values else jit(self.plain, options={"cuda_graphs": False})
        self.is_checked = False

        # Compilers keep graphs on disk, so the name of another function must differ in any process.
        digest = hashlib.sha256(whole.print_readable(print_output=False).encode()).hexdigest()
        self.name = f"traced_{next(_counter)}_{digest[:16]}"
        FUNCTIONS[self.name] = partial(_TracedFunction, self)

    def __deepcopy__(self, memo: object) -> "_Traced":
        return self


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _is_same_size(a: Any, b: Any) -> bool:
    return isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and a.node.expr == b.node.expr


def _can_stay_a_tensor(number: Node) -> bool:
    """Dynamo passes a float that varies as a 0-d tensor, and reads it. `jit` takes only the tensor."""

    def is_alike(user: Node) -> bool:
        if isinstance(_example(user), torch.SymFloat):
            return _can_stay_a_tensor(user)
        return any(
            isinstance(x, Tensor) and x.ndim > 0 and x.is_floating_point()
            for x in map(_example, user.all_input_nodes)
        )

    sources = [x for x in map(_example, number.all_input_nodes) if isinstance(x, Tensor)]
    is_float = all(x.dtype == torch.float64 and not x.ndim and not x.requires_grad for x in sources)
    return is_float and all(user.target in _ARITHMETIC and is_alike(user) for user in number.users)


class _TracedFunction(TokenFunction):
    def __init__(self, traced: _Traced, piece: int, *numbers: Any) -> None:
        super().__init__(self._call)
        self._traced, self.name, self.numbers = traced, traced.name, [piece, *numbers]

    def describe(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[tuple[Sequence[Any], Any]]:
        return [*self._traced.results]

    def _call(self, *arguments: Tensor) -> Any:
        """The graph may hold the size of a whole piece, so a shorter one repeats its last token."""
        traced, (piece, *numbers) = self._traced, self.numbers
        per_token, first = [*traced.is_per_token, *[False] * len(traced.tensors)], arguments[0]
        if (tokens := first.shape[0]) < piece:
            pairs = zip(arguments, per_token, strict=True)
            arguments = tuple(_lengthened(x, piece) if is_cut else x for x, is_cut in pairs)
        run = traced.fused if can_fuse(first, None, None) else traced.plain
        state = None if traced.is_checked else _random_state(first.device)
        results = run(*arguments, *numbers)
        if state is not None and not torch.equal(state, _random_state(first.device)):
            raise InputError("map_logits: the function draws random numbers; pass them in as an argument")
        traced.is_checked = True
        return [y[:tokens] for y in results] if tokens < piece else results


def _lengthened(x: Tensor, tokens: int) -> Tensor:
    return torch.cat([x, x[-1:].detach().expand(tokens - x.shape[0], *x.shape[1:])])


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
