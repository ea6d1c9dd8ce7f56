"""A spread of the legal schedules of a problem, for tests and tuning sweeps."""

import itertools
import math
from collections.abc import Iterator

from minifuser.scheduler.device import WARP, DeviceModel
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.schedule import Schedule, stage_bytes, why_illegal

MAX_ELEMENTS_PER_THREAD = 256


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
    vectors = [
        (vector, row_vector, False),
        (vector, 1, False),
        (max(1, vector // 2), max(1, row_vector // 2), False),
    ]
    if vector < full and traits.columns_contiguous:
        vectors.append((full, 1, True))
    for (vector, row_vector, shifted), threads in itertools.product(vectors, (64, 128, 256, 512, 1024)):
        for lanes in (1 << power for power in range(threads.bit_length())):
            if traits.bundle > 1:
                teams = threads // lanes * (traits.bundle // math.gcd(traits.bundle, row_vector))
                fitting = max(row_vector, min(threads // teams, -(-problem.width // vector)))
                if teams * row_vector <= 512:
                    yield Schedule(fitting, teams, 1, vector, row_vector, True, bundle=traits.bundle)
            elif lanes * vector < 2 * problem.width or lanes == 1:
                base = Schedule(lanes, threads // lanes, 1, vector, row_vector, shifted=shifted)
                if traits.columns_contiguous or lanes >= WARP:
                    yield base
                if not traits.columns_contiguous or traits.transposed:
                    yield base._replace(across_rows=True)


def _spans(problem: Problem) -> Iterator[Schedule]:
    hoists = {False, bool(problem.traits.shared_by_rows)}
    for threads, power, hoist in itertools.product((64, 128, 256, 512), range(7), hoists):
        base = Schedule(1 << power, threads >> power, 1, hold="shared", stages=1, hoist=hoist, spans=True)
        base = base._replace(items=base.items_to_cover(problem.width))
        if base.lanes <= problem.width and base.items <= MAX_ELEMENTS_PER_THREAD // 4:
            yield from (base, *(base._replace(row_loop=True, stages=stages) for stages in (1, 2, 3)))


def _variants(base: Schedule, problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """Where the row waits, and who shares it."""
    traits = problem.traits
    onlines = (False, True) if traits.online_exchanges < traits.exchanges else (False,)
    for cluster, online in itertools.product((1, 2, 4, 8), onlines):
        team = base._replace(cluster=cluster, online=online)
        for items, spread in itertools.product((1, 2, 4), (False, True)):
            reread = team._replace(items=items, hold="reread", spread=spread)
            yield reread
            if traits.reading_passes > 1 and (step_bytes := stage_bytes(traits, reread)):
                yield from (
                    reread._replace(stages=device.shared_bytes * n // 8 // step_bytes) for n in (3, 5, 6)
                )
        items = team.items_to_cover(problem.width)
        if items * base.vector * base.row_vector > MAX_ELEMENTS_PER_THREAD:
            continue
        for hoist, row_loop in itertools.product({False, bool(traits.shared_by_rows)}, (False, True)):
            held = team._replace(items=items, hoist=hoist, row_loop=row_loop)
            yield held
            if traits.stageable:
                yield from (held._replace(hold="shared", stages=stages) for stages in (1, 2, 3, 4))
