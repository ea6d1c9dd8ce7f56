"""The heuristics for kernels whose neighbouring threads take neighbouring rows."""

import math
from collections.abc import Iterator

from minifuser.lowering.arrange import MAX_TEAMS
from minifuser.scheduler.device import MAX_THREADS, WARP, DeviceModel
from minifuser.scheduler.heuristics.both_ways import large_tiles
from minifuser.scheduler.heuristics.rereading import fills_device, rereading
from minifuser.scheduler.heuristics.sizing import (
    FEW_TERMS,
    LARGE_BLOCK,
    MAX_STEP_ITEMS,
    SMALL_BLOCK,
    ceil_power,
    choose_vectors,
    clamp,
    fit_team,
    fits_registers,
    items_in_flight,
    vector_bytes,
)
from minifuser.scheduler.heuristics.tiles import (
    ACROSS,
    across,
    filling_sectors,
    held_tiles,
    one_tile_for_each_sm,
    teams_shuffle,
    tile_of,
)
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.resources import LINE_BYTES
from minifuser.scheduler.schedule import Registers, Reread, Schedule, Shared

LIGHT_STATE_BYTES = 32  # of a thread's accumulators, that leave it few enough registers for the largest block
MAX_UNALIGNED_TEAMS = 256  # each end of an unaligned tile splits a sector, so it should be wide
FULL_SM_ITEMS = 4  # loads in flight that fit the registers of a thread on a full SM
MANY_TILES = 8  # for each SM, so that the last ones leave few SMs idle
WELL_FILLED = 0.9  # the share of the teams of a few tiles that must have a row


def across_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    row_vectors = -(-problem.rows // base.row_vector)
    items = min(2 * items_in_flight(traits, base), MAX_STEP_ITEMS)
    teams = min(clamp(LINE_BYTES // vector_bytes(traits, base), 8, WARP), ceil_power(row_vectors))
    lanes = ceil_power(-(-problem.width // items))
    has_many_tiles = row_vectors >= device.sms * teams // 2
    if lanes * teams > SMALL_BLOCK and traits.reading_laps > 1 and has_many_tiles:
        yield from held_tiles(problem, device)
    if lanes * teams <= LARGE_BLOCK:
        yield fit_team(problem, base, lanes)
    if traits.reading_laps > 1:
        yield from one_tile_for_each_sm(problem, device)
        held = fit_team(problem, base, lanes, LARGE_BLOCK)
        if lanes * max(1, teams // 2) <= LARGE_BLOCK:
            yield held._replace(hold=Registers() if fits_registers(traits, held) else Shared())
        yield from held_tiles(problem, device)
    # Combining costs a thread the same for each of its rows, however few columns it has added.
    if problem.width * row_vectors < FEW_TERMS * device.sms * LARGE_BLOCK and base.row_vector > 4:
        base = base.split(row_vector=4)
    light = traits.row_state_bytes * base.row_vector <= LIGHT_STATE_BYTES and traits.reading_laps == 1
    threads = MAX_THREADS if light else LARGE_BLOCK
    teams = min(max(2 * teams, WARP // 2), WARP, ceil_power(row_vectors))
    if light and base.row_vector == 1 and row_vectors >= MANY_TILES * device.sms * 2 * WARP:
        wide = rereading(problem, device, base.split(lanes=threads // (2 * WARP), teams=2 * WARP))
        yield from (each.split(items=min(each.items, FULL_SM_ITEMS)) for each in wide)
    stepping = _evenly(problem, device, base.split(lanes=threads // teams, teams=teams))
    if traits.reading_laps == 1 and not fills_device(problem, device, stepping):
        yield from held_tiles(problem, device)  # many small blocks end together
    yield from rereading(problem, device, stepping)


def _evenly(problem: Problem, device: DeviceModel, s: Schedule) -> Schedule:
    """Each of a few tiles gets the same count of blocks, so all should be full."""
    traits, vectors = problem.traits, -(-problem.rows // s.row_vector)
    is_long = problem.width * vectors >= FEW_TERMS * device.sms * LARGE_BLOCK
    if vectors > device.sms * s.teams // 4 or not is_long:
        return s
    if s.row_vector == 1 and traits.reading_laps > 1:
        most = MAX_UNALIGNED_TEAMS
    elif vectors < WELL_FILLED * (vectors + -vectors % s.teams):
        most = WARP
    else:
        return s
    teams = -(-vectors // -(-vectors // most))
    teams += teams % 2 * (teams < vectors)  # whole sectors
    return s.split(teams=teams, lanes=max(s.row_vector, s.threads // teams))


def bundled(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits = problem.traits
    vector = traits.natural_vector if traits.transposed else 1
    base = tile_of(
        traits, across(traits, 8).split(vector=vector), 4 if not traits.transposed else 2, LARGE_BLOCK
    )
    if base.teams > WARP:
        base = tile_of(traits, across(traits, 4).split(vector=vector), 4, LARGE_BLOCK)
    if traits.transposed:
        yield from large_tiles(problem, device)
    elif traits.reading_laps > 1:
        yield from () if teams_shuffle(traits) else one_tile_for_each_sm(problem, device)
        yield from held_tiles(problem, device)
    yield from rereading(problem, device, filling_sectors(traits, base))
    yield from rereading(problem, device, base)
    row_vector = math.gcd(traits.bundle, traits.row_divisor) if traits.bundle > MAX_TEAMS else 1
    yield ACROSS.split(teams=traits.bundle // row_vector, row_vector=row_vector)._replace(hold=Reread())
