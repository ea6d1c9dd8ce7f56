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
LARGE_SHARE_BYTES = 56 * 1024  # without shuffles or whole vectors, an exchange must serve more columns
REGISTER_SHARE_BYTES = 72 * 1024  # that leave room for two medium blocks on an SM; a large one has less
THREAD_BYTES = 128  # of a transposed tile
MAX_ITEMS = 32  # the code for each is written out
MAX_FILLING_ROWS = 128  # a tile grows no further to fill its sectors
FEW_ITEMS = 6  # with fewer, half the lanes have half the letters to add and as many loads in flight

ACROSS = Schedule(fastest="rows")


def teams_shuffle(traits: Traits) -> bool:
    """Whether a tile can have a power of two of teams, so that several lanes of each share a warp."""
    return traits.bundle.bit_count() == 1


def row_bytes(traits: Traits, s: Schedule) -> int:
    """Of a vector of rows."""
    return vector_bytes(traits, s.split(vector=1))


def squares(traits: Traits) -> Schedule:
    """Vectors for tensors that lie both ways. A thread turns a square in its registers: a small one, if a
    warp can still write whole sectors."""
    vector, row_vector = traits.natural_vector, traits.natural_row_vector
    side, itemsize = math.isqrt(SQUARE_ELEMENTS), traits.column_store_itemsize or WORD_BYTES
    has_few_teams = teams_shuffle(traits) and traits.bundle <= SQUARE_ELEMENTS * itemsize
    if vector * row_vector > SQUARE_ELEMENTS and has_few_teams and itemsize > 1:
        vector, row_vector = min(vector, side), min(row_vector, side)
    elif vector == 1 and len(traits.streamed) > 1:
        row_vector = min(row_vector, side)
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
    neighbours = s.lanes_in_warp if s.lanes_in_warp > 1 or s.vector == 1 else 2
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
    """The widest tile that one block can hold, or else a narrower one in a cluster."""
    traits, enough = problem.traits, _enough_sectors(problem.traits)
    is_cheap = teams_shuffle(traits) and (traits.transposed or traits.row_alignment >= VECTOR_BYTES)
    share = SHARE_BYTES if is_cheap else LARGE_SHARE_BYTES
    for sectors in (8, 4, 2, 1) if traits.transposed else (8, 4, 2):
        # Totals cost a thread the same for each of its rows, unless shuffles or vectors combine terms first.
        wide = teams_shuffle(traits) and sectors <= enough
        base = squares(traits) if traits.transposed else across(traits, 8 if wide else 4)
        tile = tile_of(traits, base, sectors, MEDIUM_BLOCK)
        tile_bytes = tile.teams * tile.vectors_in(problem.width) * item_bytes(traits.stageable, tile)
        most = _largest_cluster(traits, tile, device) if sectors <= enough else 1
        cluster, room = clamp(ceil_power(-(-tile_bytes // share)), 1, most), share
        if sectors == 1 and traits.full_vector <= 4:  # with so little arithmetic, a block needs no company
            room = device.shared_bytes
        elif sectors <= (1 if traits.transposed else enough):
            room = 2 * SHARE_BYTES
        if tile_bytes <= cluster * room and problem.rows // tile.slots * cluster >= device.sms:
            held = _with_lanes(problem, tile.split(blocks=cluster_of(cluster)), tile_bytes // cluster)
            yield from _in_registers(traits, held)
            yield from _in_shared_memory(problem, held)


def _enough_sectors(traits: Traits) -> int:
    """Stores need a cache line, or two if a tile's ends split sectors. Loads do with less."""
    if traits.transposed or not teams_shuffle(traits):
        return 2
    return 4 if traits.row_alignment >= SECTOR_BYTES or traits.row_alignment <= WORD_BYTES else 8


def _largest_cluster(traits: Traits, tile: Schedule, device: DeviceModel) -> int:
    """Past these, it is faster to read a wide tile twice."""
    if traits.transposed and tile.vector >= 4 and row_bytes(traits, tile) < WORD_BYTES:
        return 1
    is_unshuffled = tile.vector * tile.row_vector > SQUARE_ELEMENTS and not teams_shuffle(traits)
    return max(1, device.max_cluster // (1 + is_unshuffled))


def _with_lanes(problem: Problem, s: Schedule, share_bytes: int) -> Schedule:
    traits = problem.traits
    if traits.transposed:
        lanes = ceil_power(share_bytes // (THREAD_BYTES * s.teams))
        s = s.split(lanes=clamp(lanes, max(s.row_vector, WARP // s.teams, 4), max(8, s.lanes)))
        s = filling_sectors(traits, s)
    elif s.items_to_cover(problem.width) > MAX_ITEMS // 2:
        s = s.split(lanes=2 * s.lanes)
    s = s.covering(problem.width)
    if s.lanes_in_warp > 1:
        return s
    # Without shuffles any count of lanes will do, and an exchange is worth saving.
    online = traits.transposed and s.cluster > 1 and traits.online_saves
    fewest = max(s.row_vector, -(-s.vectors_in(problem.width) // (s.cluster * s.items)))
    return s.split(lanes=fewest).covering(problem.width)._replace(online=online)


def _in_registers(traits: Traits, s: Schedule) -> Iterator[Schedule]:
    """If the row is all that they must hold, or its accesses are too narrow for shared memory."""
    room = REGISTER_SHARE_BYTES if s.threads <= MEDIUM_BLOCK else REGISTER_SHARE_BYTES * 3 // 4
    fits = held_bytes(traits, s) * max(s.threads, MEDIUM_BLOCK) <= room and s.items <= MAX_ITEMS
    is_small = s.vector * s.row_vector <= SQUARE_ELEMENTS and (s.across_rows or s.vector > 1)
    is_plain = is_small and not (traits.shared_by_rows or traits.carried_bytes)
    if fits and (is_plain or not stage_bytes(traits, s._replace(hold=Shared()))):
        yield s._replace(hold=Registers())


def _in_shared_memory(problem: Problem, s: Schedule) -> Iterator[Schedule]:
    weights = item_bytes(problem.traits.shared_by_rows, s) * s.items * max(s.threads, MEDIUM_BLOCK)
    held = s._replace(hold=Shared(hoist=0 < weights <= HOISTED_BYTES * MEDIUM_BLOCK))
    if held.items <= MAX_ITEMS and stage_bytes(problem.traits, held):
        yield held
