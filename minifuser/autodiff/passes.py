"""The two fusions of a training step, and what the first hands to the second.

The forward pass saves the inputs that the backward pass reads, and its statistics: the results of reductions
and scans, or the last values of their size that follow from them. All else is computed again.
"""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

import torch

from minifuser.autodiff.cases import deciding_sizes, flag_of
from minifuser.autodiff.rebuilding import rebuilt, tensor_like
from minifuser.autodiff.reverse import dependents, gradients
from minifuser.errors import InputError
from minifuser.ir import sizes
from minifuser.ir.dtypes import compute_dtype
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.encoding import Graph
from minifuser.ir.fusion import Fusion, assembled
from minifuser.ir.graph import topological
from minifuser.ir.primitives import convert
from minifuser.ir.sizes import Size
from minifuser.ir.value import Value, number
from minifuser.ir.verifier import attribute_sizes

_KEEPING_SIZE = ("elementwise", "convert", "cast", "require", "reshape")
_EXTREMES = ("amax", "amin", "cummax", "cummin")
_COMPARISONS = {name for name, row in ELEMENTWISE.items() if row.rule is Rule.COMPARE}


class Source(NamedTuple):
    """Where an input of the backward pass comes from."""

    kind: str  # the "gradient" of an output, a "saved" tensor, a "number" among the inputs, or a "size"
    position: int  # among the forward pass's outputs, the saved tensors, or for the last two its inputs
    dim: int = 0  # of a size


class BackwardPass(NamedTuple):
    fusion: Fusion
    sources: list[Source]
    targets: list[int]  # for each output, the position of the input that it is the gradient of


def refuse_lost_gradients(fusion: Fusion, wanted: Collection[int]) -> None:
    """A written input carries no gradient. That suits a running statistic, and nothing else."""
    for update in fusion.updates:
        if update.position in wanted:
            raise InputError(
                f"input {update.position} requires grad and is written in place: call under torch.no_grad()"
            )
        paths = dependents([update.value], {fusion.inputs[n] for n in wanted}, lambda x: x.op == "reduce")
        if cause := [n for n in wanted if fusion.inputs[n] in paths]:
            raise InputError(
                f"input {update.position} is written in place from input {cause[0]}, which requires grad, "
                "and would not carry that gradient: return the value, or call under torch.no_grad()"
            )


class Training:
    """For a fusion with no `random`, and the positions of the inputs whose gradients are `wanted`."""

    def __init__(self, fusion: Fusion, wanted: Sequence[int]) -> None:
        refuse_lost_gradients(fusion, wanted)
        self._inputs, self._wanted = fusion.inputs, {fusion.inputs[n]: n for n in wanted}
        returned = [output.value for output in fusion.outputs]
        values = topological(returned)
        statistics = _worth_saving(self._planned(returned), _statistics(values, _sought_extremes(values)))
        # A second derivative reaches the saved values too, and may read further inputs.
        read = set(topological(self._planned(returned + statistics), set(statistics).__contains__))
        written = {fusion.inputs[update.position] for update in fusion.updates}
        old_values = [x for x in fusion.inputs if x in read and x in written]
        self._results = returned + statistics + old_values
        added = [convert(x, compute_dtype(x.dtype)) for x in statistics] + old_values

        # The forward pass returns the fusion's outputs, and then those that are saved.
        self.forward = fusion.snapshot()
        for value in added:
            self.forward.addOutput(value)
        self.returned = len(returned)
        self.saved_inputs = [
            n for n, x in enumerate(fusion.inputs) if x.op == "input" and x in read and x not in written
        ]
        paths = dependents(self._results, self._wanted)
        self.has_gradient = [value in paths for value in self._results]
        self.deciding_sizes = deciding_sizes(paths)

    def _planned(self, results: Sequence[Value]) -> list[Value]:
        seeds = [(x, tensor_like(x, x.dtype)) for x in results]
        return list(gradients(seeds, self._wanted, None).values())

    def backward(
        self, present: Sequence[bool], ones: Container[Size], dim_orders: Mapping[int, tuple[int, ...] | None]
    ) -> BackwardPass:
        """`present` says which outputs of `forward` have a gradient, and `ones` are those of `deciding_sizes`
        that are 1. `dim_orders` has the layout for the gradient of each wanted input."""
        sources: dict[Value, Source] = {}
        seeds = []
        for position, (value, output) in enumerate(zip(self._results, self.forward.outputs, strict=True)):
            if present[position] and self.has_gradient[position]:
                seeds.append((value, tensor_like(value, output.value.dtype)))
                sources[seeds[-1][1]] = Source("gradient", position)
        found = gradients(seeds, self._wanted, ones)
        loaded = {}
        for place, position in enumerate(self.saved_inputs):
            sources[self._inputs[position]] = Source("saved", place)
        for place, position in enumerate(range(self.returned, len(self._results)), len(self.saved_inputs)):
            value, dtype = self._results[position], self.forward.outputs[position].value.dtype
            given = value if value.op == "input" else tensor_like(value, dtype)
            sources[given], loaded[value] = Source("saved", place), convert(given, value.dtype)
        results = rebuilt([convert(gradient, x.dtype) for x, gradient in found.items()], loaded)
        sources = self._completed(sources, topological(results))
        targets = [self._wanted[x] for x in found]
        outputs = [(value, dim_orders[target]) for value, target in zip(results, targets, strict=True)]
        return BackwardPass(assembled(Graph(list(sources), outputs, [])), list(sources.values()), targets)

    def _completed(self, tensors: Mapping[Value, Source], values: Sequence[Value]) -> dict[Value, Source]:
        """The gradients, which also tell the device, the saved `tensors` that `values` need, and numbers."""
        used, symbols = set(values), set[sizes.Symbol]()
        for value in values:
            symbols.update(*map(sizes.symbols, attribute_sizes(value)))
        found = {
            x: source
            for x, source in tensors.items()
            if x in used or source.kind == "gradient" or any(sizes.symbols(n) & symbols for n in x.shape)
        }
        for position, x in enumerate(self._inputs):
            if x.op == "scalar" and (x in used or sizes.symbols(x.attrs["size"]) & symbols):
                found[x] = Source("number", position)
            for dim, size in enumerate(() if x in found else x.shape):
                if sizes.symbols(size) & symbols:
                    found[number("scalar", torch.int64, fusion=None, size=size)] = Source(
                        "size", position, dim
                    )
        return found


