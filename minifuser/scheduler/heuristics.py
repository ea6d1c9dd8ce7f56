"""Picks a schedule, as a pure function of a problem and a device model.

The rules speak of bytes, registers and occupancy. Their constants come from benchmarks/sweep.py.
"""

from collections.abc import Iterator
from functools import lru_cache

from minifuser.lowering.signature import VECTOR_BYTES
from minifuser.scheduler.across_rows import across_rows, both_ways, bundled
from minifuser.scheduler.column_sums import with_column_sums
from minifuser.scheduler.device import REGISTERS_PER_SM, WARP, DeviceModel
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.rereading import rereading
from minifuser.scheduler.schedule import Schedule, why_illegal
from minifuser.scheduler.sizing import (
    BUSY_THREADS,
    LARGE_BLOCK,
    SECTOR_BYTES,
    SMALL_BLOCK,
    ceil_power,
    choose_vectors,
    clamp,
    fit_span,
    fit_team,
    fits_registers,
    floor_power,
    item_bytes,
    items_in_flight,
    natural_bytes,
    vector_bytes,
)


@lru_cache(maxsize=4096)
def pick_schedule(problem: Problem, device: DeviceModel) -> Schedule:
    """Each family yields schedules from best to worst, and ends with one that is always legal."""
    traits = problem.traits
    if not traits.exchanges:
        family = _pointwise
    elif traits.bundle > 1:
        family = bundled
    elif traits.column_state_bytes:
        family = with_column_sums
    elif traits.transposed:
        family = both_ways
    else:
        family = _along_rows if traits.columns_contiguous else across_rows
    return next(each for each in family(problem, device) if why_illegal(each, problem, device) is None)


def _pointwise(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, threads = problem.traits, 2 * SMALL_BLOCK
    if traits.transposed:
        # Each thread turns a square in its registers; a warp covers whole sectors both ways.
        vector, row_vector = traits.natural_vector, traits.natural_row_vector
        most_lanes = 8 if vector * row_vector > 16 else 16  # large squares take many registers
        lanes = min(most_lanes, ceil_power(-(-problem.width // vector)))
        teams = 16 * most_lanes // lanes
        items = clamp(16 // (vector * row_vector), 1, 4)
        yield Schedule(lanes, teams, items, vector, row_vector, hold="reread", spread=True, blocks_per_sm=1)
    base = choose_vectors(problem)._replace(hold="reread", spread=True)
    if base.across_rows:  # a folded run; see lowering/short_runs.py
        yield base._replace(lanes=4, teams=WARP, items=4)
    elif traits.columns_contiguous and not traits.transposed:
        yield from _spans(problem, device)
    count = base.vectors_in(problem.width)
    fills_device = problem.rows * count >= device.sms * device.threads_per_sm
    items = clamp(items_in_flight(traits, base) // 2, 1, 4) if fills_device else 1
    fewest = max(4, SECTOR_BYTES // vector_bytes(traits, base))
    lanes = threads if problem.rows == 1 else clamp(floor_power(count // (4 * items)), fewest, threads)
    yield base._replace(lanes=lanes, teams=threads // lanes, items=min(items, -(-count // lanes)))


def _spans(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """For narrow rows whose width allows only narrow accesses."""
    traits, full = problem.traits, problem.traits.full_vector
    if traits.shared_by_rows:  # those are read an element at a time
        widest = {1: 256, 2: 256, 4: 40, 8: 16}.get(natural_bytes(traits), 0) * (full > 4)
    else:
        widest = 20 * full * (natural_bytes(traits) < VECTOR_BYTES)
    if problem.width < widest and problem.rows * problem.width >= 16 * device.sms * BUSY_THREADS:
        yield fit_span(problem, 28, SMALL_BLOCK)


def _team_size(problem: Problem, base: Schedule) -> int:
    """Threads for one row. A team grows to a warp before its threads take more than a few items each."""
    count, items = base.vectors_in(problem.width), items_in_flight(problem.traits, base)
    # A fifth item is better than twice the lanes, a third of them idle.
    few = 5 if count >= WARP or problem.traits.shared_by_rows else 4
    lanes = ceil_power(-(-count // min(few, items + 1)))
    if lanes > WARP:
        lanes = max(WARP, ceil_power(-(-count // (items + max(1, items // 4)))))
    return max(lanes, min(floor_power(count), SECTOR_BYTES // VECTOR_BYTES))


def _along_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    count, lanes, full = base.vectors_in(problem.width), _team_size(problem, base), traits.full_vector
    if problem.rows * lanes < device.sms * BUSY_THREADS and count <= 2 * LARGE_BLOCK:
        yield fit_team(problem, base, min(ceil_power(count), LARGE_BLOCK))
    yield from _spans(problem, device)
    if traits.shared_by_rows and base.shifted:
        light = fit_team(problem, base, ceil_power(-(-count // 3)))._replace(hoist=False)
        if light.lanes <= 2 * SMALL_BLOCK and count >= 0.9 * light.lanes * light.items:
            yield light
    # Weights that are wide or out of step cost more than the row, unless a resident team keeps them.
    few_waves = problem.rows * lanes <= 4 * device.sms * device.threads_per_sm
    costly_weights = base.shifted or (lanes > LARGE_BLOCK and (base.vector < full or few_waves))
    if traits.shared_by_rows and traits.stageable and costly_weights:
        team = lanes // 2 if lanes > 2 * SMALL_BLOCK and count <= 3 * lanes * (full // base.vector) else lanes
        cluster = clamp(team // SMALL_BLOCK, 1, device.max_cluster) if team > 2 * SMALL_BLOCK else 1
        resident = base._replace(cluster=cluster, hold="shared", stages=2, row_loop=True)
        resident = fit_team(
            problem, resident, min(team // cluster, LARGE_BLOCK), max(SMALL_BLOCK, team // cluster)
        )
        weights = item_bytes(traits.shared_by_rows, base) * resident.items * resident.threads
        if problem.rows * team >= 4 * device.sms * BUSY_THREADS and weights <= REGISTERS_PER_SM * 3 // 2:
            yield resident._replace(hoist=True)
    if lanes <= LARGE_BLOCK:
        yield fit_team(problem, base, lanes)
    cluster = clamp(lanes // (LARGE_BLOCK if traits.shared_by_rows else SMALL_BLOCK), 1, device.max_cluster)
    if lanes > SMALL_BLOCK * cluster and -(-2 * count // lanes) <= 6:  # an exchange costs each warp the same
        lanes //= 2
    if traits.reading_passes > 1 and problem.rows * cluster * 2 >= device.sms:
        held = fit_team(problem, base._replace(cluster=cluster), min(lanes // cluster, LARGE_BLOCK))._replace(
            hoist=False
        )
        if (held.lanes < LARGE_BLOCK or traits.shared_by_rows) and fits_registers(traits, held):
            yield held
        if held.items * vector_bytes(traits, base) <= 16 * VECTOR_BYTES and traits.stageable:
            yield held._replace(hold="shared", stages=1)
    lanes = SMALL_BLOCK * (1 + (count >= 32 * SMALL_BLOCK)) if problem.rows >= 8 * device.sms else LARGE_BLOCK
    yield from rereading(problem, device, base._replace(lanes=lanes))
