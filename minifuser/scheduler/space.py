"""A spread of the legal schedules of a problem, for tests and tuning."""

import itertools
import math
from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.legality import why_illegal
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.resources import stage_bytes
from minifuser.scheduler.schedule import (
    Aligned,
    Grid,
    Lagged,
    Mover,
    Once,
    Registers,
    Reread,
    Resident,
    Schedule,
    Shared,
    Shifted,
    Spans,
    Streamed,
    Tabled,
    cluster_of,
    round_up,
)

MAX_ELEMENTS_PER_THREAD = 256
MAX_BUNDLED_SLOTS = 512


def legal_schedules(problem: Problem, device: DeviceModel) -> list[Schedule]:
    variants = (variant for base in _layouts(problem) for variant in _variants(base, problem, device))
    candidates = itertools.chain(variants, _spans(problem))
    return [
        schedule for schedule in dict.fromkeys(candidates) if why_illegal(schedule, problem, device) is None
    ]


def _layouts(problem: Problem) -> Iterator[Schedule]:
    """Vectors and block shapes."""
    traits, full = problem.traits, problem.traits.full_vector
    vector, row_vector = traits.natural_vector, traits.natural_row_vector
    vectors: list[tuple[int, int, Mover]] = [
        (vector, row_vector, Aligned()),
        (vector, 1, Aligned()),
        (max(1, vector // 2), max(1, row_vector // 2), Aligned()),
    ]
    if vector < full and traits.columns_contiguous:
        vectors.append((full, 1, Shifted()))
    for (vector, row_vector, mover), threads in itertools.product(vectors, (64, 128, 256, 512, 1024)):
        base = Schedule().split(vector=vector, row_vector=row_vector)
        for lanes in (1 << power for power in range(threads.bit_length())):
            if traits.bundle > 1 and traits.columns_contiguous and not traits.transposed:
                teams = round_up(max(traits.bundle, threads // lanes), max(1, WARP // lanes))
                if lanes * vector < 2 * problem.width and teams * lanes < 2 * threads:
                    yield base.split(lanes=lanes, teams=teams)._replace(mover=mover)
            elif traits.bundle > 1:
                teams = threads // lanes * (traits.bundle // math.gcd(traits.bundle, row_vector))
                fitting = max(row_vector, min(threads // teams, -(-problem.width // vector)))
                if teams * row_vector <= max(MAX_BUNDLED_SLOTS, traits.bundle):
                    yield base.split(lanes=fitting, teams=teams)._replace(fastest="rows")
            elif lanes * vector < 2 * problem.width or lanes == 1:
                block = base.split(lanes=lanes, teams=threads // lanes)._replace(mover=mover)
                if traits.columns_contiguous or lanes >= WARP:
                    yield block
                if not traits.columns_contiguous or traits.transposed:
                    yield block._replace(fastest="rows")


def _spans(problem: Problem) -> Iterator[Schedule]:
    hoists = {False, bool(problem.traits.shared_by_rows)}
    for threads, power, hoist in itertools.product((64, 128, 256, 512), range(7), hoists):
        base = Schedule(hold=Shared(hoist), mover=Spans()).split(lanes=1 << power, teams=threads >> power)
        base = base.covering(problem.width)
        if base.lanes <= problem.width and base.items <= MAX_ELEMENTS_PER_THREAD // 4:
            yield from (base, *(base._replace(walk=Resident(prefetch)) for prefetch in range(3)))


def _variants(base: Schedule, problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Where the row waits, and who shares it."""
    traits = problem.traits
    onlines = (False, True) if traits.online_saves else (False,)
    for cluster, online in itertools.product((1, 2, 4, 8), onlines):
        team = base.split(blocks=cluster_of(cluster))._replace(online=online)
        for items in (1, 2, 4):
            stepping = team.split(items=items)._replace(hold=Reread())
            widest = stepping.split(blocks=Grid()) if traits.exchanges else stepping._replace(hold=Streamed())
            for reread in [stepping, widest] if cluster == 1 else [stepping]:
                yield reread
                if isinstance(reread.hold, Reread):
                    yield reread._replace(hold=Reread(warm=True))
                if items == 2:
                    yield reread._replace(walk=Tabled())
                if traits.reading_laps > 1 and (step_bytes := stage_bytes(traits, reread)):
                    kept = (device.shared_bytes * eighths // 8 // step_bytes for eighths in (3, 5, 6))
                    yield from (reread._replace(hold=Reread(steps, warm=steps % 2 == 1)) for steps in kept)
        if cluster == 1 and traits.reading_laps > 1 and traits.stageable:
            lagged = team.split(blocks=Grid())._replace(walk=Lagged(), hold=Shared())
            for items, blocks_per_sm in itertools.product((1, 2, 3, 4, 6, 8), (1, 2, 3)):
                yield lagged.split(items=items)._replace(blocks_per_sm=blocks_per_sm)
        held = team.covering(problem.width)
        if held.items * base.vector * base.row_vector > MAX_ELEMENTS_PER_THREAD:
            continue
        for hoist, is_resident in itertools.product({False, bool(traits.shared_by_rows)}, (False, True)):
            walks = [Resident(prefetch) for prefetch in range(4)] if is_resident else [Once()]
            yield held._replace(hold=Registers(hoist), walk=walks[0])
            if traits.stageable:
                yield from (held._replace(hold=Shared(hoist), walk=walk) for walk in walks)
