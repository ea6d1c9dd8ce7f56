"""A group of concrete nodes to one `Body`, or to the reason why it has none."""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from minifuser.ir import dtypes, sizes
from minifuser.ir.combiners import COMBINERS, REDUCTIONS, SCANS
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.graph import Node, topological
from minifuser.ir.primitives import with_size
from minifuser.ir.sizes import Size
from minifuser.ir.table import Table
from minifuser.lowering import indexing
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.bundles import nest_totals
from minifuser.lowering.indexing import Axis, Index, Mask, Variable
from minifuser.lowering.paths import count_paths
from minifuser.lowering.placement import Placement
from minifuser.lowering.places import place_along
from minifuser.lowering.refusal import Refusal
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.facts import Facts
from minifuser.specialize.signature import Buffer

# Past these a kernel runs out of registers, or compiles for longer than a second launch would ever cost.
MAX_VALUES = 600
MAX_BUFFERS = 48
MAX_REDUCTIONS = 16
MAX_PATHS = 4096

_TOO_MANY_INDICES = "the kernel would compute the same tensors at too many indices"

# How many equal values of a type float32 can add with no rounding: it has that many bits to spare.
EXACT_SUM_TERMS = {torch.bfloat16: 1 << 16, torch.float16: 1 << 13}

Request: TypeAlias = tuple[Node, Index, Mask]
Steps: TypeAlias = Generator[Request, Scalar, Scalar]


def lower(graph: ConcreteGraph, targets: Mapping[Node, Buffer], sources: Mapping[Node, Buffer]) -> Body:
    """A body that stores `targets`, and loads `sources` and the inputs. Its axes are not yet in order."""

    def is_leaf(node: Node) -> bool:
        return node in sources

    nodes = topological(targets, is_leaf)
    reductions = [node for node in nodes if node.op in ("reduce", "scan") and not is_leaf(node)]
    buffers = len(targets) + sum(is_leaf(node) or node.op == "input" for node in nodes)
    if len(nodes) > MAX_VALUES or buffers > MAX_BUFFERS or len(reductions) > MAX_REDUCTIONS:
        raise Refusal("the kernel would be too large")

    if any(
        x.op == "argsort" and not is_leaf(x) for node in nodes if not is_leaf(node) for x in node.operands
    ):
        raise Refusal("it needs indices that PyTorch sorts between kernels")

    paths: dict[Node, int] = {}
    for node in nodes:
        paths[node] = 1 if is_leaf(node) else count_paths(node, paths)
    if max(paths.values()) > MAX_PATHS:  # spares a walk that would only find the same
        raise Refusal(_TOO_MANY_INDICES)

    # Whatever can serve as the anchor is the largest tensor for all sizes, so this needs no guard.
    candidates = [node.operands[0] for node in reductions] or list(targets)
    anchor = max(candidates, key=lambda node: graph.facts.example(sizes.product(node.shape)))
    placement = Placement(nodes, is_leaf, anchor)
    for node in (*(node.operands[0] for node in reductions), *reductions, *targets):
        if not placement.complete(node):
            raise Refusal("its elements do not line up with those that the kernel loops over")

    walk = _Walk(graph.facts, placement, sources)
    stores = tuple(walk.store(node, buffer) for node, buffer in targets.items())
    memory_order = graph.layouts.dim_order(anchor.operands[0] if anchor.op == "output" else anchor)
    return _choose_rows([axis for dim in memory_order for axis in placement.digits(anchor, dim)], stores)


def _choose_rows(axes: Sequence[Axis], stores: tuple[Scalar, ...]) -> Body:
    """Decides which reductions are the totals. Where there is a choice, the contiguous ones."""
    reductions = [scalar for scalar in topological(stores) if scalar.op == "reduce"]
    if scans := [scalar for scalar in topological(stores) if scalar.op == "scan"]:
        return _along_scans(axes, stores, scans, reductions)
    choices = sorted(
        dict.fromkeys(scalar.over for scalar in reductions), key=lambda over: axes[-1] not in over
    )
    reason = "it reduces other axes than the kernel does"
    if any(len(scalar.axes | scalar.over) < len(axes) for scalar in reductions):
        choices, reason = [], "a reduction over a smaller tensor would be repeated"
    for reduced in choices:
        preserved = {scalar.axes - reduced for scalar in reductions if scalar.over != reduced} - {frozenset()}
        if len(preserved) > 1 or any(other != reduced and other & reduced for other in choices):
            continue
        grouped = next(iter(preserved), frozenset())
        if axes[-1] in grouped:
            continue
        levels = grouped, set(axes) - grouped - reduced, reduced
        body = Body.over(*([axis for axis in axes if axis in level] for level in levels), stores=stores)
        late = [scalar for scalar in body.deferred if not body.deferred.isdisjoint(scalar.operands)]
        if all(
            scalar.op != "reduce"
            and not (scalar.op == "store" and scalar.operands[1:])
            and all(scalar.axes <= x.axes for x in scalar.operands if x in body.deferred)
            for scalar in late
        ):
            return body
        reason = "it needs a sum over rows, which is complete only when the kernel ends"
    if not reductions:
        return Body.over((), axes, stores=stores)
    if (nested := nest_totals(axes, stores)) is None:
        raise Refusal(reason)
    return nested


