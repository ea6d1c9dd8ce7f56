"""The heuristic for kernels that also sum over rows, as for a weight's gradient."""

from collections.abc import Iterator

from minifuser.lowering.arrange import SECTOR_BYTES
from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.heuristics.sizing import (
    HELD_BYTES,
    LARGE_BLOCK,
    LOADED_BYTES,
    MEDIUM_BLOCK,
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
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import WORD_BYTES
from minifuser.scheduler.schedule import Held, Resident, Schedule, Shared, Shifted, cluster_of
from minifuser.specialize.signature import VECTOR_BYTES

COLUMN_SUM_BYTES = 256  # of accumulators, in one thread's registers
PREFETCHED_BYTES = 36 * 1024  # on each SM; with more in flight, a resident grid gets slower
SPAN_ROW_BYTES = 256  # up to which a span beats narrow accesses; twice as many if those are below a word
MANY_REPEATED = 10  # values that two laps compute; the compiler keeps some in registers instead
MAX_TILE_ITEMS = 12  # the code of each is written out
FEW_TILES = 2  # for each SM; with fewer, wide tiles leave the device idle
MAX_SPAN_ITEMS = 16  # each has accumulators of its own

# What `_cost` adds to the time of moving the bytes, which is 1. For each row, over a thread's elements:
ROW_COST = 0.3  # its shuffles and its statistics
BARRIER_COST = 0.15  # if its team has several warps
LANE_COST = 0.0005  # for each lane to wait for
CLUSTER_COST = 0.2  # if its team has several blocks
PEER_COST = 0.02  # for each block to write to
EDGE_COST = 0.6  # its edges, if it is shifted
# For each share of the row by which a team overshoots it:
IDLE_COST = 0.25  # where instructions set the pace
IDLE_COST_AT_MEMORY_SPEED = 0.12
# Where memory sets the pace, it does best with few, wide loads in flight:
DEEP_LOADS_COST = 0.08  # for each further LOADED_BYTES
ONE_WARP_COST = 0.03
HALF_VECTOR_COST = 0.02
# Others:
PARTIALS_COST = 0.5  # of writing a full set of partial sums, shared among the rounds
OCCUPANCY_COST = 0.08  # for each COLUMN_SUM_BYTES of registers past half of that, as fewer threads fit
SPILL_COST = 0.3  # for each past all of it
LARGE_BLOCK_SPILL_COST = 2  # the same, where no smaller block can make room
ITEM_COST, FREE_ITEMS = 0.03, 5  # the code of each is written out
CROWD_COST = 0.04  # if more than four teams wait at each barrier
NARROW_COST = 0.01  # breaks a tie in favour of whole vectors
PART_SECTOR_COST = 0.1  # for each further request that a sector takes


def column_sum_capacity(state_bytes: int, device: DeviceModel) -> int:
    """The widest row whose column sums can stay on chip."""
    in_block = min(LARGE_BLOCK * COLUMN_SUM_BYTES, device.shared_bytes * 3 // 4)
    return floor_power(in_block // state_bytes) * device.max_cluster


def with_column_sums(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Idle lanes hold accumulators that others could use, so this searches for a tight fit."""
    traits, first = problem.traits, choose_vectors(problem)
    row_bytes, natural = problem.width * VECTOR_BYTES // traits.full_vector, natural_bytes(traits)
    if natural < VECTOR_BYTES and row_bytes <= SPAN_ROW_BYTES * (2 if natural < 4 else 1):
        items = clamp(COLUMN_SUM_BYTES // 2 // traits.column_state_bytes, 1, MAX_SPAN_ITEMS)
        spans = fit_span(problem, items, 2 * SMALL_BLOCK)
        yield spans._replace(walk=Resident(prefetch=1), hold=Shared(hoist=bool(traits.shared_by_rows)))
    if traits.transposed and traits.columns_contiguous and traits.full_vector > 4:
        # A tensor that lies the other way is read a word at a time, not half a word.
        first = Schedule().split(vector=min(4, traits.column_divisor), row_vector=min(2, traits.row_divisor))
    elif not traits.columns_contiguous:
        yield from _in_wide_tiles(problem, device)
    for preferred in dict.fromkeys((first, Schedule().split(vector=traits.natural_vector))):
        for fitted in sorted(_fits(problem, device, preferred), key=lambda s: _cost(problem, device, s)):
            sums = _sum_bytes(traits, fitted)
            if sums > 2 * COLUMN_SUM_BYTES or (fitted.across_rows and fitted.teams < 4):
                continue
            # Half a block: if it needs over 128 registers, or if no barrier ties its teams anyway.
            is_free = fitted.lanes <= WARP and not fitted.across_rows
            if sums > (COLUMN_SUM_BYTES // 4 if is_free else COLUMN_SUM_BYTES) or (
                is_free and _is_narrow(traits, fitted)
            ):
                fitted = fitted.split(teams=max(1, fitted.teams // 2))
            if traits.stageable and not (fitted.across_rows or traits.transposed):
                yield from _prefetching(problem, fitted)
            yield fitted
            yield fitted.split(teams=max(1, WARP // fitted.lanes))


def _in_wide_tiles(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Across rows, a thread needs many columns to pay for each row's exchange, and a tile must be wide enough
    to fill its sectors. Where no block can have both, a cluster divides the columns."""
    traits, row_vector = problem.traits, min(4, problem.traits.natural_row_vector)
    vector = min(traits.natural_vector, 4 if row_vector > 1 else 2) if traits.transposed else 1
    base = Schedule(fastest="rows", walk=Resident()).split(vector=vector, row_vector=row_vector)
    most = min(
        HELD_BYTES // max(1, _live_bytes(traits, base)), COLUMN_SUM_BYTES // 2 // _sum_bytes(traits, base)
    )
    lanes = max(4, ceil_power(-(-base.vectors_in(problem.width) // clamp(most, 1, MAX_TILE_ITEMS))))
    is_aligned = traits.row_alignment >= SECTOR_BYTES and lanes > WARP
    teams = 8 if traits.transposed or is_aligned or vector_bytes(traits, base) == VECTOR_BYTES else 16
    is_large = lanes * teams == LARGE_BLOCK or (
        lanes * teams > LARGE_BLOCK and vector_bytes(traits, base) <= WORD_BYTES
    )
    threads = LARGE_BLOCK if is_large and not traits.transposed else MEDIUM_BLOCK
    cluster = max(1, lanes * teams // threads)
    is_staged = cluster > 2 and vector_bytes(traits, base) == VECTOR_BYTES and not traits.transposed
    if is_staged:  # it takes twice the items
        lanes, cluster = lanes // 2, cluster // 2
    s = fit_team(problem, base.split(blocks=cluster_of(cluster)), lanes // cluster, threads)
    is_short = lanes <= WARP // 2 and traits.full_vector <= 4 and not traits.transposed  # any tile is wide
    if not is_short and problem.rows * cluster >= FEW_TILES * device.sms * s.slots:
        yield s._replace(walk=Resident(prefetch=1), hold=Shared(hoist=True)) if is_staged else s


def _live_bytes(traits: Traits, s: Schedule) -> int:
    """Of one item, between laps."""
    return item_bytes(traits.streamed, s) + traits.carried_bytes * s.vector * s.row_vector


def _fits(problem: Problem, device: DeviceModel, preferred: Schedule) -> Iterator[Schedule]:
    """Teams of each size, with these vectors or with half of them."""
    bases = [preferred._replace(walk=Resident())]
    if preferred.vector > 4 or isinstance(preferred.mover, Shifted) or preferred.row_vector > 2:
        bases.append(
            bases[0].split(vector=-(-preferred.vector // 2), row_vector=-(-preferred.row_vector // 2))
        )
    for base in bases:
        for cluster in (1 << power for power in range(device.max_cluster.bit_length())):
            team = base.split(blocks=cluster_of(cluster))
            fewest, threads = (SMALL_BLOCK, WARP) if cluster > 1 else (1, LARGE_BLOCK)
            for power in range(fewest.bit_length() - 1, LARGE_BLOCK.bit_length()):
                yield fit_team(problem, team, 1 << power, threads)


def _is_narrow(traits: Traits, s: Schedule) -> bool:
    """Whether it loads less than a word at a time, and so a warp should take neighbours."""
    return not s.across_rows and vector_bytes(traits, s) < WORD_BYTES


def _sum_bytes(traits: Traits, schedule: Schedule) -> int:
    return traits.column_state_bytes * schedule.items * schedule.vector


def _prefetching(problem: Problem, s: Schedule) -> Iterator[Schedule]:
    """`s` with the next row on its way to shared memory, if that helps."""
    assert isinstance(s.hold, Held)
    traits, sums, shared = problem.traits, _sum_bytes(problem.traits, s), Shared(s.hold.hoist)
    loaded, is_shifted = item_bytes(traits.streamed, s) * s.items, isinstance(s.mover, Shifted)
    must = sums + loaded > COLUMN_SUM_BYTES + HELD_BYTES // 2 or is_shifted or s.cluster > 2
    # Narrow vectors and rows that a part of a warp holds keep enough loads in flight by themselves.
    if not must and (vector_bytes(traits, s) < 8 or (s.lanes < WARP and sums + loaded <= COLUMN_SUM_BYTES)):
        return
    light = sums <= COLUMN_SUM_BYTES // 4 and loaded <= LOADED_BYTES // 2  # it fits 64 registers
    if light or s.lanes <= SMALL_BLOCK:  # while one block waits at a barrier, another works
        s = s.split(teams=min(s.teams, max(1, 2 * SMALL_BLOCK // s.lanes)))
    in_flight = s.teams * problem.width * sum(access.itemsize for access in traits.stageable) / s.cluster
    room = (1 + light) * LARGE_BLOCK // s.threads if sums <= COLUMN_SUM_BYTES else 1
    s = s._replace(hold=shared, blocks_per_sm=clamp(int(PREFETCHED_BYTES / in_flight + 0.75), 1, room))
    wide = vector_bytes(traits, s) == VECTOR_BYTES and not is_shifted
    if wide and s.threads == LARGE_BLOCK and s.teams > 1 and loaded <= LOADED_BYTES:
        yield s._replace(walk=Resident(prefetch=2))  # a lone block has nothing else to cover its barriers
    yield s._replace(walk=Resident(prefetch=1))


def _cost(problem: Problem, device: DeviceModel, s: Schedule) -> float:
    """An estimate of time, relative to that of moving the bytes."""
    traits, sums, is_shifted = problem.traits, _sum_bytes(problem.traits, s), isinstance(s.mover, Shifted)
    lanes, teams, cluster, across_rows = s.lanes, s.teams, s.cluster, s.across_rows
    loaded, moved = item_bytes(traits.streamed, s) * s.items, vector_bytes(traits, s)
    carried = (
        max(traits.carried_bytes, WORD_BYTES * (traits.repeated > MANY_REPEATED))
        * s.items
        * s.vector
        * s.row_vector
    )
    registers = max(sums + carried, loaded * (3 if across_rows else 2)) / COLUMN_SUM_BYTES
    side_by_side = (teams / 4 if across_rows else lanes) * moved
    third_of_a_row = problem.width * VECTOR_BYTES / traits.full_vector / 3
    wanted = SECTOR_BYTES if across_rows else min(SECTOR_BYTES, third_of_a_row)
    wanted = 2 * SECTOR_BYTES if _is_narrow(traits, s) and problem.width > WARP else wanted
    rounds = max(problem.rows * lanes * cluster / (s.row_vector * device.sms * LARGE_BLOCK), 0.25)
    exchange = ROW_COST + BARRIER_COST * (lanes > WARP) + LANE_COST * lanes
    exchange = exchange + CLUSTER_COST * (cluster > 1) + PEER_COST * cluster
    block_share = cluster * s.threads / (device.sms * LARGE_BLOCK)  # of the device
    idle = s.block_columns * cluster / problem.width - 1
    if lanes < WARP or across_rows or traits.transposed or is_shifted:
        fit = IDLE_COST * idle
    else:
        fit = IDLE_COST_AT_MEMORY_SPEED * idle + DEEP_LOADS_COST * max(0, loaded / LOADED_BYTES - 1)
        fit += ONE_WARP_COST * (lanes == WARP) + HALF_VECTOR_COST * (s.vector < traits.full_vector)
    return (
        1
        + fit
        + (exchange + EDGE_COST * is_shifted) / (s.items * s.vector * s.row_vector)
        + EDGE_COST * is_shifted * max(0, s.vector / teams - 1) * block_share  # blocks come in whole periods
        + PARTIALS_COST * min(1, sums / COLUMN_SUM_BYTES) / rounds
        + OCCUPANCY_COST * max(0, registers - 0.5)
        + (LARGE_BLOCK_SPILL_COST if lanes >= LARGE_BLOCK else SPILL_COST) * max(0, registers - 1)
        + ITEM_COST * max(0, s.items - FREE_ITEMS)
        + CROWD_COST * (lanes > WARP and teams > 4 and not across_rows)
        + NARROW_COST * (moved < VECTOR_BYTES and not across_rows)
        + PART_SECTOR_COST * max(0, wanted / side_by_side - 1)
    )
