"""The reverse pass over a graph. Gradients are held in fp32 or fp64, whatever their values' dtypes."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from minifuser.autodiff import cancellations, moves
from minifuser.autodiff.cases import flag_of, number_of
from minifuser.autodiff.derivatives import NoDerivative
from minifuser.autodiff.rules import REVERSE_RULES
from minifuser.ir.dtypes import compute_dtype
from minifuser.ir.graph import topological
from minifuser.ir.primitives import convert, expand
from minifuser.ir.sizes import Size
from minifuser.ir.value import Value
from minifuser.ops.adjoints import BACKWARD_OPS, Adjoint, adjoint_of
from minifuser.ops.creation import full
from minifuser.ops.reductions import count
from minifuser.ops.twins import has_twin

# A value that gets a share of a node's gradient, and the function from that gradient to the share.
_Edge: TypeAlias = tuple[Value, Callable[[Value], Value | None]]


def _carriers(value: Value) -> Iterator[tuple[int, Value]]:
    """The operands that a gradient can reach, with their positions."""
    if adjoint := adjoint_of(value):
        yield 2, adjoint.source
    elif value.dtype.is_floating_point:
        for position, operand in enumerate(value.operands):
            if operand.dtype.is_floating_point and (position == 2 or not has_twin(value)):
                yield position, operand


def dependents(
    results: Sequence[Value], sources: Collection[Value], stops: Callable[[Value], bool] = lambda _: False
) -> dict[Value, list[Value]]:
    """The values on the paths of gradients from `results` to `sources`, operands first, each with its
    operands on those paths. No path passes a value that `stops`."""
    found: dict[Value, list[Value]] = {}
    for value in topological(results):
        operands = [operand for _, operand in _carriers(value) if operand in found]
        if value in sources or (operands and not stops(value)):
            found[value] = operands
    reached = set(results)
    for value in reversed(found):
        reached.update(found[value] if value in reached else ())
    return {value: operands for value, operands in found.items() if value in reached}


def gradients(
    seeds: Sequence[tuple[Value, Value]], sources: Collection[Value], ones: Container[Size] | None
) -> dict[Value, Value]:
    """The gradient of each source that a result depends on. `seeds` pairs results with their gradients.
    Without a call's `ones`, the graph only shows all that some call might read."""
    paths = dependents([result for result, _ in seeds], sources)
    idle = cancellations.idle_shifts(paths, {result for result, _ in seeds})
    totals: dict[Value, Value] = {}

    def add(value: Value, share: Value | None) -> None:
        if share is not None:
            share = convert(share, compute_dtype(value.dtype))
            totals[value] = totals[value] + share if value in totals else share

    for result, gradient in seeds:
        add(result, gradient)
    for value in reversed(paths):
        if value in totals and value not in idle:
            for target, share_of in _edges(value, paths, ones):
                try:
                    add(target, share_of(totals[value]))
                except NoDerivative:
                    if ones is not None:
                        raise
    return {x: totals[x] if x in totals else full(x.shape, 0, x.dtype) for x in sources if x in paths}


def _edges(value: Value, paths: Mapping[Value, object], ones: Container[Size] | None) -> list[_Edge]:
    if (deviations := cancellations.deviations(value)) is not None and deviations.operands[0] in paths:
        return [(deviations.operands[0], partial(_through_squares, value, deviations))]
    if adjoint := adjoint_of(value):
        return [(adjoint.source, partial(_through_adjoint, value, adjoint))]
    if value.op == "gather" and _repeats_rows(value):
        return [(value.operands[0].operands[0], lambda g: moves.scattered_to_source(g, value))]
    unused = None if ones is None or (flag := flag_of(value)) is None else 2 if flag in ones else 1
    return [
        (operand, partial(_share, value, position, ones or ()))
        for position, operand in _carriers(value)
        if operand in paths and position != unused
    ]


def _share(value: Value, position: int, ones: Container[Size], g: Value) -> Value | None:
    share = g if has_twin(value) else REVERSE_RULES[value.op](g, value, position)
    if share is None or value.op not in ("elementwise", "expand"):
        return share
    return moves.summed_to(share, value.operands[position].shape, value.shape, ones)


def _through_squares(total: Value, deviations: Value, g: Value) -> Value:
    slope = g * 2 if total.label == "sum" else g * 2 / count(deviations, total.attrs["dims"])
    return convert(deviations, g.dtype) * slope


def _through_adjoint(result: Value, adjoint: Adjoint, g: Value) -> Value:
    row, *numbers = map(number_of, adjoint.numbers)
    backward = dict[object, Callable[..., Value]](enumerate(BACKWARD_OPS.values()))[row]
    return backward(expand(g, result.shape), adjoint.source.shape, *numbers)


def _repeats_rows(gather: Value) -> bool:
    """Whether it reads an expanded tensor, whose other sizes are sure to stay as they are."""
    spread = gather.operands[0]
    if spread.op != "expand":
        return False
    source = (1,) * (spread.ndim - spread.operands[0].ndim) + spread.operands[0].shape
    dims = enumerate(zip(source, spread.shape, strict=True))
    return all(old == new or (old == 1 and dim != gather.attrs["dim"]) for dim, (old, new) in dims)