def _along_scans(
    axes: Sequence[Axis], stores: tuple[Scalar, ...], scans: list[Scalar], reductions: list[Scalar]
) -> Body:
    columns = scans[0].over
    if len(columns) > 1 or any(
        x.over != columns or len(x.axes | x.over) < len(axes) for x in scans + reductions
    ):
        raise Refusal("it runs along other axes than the kernel's scan")
    if len({scan.reverse for scan in scans}) > 1:
        raise Refusal("it scans the other way")
    return Body.over((axis for axis in axes if axis not in columns), columns, stores=stores)


class _Walk:
    """Takes (tensor, index, mask) to a scalar. Views only rewrite the index.

    A rule that needs operands is a generator that yields its requests, so long chains use no stack.
    """

    def __init__(self, facts: Facts, placement: Placement, sources: Mapping[Node, Buffer]) -> None:
        self.facts = facts
        self.placement = placement
        self.sources = sources
        self.results: dict[Request, Scalar] = {}
        self.interned: dict[Hashable, Scalar] = {}
        self.gathered: dict[Variable, Scalar] = {}

    def store(self, node: Node, buffer: Buffer) -> Scalar:
        index = self._placed_index(node)
        value = self._resolve((node, index, ()))
        if value.op == "narrow" and value.detail == buffer.dtype:
            value = value.operands[0]
        place = place_along(node.attrs.get("path", ()), index, self.facts)
        operands = [value]
        if node.op == "output" and "dim" in node.attrs:
            places, dim = node.operands[1], node.attrs["dim"]
            position = self._resolve((places, _broadcast_index(index, places), ()))
            variable, checked = self._checked(position, buffer.shape[dim], ())
            place, operands = with_size(place, dim, variable.expr), [value, checked]
        return Scalar("store", value.dtype, tuple(operands), buffer, indexing.dot(place, buffer.strides))

    def _placed_index(self, node: Node) -> Index:
        return tuple(indexing.flatten_axes(self.placement.digits(node, dim)) for dim in range(node.ndim))

    def _resolve(self, request: Request) -> Scalar:
        stack: list[tuple[Request, Steps]] = []
        answer: Any = self._begin(request, stack)
        while stack:
            request, steps = stack[-1]
            try:
                needed = steps.send(answer)
            except StopIteration as finished:
                answer = self.results[request] = finished.value
                stack.pop()
                continue
            answer = self.results.get(needed)
            if answer is None:
                if len(self.results) > 2 * MAX_VALUES:
                    raise Refusal(_TOO_MANY_INDICES)
                answer = self._begin(needed, stack)
        assert isinstance(answer, Scalar)
        return answer

    def _begin(self, request: Request, stack: list[tuple[Request, Steps]]) -> Scalar | None:
        node = request[0]
        outcome = LOWERINGS["input" if node in self.sources else node.op](self, *request)
        if isinstance(outcome, Scalar):
            return self.results.setdefault(request, outcome)
        stack.append((request, outcome))
        return None

    def _scalar(
        self,
        op: str,
        dtype: torch.dtype,
        operands: Sequence[Scalar] = (),
        detail: Hashable = None,
        index: Size = 0,
        mask: Mask = (),
        over: frozenset[Axis] = frozenset(),
    ) -> Scalar:
        if index != 0 or mask:
            used = sorted(self.gathered.keys() & indexing.variables(index, *mask), key=lambda v: v.serial)
            operands = [*operands, *(self.gathered[variable] for variable in used)]
        fields = (op, dtypes.compute_dtype(dtype), tuple(operands), detail, index, mask, over)
        key = (fields, repr(detail) if op == "constant" else None)
        if key not in self.interned:
            self.interned[key] = Scalar(*fields)
        return self.interned[key]

    def _load(self, node: Node, index: Index, mask: Mask) -> Scalar:
        buffer = self.sources.get(node) or node.attrs["buffer"]
        offset = indexing.dot(index, buffer.strides)
        return self._scalar("load", node.dtype, (), buffer, offset, indexing.bearing_on(offset, mask))

    def _random(self, node: Node, index: Index, _: Mask) -> Steps:
        seed = yield node.operands[0], (), ()
        return self._scalar("random", node.dtype, [seed], index=indexing.flatten(index, node.shape))

    def _elementwise(self, node: Node, index: Index, mask: Mask) -> Steps:
        operands = []
        for operand in node.operands:
            operands.append((yield operand, _broadcast_index(index, operand), mask))
        return self._scalar(node.label, node.dtype, operands, _form(node))

    def _change_dtype(self, node: Node, index: Index, mask: Mask) -> Steps:
        value = yield node.operands[0], index, mask
        if value.dtype != dtypes.compute_dtype(node.dtype):
            value = self._scalar("convert", node.dtype, [value])
        return self._scalar("narrow", node.dtype, [value], node.dtype) if node.op == "cast" else value

    def _expand(self, node: Node, index: Index, mask: Mask) -> Steps:
        return (yield node.operands[0], _broadcast_index(index, node.operands[0]), mask)

    def _permute(self, node: Node, index: Index, mask: Mask) -> Steps:
        dims = node.attrs["dims"]
        return (yield node.operands[0], tuple(index[dims.index(dim)] for dim in range(node.ndim)), mask)

    def _take_slice(self, node: Node, index: Index, mask: Mask) -> Steps:
        dim, start, step = node.attrs["dim"], node.attrs["start"], node.attrs["step"]
        position = start + index[dim] * step
        if "wraps" in node.attrs:
            position = indexing.modulo(position, node.shape[dim], self.facts)
        return (yield node.operands[0], with_size(index, dim, position), mask)

    def _reshape(self, node: Node, index: Index, mask: Mask) -> Steps:
        source = node.operands[0]
        return (
            yield (
                source,
                indexing.regroup(index, node.shape, source.shape, node.attrs["groups"], self.facts),
                mask,
            )
        )

    def _reduce(self, node: Node, index: Index, _: Mask) -> Steps:
        source, dims, combiner = node.operands[0], node.attrs["dims"], REDUCTIONS[node.label].combiner
        inner = self._placed_index(source)
        if index != tuple(0 if dim in dims else position for dim, position in enumerate(inner)):
            raise Refusal("it needs the result of a reduction from another row")
        terms = [(yield source, inner, ())]
        if COMBINERS[combiner].indexed:
            position = indexing.flatten([inner[dim] for dim in dims], [source.shape[dim] for dim in dims])
            terms.append(self._scalar("index", torch.int64, index=position))
        over = frozenset(axis for dim in dims for axis in self.placement.digits(source, dim))
        kept = indexing.variables(*inner) - over
        row = indexing.flatten_axes([axis for axis in self.placement.axes if axis in kept])
        if node.label == "mean":
            return self._mean(source, sizes.product(source.shape[dim] for dim in dims), terms, row, over)
        reduction = self._scalar("reduce", source.dtype, terms, combiner, row, over=over)
        return self._scalar("field", node.dtype, [reduction], COMBINERS[combiner].fields[0])

    def _scan(self, node: Node, index: Index, _: Mask) -> Steps:
        source, combiner = node.operands[0], SCANS[node.label]
        if index != self._placed_index(source):
            raise Refusal("it needs the result of a scan from another place")
        term = yield source, index, ()
        over = frozenset(self.placement.digits(source, node.attrs["dim"]))
        place = indexing.flatten(index, source.shape)
        state = Scalar("scan", node.dtype, (term,), combiner, place, over=over, reverse=node.attrs["reverse"])
        return self._scalar("field", node.dtype, [state], COMBINERS[combiner].fields[0])

    def _mean(self, x: Node, count: Size, terms: list[Scalar], row: Size, over: frozenset[Axis]) -> Scalar:
        """Equal terms must give their value. Few enough half values add up exactly; others are compared."""

        def apply(op: str, *operands: Scalar, detail: Hashable = None) -> Scalar:
            return self._scalar(op, x.dtype, operands, detail)

        limit = max((EXACT_SUM_TERMS.get(dtype, 0) for dtype in x.fits), default=0)
        sum_is_exact = limit > 0 and x.dtype == torch.float32 and not self.facts.less(limit, count)
        state = self._scalar(
            "reduce", x.dtype, terms, "ScaledSum" if sum_is_exact else "Mean", row, over=over
        )
        total = apply("field", state, detail="value")
        divisor = apply("convert", self._scalar("index", torch.int64, index=count))
        if sum_is_exact:
            return apply(
                "div", total, apply("mul", divisor, apply("constant", detail=2.0**-16)), detail="count"
            )
        common = apply("field", state, detail="common()")
        terms_differ = self._scalar("ne", torch.bool, [common, common])
        return apply("where", terms_differ, apply("div", total, divisor, detail="count"), common)

    def _cat(self, node: Node, index: Index, mask: Mask) -> Steps:
        dim = node.attrs["dim"]
        result: Scalar | None = None
        position = index[dim]
        for piece in node.operands:
            inside = self._simplify_mask((position, piece.shape[dim] - 1 - position))
            if inside is not None:
                within = with_size(index, dim, 0 if piece.shape[dim] == 1 else position)
                value = yield piece, within, tuple(dict.fromkeys(mask + inside))
                if result is not None:
                    reached = self._scalar("inside", torch.bool, mask=(position,))
                    value = self._scalar("where", node.dtype, [reached, value, result])
                result = value
            position = position - piece.shape[dim]
        # No piece is reached only under an outer mask that never holds.
        return result or self._scalar("constant", node.dtype, detail=0)

    def _simplify_mask(self, mask: Mask) -> Mask | None:
        """`mask` without the entries that always hold; None if one never does."""
        open_entries = []
        for entry in mask:
            limits = indexing.bounds(entry, self.facts)
            if limits is not None and self.facts.less(limits[1], 0):
                return None
            if limits is None or self.facts.less(limits[0], 0):
                open_entries.append(entry)
        return tuple(open_entries)

    def _gather(self, node: Node, index: Index, mask: Mask) -> Steps:
        source, dim = node.operands[0], node.attrs["dim"]
        position = yield node.operands[1], index, mask
        found, checked = self._checked(position, source.shape[dim], mask)
        value = yield source, with_size(index, dim, found.expr), mask
        if found in indexing.variables(value.index):
            return value
        return self._scalar("after", node.dtype, [value, checked])

    def _checked(self, position: Scalar, size: Size, mask: Mask) -> tuple[Variable, Scalar]:
        key = ("gathered", position, size, mask)
        if key not in self.interned:
            variable = Variable(size)
            checked = self._scalar("checked", torch.int64, [position], variable, size, mask)
            self.interned[key] = self.gathered[variable] = checked
        found = self.interned[key].detail
        assert isinstance(found, Variable)
        return found, self.interned[key]


