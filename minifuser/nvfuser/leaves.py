"""Where kernels start from: a definition's inputs, and the results of calls that run outside the kernels.

A definition is one graph of `Value`s. A call's results enter it as inputs do, and know their `Call`. So
an op that goes to torch needs a rule for rank and dtype only, and `cutting` finds the fusions later.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from minifuser.counters import counts
from minifuser.errors import GraphError
from minifuser.ir import sizes
from minifuser.ir.encoding import Graph
from minifuser.ir.fusion import assembled
from minifuser.ir.graph import topological
from minifuser.ir.primitives import as_size
from minifuser.ir.reference import evaluate
from minifuser.ir.sizes import Size, Symbol
from minifuser.ir.value import Value, number
from minifuser.ir.verifier import attribute_sizes


@dataclass(eq=False)
class Call:
    """`function` takes a list with a tensor or a number for each argument, and gives one for each result."""

    function: Callable[[list[Any]], Sequence[Any]]
    arguments: Sequence[Value]
    results: list[Value] = field(default_factory=list)


class Extent(Symbol):
    """A size of a leaf tensor."""

    tensor: Value

    def __init__(self, dim: int) -> None:
        super().__init__(f"size{dim}")
        self.dim = dim

    @cached_property
    def leaf(self) -> Value:
        """The size as a scalar, for a fusion that does not read the tensor."""
        return number("scalar", torch.int64, size=self.expr, extent=self)


class Amount(Symbol):
    """The value of a leaf scalar, as a size."""

    leaf: Value


def tensor_leaf(shape: Sequence[int], dtype: torch.dtype, call: Call | None = None) -> Value:
    """In `shape`, -1 is any size."""
    extents = {dim: Extent(dim) for dim, size in enumerate(shape) if size == -1}
    symbolic = tuple(extents[dim].expr if dim in extents else size for dim, size in enumerate(shape))
    leaf = Value("input", (), symbolic, dtype, {"call": call})
    for extent in extents.values():
        extent.tensor = leaf
    return leaf


def scalar_leaf(dtype: torch.dtype, call: Call | None = None) -> Value:
    amount = Amount("scalar")
    amount.leaf = number("scalar", dtype, size=amount.expr, call=call)
    return amount.leaf


def is_leaf(value: Value) -> bool:
    return value.op in ("input", "scalar")


def symbols_of(values: Iterable[Value]) -> list[Extent | Amount]:
    """Those that the values' primitives take as arguments."""
    used = {x for value in values for size in attribute_sizes(value) for x in sizes.symbols(size)}
    return sorted((x for x in used if isinstance(x, Extent | Amount)), key=lambda symbol: symbol.serial)


def in_torch(
    function: Callable[..., Any], arguments: Sequence[Value | None], *results: tuple[int, torch.dtype]
) -> list[Value]:
    """The results of a torch function, each with the rank and the dtype that are given for it."""
    absent = [position for position, argument in enumerate(arguments) if argument is None]

    def run(given: list[Any]) -> Sequence[Any]:
        for position in absent:
            given.insert(position, None)
        counts.fallbacks += 1
        with torch._C._DisableAutocast():
            found = function(*given)
        return found if isinstance(found, tuple) else (found,)

    call = Call(run, [argument for argument in arguments if argument is not None])
    call.results = [tensor_leaf([-1] * ndim, dtype, call) for ndim, dtype in results]
    return call.results


def on_host(function: Callable[..., int], arguments: Sequence[Value], dtype: torch.dtype) -> Value:
    """The scalar that a Python function of scalars gives."""
    call = Call(lambda given: (function(*given),), arguments)
    call.results = [scalar_leaf(dtype, call)]
    return call.results[0]


def evaluator(scalar: Value) -> tuple[Callable[..., Any], list[Value]]:
    """A function that computes `scalar` on the host, and the leaves whose values it takes."""
    values = topological([scalar])
    leaves = list(dict.fromkeys([*filter(is_leaf, values), *(x.leaf for x in symbols_of(values))]))
    fusion = assembled(Graph(leaves, [(scalar, None)], []))
    return lambda *given: evaluate(fusion, given)[0].item(), leaves


def constant_of(scalar: Value) -> Any:
    """The number, or None if it depends on the inputs."""
    if scalar.op == "constant":
        return scalar.attrs["value"]
    function, leaves = evaluator(scalar)
    return None if leaves else function()


def size_of(scalar: Value) -> Size:
    """Any scalar can be a size. If it is no polynomial of integers, the host computes it, and truncates."""
    try:
        return as_size(scalar)
    except GraphError:
        known = constant_of(scalar)
        return as_size(on_host(int, [scalar], torch.int64)) if known is None else int(known)


def marked(x: Value, **notes: object) -> Value:
    """`x` as a tensor of its own, which is never returned as a view. No fusion sees this node."""
    return Value("mark", (x,), x.shape, x.dtype, notes)


def stored(x: Value) -> Value:
    """`x` as a leaf, so that one fusion writes it and a later one reads it."""
    call = Call(lambda given: given, [marked(x)])
    call.results = [tensor_leaf([size if isinstance(size, int) else -1 for size in x.shape], x.dtype, call)]
    return call.results[0]
