"""The heuristic for bundles of rows that are each contiguous. A block gives a team to each row."""

from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.across_rows import bundled
from minifuser.scheduler.heuristics.rereading import from_the_cache, rereading
from minifuser.scheduler.heuristics.sizing import (
    SMALL_BLOCK,
    ceil_power,
    choose_vectors,
    clamp,
    floor_power,
)
from minifuser.scheduler.heuristics.tiles import MAX_ITEMS
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.resources import stage_bytes
from minifuser.scheduler.schedule import Registers, Schedule, Shared, cluster_of, round_up

HELD_ITEMS = 4  # with more, too few blocks fit an SM to cover each other's exchanges
HELD_THREADS = 384  # the same
STEPPING_THREADS = 768  # of a block that has an SM to itself


def _block(problem: Problem, base: Schedule, lanes: int, threads: int) -> Schedule:
    bundle = problem.traits.bundle
    lanes = min(lanes, max(floor_power(threads // bundle), 2))
    teams = bundle * max(1, SMALL_BLOCK // (bundle * lanes))
    return base.split(lanes=lanes, teams=round_up(teams, max(1, WARP // lanes)))


def nested_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    count = base.vectors_in(problem.width)
    lanes = max(ceil_power(-(-count // HELD_ITEMS)), min(2, count))
    block = _block(problem, base, lanes, HELD_THREADS)
    cluster = clamp(lanes // block.lanes, 1, device.max_cluster)
    held = block.split(blocks=cluster_of(cluster)).covering(problem.width)
    if held.items <= HELD_ITEMS:
        yield held._replace(hold=Registers())
    if 0 < 2 * stage_bytes(traits, held := held._replace(hold=Shared())) < device.shared_bytes:
        yield from [held] * (held.items <= MAX_ITEMS)
    block = _block(problem, base, lanes, STEPPING_THREADS)
    held = block.split(blocks=cluster_of(device.max_cluster))._replace(hold=Shared()).covering(problem.width)
    yield from [held] * (HELD_ITEMS < held.items <= MAX_ITEMS and stage_bytes(traits, held) > 0)
    yield from from_the_cache(problem, device, block)
    yield from rereading(problem, device, block)
    yield from bundled(problem, device)
