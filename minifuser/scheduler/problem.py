"""What a heuristic is told about a kernel: counts and bytes, not the formula."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minifuser.lowering.arrange import Access, Arrangement
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.gathers import gathering_axes
from minifuser.lowering.laps import Lap, is_costly, split_laps
from minifuser.lowering.limits import row_limit
from minifuser.lowering.online import make_online
from minifuser.specialize.signature import VECTOR_BYTES


@dataclass(frozen=True, eq=False)
class Traits:
    """The part that does not change with sizes."""

    columns_contiguous: bool
    transposed: bool
    column_store_itemsize: int  # see `Arrangement`
    full_vector: int  # elements in 16 bytes of the widest large tensor
    row_divisor: int
    column_divisor: int
    row_alignment: int
    shiftable: bool
    span_loads: tuple[Access, ...]  # those whose rows lie end to end from an aligned address
    span_stores: tuple[Access, ...]
    bundle: int  # see `Body`
    padded: bool
    exchanges: int  # totals that wait for one another
    online_exchanges: int  # the same, with online statistics
    summing_laps: tuple[int, int]  # those whose totals run over the columns: without and with them
    reading_laps: int  # laps over the columns, with online statistics
    streamed: tuple[Access, ...]  # loads that differ from row to row and from column to column
    stageable: tuple[Access, ...]  # those of them that an asynchronous copy could fetch
    revisited: tuple[Access, ...]  # those of them that more than one lap needs
    shared_by_rows: tuple[Access, ...]  # loads such as a weight's
    costly: int  # the exponentials, divisions and the like of each element, in all laps
    repeated: int  # the values of each element that more than one lap computes
    carried_bytes: int  # of each element, kept in registers from one lap to another
    scan_bytes: int  # of each element's running totals
    costly_scan: bool
    row_state_bytes: int  # of the accumulators that one exchange carries
    column_state_bytes: int  # of the accumulators that each column has
    sums_all_groups: bool  # some column sums run over the groups too
    windowed: bool  # each row gathers all its terms, from places that it computes
    ragged_row_vector: int  # the rows with one limit, if each gathers its terms up to a limit; else 0

    @property
    def online_saves(self) -> bool:
        """Whether online statistics take fewer exchanges."""
        return self.online_exchanges < self.exchanges

    @property
    def natural_vector(self) -> int:
        """The widest that the width of the rows allows, with no shift."""
        return min(self.full_vector, self.column_divisor)

    @property
    def natural_row_vector(self) -> int:
        return min(self.full_vector, self.row_divisor)


class Problem(NamedTuple):
    traits: Traits
    rows: int  # in all groups, rounded up so that nearby counts share a schedule
    width: int


def make_problem(traits: Traits, rows: int, width: int) -> Problem:
    step = 1 << (rows - 1).bit_length()
    if traits.bundle > 1 or traits.transposed or not traits.columns_contiguous:  # tiles are few and wide
        step = max(1, step // 16)
    return Problem(traits, rows + -rows % step, width)


def state_bytes(reductions: list[Scalar]) -> int:
    """The size of a C struct of their accumulators."""
    end, widest = 0, 4
    for reduction in reductions:
        alignment = 8 if reduction.combiner.indexed else max(reduction.dtype.itemsize, 4)
        size = alignment * reduction.combiner.words
        end, widest = end + -end % alignment + size, max(widest, alignment)
    return end + -end % widest


def is_streamed(body: Body, load: Scalar) -> bool:
    return not body.per_row(load) and not body.per_column(load)


def is_stageable(body: Body, load: Scalar) -> bool:
    return load.op == "load" and not load.operands and not load.mask and len(load.axes) == len(body.axes)


def revisited(body: Body, laps: list[Lap]) -> list[Scalar]:
    """The stageable loads that more than one lap needs."""
    uses = Counter(x for each in laps for x in each.values if is_stageable(body, x))
    return [load for load, count in uses.items() if count > 1]


def describe_traits(arrangement: Arrangement) -> Traits:
    body = arrangement.body
    online = make_online(body)
    plain_laps, online_laps = split_laps(body, carry=True), split_laps(online, carry=True)
    exchanged = [
        [total for total in version.totals if total in each.sinks or total in each.shared]
        for version, laps in ((body, plain_laps), (online, online_laps))
        for each in laps
    ]
    read = dict.fromkeys(x for each in plain_laps for x in each.values if x.op in ("load", "random"))

    def accesses(loads: Sequence[Scalar]) -> tuple[Access, ...]:
        return tuple(arrangement.accesses[load.place] for load in loads)

    def spanned(moves: Sequence[Scalar]) -> tuple[Access, ...]:
        return tuple(access for access in accesses(moves) if arrangement.dense and access.in_phase)

    def summing(version: Body, laps: list[Lap]) -> int:
        return sum(any(x in version.totals for x in each.sinks) for each in laps)

    full_laps = split_laps(body, carry=False)
    computed = Counter(x for each in full_laps for x in each.values if x.op != "load")
    stageable = [load for load in read if is_stageable(body, load)]
    return Traits(
        columns_contiguous=arrangement.columns_contiguous,
        transposed=arrangement.transposed,
        column_store_itemsize=arrangement.column_store_itemsize,
        full_vector=VECTOR_BYTES // max(access.itemsize for access in body.large_accesses),
        row_divisor=arrangement.row_divisor,
        column_divisor=arrangement.column_divisor,
        row_alignment=arrangement.row_alignment,
        shiftable=arrangement.phase is not None,
        span_loads=spanned(stageable),
        span_stores=spanned(body.stores),
        bundle=body.bundle,
        padded=bool(body.padding),
        exchanges=max(body.depths.values()),
        online_exchanges=max(online.depths.values()),
        summing_laps=(summing(body, plain_laps), summing(online, online_laps)),
        reading_laps=sum(bool(each.sinks) for each in online_laps),
        streamed=accesses([load for load in read if is_streamed(body, load)]),
        stageable=accesses(stageable),
        revisited=accesses(revisited(body, full_laps)),
        shared_by_rows=accesses([load for load in read if body.per_column(load)]),
        costly=sum(count for value, count in computed.items() if is_costly(value)),
        repeated=sum(count > 1 for count in computed.values()),
        carried_bytes=sum(max(value.dtype.itemsize, 4) for each in plain_laps for value in each.carried),
        scan_bytes=sum(state_bytes([scan]) for scan in body.scans),
        costly_scan=any(scan.combiner.costly for scan in body.scans),
        row_state_bytes=max(map(state_bytes, exchanged)),
        column_state_bytes=state_bytes(body.trailing),
        sums_all_groups=any(map(body.sums_all_groups, body.trailing)),
        windowed=_is_windowed(body),
        ragged_row_vector=_ragged_row_vector(arrangement),
    )


def _loads_of_terms(body: Body) -> list[Scalar]:
    return [x for x in body.large_accesses if x.op == "load" and not body.per_row(x)]


def _is_windowed(body: Body) -> bool:
    loads, stores_terms = _loads_of_terms(body), not all(map(body.per_row, body.stores))
    return (
        bool(loads) and not stores_terms and all(gathering_axes(x.operands) >= {*body.columns} for x in loads)
    )


def _ragged_row_vector(arrangement: Arrangement) -> int:
    loads = _loads_of_terms(body := arrangement.body)
    if not (loads and all(x.operands for x in loads) and body.rows and (limit := row_limit(body))):
        return 0
    full = VECTOR_BYTES // min(x.itemsize for x in loads)
    return 1 if body.rows[-1] in limit.axes else min(full, arrangement.row_divisor)
