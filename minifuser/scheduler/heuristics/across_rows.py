"""The heuristics for kernels whose neighbouring threads take neighbouring rows."""

import math
from collections.abc import Iterator

from minifuser.lowering.arrange import MAX_TEAMS
from minifuser.scheduler.device import MAX_THREADS, WARP, DeviceModel
from minifuser.scheduler.heuristics.rereading import rereading
from minifuser.scheduler.heuristics.sizing import (
    LARGE_BLOCK,
    MAX_STEP_ITEMS,
    SECTOR_BYTES,
    SMALL_BLOCK,
    SQUARE_ELEMENTS,
    ceil_power,
    choose_vectors,
    clamp,
    fit_team,
    fits_registers,
    floor_power,
    items_in_flight,
    vector_bytes,
)
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import LINE_BYTES, stage_bytes
from minifuser.scheduler.schedule import Registers, Reread, Schedule, Shared, cluster_of
from minifuser.specialize.signature import VECTOR_BYTES

TILE_BYTES = 56 * 1024  # that a block holds in shared memory, so that four take turns on an SM
MAX_ITEMS = 32  # of a held tile; the code for each is written out
FEW_TERMS = 16  # for each thread of a full device; with fewer, combining totals outweighs adding terms
LIGHT_STATE_BYTES = 32  # of a thread's accumulators, that leave it few enough registers for the largest block
MAX_FILLING_ROWS = 128  # a tile grows no further to fill its sectors
FEW_ITEMS = 6  # with fewer, half the lanes have half the letters to add and as many loads in flight

_ACROSS = Schedule(fastest="rows")


