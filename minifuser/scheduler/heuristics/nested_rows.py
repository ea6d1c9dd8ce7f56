"""The heuristic for bundles of rows that are each contiguous. A block gives a team to each row."""

from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.across_rows import bundled
from minifuser.scheduler.heuristics.rereading import lagging, rereading
from minifuser.scheduler.heuristics.sizing import (
    LARGE_BLOCK,
    SMALL_BLOCK,
    ceil_power,
    choose_vectors,
    clamp,
    floor_power,
    item_bytes,
)
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Registers, Schedule, Shared, cluster_of, round_up

HELD_ITEMS = 4
STAGED_BYTES = 256


def _block(problem: Problem, base: Schedule, lanes: int) -> Schedule:
    bundle = problem.traits.bundle
    teams = bundle * max(1, SMALL_BLOCK // (bundle * lanes))
    return base.split(lanes=lanes, teams=round_up(teams, max(1, WARP // lanes)))


def nested_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    count = base.vectors_in(problem.width)
    lanes = max(ceil_power(-(-count // HELD_ITEMS)), min(2, count))
    most = max(floor_power(LARGE_BLOCK * 3 // 4 // traits.bundle), 2)
    block = _block(problem, base, min(lanes, most))
    held = block.split(blocks=cluster_of(clamp(lanes // block.lanes, 1, device.max_cluster))).covering(
        problem.width
    )
    if held.items <= HELD_ITEMS:
        yield held._replace(hold=Registers())
    if held.items * item_bytes(traits.stageable, held) <= STAGED_BYTES:
        yield held._replace(hold=Shared())
    yield from lagging(problem, device, block)
    yield from rereading(problem, device, block)
    yield from bundled(problem, device)