def _is_total(value: Value) -> bool:
    return value.op in ("reduce", "scan") or bool(value.attrs.get("accumulate"))


def _sought_extremes(values: Sequence[Value]) -> set[Value]:
    """Those that a formula compares with elements, as in `x == amax(x)`. They are not saved: a tracer may
    compute `x` again with other roundings, and then no element would match."""
    statistics = _statistics(values)
    comparisons = [x for x in values if x.label in _COMPARISONS and x not in statistics]
    compared = topological(comparisons, _is_total)
    return {x for x in compared if x.label in _EXTREMES and x.dtype.is_floating_point}


def _statistics(values: Sequence[Value], left_out: Container[Value] = frozenset()) -> set[Value]:
    """Those of reductions and scans, and what follows from one of them and from single numbers."""
    origins: dict[Value, tuple[Size, ...]] = {}  # each with the sizes other than 1 of its reduction
    for value in values:
        own = tuple(size for size in value.shape if size != 1)
        if (_is_total(value) and value not in left_out) or (
            value.op in _KEEPING_SIZE
            and any(x in origins for x in value.operands)
            and all(origins.get(x) == own or not x.ndim for x in value.operands)
        ):
            origins[value] = own
    return set(origins)


def _follows(statistic: Value) -> bool:
    """From its operands. Not where a size picks one of two, or the forward pass would compute both."""
    is_choice = flag_of(statistic) is not None and all(x.ndim for x in statistic.operands[1:])
    return statistic.op in _KEEPING_SIZE and not is_choice


def _worth_saving(results: Sequence[Value], statistics: set[Value]) -> list[Value]:
    """The statistics that `results` read. Where several follow from one total, that takes their place."""
    read = statistics.intersection(topological(results, statistics.__contains__))
    in_order = [value for value in topological(results) if value in statistics]
    totals: dict[Value, frozenset[Value]] = {}
    for value in in_order:
        inherited = (totals[x] for x in value.operands if x in statistics)
        totals[value] = frozenset().union(*inherited) if _follows(value) else frozenset([value])
    shared = Counter(totals[value] for value in _independent(in_order, read))
    return _independent(in_order, read.union(*(x for x, users in shared.items() if users > len(x))))


def _independent(statistics: Sequence[Value], wanted: Container[Value]) -> list[Value]:
    """Those that are `wanted`, but for those that follow from the others."""
    unknown: set[Value] = set()
    found = []
    for value in statistics:
        if not _follows(value) or not unknown.isdisjoint(value.operands):
            if value in wanted:
                found.append(value)
            else:
                unknown.add(value)
    return found
