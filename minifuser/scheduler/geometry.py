"""The launch parameters of a schedule for given sizes. They are not part of a kernel's source."""

import math
from typing import NamedTuple

from minifuser.errors import CompileError
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.resources import letter_bytes
from minifuser.scheduler.schedule import Grid, Lagged, Resident, Schedule, Shifted, Streamed, round_up

FINISH_THREADS = 512
MAX_FINISH_SLICES = 64  # leaves 8 neighbouring columns to each slice: whole memory sectors
PARTIALS_PER_THREAD = 4
IDLE_SHARE = 16  # a deep prefetch saturates memory with one block in this many left out


class Geometry(NamedTuple):
    """The grid is groups x `chunks` x `blocks`. Kernels get all but the last three as parameters."""

    tiles: int  # in a group; a block works on one at a time
    chunks: int  # the blocks that divide a group's tiles among them
    blocks: int  # that share each row
    steps: int  # that they take along a row
    slices: int  # the threads that share a column when partial sums are finished
    all_slices: int  # the same, for sums over all groups
    grid: int
    finish_grid: int
    scratch_bytes: int


def launch_geometry(
    traits: Traits, schedule: Schedule, resident_blocks: int, groups: int, rows: int, width: int
) -> Geometry:
    tiles = chunks = -(-rows // schedule.tile_rows(traits))
    steps_alone = -(-schedule.vectors_in(width) // (schedule.lanes * schedule.items))
    letter = letter_bytes(traits, schedule)
    if isinstance(schedule.walk, Lagged):
        pieces = tiles * steps_alone
        if steps_alone > Lagged.ROUNDS * resident_blocks:  # they would wait for each other for ever
            raise CompileError(f"only {resident_blocks} blocks fit the GPU, too few for `{schedule}`")
        return Geometry(tiles, tiles, steps_alone, 1, 1, 1, min(pieces, resident_blocks), 0, pieces * letter)
    blocks = steps_alone if isinstance(schedule.hold, Streamed) else schedule.cluster
    if isinstance(schedule.blocks, Grid):
        blocks = min(steps_alone, max(1, resident_blocks // tiles))
    if isinstance(schedule.walk, Resident):
        if schedule.walk.prefetch > 1:
            resident_blocks -= resident_blocks // IDLE_SHARE
        chunks = max(1, resident_blocks // (blocks * groups))
        chunks = -(-tiles // -(-tiles // chunks))  # the fewest that need no extra round
        # All the rows of a team must start at the same alignment.
        if isinstance(schedule.mover, Shifted) and chunks < tiles:
            period = schedule.vector // math.gcd(schedule.vector, schedule.tile_rows(traits))
            fits = round_up(chunks, period) * blocks * groups <= resident_blocks
            chunks = round_up(chunks, period) if fits else max(period, chunks - chunks % period)
    slices, all_slices = _slices(chunks), _slices(groups * chunks)
    finish_grid = groups * -(-width * slices // FINISH_THREADS) if traits.column_state_bytes else 0
    if traits.sums_all_groups:
        finish_grid += -(-width * all_slices // FINISH_THREADS)
    steps, grid = -(-steps_alone // blocks), groups * chunks * blocks
    scratch = groups * chunks * width * traits.column_state_bytes + grid * letter * traits.exchanges
    return Geometry(tiles, chunks, blocks, steps, slices, all_slices, grid, finish_grid, scratch)


def _slices(partials: int) -> int:
    return min(MAX_FINISH_SLICES, 1 << ((partials - 1) // PARTIALS_PER_THREAD).bit_length())
