"""The heuristic for rows that are too long to hold, or too few to fill the device."""

from collections.abc import Iterator
from dataclasses import replace

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.sizing import (
    LARGE_BLOCK,
    MAX_STEP_ITEMS,
    SQUARE_ELEMENTS,
    ceil_power,
    clamp,
    floor_power,
    item_bytes,
    items_in_flight,
    vector_bytes,
)
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import WORD_BYTES, shared_layout, stage_bytes
from minifuser.scheduler.schedule import (
    Grid,
    Lagged,
    OneBlock,
    Reread,
    Schedule,
    Shared,
    cluster_of,
    round_up,
)
from minifuser.specialize.signature import VECTOR_BYTES

SERIAL_TERMS = 256  # keeps the mean of 32768 values near 100 within two ulps
LEAST_TILE_BYTES = 64  # across its rows; narrower and unaligned, it uses half of each sector that it moves
STEP_BYTES = 224  # that a thread can load at once, if its block has all the registers of an SM
MAX_EVENED_ITEMS = 14  # the same, as a count of loads
PAIRED_STATE_BYTES = 64  # of a thread's accumulators, that leave room for two blocks on an SM
LAGGING_THREADS = 512  # on each SM, in small blocks, so that some compute while others wait at a barrier
CACHED_BYTES = 320 * 1024  # for each SM: what it keeps of a row, and what the L2 cache has room for
STEADY_BYTES = 96  # in flight for each thread of a block that has an SM to itself
MANY_WAVES = 4  # of blocks; with fewer, a last wave that is part empty shows
WELL_FILLED = 0.8  # of such a wave
KEPT_EIGHTHS = 7  # of an SM's shared memory; the rest is its L1 cache, where loads in flight land


