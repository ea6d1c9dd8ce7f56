"""The passes under `Options.batch_invariant`. They leave out all that would order a row's sums by the size of
the whole tensor, or by an address."""

from collections.abc import Callable, Container, Iterable, Mapping

from minifuser.ir import sizes
from minifuser.ir.graph import Node, topological
from minifuser.lowering import lower as lowering
from minifuser.lowering.arrange import Arrangement, measure_accesses, merge_axes, order_axes
from minifuser.lowering.body import Body
from minifuser.lowering.ends import PADDED_VECTOR, pad_end
from minifuser.lowering.limits import row_limit
from minifuser.lowering.refusal import Refusal
from minifuser.lowering.verifier import verify_body
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.heuristics.fixed_order import LANE_ELEMENTS, VECTOR, pick_in_fixed_order
from minifuser.scheduler.heuristics.sizing import MEDIUM_BLOCK
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.scattered_outputs import scatter_outputs
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.facts import Facts
from minifuser.specialize.signature import Buffer

REGROUPINGS = (scatter_outputs,)
WIDE_ROW = MEDIUM_BLOCK * LANE_ELEMENTS


def lower(graph: ConcreteGraph, targets: Mapping[Node, Buffer], sources: Mapping[Node, Buffer]) -> Body:
    """A sum over the first dim, which is taken for the batch, may still ride along: it belongs to no row."""
    body = lowering.lower(graph, targets, sources)
    if body.folded or body.groups or (body.trailing and not _may_trail(body, graph.facts, targets, sources)):
        raise Refusal("in this kernel, the order of its sums would depend on the batch")
    if _is_wide_and_odd(body, graph.facts) and not all(map(body.per_row, body.stores)):
        raise Refusal("its stores would move an element at a time, since no address may shift its vectors")
    return body


def _may_trail(body: Body, facts: Facts, targets: Iterable[Node], sources: Container[Node]) -> bool:
    """Whether all the sums that keep the first dim run along the columns."""
    runs = set()
    for node in topological(targets, sources.__contains__):
        if node.op == "reduce" and node not in sources and 0 not in (dims := node.attrs["dims"]):
            shape = node.operands[0].shape
            runs.add((sizes.product(shape[dim] for dim in dims), sizes.product(shape[max(dims) + 1 :])))
    width = body.extents[-1]
    return [length for length, _ in runs] in ([], [width]) and not facts.less(WIDE_ROW, width)


def _is_wide_and_odd(body: Body, facts: Facts) -> bool:
    if not body.totals or body.scans or len(body.columns) > 1 or any(x.combiner.indexed for x in body.totals):
        return False
    width = body.extents[-1]
    return not row_limit(body) and facts.less(WIDE_ROW, width) and not facts.divides(VECTOR, width)


def arrange(body: Body, facts: Facts) -> Arrangement | None:
    """None for pointwise work, which has no order."""
    if not body.having("reduce", "scan"):
        return None
    is_padded = _is_wide_and_odd(body, facts)
    body = merge_axes(body, facts)
    body = body.with_axes((), order_axes(body, facts).rows, body.columns)
    body = pad_end(body, facts) if is_padded else body
    verify_body(body)
    return measure_accesses(body, facts, PADDED_VECTOR if is_padded else VECTOR)


def has_order(problem: Problem) -> bool:
    traits = problem.traits
    return bool(traits.exchanges or traits.scan_bytes) and not traits.ragged_row_vector


def pick(
    usual: Callable[[Problem, DeviceModel], Schedule], problem: Problem, device: DeviceModel
) -> Schedule:
    return (pick_in_fixed_order if has_order(problem) else usual)(problem, device)
