"""Picks a schedule, as a pure function of a problem and a device model.

The rules speak of bytes, registers and occupancy. Their constants come from benchmarks/sweep.py.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

from minifuser.lowering.signature import VECTOR_BYTES
from minifuser.scheduler.column_sums import with_column_sums
from minifuser.scheduler.device import MAX_THREADS, REGISTERS_PER_SM, WARP, DeviceModel
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.schedule import Schedule, round_up, shared_layout, stage_bytes, why_illegal
from minifuser.scheduler.sizing import (
    BUSY_THREADS,
    HELD_BYTES,
    LARGE_BLOCK,
    LOADED_BYTES,
    SECTOR_BYTES,
    SMALL_BLOCK,
    ceil_power,
    choose_vectors,
    clamp,
    fit_span,
    fit_team,
    floor_power,
    item_bytes,
    natural_bytes,
    vector_bytes,
)

SERIAL_TERMS = 256  # keeps the mean of 32768 values near 100 within two ulps
STEP_BYTES = 224  # that a thread can load at once, if its block has all the registers of an SM
TILE_BYTES = 56 * 1024  # that a block holds in shared memory, so that four take turns on an SM


@lru_cache(maxsize=4096)
def pick_schedule(problem: Problem, device: DeviceModel) -> Schedule:
    """Each family yields schedules from best to worst, and ends with one that is always legal."""
    traits = problem.traits
    if not traits.exchanges:
        family = _pointwise
    elif traits.bundle > 1:
        family = _bundled
    elif traits.column_state_bytes:
        family = with_column_sums
    elif traits.transposed:
        family = _both_ways
    else:
        family = _along_rows if traits.columns_contiguous else _across_rows
    return next(each for each in family(problem, device) if why_illegal(each, problem, device) is None)


def _items_in_flight(traits: Traits, base: Schedule) -> int:
    return clamp(floor_power(LOADED_BYTES // max(item_bytes(traits.streamed, base), 4)), 1, 16)


def _fits_registers(traits: Traits, schedule: Schedule) -> bool:
    carried = traits.carried_bytes * schedule.vector * schedule.row_vector
    return schedule.items * max(item_bytes(traits.streamed, schedule), carried) <= HELD_BYTES


def _pointwise(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, threads = problem.traits, 2 * SMALL_BLOCK
    if traits.transposed:
        # Each thread turns a square in its registers; a warp covers whole sectors both ways.
        vector, row_vector = (min(traits.full_vector, d) for d in (traits.column_divisor, traits.row_divisor))
        lanes = min(16, ceil_power(-(-problem.width // vector)))
        items = clamp(16 // (vector * row_vector), 1, 4)
        yield Schedule(
            lanes, threads // lanes, items, vector, row_vector, hold="reread", spread=True, blocks_per_sm=1
        )
    base = choose_vectors(problem)._replace(hold="reread", spread=True)
    if base.across_rows:  # a folded run; see lowering/short_runs.py
        yield base._replace(lanes=4, teams=WARP, items=4)
    elif traits.columns_contiguous and not traits.transposed:
        yield from _spans(problem, device)
    count = base.vectors_in(problem.width)
    fills_device = problem.rows * count >= device.sms * device.threads_per_sm
    items = clamp(_items_in_flight(traits, base) // 2, 1, 4) if fills_device else 1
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
    count, items = base.vectors_in(problem.width), _items_in_flight(problem.traits, base)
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
    if (
        traits.shared_by_rows
        and traits.stageable
        and (base.shifted or (lanes > LARGE_BLOCK and base.vector < full))
    ):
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
        if (held.lanes < LARGE_BLOCK or traits.shared_by_rows) and _fits_registers(traits, held):
            yield held
        if held.items * vector_bytes(traits, base) <= 16 * VECTOR_BYTES and traits.stageable:
            yield held._replace(hold="shared", stages=1)
    lanes = SMALL_BLOCK * (1 + (count >= 32 * SMALL_BLOCK)) if problem.rows >= 8 * device.sms else LARGE_BLOCK
    yield from _rereading(problem, device, base._replace(lanes=lanes))


def _across_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    row_vectors = -(-problem.rows // base.row_vector)
    items = min(2 * _items_in_flight(traits, base), 8)
    teams = min(clamp(8 * VECTOR_BYTES // vector_bytes(traits, base), 8, WARP), ceil_power(row_vectors))
    lanes = ceil_power(-(-problem.width // items))
    if lanes * teams <= LARGE_BLOCK:
        yield fit_team(problem, base, lanes)
    for narrow in (teams, max(1, teams // 2)) if traits.reading_passes > 1 else ():
        cluster = ceil_power(-(-lanes * narrow // LARGE_BLOCK))
        held = fit_team(problem, base._replace(cluster=cluster), LARGE_BLOCK // narrow, LARGE_BLOCK)._replace(
            hoist=False
        )
        if cluster == 1 or row_vectors // narrow * cluster >= 2 * device.sms:
            yield held if _fits_registers(traits, held) else held._replace(hold="shared", stages=1)
    # Combining costs a thread the same for each of its rows, however few columns it has added.
    if problem.width * row_vectors < 16 * device.sms * LARGE_BLOCK and base.row_vector > 4:
        base = base._replace(row_vector=4)
    threads = MAX_THREADS if traits.row_state_bytes * base.row_vector <= 32 else LARGE_BLOCK
    teams = min(max(2 * teams, 16), WARP, ceil_power(row_vectors))
    yield from _rereading(problem, device, base._replace(lanes=threads // teams, teams=teams))


def _squares(traits: Traits) -> Schedule:
    """Vectors and teams for tensors that lie both ways: a warp takes whole sectors from each."""
    vector, row_vector = (min(traits.full_vector, d) for d in (traits.column_divisor, traits.row_divisor))
    if vector * row_vector > 16:
        vector, row_vector = min(vector, 4), min(row_vector, 4)
    teams = clamp(floor_power(math.isqrt(WARP * vector // row_vector)), 4, 16)
    return Schedule(1, teams, 1, vector, row_vector, across_rows=True)


def _both_ways(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    base = _squares(problem.traits)
    items = max(3, _items_in_flight(problem.traits, base))
    lanes = min(ceil_power(-(-base.vectors_in(problem.width) // items)), LARGE_BLOCK // base.teams)
    held = fit_team(problem, base, lanes, max(SMALL_BLOCK, lanes * base.teams))
    if held.items <= 2 * items and _fits_registers(problem.traits, held):
        yield held
    yield from _rereading(problem, device, base._replace(lanes=LARGE_BLOCK // base.teams))


def _bundle_tile(problem: Problem, row_vector: int, threads: int, sectors: int) -> Schedule:
    """A block whose rows are whole bundles, and cover this many memory sectors or a little more."""
    traits = problem.traits
    vector = min(traits.full_vector, traits.column_divisor) if traits.transposed else 1
    row_vector = min(row_vector, traits.full_vector, traits.row_divisor)
    rows, sector = math.lcm(traits.bundle, row_vector), SECTOR_BYTES * traits.full_vector // VECTOR_BYTES
    if not traits.transposed and math.lcm(rows, sector) <= 128:  # stores should fill their sectors
        rows = math.lcm(rows, sector)
    teams = rows * ceil_power(-(-sectors * sector // rows)) // row_vector
    lanes = max(threads // teams, row_vector)
    return Schedule(lanes, teams, 1, vector, row_vector, across_rows=True, bundle=traits.bundle)


def _held_bundles(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """The widest tile that one block can hold, or else the narrowest, in a cluster."""
    traits = problem.traits
    row_bytes = problem.width * sum(access.itemsize for access in traits.stageable)
    narrowest = 1 if traits.transposed else 2
    for sectors in (4 * narrowest, 2 * narrowest, narrowest):
        # Totals cost a thread the same for each of its rows, unless shuffles combine them first.
        shuffles = sectors == narrowest and traits.bundle.bit_count() == 1 and not traits.transposed
        held = _bundle_tile(problem, 8 if shuffles else 4, 2 * SMALL_BLOCK, sectors)
        cluster = ceil_power(-(-held.slots * row_bytes // TILE_BYTES))
        if (cluster == 1 or sectors == narrowest) and problem.rows // held.slots * cluster >= device.sms:
            held = held._replace(cluster=cluster, hold="shared", stages=1)
            if traits.transposed:  # the lanes of a warp should write whole sectors
                lanes = ceil_power(-(-held.vectors_in(problem.width) // (4 * cluster)))
                held = held._replace(lanes=clamp(lanes, floor_power(held.lanes // 2), 2 * held.lanes))
            yield held._replace(items=held.items_to_cover(problem.width))


def _bundled(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits = problem.traits
    base = _bundle_tile(problem, 8, LARGE_BLOCK, 4)
    if traits.transposed or base.teams > WARP:
        base = _bundle_tile(problem, 4, LARGE_BLOCK, 1 if traits.transposed else 4)
    few_tiles = traits.transposed and problem.rows <= device.sms * base.slots
    if traits.reading_passes > 1 and traits.stageable and not few_tiles:
        yield from _held_bundles(problem, device)
    yield from _rereading(problem, device, base)
    yield Schedule(1, traits.bundle, 1, across_rows=True, hold="reread", bundle=traits.bundle)


def _evened(problem: Problem, s: Schedule, blocks: int) -> Schedule:
    """`s` with a step that divides the row evenly among `blocks`. A last, part-filled one takes as long."""
    traits = problem.traits
    if traits.reading_passes == 1 or not s.across_rows or s.threads > LARGE_BLOCK:
        return s
    needed = s._replace(cluster=blocks).items_to_cover(problem.width)
    most = min(14, STEP_BYTES // max(item_bytes(traits.streamed, s), 1))
    if s.spread and s.vector * s.row_vector <= 4 and s.items < needed <= 2 * most:
        return s._replace(items=-(-needed // -(-needed // most)), blocks_per_sm=1)
    if not s.spread and s.lanes_in_warp == 1 and s.items < needed <= 8 * s.items:
        lanes = -(-s.vectors_in(problem.width) // (blocks * round_up(needed, s.items)))
        return s._replace(lanes=max(lanes, s.row_vector))  # without shuffles, any count will do
    return s


def _keeping_steps(problem: Problem, device: DeviceModel, s: Schedule, blocks: int) -> Schedule:
    """`s`, with as much of a row as fits waiting in shared memory. `blocks` share the row."""
    traits = problem.traits
    if traits.reading_passes == 1 or not (step_bytes := stage_bytes(traits, s)):
        return s
    # The rest of the SM's memory is its L1 cache, where loads in flight land.
    room = device.shared_bytes * 7 // 8 // max(1, s.blocks_per_sm) - shared_layout(traits, s).total_bytes
    steps = ceil_power(-(-problem.width // (blocks * s.block_columns)))
    return s._replace(stages=clamp(room // step_bytes, 0, steps))


def _rereading(problem: Problem, device: DeviceModel, base: Schedule) -> Iterator[Schedule]:
    """More blocks share each row when the rows alone would not fill the device."""
    traits = problem.traits
    is_light = base.across_rows and len(traits.streamed) < 3 and base.vector * base.row_vector <= 16
    items = clamp(_items_in_flight(traits, base), 4 if is_light else 1, 8)
    base = base._replace(items=items, hold="reread", online=traits.online_exchanges < traits.exchanges)
    blocks = min(device.sms // -(-problem.rows // base.slots), -(-problem.width // base.block_columns))
    if blocks > 2:
        light = traits.row_state_bytes * base.row_vector <= 64 and base.row_vector <= 4 and base.bundle == 1
        spread = base._replace(spread=True, blocks_per_sm=2 if light and base.threads <= LARGE_BLOCK else 1)
        yield _keeping_steps(problem, device, _evened(problem, spread, blocks), blocks)
        yield spread
    # The rounding error of a sum grows with the terms that one thread adds in a row.
    while base.teams > 4 and problem.width > base.lanes * SERIAL_TERMS:
        narrower = base._replace(lanes=2 * base.lanes, teams=base.teams // 2)
        if base.teams % 2 or narrower.slots % base.bundle:
            blocks = max(blocks, problem.width // (base.lanes * SERIAL_TERMS))
            break
        base, blocks = narrower, blocks // 2
    base = base._replace(cluster=clamp(floor_power(blocks), 1, device.max_cluster))
    if base.cluster <= 2 and problem.rows * base.cluster <= device.sms * base.slots:
        alone = _evened(problem, base, base.cluster)._replace(blocks_per_sm=1)  # a block has an SM to itself
        yield _keeping_steps(problem, device, alone, base.cluster) if traits.reading_passes > 1 else base
    yield base
    base = base._replace(cluster=1)
    yield base._replace(teams=1, row_vector=1, lanes=max(base.lanes, WARP))
    yield base._replace(teams=1, row_vector=1, lanes=WARP)