LOWERINGS: Table[Callable[[_Walk, Node, Index, Mask], Scalar | Steps]] = Table(
    "LOWERINGS",
    input=_Walk._load,
    scalar=lambda walk, x, *_: walk._scalar("argument", x.dtype, detail=x.attrs["position"]),
    constant=lambda walk, x, *_: walk._scalar("constant", x.dtype, detail=x.attrs["value"]),
    size_value=lambda walk, x, *_: walk._scalar("index", x.dtype, index=x.attrs["size"]),
    iota=lambda walk, x, index, _: walk._scalar("index", x.dtype, index=index[0]),
    **dict.fromkeys(("cast", "convert"), _Walk._change_dtype),
    **dict.fromkeys(("expand", "output", "argsort"), _Walk._expand),
    random=_Walk._random,
    elementwise=_Walk._elementwise,
    reduce=_Walk._reduce,
    scan=_Walk._scan,
    permute=_Walk._permute,
    reshape=_Walk._reshape,
    take_slice=_Walk._take_slice,
    cat=_Walk._cat,
    gather=_Walk._gather,
)


def _form(node: Node) -> str | None:
    """The node decides how it is computed, and not its kernel, since all readers must get the same bits."""
    if ELEMENTWISE[node.label].coarse and node.dtype in dtypes.NARROW_FLOATS:
        return "coarse"
    last = node.operands[-1]
    is_shared = last.shape != node.shape or last.op == "expand"
    return "shared" if node.label == "div" and node.dtype == torch.float32 and is_shared else None


def _broadcast_index(index: Index, operand: Node) -> Index:
    index = index[len(index) - operand.ndim :]
    if 1 not in operand.shape:
        return index
    return tuple(0 if size == 1 else position for position, size in zip(index, operand.shape, strict=True))
