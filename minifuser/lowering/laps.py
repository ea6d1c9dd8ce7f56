"""Splits the work on a row into laps over its columns, with row reductions completing in between."""

from collections.abc import Container
from dataclasses import dataclass

from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.graph import topological
from minifuser.lowering.body import Body, Scalar


@dataclass(frozen=True)
class Lap:
    row_values: list[Scalar]  # computed once for each row, before the columns
    values: list[Scalar]  # computed at each column
    sinks: list[Scalar]  # the stores and reductions that take those values
    carried: list[Scalar]  # costly values that a later lap needs, and gets from registers
    shared: list[Scalar]  # the totals that a bundle then makes, of its rows' totals or of values of its rows


def is_costly(value: Scalar) -> bool:
    has_reciprocal = value.op == "div" and value.detail and value.operands[1].axes < value.axes
    return value.op in ELEMENTWISE and ELEMENTWISE[value.op].costly and not has_reciprocal


def split_phases(lap: Lap, is_known: Container[Scalar]) -> list[tuple[list[Scalar], list[Scalar]]]:
    """The values that each phase of a lap computes, and the scans that it ends in. The last has the sinks."""
    depths: dict[Scalar, int] = {}
    for x in lap.values:
        depths[x] = (x.op == "scan") + max(
            (depths.get(y, 0) for y in x.operands if x not in is_known), default=0
        )
    if not any(depths.values()):
        return [(lap.values, [])]
    ends = [
        [x for x in lap.values if x.op == "scan" and depths[x] == n + 1] for n in range(max(depths.values()))
    ]
    phases = []
    for sinks in (*ends, lap.sinks):
        terms = [operand for sink in sinks for operand in sink.operands]
        needed = set(topological(terms, lambda x: x.op == "scan" or x in is_known or x not in depths))
        phases.append(
            (
                [x for x in lap.values if x in needed and x.op != "scan"],
                sinks if sinks is not lap.sinks else [],
            )
        )
    return phases


def split_laps(body: Body, carry: bool, carry_loads: bool = False) -> list[Lap]:
    """The last lap has row values only. Stores of row values are left for after it."""
    stores = [store for store in body.stores if store not in body.deferred]
    needed = topological([*stores, *body.trailing])
    turn = {x: body.depths[x] - 1 for x in needed if x in body.totals}
    turn |= {x: body.depths[x] for x in (*stores, *body.trailing) if not body.per_row(x)}
    # Sums over rows share the most with the last lap, and an input must outlast all laps that read it.
    last = max(turn.values(), default=-1)
    turn |= {x: last for x in turn if x in body.trailing or (x.op == "store" and x.buffer.role == "input")}

    def is_worth_carrying(value: Scalar) -> bool:
        return carry_loads and not body.per_column(value) if value.op == "load" else is_costly(value)

    laps: list[Lap] = []
    computed_in: dict[Scalar, Lap] = {}
    known: set[Scalar] = set()
    for number in range(last + 2):
        sinks = [x for x in turn if turn[x] == number]
        terms = [operand for sink in sinks for operand in sink.operands]
        reached = topological(terms, lambda x: body.per_row(x) or x in computed_in)
        # As late as possible, so that no lap waits for a load that it does not need.
        wanted = terms if number <= last else [store for store in stores if body.per_row(store)]
        row_values = [
            x for x in topological(wanted, lambda x: x.op == "reduce") if body.per_row(x) and x not in known
        ]
        known.update(row_values)
        current = Lap(
            [x for x in row_values if x.op not in ("store", "reduce")],
            [x for x in reached if not body.per_row(x)],
            [x for x in sinks if x not in body.totals or body.runs_over_columns(x)],
            [],
            [x for x in sinks if body.runs_over_bundle(x)],
        )
        for value in current.values:
            if value in computed_in and value not in computed_in[value].carried:
                computed_in[value].carried.append(value)
            elif carry and is_worth_carrying(value):
                computed_in.setdefault(value, current)
        laps.append(current)
    return laps
