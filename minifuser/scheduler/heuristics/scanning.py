"""The heuristic for kernels with a scan. One block takes a row, in order."""

from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.sizing import (
    LARGE_BLOCK,
    MAX_STEP_ITEMS,
    MEDIUM_BLOCK,
    SMALL_BLOCK,
    ceil_power,
    clamp,
    fit_team,
    floor_power,
    items_in_flight,
    vector_bytes,
)
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.resources import LINE_BYTES
from minifuser.scheduler.schedule import Reread, Schedule

STATE_BYTES = 128  # of the running totals that one thread has at a time
VECTOR_ITEMS = 4  # more leave registers for only one block on an SM
FULL_THREADS = 1024  # on each SM: enough to keep memory busy while some wait at a barrier
COSTLY_RUN = 8  # terms of a thread. Each merges the totals of all warps, so a costly scan takes few warps too


def scanning(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, costly = problem.traits, problem.traits.costly_scan
    if traits.columns_contiguous:
        base = Schedule().split(vector=traits.natural_vector)
    else:
        row_vector = clamp(
            traits.natural_row_vector, 1, clamp(traits.full_vector // 2, 1, 2 if costly else 4)
        )
        base = Schedule(fastest="rows").split(row_vector=row_vector)
    room = STATE_BYTES // (traits.scan_bytes * base.vector * base.row_vector)
    items = clamp(min(room, 2 * items_in_flight(traits, base)), 1, MAX_STEP_ITEMS)
    items = min(items, VECTOR_ITEMS) if base.vector * base.row_vector > 1 else items
    if costly:
        items = clamp(room, 1, COSTLY_RUN // base.vector or 1)
    row_vectors = -(-problem.rows // base.row_vector)
    covering = ceil_power(-(-base.vectors_in(problem.width) // items))
    filling = ceil_power(-(-device.sms * FULL_THREADS // (1 + costly) // row_vectors))
    if base.across_rows:
        line = clamp(LINE_BYTES // vector_bytes(traits, base), 1, WARP)
        teams = clamp(floor_power(row_vectors // device.sms), max(1, line // 4), line)
        lanes = min(covering, filling, LARGE_BLOCK // teams)
        threads = max(SMALL_BLOCK, lanes * teams)
    else:
        lanes = min(max(covering, 2), clamp(filling, WARP if costly else MEDIUM_BLOCK, LARGE_BLOCK))
        threads = max(SMALL_BLOCK, lanes)
    held = fit_team(problem, base, lanes, threads)
    if held.items <= items:
        yield held
    yield held.split(items=items)._replace(hold=Reread(warm=base.across_rows or costly))
    yield held.split(items=items)._replace(hold=Reread())
    yield Schedule(hold=Reread()).split(lanes=WARP)
