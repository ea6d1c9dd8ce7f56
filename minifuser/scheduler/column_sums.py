"""The heuristic for kernels that also sum over rows, as for a weight's gradient."""

from collections.abc import Iterator

from minifuser.lowering.signature import VECTOR_BYTES
from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.schedule import Schedule
from minifuser.scheduler.sizing import (
    HELD_BYTES,
    LARGE_BLOCK,
    LOADED_BYTES,
    SECTOR_BYTES,
    SMALL_BLOCK,
    choose_vectors,
    clamp,
    fit_span,
    fit_team,
    floor_power,
    item_bytes,
    natural_bytes,
    vector_bytes,
)

COLUMN_SUM_BYTES = 256  # of accumulators, in one thread's registers
PREFETCHED_BYTES = 36 * 1024  # on each SM; with more in flight, a resident grid gets slower


def column_sum_capacity(state_bytes: int, device: DeviceModel) -> int:
    """The widest row whose column sums can stay on chip."""
    in_block = min(LARGE_BLOCK * COLUMN_SUM_BYTES, device.shared_bytes * 3 // 4)
    return floor_power(in_block // state_bytes) * device.max_cluster


def with_column_sums(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Idle lanes hold accumulators that others could use, so this searches for a tight fit."""
    traits, first = problem.traits, choose_vectors(problem)
    natural = Schedule(1, 1, 1, traits.natural_vector)
    row_bytes = problem.width * VECTOR_BYTES // traits.full_vector
    if natural_bytes(traits) < VECTOR_BYTES and row_bytes <= (512 if natural_bytes(traits) < 4 else 256):
        items = clamp(COLUMN_SUM_BYTES // 2 // traits.column_state_bytes, 1, 16)
        spans = fit_span(problem, items, 2 * SMALL_BLOCK)
        yield spans._replace(stages=2, row_loop=True, hoist=bool(traits.shared_by_rows))
    if traits.transposed and traits.columns_contiguous and traits.full_vector > 4:
        # A tensor that lies the other way is read a word at a time, not half a word.
        first = Schedule(1, 1, 1, min(4, traits.column_divisor), min(2, traits.row_divisor))
    for preferred in dict.fromkeys((first, natural)):
        bases = [preferred]
        if preferred.vector > 4 or preferred.shifted or preferred.row_vector > 2:
            bases.append(
                preferred._replace(vector=-(-preferred.vector // 2), row_vector=-(-preferred.row_vector // 2))
            )
        fits = [
            fit_team(
                problem,
                base._replace(cluster=1 << cluster, row_loop=True),
                1 << lanes,
                WARP if cluster else LARGE_BLOCK,
            )
            for base in bases
            for cluster in range(device.max_cluster.bit_length())
            for lanes in range(7 if cluster else 0, LARGE_BLOCK.bit_length())
        ]
        for fitted in sorted(fits, key=lambda each: _column_sum_cost(problem, device, each)):
            sums = _sum_bytes(traits, fitted)
            if sums > 2 * COLUMN_SUM_BYTES or (fitted.across_rows and fitted.teams < 4):
                continue
            # Half a block: if it needs over 128 registers, or if no barrier ties its teams anyway.
            if sums > COLUMN_SUM_BYTES or (
                fitted.lanes <= WARP and not fitted.across_rows and sums > COLUMN_SUM_BYTES // 4
            ):
                fitted = fitted._replace(teams=max(1, fitted.teams // 2))
            if traits.stageable and not (fitted.across_rows or traits.transposed):
                yield from _prefetching(problem, fitted)
            yield fitted
            yield fitted._replace(teams=max(1, WARP // fitted.lanes))


def _sum_bytes(traits: Traits, schedule: Schedule) -> int:
    return traits.column_state_bytes * schedule.items * schedule.vector


def _prefetching(problem: Problem, s: Schedule) -> Iterator[Schedule]:
    """`s` with the next row on its way to shared memory, if that helps."""
    traits, sums = problem.traits, _sum_bytes(problem.traits, s)
    loaded = item_bytes(traits.streamed, s) * s.items
    must = sums + loaded > COLUMN_SUM_BYTES + HELD_BYTES // 2 or s.shifted or s.cluster > 2
    # Narrow vectors and rows that a part of a warp holds keep enough loads in flight by themselves.
    if not must and (vector_bytes(traits, s) < 8 or (s.lanes < WARP and sums + loaded <= COLUMN_SUM_BYTES)):
        return
    light = sums <= COLUMN_SUM_BYTES // 4 and loaded <= LOADED_BYTES // 2  # it fits 64 registers
    if light or s.lanes <= SMALL_BLOCK:  # while one block waits at a barrier, another works
        s = s._replace(teams=min(s.teams, max(1, 2 * SMALL_BLOCK // s.lanes)))
    in_flight = s.teams * problem.width * sum(access.itemsize for access in traits.stageable) / s.cluster
    room = (1 + light) * LARGE_BLOCK // s.threads if sums <= COLUMN_SUM_BYTES else 1
    s = s._replace(
        hold="shared", stages=2, blocks_per_sm=clamp(int(PREFETCHED_BYTES / in_flight + 0.75), 1, room)
    )
    wide = vector_bytes(traits, s) == VECTOR_BYTES and not s.shifted
    if wide and s.threads == LARGE_BLOCK and s.teams > 1 and loaded <= LOADED_BYTES:
        yield s._replace(stages=3)  # a lone block has nothing else to cover its barriers
    yield s


def _column_sum_cost(problem: Problem, device: DeviceModel, s: Schedule) -> float:
    """An estimate of time, relative to that of moving the bytes."""
    traits, sums = problem.traits, _sum_bytes(problem.traits, s)
    loaded = item_bytes(traits.streamed, s) * s.items
    registers = max(sums, loaded * (3 if s.across_rows else 2)) / COLUMN_SUM_BYTES
    side_by_side = (s.teams / 4 if s.across_rows else s.lanes) * vector_bytes(traits, s)
    wanted = (
        SECTOR_BYTES
        if s.across_rows
        else min(SECTOR_BYTES, problem.width * VECTOR_BYTES / traits.full_vector / 3)
    )
    rounds = max(problem.rows * s.lanes * s.cluster / (s.row_vector * device.sms * LARGE_BLOCK), 0.25)
    exchange = 0.3 + 0.15 * (s.lanes > WARP) + 0.0005 * s.lanes + 0.2 * (s.cluster > 1) + 0.02 * s.cluster
    block_share = s.cluster * s.threads / (device.sms * LARGE_BLOCK)  # of the device
    idle = s.block_columns * s.cluster / problem.width - 1
    if s.lanes < WARP or s.across_rows or traits.transposed or s.shifted:
        fit = 0.25 * idle
    else:  # memory sets the pace of these, and does best with few, wide loads in flight
        fit = 0.12 * idle + 0.08 * max(0, loaded / LOADED_BYTES - 1)
        fit += 0.03 * (s.lanes == WARP) + 0.02 * (s.vector < traits.full_vector)
    return (
        1
        + fit
        + (exchange + 0.6 * s.shifted) / (s.items * s.vector * s.row_vector)  # the work of each row
        + 0.6 * s.shifted * max(0, s.vector / s.teams - 1) * block_share  # blocks come in whole periods
        + 0.5 * min(1, sums / COLUMN_SUM_BYTES) / rounds  # writing the partial sums
        + 0.08 * max(0, registers - 0.5)  # fewer threads fit
        + (2 if s.lanes >= LARGE_BLOCK else 0.3) * max(0, registers - 1)  # and then registers spill
        + 0.03 * max(0, s.items - 5)
        + 0.04 * (s.lanes > WARP and s.teams > 4 and not s.across_rows)  # many teams wait at each barrier
        + 0.01 * (vector_bytes(traits, s) < VECTOR_BYTES and not s.across_rows)
        + 0.1 * max(0, wanted / side_by_side - 1)
    )