def across_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    row_vectors = -(-problem.rows // base.row_vector)
    items = min(2 * items_in_flight(traits, base), MAX_STEP_ITEMS)
    teams = min(clamp(LINE_BYTES // vector_bytes(traits, base), 8, WARP), ceil_power(row_vectors))
    lanes = ceil_power(-(-problem.width // items))
    if lanes * teams <= LARGE_BLOCK:
        yield fit_team(problem, base, lanes)
    if traits.reading_laps > 1:
        yield from _one_tile_for_each_sm(problem, device)
        held = fit_team(problem, base, lanes, LARGE_BLOCK)
        if lanes * max(1, teams // 2) <= LARGE_BLOCK:
            yield held._replace(hold=Registers() if fits_registers(traits, held) else Shared())
        yield from _held_tiles(problem, device)
    # Combining costs a thread the same for each of its rows, however few columns it has added.
    if problem.width * row_vectors < FEW_TERMS * device.sms * LARGE_BLOCK and base.row_vector > 4:
        base = base.split(row_vector=4)
    light = traits.row_state_bytes * base.row_vector <= LIGHT_STATE_BYTES and traits.reading_laps == 1
    threads = MAX_THREADS if light else LARGE_BLOCK
    teams = min(max(2 * teams, WARP // 2), WARP, ceil_power(row_vectors))
    yield from rereading(problem, device, base.split(lanes=threads // teams, teams=teams))


def _squares(traits: Traits) -> Schedule:
    """Vectors and teams for tensors that lie both ways: a warp takes whole sectors from each."""
    vector, row_vector = traits.natural_vector, traits.natural_row_vector
    if vector * row_vector > SQUARE_ELEMENTS:
        vector, row_vector = (min(each, math.isqrt(SQUARE_ELEMENTS)) for each in (vector, row_vector))
    teams = clamp(floor_power(math.isqrt(WARP * vector // row_vector)), 4, WARP // 2)
    return _ACROSS.split(teams=teams, vector=vector, row_vector=row_vector)


def both_ways(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    base = _squares(problem.traits)
    items = max(3, items_in_flight(problem.traits, base))
    lanes = min(ceil_power(-(-base.vectors_in(problem.width) // items)), LARGE_BLOCK // base.teams)
    held = fit_team(problem, base, lanes, max(SMALL_BLOCK, lanes * base.teams))
    if held.items <= 2 * items and fits_registers(problem.traits, held):
        yield held
    yield from rereading(problem, device, base.split(lanes=LARGE_BLOCK // base.teams))


def bundled(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits = problem.traits
    uneven_transpose = traits.transposed and not _teams_shuffle(traits)
    base = _tile(problem, row_vector=8, threads=LARGE_BLOCK, sectors=2 if uneven_transpose else 4)
    if base.teams > WARP:
        base = _tile(problem, row_vector=4, threads=LARGE_BLOCK, sectors=4)
    if traits.reading_laps > 1 and not (traits.transposed or _teams_shuffle(traits)):
        yield from _one_tile_for_each_sm(problem, device)
    if traits.reading_laps > 1 and not (uneven_transpose and problem.rows <= device.sms * base.slots):
        yield from _held_tiles(problem, device)
    yield from rereading(problem, device, base)
    row_vector = math.gcd(traits.bundle, traits.row_divisor) if traits.bundle > MAX_TEAMS else 1
    yield _ACROSS.split(teams=traits.bundle // row_vector, row_vector=row_vector)._replace(hold=Reread())


def _teams_shuffle(traits: Traits) -> bool:
    """Whether a tile can have a power of two of teams, so that several lanes of each share a warp."""
    return traits.bundle.bit_count() == 1


def _tile(problem: Problem, row_vector: int, threads: int, sectors: int) -> Schedule:
    """A block whose rows are whole bundles, and cover this many memory sectors or a little more."""
    traits = problem.traits
    vector = traits.natural_vector if traits.transposed else 1
    row_vector = min(row_vector, traits.natural_row_vector)
    rows, sector = math.lcm(traits.bundle, row_vector), SECTOR_BYTES * traits.full_vector // VECTOR_BYTES
    if not traits.transposed and math.lcm(rows, sector) <= MAX_FILLING_ROWS:  # stores should fill sectors
        rows = math.lcm(rows, sector)
    teams = rows * ceil_power(-(-sectors * sector // rows)) // row_vector
    lanes = max(threads // teams, row_vector)
    return _ACROSS.split(lanes=lanes, teams=teams, vector=vector, row_vector=row_vector)


def _in_shared_memory(problem: Problem, tile: Schedule, cluster: int) -> Iterator[Schedule]:
    held = tile.split(blocks=cluster_of(cluster))._replace(hold=Shared()).covering(problem.width)
    if held.items <= MAX_ITEMS and stage_bytes(problem.traits, held):
        yield held


def _one_tile_for_each_sm(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Where narrow tiles about fill the device, they need no barrier across the grid."""
    tile = _tile(
        problem, row_vector=8 if _teams_shuffle(problem.traits) else 4, threads=LARGE_BLOCK, sectors=2
    )
    cluster = device.sms // -(-problem.rows // tile.slots)
    if cluster in (1, 2):
        if problem.width < FEW_ITEMS * tile.lanes * cluster:
            tile = tile.split(lanes=tile.lanes // 2)
        yield from _in_shared_memory(problem, tile, cluster)


def _held_tiles(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """The widest tile that one block can hold, or else the narrowest, in a cluster."""
    traits = problem.traits
    row_bytes = problem.width * sum(access.itemsize for access in traits.stageable)
    for sectors in (8, 4, 2):
        # Totals cost a thread the same for each of its rows, unless shuffles or vectors combine terms first.
        wide = traits.transposed or (sectors == 2 and _teams_shuffle(traits))
        tile = _tile(problem, row_vector=8 if wide else 4, threads=2 * SMALL_BLOCK, sectors=sectors)
        cluster = ceil_power(-(-tile.slots * row_bytes // TILE_BYTES))
        if _teams_shuffle(traits) and 1 < cluster < device.max_cluster:  # exchanges are cheap: smaller tiles
            cluster = ceil_power(-(-tile.slots * row_bytes // (TILE_BYTES * 2 // 3)))
        if (cluster == 1 or sectors == 2) and problem.rows // tile.slots * cluster >= device.sms:
            if traits.transposed:  # two squares for each thread, and a warp that writes whole sectors
                lanes = ceil_power(-(-tile.vectors_in(problem.width) // (2 * cluster)))
                tile = tile.split(
                    lanes=clamp(lanes, max(8, floor_power(tile.lanes // 2)), max(8, tile.lanes))
                )
            yield from _in_shared_memory(problem, tile, cluster)