def lagging(problem: Problem, device: DeviceModel, base: Schedule) -> Iterator[Schedule]:
    """Reads each row once, if there is enough work for the blocks' rounds to overlap."""
    traits = problem.traits
    online = traits.online_saves
    s = base.split(items=1, blocks=Grid())._replace(walk=Lagged(), hold=Shared(), online=online)
    s = s._replace(blocks_per_sm=max(1, LAGGING_THREADS // s.threads))
    if traits.reading_laps == 1 or not (item := stage_bytes(traits, s)):
        return
    room = device.shared_bytes * KEPT_EIGHTHS // 8 // s.blocks_per_sm
    s = s.split(items=min(room // (s.stages * item), MAX_STEP_ITEMS))
    pieces = problem.rows * problem.width // max(1, s.tile_rows(traits) * s.block_columns)
    if pieces >= s.stages * s.blocks_per_sm * device.sms:
        yield s


def from_the_cache(problem: Problem, device: DeviceModel, base: Schedule) -> Iterator[Schedule]:
    """The largest clusters take few tiles at a time, so that the second lap finds each on chip."""
    traits, tiles, cluster = problem.traits, -(-problem.rows // base.slots), device.max_cluster
    tile_bytes = base.tile_rows(traits) * problem.width * sum(access.itemsize for access in traits.revisited)
    s = base.split(blocks=cluster_of(cluster), items=_steady_items(traits, base))
    s = s._replace(hold=Reread(), online=traits.online_saves, blocks_per_sm=1)
    is_enough = s.block_columns * cluster <= problem.width and tiles * cluster >= 2 * device.sms
    if is_enough and 0 < tile_bytes <= cluster * CACHED_BYTES:
        yield keeping_steps(problem, device, s, cluster)


def fills_device(problem: Problem, device: DeviceModel, base: Schedule) -> bool:
    """With one block on each SM."""
    tiles = -(-problem.rows // base.slots)
    busy = tiles * (device.sms // tiles) if tiles <= device.sms else tiles / -(-tiles // device.sms)
    return busy >= WELL_FILLED * device.sms or tiles >= MANY_WAVES * device.sms


def _steady_items(traits: Traits, base: Schedule) -> int:
    return clamp(STEADY_BYTES // max(1, item_bytes(traits.streamed, base)), 1, MAX_STEP_ITEMS)


def _in_steps(traits: Traits, base: Schedule) -> tuple[Schedule, int]:
    """With its items and its hold; and how many such blocks an SM should have if they share rows."""
    is_small = base.vector * base.row_vector <= SQUARE_ELEMENTS
    few_loads = len(traits.streamed) < 3 and len(traits.revisited) < 2 and is_small
    items = clamp(items_in_flight(traits, base), 4 if base.across_rows and few_loads else 1, MAX_STEP_ITEMS)
    is_light = traits.row_state_bytes * base.row_vector <= PAIRED_STATE_BYTES and base.row_vector <= 4
    is_paired, hold = is_light and traits.bundle == 1 and base.threads <= LARGE_BLOCK, Reread()
    if base.across_rows and traits.reading_laps > 1 and not traits.transposed:
        moved = vector_bytes(traits, base)
        if moved >= VECTOR_BYTES // 2:
            items = max(items, 2, _steady_items(traits, base)) if len(traits.streamed) > 1 else items
            hold = Reread(warm=traits.costly > 0 or traits.bundle > 1)
            is_paired &= moved < VECTOR_BYTES
        elif base.teams > 4 * WARP and len(traits.streamed) > 1:  # few lanes, so each needs many loads
            items, is_paired = items * max(1, WORD_BYTES // moved), False
    s = base.split(items=items)._replace(hold=hold, online=traits.online_saves)
    return s, 1 + is_paired


def rereading(problem: Problem, device: DeviceModel, base: Schedule) -> Iterator[Schedule]:
    """More blocks share each row when the rows alone would not fill the device."""
    traits = problem.traits
    base, blocks_per_sm = _in_steps(traits, base)
    blocks = min(device.sms // -(-problem.rows // base.slots), -(-problem.width // base.block_columns))
    if blocks > 2:
        spread = base.split(blocks=Grid())._replace(blocks_per_sm=blocks_per_sm)
        yield keeping_steps(problem, device, _evened(problem, spread, blocks), blocks)
        yield spread
    # The rounding error of a sum grows with the terms that one thread adds in a row.
    while base.teams > 4 and problem.width > base.lanes * SERIAL_TERMS:
        narrower = base.split(lanes=2 * base.lanes, teams=base.teams // 2)
        needed = ceil_power(-(-problem.width // (base.lanes * SERIAL_TERMS)))
        tile_bytes = narrower.teams * vector_bytes(traits, narrower)
        if base.across_rows and tile_bytes < LEAST_TILE_BYTES and needed <= device.max_cluster:
            blocks = max(blocks, needed)
            break
        if base.teams % 2 or narrower.slots % traits.bundle:
            blocks = max(blocks, problem.width // (base.lanes * SERIAL_TERMS))
            break
        base, blocks = narrower, blocks // 2
    base = base.split(blocks=cluster_of(clamp(floor_power(blocks), 1, device.max_cluster)))
    if base.cluster <= 2 and problem.rows * base.cluster <= device.sms * base.slots:
        alone = _evened(problem, base, base.cluster)._replace(blocks_per_sm=1)  # a block has an SM to itself
        yield keeping_steps(problem, device, alone, base.cluster) if traits.reading_laps > 1 else base
    yield base
    one_row = base.split(teams=1, row_vector=1, blocks=OneBlock())
    yield one_row.split(lanes=max(base.lanes, WARP))
    yield one_row.split(lanes=WARP)


def _evened(problem: Problem, s: Schedule, blocks: int) -> Schedule:
    """`s` with a step that divides the row evenly among `blocks`. A last, part-filled one takes as long."""
    traits, is_grid = problem.traits, isinstance(s.blocks, Grid)
    if traits.reading_laps == 1 or not s.across_rows or s.threads > LARGE_BLOCK:
        return s
    needed = s.split(blocks=cluster_of(blocks)).items_to_cover(problem.width)
    most = min(MAX_EVENED_ITEMS, STEP_BYTES // max(item_bytes(traits.streamed, s), 1))
    if is_grid and s.vector * s.row_vector <= 4 and s.items < needed <= 2 * most:
        return s.split(items=-(-needed // -(-needed // most)))._replace(blocks_per_sm=1)
    if not is_grid and s.lanes_in_warp == 1 and s.items < needed <= 8 * s.items:
        lanes = -(-s.vectors_in(problem.width) // (blocks * round_up(needed, s.items)))
        return s.split(lanes=max(lanes, s.row_vector))  # without shuffles, any count will do
    return s


def keeping_steps(problem: Problem, device: DeviceModel, s: Schedule, blocks: int) -> Schedule:
    """`s`, with as much of a row as fits waiting in shared memory. `blocks` share the row."""
    assert isinstance(s.hold, Reread)
    traits = problem.traits
    if traits.reading_laps == 1 or not (step_bytes := stage_bytes(traits, s)):
        return s
    eighths = KEPT_EIGHTHS - (traits.transposed and not s.across_rows)  # its warps share sectors through L1
    room = (
        device.shared_bytes * eighths // 8 // max(1, s.blocks_per_sm) - shared_layout(traits, s).total_bytes
    )
    steps = ceil_power(-(-problem.width // (blocks * s.block_columns)))
    return s._replace(hold=replace(s.hold, kept_steps=clamp(room // step_bytes, 0, steps)))
