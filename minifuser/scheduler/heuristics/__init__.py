"""Picks a schedule, as a pure function of a problem and a device model.

The rules speak of bytes, registers and occupancy. Their constants were fitted with benchmarks/sweep.py.
"""

from functools import lru_cache

from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.heuristics.across_rows import across_rows, bundled
from minifuser.scheduler.heuristics.along_rows import along_rows, pointwise
from minifuser.scheduler.heuristics.both_ways import both_ways
from minifuser.scheduler.heuristics.column_sums import with_column_sums
from minifuser.scheduler.heuristics.nested_rows import nested_rows
from minifuser.scheduler.heuristics.ragged_rows import ragged_rows
from minifuser.scheduler.heuristics.rereading import SERIAL_TERMS
from minifuser.scheduler.heuristics.scanning import scanning
from minifuser.scheduler.heuristics.sizing import LARGE_BLOCK, MEDIUM_BLOCK, choose_vectors
from minifuser.scheduler.heuristics.windows import windows
from minifuser.scheduler.legality import why_illegal
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Reread, Schedule, Streamed, Tabled, cluster_of

__all__ = ["pick_for_batch", "pick_schedule"]

LONG_ROW = 1 << 24  # elements: enough to fill any device
BATCH_ITEMS = 2  # a block's search of the table is spread over more bytes
TOTAL_ITEMS = 4


@lru_cache(maxsize=4096)
def pick_schedule(problem: Problem, device: DeviceModel) -> Schedule:
    """Each family yields schedules from best to worst, and ends with one that is always legal."""
    traits = problem.traits
    if traits.scan_bytes:
        family = scanning
    elif traits.ragged_row_vector:
        family = ragged_rows
    elif not traits.exchanges:
        family = pointwise
    elif traits.bundle > 1:
        family = bundled if traits.transposed or not traits.columns_contiguous else nested_rows
    elif traits.column_state_bytes:
        family = with_column_sums
    elif traits.transposed:
        family = both_ways
    elif traits.windowed:
        family = windows
    else:
        family = along_rows if traits.columns_contiguous else across_rows
    return next(each for each in family(problem, device) if why_illegal(each, problem, device) is None)


def pick_for_batch(problem: Problem, device: DeviceModel) -> Schedule:
    """Dense tensors of all sizes get one schedule, and so can share a launch. For a total there are two, and
    a tensor that is too large for both is worth a launch of its own."""
    large = problem._replace(width=LONG_ROW) if problem.rows == 1 else problem
    if isinstance((picked := pick_schedule(large, device)).hold, Streamed):
        return picked._replace(walk=Tabled()).split(
            items=max(picked.items, BATCH_ITEMS * (problem.rows == 1))
        )
    if problem.rows == 1 and problem.traits.reading_laps == 1:
        base = choose_vectors(large)._replace(walk=Tabled(), hold=Reread()).split(items=TOTAL_ITEMS)
        widest = base.split(lanes=LARGE_BLOCK, blocks=cluster_of(device.max_cluster))
        for s, most in ((base.split(lanes=MEDIUM_BLOCK), SERIAL_TERMS // 4), (widest, SERIAL_TERMS)):
            if s.vectors_in(problem.width) <= most * s.lanes * s.cluster and not why_illegal(
                s, problem, device
            ):
                return s
    return pick_schedule(problem, device)
