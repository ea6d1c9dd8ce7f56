"""Merges and orders the axes of a body to suit memory, and works out how wide each access can be."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from minifuser.ir import sizes
from minifuser.ir.sizes import Atom, Call, Size
from minifuser.lowering import indexing
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.gathers import gathering_axes
from minifuser.lowering.indexing import Axis, Variable
from minifuser.specialize.facts import Facts
from minifuser.specialize.signature import VECTOR_BYTES

ACCESSES = ("load", "store", "random")
SECTOR_BYTES = 32  # the least that memory moves
SKIPS = range(2, 9)  # the strides at which neighbouring threads still share a sector
MIN_SHIFTED_WIDTH = 32  # in narrower rows, most vectors would hang over an end
MIN_SHARING_COLUMNS = 16  # with fewer, most lanes of a row would idle
MAX_TEAMS, MAX_ROW_VECTOR = 512, 8  # of a block that holds a bundle
INDEX_LIMIT = 2**31 - 2**26  # leaves room for the threads that lie past the end of a row or of the rows


@dataclass(frozen=True, eq=False)
class Access:
    """How many neighbours along the innermost axis of the rows or of the columns one instruction can move: 0
    if the access does not vary along that axis, 1 if they are not contiguous and aligned."""

    itemsize: int
    along_rows: int
    along_columns: int
    in_phase: bool  # aligned wherever `Arrangement.phase` is
    can_realign: bool  # a load of neighbouring columns, whatever their alignment
    skips: bool  # neighbouring columns are a few elements apart
    resamples: bool  # neighbouring rows compute where they read


@dataclass(frozen=True)
class Arrangement:
    body: Body
    accesses: dict[Hashable, Access]  # by `Scalar.place`
    columns_contiguous: bool  # most bytes lie next to their neighbours in the same row
    transposed: bool  # and the others the other way
    column_store_itemsize: int  # of the narrowest large store that is contiguous along the columns, or 0
    row_divisor: int  # a power of two that divides the innermost axis of the rows
    column_divisor: int
    row_alignment: int  # that axis in bytes, as far as it divides a sector; if the rows are contiguous
    # For rows that start at any alignment: the offset of the first row, and the step to the next.
    phase: tuple[Size, Size] | None
    dense: bool  # those rows lie end to end from the first, in one group
    wide_index: bool


def order_axes(body: Body, facts: Facts) -> Body:
    """Within each level, the axis along which most bytes are neighbours comes last."""
    votes = _contiguity_votes(body, facts)
    if not body.having("reduce") and not body.rows:
        body = _split_pointwise(body, votes, facts)
    rows, columns = (tuple(sorted(axes, key=votes.__getitem__)) for axes in (body.rows, body.columns))
    rows = body.rows if body.bundle > 1 else rows  # the rows of a bundle must stay neighbours
    return body.with_axes(body.groups, rows, columns)


def measure_accesses(body: Body, facts: Facts, vector: int = 1) -> Arrangement:
    """A thread may take `vector` columns at a time, even if memory gains nothing by it."""
    votes, rows, columns = _contiguity_votes(body, facts), body.rows, body.columns
    row_votes, column_votes = (votes[axes[-1]] if axes else 0 for axes in (rows, columns))

    widest = VECTOR_BYTES // min(access.itemsize for access in body.having(*ACCESSES))
    if any(_leaves_gaps(x) for x in body.large_accesses if x.op == "store"):
        widest = 1  # neighbouring threads must take neighbouring elements, or each writes a sector of its own
    row_divisor = facts.alignment([rows[-1].extent], widest) if row_votes else 1
    if body.bundle > MAX_TEAMS:  # only vectors of rows get it into one block
        row_divisor = math.gcd(body.bundle, MAX_ROW_VECTOR)
    column_divisor = facts.alignment([columns[-1].extent], widest) if column_votes else 1
    if body.padding:  # a longer vector could have a run that lies wholly outside the tensor
        column_divisor = min(
            VECTOR_BYTES // x.itemsize for x in body.having(*ACCESSES) if columns[-1] in x.axes
        )
    column_divisor = max(column_divisor, facts.alignment([x.extent for x in columns[-1:]] or [1], vector))
    lead = _phase_lead(body, facts) if column_votes >= row_votes else None
    accesses = {
        access.place: Access(
            access.itemsize,
            _run_length(access, rows, row_divisor, facts),
            _run_length(access, columns, column_divisor, facts),
            lead is not None and access.index == lead.index and _is_aligned_and_whole(access, facts),
            access.op == "load" and bool(columns) and _is_unit_stride(access, columns[-1]),
            bool(columns) and indexing.linear_form(access.index).get(columns[-1]) in SKIPS,
            bool(rows) and rows[-1] in gathering_axes(access.operands if access.op == "load" else ()),
        )
        for access in body.having(*ACCESSES)
    }
    form = {} if lead is None else indexing.linear_form(lead.index)
    phase = None if lead is None else (form.get(None, 0), form.get(rows[-1], 0) if rows else 0)
    dense = phase is not None and phase == (0, columns[0].extent) and not body.groups
    stores = [x for x in body.large_accesses if x.op == "store" and columns]
    itemsize = min(x.itemsize for x in body.large_accesses)
    return Arrangement(
        body,
        accesses,
        columns_contiguous=column_votes >= row_votes,
        transposed=bool(row_votes and column_votes),
        column_store_itemsize=min((x.itemsize for x in stores if _is_unit_stride(x, columns[-1])), default=0),
        row_divisor=row_divisor,
        column_divisor=column_divisor,
        row_alignment=facts.alignment([rows[-1].extent * itemsize], SECTOR_BYTES) if row_votes else 0,
        phase=phase if phase and not facts.less(columns[0].extent, MIN_SHIFTED_WIDTH) else None,
        dense=dense,
        wide_index=_needs_wide_index(body, facts),
    )


def merge_axes(body: Body, _facts: Facts) -> Body:
    """Two axes of a level become one if every index steps through them as through one."""
    exprs = {expr for x in body.scalars if not x.over for expr in (x.index, *x.mask) if expr != 0}
    forms = [indexing.linear_form(expr) for expr in exprs]
    pinned = {v for expr in exprs for v in indexing.variables(expr) if indexing.inside_quotient(v, expr)}
    substitutions: dict[Atom, Size] = {}
    levels = []
    innermost = body.rows[-1:] if body.folded else ()  # the rows of a bundle must stay neighbours

    def can_merge(pair: tuple[list[Axis], ...]) -> bool:
        return pair[0][-1] not in innermost and _adjacent(pair[0], pair[1], forms, pinned)

    for axes in (body.groups, body.rows, body.columns):
        runs = [[axis] for axis in axes]
        while pair := next(filter(can_merge, itertools.permutations(runs, 2)), None):
            runs.remove(pair[0])
            pair[1][:0] = pair[0]
        merged = [run[0] if len(run) == 1 else Axis(sizes.product(a.extent for a in run)) for run in runs]
        for run, axis in zip(runs, merged, strict=True):
            substitutions.update({**dict.fromkeys(run, 0), run[-1]: axis.expr})
        levels.append(merged)
    return body.substitute(substitutions).with_axes(*levels)


def _adjacent(
    outer: list[Axis], inner: list[Axis], forms: Sequence[dict[Atom | None, Size]], pinned: set[Variable]
) -> bool:
    a, b = outer[-1], inner[0]
    return pinned.isdisjoint((a, b)) and all(form.get(a, 0) == form.get(b, 0) * b.extent for form in forms)


def _contiguity_votes(body: Body, facts: Facts) -> Counter[Axis]:
    """For each axis, the bytes a point of the domain moves through accesses that are densest along it."""
    votes: Counter[Axis] = Counter()
    for access in body.large_accesses:
        form = indexing.linear_form(access.index)
        if any(type(atom) is Variable and stride == 1 for atom, stride in form.items()):
            continue  # it is densest along a gathered index
        best: tuple[Axis, Size] | None = None
        for axis in reversed([axis for axis in body.axes if axis in form]):
            stride = -form[axis] if facts.less(form[axis], 0) else form[axis]
            if best is None or (best[1] != 1 and facts.less(stride, best[1])):
                best = axis, stride
        if best is not None:
            votes[best[0]] += access.itemsize
    return votes


def _split_pointwise(body: Body, votes: Counter[Axis], facts: Facts) -> Body:
    """Pointwise work is one long row, unless it is a transpose or its real rows are of odd width, or its
    columns can share the indices that each row computes."""
    if len(body.axes) < 2 or not votes:
        return body
    ((inner, _),) = votes.most_common(1)
    widest = VECTOR_BYTES // min(access.itemsize for access in body.large_accesses)
    odd = not facts.divides(widest, inner.extent) and not facts.less(inner.extent, MIN_SHIFTED_WIDTH)
    gathering = gathering_axes(body.scalars)
    others = [axis for axis in body.axes if axis not in gathering]
    sharing = sizes.product(axis.extent for axis in others)
    is_copy = odd and sum(x.op == "load" for x in body.large_accesses) == 1  # shifted stores gain it more
    if (
        inner in gathering
        and len(votes) == 1
        and not is_copy
        and not facts.less(sharing, MIN_SHARING_COLUMNS)
    ):
        return body.with_axes((), (axis for axis in body.axes if axis in gathering), others)
    if len(votes) > 1 or odd:
        return body.with_axes((), (axis for axis in body.axes if axis is not inner), [inner])
    return body


def _leaves_gaps(store: Scalar) -> bool:
    strides = [stride for atom, stride in indexing.linear_form(store.index).items() if atom is not None]
    return bool(strides) and 1 not in strides


def _is_unit_stride(access: Scalar, axis: Axis) -> bool:
    gathered = any(axis in x.axes for x in access.operands[access.op == "store" :])
    divided = any(indexing.inside_quotient(axis, expr) for expr in (access.index, *access.mask))
    steps_over = any(indexing.linear_form(entry).get(axis, 0) not in (-1, 0, 1) for entry in access.mask)
    return not (gathered or divided or steps_over) and indexing.linear_form(access.index).get(axis) == 1


def _run_length(access: Scalar, axes: Sequence[Axis], divisor: int, facts: Facts) -> int:
    if not axes or (axis := axes[-1]) not in access.axes:
        return 0
    if divisor == 1 or not _is_unit_stride(access, axis):
        return 1
    multiples = indexing.linear_form(access.index - axis.expr).values()
    address = 0 if access.op == "random" else access.buffer.misalignment
    in_bytes = [address, *(multiple * access.itemsize for multiple in multiples)]
    return max(1, facts.alignment(in_bytes, min(divisor * access.itemsize, VECTOR_BYTES)) // access.itemsize)


def _is_aligned_and_whole(access: Scalar, facts: Facts) -> bool:
    if access.op == "random":
        return True
    return not access.mask and facts.divides(VECTOR_BYTES, access.buffer.misalignment)


def _phase_lead(body: Body, facts: Facts) -> Scalar | None:
    """A large access that walks evenly spaced, contiguous rows."""
    if len(body.columns) != 1:
        return None
    for access in body.large_accesses:
        form = indexing.linear_form(access.index)
        pitch = form.get(body.rows[-1], 0) if body.rows else 0
        rows = indexing.flatten_axes(body.groups + body.rows)
        if access.index == form.get(None, 0) + rows * pitch + body.columns[0].expr:
            return access if _is_aligned_and_whole(access, facts) else None
    return None


def _needs_wide_index(body: Body, facts: Facts) -> bool:
    def reach(expr: Size) -> Size:
        """A bound on every partial sum of `expr`."""
        total: Size = 0
        for atom, coefficient in indexing.linear_form(expr).items():
            magnitude = sizes.from_terms({m: abs(scale) for m, scale in sizes.terms(coefficient).items()})
            if isinstance(atom, Call):
                reaches.append(reach(atom.args[0]))
                total = total + magnitude * (facts.quotient(reaches[-1], atom.args[1]) + 1)
            else:
                total = total + magnitude * (atom.extent - 1 if isinstance(atom, Variable) else 1)
        return total

    reaches = [sizes.product(body.extents)]
    for expr in dict.fromkeys(expr for x in body.scalars if not x.over for expr in (x.index, *x.mask)):
        reaches.append(reach(expr))
    return not all(facts.less(bound, INDEX_LIMIT) for bound in dict.fromkeys(reaches))
