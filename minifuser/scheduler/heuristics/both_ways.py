"""The heuristic for reductions over tensors of which some lie along the rows, and some along the columns."""

import math
from collections.abc import Iterator

from minifuser.lowering.arrange import SECTOR_BYTES
from minifuser.scheduler.device import MAX_THREADS, WARP, DeviceModel
from minifuser.scheduler.heuristics.rereading import SERIAL_TERMS, keeping_steps, rereading
from minifuser.scheduler.heuristics.sizing import (
    FEW_TERMS,
    LARGE_BLOCK,
    SMALL_BLOCK,
    ceil_power,
    clamp,
    fit_team,
    fits_registers,
    floor_power,
    items_in_flight,
)
from minifuser.scheduler.heuristics.tiles import (
    across,
    filling_sectors,
    held_tiles,
    row_bytes,
    side_by_side,
    squares,
    tile_of,
)
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import WORD_BYTES
from minifuser.scheduler.schedule import Grid, Reread, Schedule, cluster_of

# The threads that an SM gets: as many as have the registers not to spill.
LARGE_SQUARE_THREADS = 320
SMALL_SQUARE_THREADS = 768


def both_ways(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, squares(problem.traits)
    # A warp takes whole sectors both ways.
    teams = clamp(floor_power(math.isqrt(WARP * base.vector // base.row_vector)), 4, WARP // 2)
    most_teams = max(4, base.vector * traits.column_store_itemsize or SMALL_BLOCK)
    items = max(3, items_in_flight(traits, base)) if traits.column_store_itemsize != 1 else 1
    lanes = min(ceil_power(-(-base.vectors_in(problem.width) // items)), LARGE_BLOCK // teams)
    threads = max(lanes * teams, clamp(lanes * most_teams, WARP, SMALL_BLOCK))
    held = filling_sectors(traits, fit_team(problem, base, lanes, threads)).covering(problem.width)
    if held.teams * row_bytes(traits, held) < SECTOR_BYTES:
        yield from held_tiles(problem, device)
    if held.items <= 2 * items and fits_registers(traits, held):
        yield held
    yield from large_tiles(problem, device)
    stepping = filling_sectors(traits, base.split(lanes=LARGE_BLOCK // teams, teams=teams))
    yield from rereading(problem, device, stepping)


def large_tiles(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits = problem.traits
    if traits.reading_laps == 1:
        return
    yield from held_tiles(problem, device)
    if problem.rows * problem.width < FEW_TERMS * device.sms * LARGE_BLOCK * traits.full_vector:
        return
    s, threads = _in_steps(traits)
    s = s._replace(hold=Reread(), online=traits.online_saves)
    s = s._replace(blocks_per_sm=max(1, threads // s.threads))
    blocks = s.blocks_per_sm * device.sms // -(-problem.rows // max(1, s.tile_rows(traits)))
    if blocks > 1:
        yield keeping_steps(problem, device, s.split(blocks=Grid()), blocks)
    cluster = clamp(floor_power(problem.width // (4 * s.block_columns)), 1, device.max_cluster)
    if problem.width <= SERIAL_TERMS * cluster * s.lanes * s.vector:
        yield keeping_steps(problem, device, s.split(blocks=cluster_of(cluster)), cluster)


def _in_steps(traits: Traits) -> tuple[Schedule, int]:
    """A block that moves long runs both ways, and the threads that an SM has room for."""
    vector, is_light = traits.natural_vector, len(traits.streamed) == 1

    def tile(row_vector: int, sectors: int) -> Schedule:
        return tile_of(traits, across(traits, row_vector).split(vector=vector), sectors, LARGE_BLOCK)

    def along(s: Schedule, lanes: int, items: int) -> Schedule:
        return side_by_side(s, min(lanes, floor_power(MAX_THREADS // s.teams))).split(items=items)

    if vector < traits.full_vector // 2:  # many narrow loads must be in flight
        if traits.natural_row_vector == 1:
            return along(tile(1, 2), WARP, 8), MAX_THREADS
        return (
            (along(tile(8, 4), WARP, 4), LARGE_BLOCK)
            if is_light
            else (along(tile(4, 4), WARP, 2), MAX_THREADS)
        )
    if row_bytes(traits, across(traits, 8)) < WORD_BYTES:
        return tile(1, 8).split(items=2), MAX_THREADS
    if not is_light:
        return along(tile(2, 4), 8 * traits.full_vector // vector, 1), SMALL_SQUARE_THREADS
    if vector == traits.full_vector and 2 * WARP % traits.bundle == 0:  # lanes shuffle
        return tile(8, 4), LARGE_BLOCK
    return along(tile(8, 16), 4 * traits.full_vector // vector, 2), LARGE_SQUARE_THREADS
