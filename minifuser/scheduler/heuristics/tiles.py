"""The shapes of tiles whose neighbouring rows are neighbours in memory, and the tiles that stay on chip."""

import math
from collections.abc import Iterator

from minifuser.lowering.arrange import SECTOR_BYTES
from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.sizing import (
    HOISTED_BYTES,
    LARGE_BLOCK,
    MEDIUM_BLOCK,
    SQUARE_ELEMENTS,
    ceil_power,
    clamp,
    held_bytes,
    item_bytes,
    vector_bytes,
)
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import WORD_BYTES, stage_bytes
from minifuser.scheduler.schedule import Registers, Schedule, Shared, cluster_of, round_up
from minifuser.specialize.signature import VECTOR_BYTES

SHARE_BYTES = 37 * 1024  # of a tile, in one block: six take turns on an SM. Twice as many still pay
UNSHUFFLED_SHARE_BYTES = 56 * 1024  # without shuffles an exchange costs more, so it must serve more columns
REGISTER_SHARE_BYTES = 72 * 1024  # that leave room for two medium blocks on an SM; a large one has less
THREAD_BYTES = 128  # of a transposed tile
MAX_ITEMS = 32  # the code for each is written out
MAX_FILLING_ROWS = 128  # a tile grows no further to fill its sectors
FEW_ITEMS = 6  # with fewer, half the lanes have half the letters to add and as many loads in flight

ACROSS = Schedule(fastest="rows")


def teams_shuffle(traits: Traits) -> bool:
    """Whether a tile can have a power of two of teams, so that several lanes of each share a warp."""
    return traits.bundle.bit_count() == 1


def squares(traits: Traits) -> Schedule:
    """Vectors for tensors that lie both ways. A thread turns a square in its registers."""
    vector, row_vector = traits.natural_vector, traits.natural_row_vector
    side = math.isqrt(SQUARE_ELEMENTS)
    is_small = teams_shuffle(traits) and traits.bundle <= side * side * traits.column_store_itemsize
    if (
        vector * row_vector > SQUARE_ELEMENTS
        and traits.column_store_itemsize != 1
        and (traits.bundle == 1 or is_small)
    ):
        vector, row_vector = min(vector, side), min(row_vector, side)
    return ACROSS.split(vector=vector, row_vector=row_vector)


def across(traits: Traits, row_vector: int) -> Schedule:
    return ACROSS.split(row_vector=min(row_vector, traits.natural_row_vector))


