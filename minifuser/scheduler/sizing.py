"""The budgets that all heuristics share, and the choices that they all begin with."""

from minifuser.lowering.arrange import Access
from minifuser.lowering.signature import VECTOR_BYTES
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.schedule import Schedule, tile_of

SMALL_BLOCK = 128  # keeps the SMs evenly loaded to the end
LARGE_BLOCK = 512  # the largest that leaves a thread 128 registers
BUSY_THREADS = 256  # on each SM; with fewer, latency matters more than bandwidth
SECTOR_BYTES = 32  # the least that a team should take from a row at a time
LOADED_BYTES = 64  # in flight for each thread, enough to cover the latency of memory
HELD_BYTES = 192  # of a row, in one thread's registers
HOISTED_BYTES = 160  # of weights, in one thread's registers


def floor_power(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def ceil_power(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def clamp(count: int, low: int, high: int) -> int:
    return max(low, min(count, high))


def natural_bytes(traits: Traits) -> int:
    """The widest access that the width of the rows allows."""
    return traits.natural_vector * VECTOR_BYTES // traits.full_vector


def choose_vectors(problem: Problem) -> Schedule:
    """A schedule with only its vectors chosen."""
    traits = problem.traits
    full, natural = traits.full_vector, traits.natural_vector
    if not traits.columns_contiguous:
        return Schedule(1, 1, 1, row_vector=traits.natural_row_vector, across_rows=True)
    # A shifted row pays for its two edges, and for weights that are out of step with it.
    if traits.shared_by_rows:
        few_registers = traits.column_state_bytes or problem.width > 8 * LARGE_BLOCK * natural
        pays = natural_bytes(traits) <= (4 if few_registers else 2) and problem.width >= 32 * full
    else:
        pays = natural < full and (problem.width >= 16 * full or traits.reading_passes == 1)
        if natural < full and not pays:  # narrow rows share the kernels that move one word at a time
            natural = min(natural, max(1, full // 4))
    return Schedule(1, 1, 1, full, shifted=True) if pays and traits.shiftable else Schedule(1, 1, 1, natural)


def vector_bytes(traits: Traits, base: Schedule) -> int:
    return base.vector * base.row_vector * VECTOR_BYTES // traits.full_vector


def item_bytes(accesses: tuple[Access, ...], base: Schedule) -> int:
    return sum(tile_of(access, base).bytes for access in accesses)


def items_in_flight(traits: Traits, base: Schedule) -> int:
    return clamp(floor_power(LOADED_BYTES // max(item_bytes(traits.streamed, base), 4)), 1, 16)


def fits_registers(traits: Traits, schedule: Schedule) -> bool:
    carried = traits.carried_bytes * schedule.vector * schedule.row_vector
    return schedule.items * max(item_bytes(traits.streamed, schedule), carried) <= HELD_BYTES


def fit_team(problem: Problem, base: Schedule, lanes: int, threads: int = SMALL_BLOCK) -> Schedule:
    """`base` with this many lanes, the items that cover a row, and teams to fill `threads`. It hoists the
    weights if they fit."""
    items = base._replace(lanes=lanes).items_to_cover(problem.width)
    hoisted = item_bytes(problem.traits.shared_by_rows, base) * items
    hoist = 0 < hoisted <= (HOISTED_BYTES if lanes < LARGE_BLOCK else HOISTED_BYTES // 2)
    return base._replace(lanes=lanes, teams=max(1, threads // lanes), items=items, hoist=hoist)


def fit_span(problem: Problem, items: int, threads: int) -> Schedule:
    """Spans, with up to about this many elements of a row for each thread."""
    element_bytes = max(1, sum(problem.traits.span_loads + problem.traits.span_stores))
    lanes = ceil_power(-(-problem.width // clamp(HELD_BYTES // element_bytes, 1, items)))
    base = Schedule(lanes, max(1, threads // lanes), 1, hold="shared", stages=1, spans=True)
    return base._replace(items=base.items_to_cover(problem.width))
