"""The heuristic for sums whose rows gather their terms, each up to a limit of its own. Most end early."""

from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.sizing import BUSY_THREADS, SMALL_BLOCK, clamp, floor_power
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Reread, Schedule

ITEMS = 2  # those past a row's limit are wasted


def ragged_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    row_vector = problem.traits.ragged_row_vector
    lanes = clamp(floor_power(device.sms * BUSY_THREADS * row_vector // problem.rows), 1, WARP)
    base = Schedule(fastest="rows", hold=Reread())
    yield base.split(row_vector=row_vector, lanes=lanes, teams=max(8, SMALL_BLOCK // lanes), items=ITEMS)