def tile_of(traits: Traits, base: Schedule, sectors: int, threads: int) -> Schedule:
    """A block whose rows are whole bundles, and cover this many memory sectors or a little more."""
    rows, sector = math.lcm(traits.bundle, base.row_vector), SECTOR_BYTES * traits.full_vector // VECTOR_BYTES
    if (sectors > 2 or not traits.transposed) and math.lcm(rows, sector) <= MAX_FILLING_ROWS:
        rows = math.lcm(rows, sector)
    teams = rows * ceil_power(-(-sectors * sector // rows)) // base.row_vector
    return base.split(lanes=max(threads // teams, base.row_vector), teams=teams)


def side_by_side(s: Schedule, lanes: int) -> Schedule:
    """With neighbouring threads along the columns."""
    return s.split(lanes=lanes, teams=round_up(s.teams, max(1, WARP // lanes)))._replace(fastest="columns")


def filling_sectors(traits: Traits, s: Schedule) -> Schedule:
    """A store of part of a sector is several times slower, so lanes lie side by side if it takes that."""
    run = s.vector * traits.column_store_itemsize
    neighbours = s.lanes_in_warp if s.lanes_in_warp > 1 or s.row_vector == 1 else 2
    if not run or run * neighbours >= SECTOR_BYTES:
        return s
    return side_by_side(s, max(ceil_power(s.lanes * 2 // 3), SECTOR_BYTES // run))


def one_tile_for_each_sm(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Where narrow tiles about fill the device, they need no barrier across the grid."""
    traits = problem.traits
    tile = tile_of(traits, across(traits, 8 if teams_shuffle(traits) else 4), 2, LARGE_BLOCK)
    cluster = device.sms // -(-problem.rows // tile.slots)
    if cluster in (1, 2):
        if problem.width < FEW_ITEMS * tile.lanes * cluster:
            tile = tile.split(lanes=tile.lanes // 2)
        yield from _in_shared_memory(problem, tile.split(blocks=cluster_of(cluster)).covering(problem.width))


def held_tiles(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """The widest tile that one block can hold, or else a narrower one in a cluster. Stores need whole cache
    lines, since a sector at the end of a tile may be half in the next; loads do with less."""
    traits = problem.traits
    row_bytes = problem.width * sum(access.itemsize for access in traits.stageable)
    most = SHARE_BYTES if teams_shuffle(traits) else UNSHUFFLED_SHARE_BYTES
    enough = 4 if traits.row_alignment >= SECTOR_BYTES else 8
    enough = 2 if traits.transposed or not teams_shuffle(traits) else enough
    for sectors in (8, 4, 2, 1) if traits.transposed else (8, 4, 2):
        # Totals cost a thread the same for each of its rows, unless shuffles or vectors combine terms first.
        wide = teams_shuffle(traits) and sectors <= enough
        base = squares(traits) if traits.transposed else across(traits, 8 if wide else 4)
        tile = tile_of(traits, base, sectors, MEDIUM_BLOCK)
        tile_bytes = tile.slots * row_bytes
        cluster = clamp(ceil_power(-(-tile_bytes // most)), 1, device.max_cluster if sectors <= enough else 1)
        room = 2 * SHARE_BYTES if sectors == 1 or (sectors <= enough and not traits.transposed) else most
        if (
            sectors == 1 and traits.full_vector <= 4
        ):  # with so little arithmetic, a block can do without company
            room = device.shared_bytes
        if cluster > 1 and traits.transposed and vector_bytes(traits, base.split(vector=1)) < WORD_BYTES:
            return  # each narrow tile would fetch twice its sectors
        if tile_bytes <= cluster * room and problem.rows // tile.slots * cluster >= device.sms:
            held = _with_lanes(problem, tile.split(blocks=cluster_of(cluster)), tile_bytes // cluster)
            yield from _in_registers(traits, held)
            yield from _in_shared_memory(problem, held)


def _with_lanes(problem: Problem, s: Schedule, share_bytes: int) -> Schedule:
    traits = problem.traits
    if traits.transposed:
        lanes = ceil_power(share_bytes // (THREAD_BYTES * s.teams))
        s = s.split(lanes=clamp(lanes, max(s.row_vector, WARP // s.teams, 4), max(8, s.lanes)))
        s = filling_sectors(traits, s)._replace(online=s.cluster > 1 and not teams_shuffle(traits))
    elif s.items_to_cover(problem.width) > MAX_ITEMS // 2:
        s = s.split(lanes=2 * s.lanes)
    s = s.covering(problem.width)._replace(online=s.online and traits.online_exchanges < traits.exchanges)
    fewest = max(s.row_vector, -(-s.vectors_in(problem.width) // (s.cluster * s.items)))
    return s.split(lanes=fewest).covering(problem.width) if s.across_rows and s.lanes_in_warp == 1 else s


def _in_registers(traits: Traits, s: Schedule) -> Iterator[Schedule]:
    room = REGISTER_SHARE_BYTES if s.threads <= MEDIUM_BLOCK else REGISTER_SHARE_BYTES * 3 // 4
    fits = held_bytes(traits, s) * max(s.threads, MEDIUM_BLOCK) <= room and s.items <= MAX_ITEMS
    if fits and not traits.shared_by_rows and s.vector * s.row_vector <= SQUARE_ELEMENTS:
        yield s._replace(hold=Registers())


def _in_shared_memory(problem: Problem, s: Schedule) -> Iterator[Schedule]:
    weights = item_bytes(problem.traits.shared_by_rows, s) * s.items
    held = s._replace(
        hold=Shared(
            hoist=0 < weights <= HOISTED_BYTES * MEDIUM_BLOCK // max(s.threads, MEDIUM_BLOCK) // 2 * 2
        )
    )
    if held.items <= MAX_ITEMS and stage_bytes(problem.traits, held):
        yield held
