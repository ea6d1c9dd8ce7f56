"""The heuristic for totals over windows. A thread takes long to find its window, so few share one."""

from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.across_rows import across_rows
from minifuser.scheduler.heuristics.along_rows import along_rows
from minifuser.scheduler.heuristics.sizing import LARGE_BLOCK, ceil_power, fit_team
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Schedule

MAX_LOADS = 64  # of one thread
LANES = 2
VECTOR_LANES = 4  # a vector spreads that time over several rows


def windows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits = problem.traits
    row_vector = 1 if traits.columns_contiguous else traits.natural_row_vector
    loads = problem.width * len(traits.streamed)
    lanes = max(VECTOR_LANES if row_vector > 1 else LANES, ceil_power(-(-loads // MAX_LOADS)))
    # A long window may lie along the contiguous dim, and then its lanes should be neighbours.
    most = LANES if traits.columns_contiguous and problem.width > WARP else 2 * VECTOR_LANES
    if lanes <= most and problem.rows * lanes >= device.sms * LARGE_BLOCK * row_vector:
        yield fit_team(problem, Schedule(fastest="rows").split(row_vector=row_vector), lanes)
    yield from (along_rows if traits.columns_contiguous else across_rows)(problem, device)
