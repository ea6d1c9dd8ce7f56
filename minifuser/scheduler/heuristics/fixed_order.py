"""The heuristic for batch invariance: the order of a row's sums follows from its width alone.

A thread adds its vectors in turn, and the lanes of a team then meet in one binary tree, however they lie in
warps and blocks. So the order is fixed by the vector and the lanes in all blocks; and for a row that is read
in steps, by its items too. All else may suit the layout and the number of rows.
"""

from collections.abc import Iterator
from functools import lru_cache

from minifuser.lowering.ends import PADDED_VECTOR
from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.sizing import (
    HELD_BYTES,
    LARGE_BLOCK,
    MEDIUM_BLOCK,
    SMALL_BLOCK,
    ceil_power,
    clamp,
    fit_team,
    floor_power,
    held_bytes,
)
from minifuser.scheduler.legality import why_illegal
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Reread, Resident, Schedule, Shared, Spans, cluster_of
from minifuser.specialize.signature import VECTOR_BYTES

VECTOR = 4  # for every dtype, since which tensors a kernel loads may depend on the batch
NARROW_ROW = 256  # up to here, a row that has no wide vectors goes through shared memory
LANE_ELEMENTS, SCALAR_LANE_ELEMENTS = 40, 28  # that a thread takes before its team doubles
MAX_LANE_ELEMENTS = 64
STEP_ELEMENTS = 16
LONG_ROW = 1 << 18  # one block takes too long over more


@lru_cache(maxsize=4096)
def pick_in_fixed_order(problem: Problem, device: DeviceModel) -> Schedule:
    return next(each for each in _in_fixed_order(problem, device) if not why_illegal(each, problem, device))


def _in_fixed_order(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, width = problem.traits, problem.width
    vector = min(VECTOR, traits.column_divisor)
    vector = 1 if vector == 2 and width < NARROW_ROW else vector
    blocks = 1 if traits.scan_bytes else device.max_cluster
    if traits.padded:
        steps = Schedule(hold=Reread(), online=traits.online_saves).split(vector=PADDED_VECTOR, items=2)
        yield steps.split(lanes=MEDIUM_BLOCK, blocks=cluster_of(blocks if width > LONG_ROW else 1))
        return
    each = LANE_ELEMENTS if vector > 2 else SCALAR_LANE_ELEMENTS
    lanes = min(ceil_power(-(-width // (each // 2 if traits.scan_bytes else each))), LARGE_BLOCK * blocks)
    base = Schedule().split(vector=vector)
    if width > lanes * (each // 2 if traits.scan_bytes else MAX_LANE_ELEMENTS):
        steps = base.split(lanes=LARGE_BLOCK, items=STEP_ELEMENTS // vector, blocks=cluster_of(blocks))
        yield steps._replace(hold=Reread(), online=traits.online_saves and not traits.scan_bytes)
        return
    if traits.scan_bytes:
        yield fit_team(problem, base, lanes)
        return
    if vector == 1 and width < NARROW_ROW:
        spans = base._replace(hold=Shared(), mover=Spans()).split(lanes=lanes, teams=SMALL_BLOCK // lanes)
        yield from _walking(problem, spans.covering(width))
    if not traits.columns_contiguous:
        yield from _across_rows(problem, device, base, lanes)
    block = LARGE_BLOCK if traits.shared_by_rows or lanes <= LARGE_BLOCK else SMALL_BLOCK
    for cluster in (clamp(lanes // block, 1, blocks), min(blocks, max(1, lanes // WARP))):
        yield from _walking(
            problem, fit_team(problem, base.split(blocks=cluster_of(cluster)), lanes // cluster)
        )


def _across_rows(problem: Problem, device: DeviceModel, base: Schedule, lanes: int) -> Iterator[Schedule]:
    """No more than `LARGE_BLOCK` threads, and a warp's teams: past those, letters meet in another order."""
    traits, cluster = problem.traits, clamp(lanes // (2 * WARP), 1, device.max_cluster)
    lanes //= cluster
    teams = clamp(MEDIUM_BLOCK // lanes, min(8, LARGE_BLOCK // lanes), WARP)
    s = base.split(lanes=lanes, teams=teams, blocks=cluster_of(cluster))._replace(fastest="rows")
    s = s.covering(problem.width)
    room = floor_power(HELD_BYTES // max(1, s.items * s.vector * VECTOR_BYTES // traits.full_vector))
    s = s.split(row_vector=min(traits.natural_row_vector, room))
    yield from _walking(problem, s)


def _walking(problem: Problem, s: Schedule) -> Iterator[Schedule]:
    """Where the row waits, and how blocks get through the rows."""
    traits = problem.traits
    s = s._replace(walk=Resident()) if traits.column_state_bytes else s
    if traits.column_state_bytes and traits.stageable:
        yield s._replace(hold=Shared(), walk=Resident(prefetch=1))
    if held_bytes(traits, s) > HELD_BYTES and traits.stageable:
        yield s._replace(hold=Shared())
    yield s
