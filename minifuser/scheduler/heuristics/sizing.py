"""The budgets that all heuristics share, and the choices that they all begin with."""

from minifuser.lowering.arrange import Access
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import WORD_BYTES, patch_of
from minifuser.scheduler.schedule import Registers, Schedule, Shared, Shifted, Spans
from minifuser.specialize.signature import VECTOR_BYTES

SMALL_BLOCK = 128  # keeps the SMs evenly loaded to the end
MEDIUM_BLOCK = 256  # the largest of which two fit an SM with 128 registers
LARGE_BLOCK = 512  # the largest that leaves a thread 128 registers
BUSY_THREADS = 256  # on each SM; with fewer, latency matters more than bandwidth
FEW_TERMS = 16  # for each thread of a full device; with fewer, combining totals outweighs adding terms
LOADED_BYTES = 64  # in flight for each thread, enough to cover the latency of memory
HELD_BYTES = 192  # of a row, in one thread's registers
HOISTED_BYTES = 160  # of weights, in one thread's registers
SQUARE_ELEMENTS = 16  # that a thread transposes in its registers; larger squares take too many
MAX_ITEMS_IN_FLIGHT = 16  # each takes a register, however narrow it is
MAX_STEP_ITEMS = 8  # of a row that is read in steps
SHIFTED_VECTORS = 16  # in a row, to pay for its two edges; twice as many if weights are out of step with it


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
        return Schedule(fastest="rows").split(row_vector=traits.natural_row_vector)
    if traits.shared_by_rows:
        few_registers = traits.column_state_bytes or problem.width > 8 * LARGE_BLOCK * natural
        pays = (
            natural_bytes(traits) <= (4 if few_registers else 2)
            and problem.width >= 2 * SHIFTED_VECTORS * full
        )
    else:
        pays = natural < full and (problem.width >= SHIFTED_VECTORS * full or traits.reading_laps == 1)
        if natural < full and not pays:  # narrow rows share the kernels that move one word at a time
            natural = min(natural, max(1, full // 4))
    if pays and traits.shiftable:
        return Schedule(mover=Shifted()).split(vector=full)
    return Schedule().split(vector=natural)


def vector_bytes(traits: Traits, base: Schedule) -> int:
    return base.vector * base.row_vector * VECTOR_BYTES // traits.full_vector


def item_bytes(accesses: tuple[Access, ...], base: Schedule) -> int:
    return sum(patch_of(access, base).bytes for access in accesses)


def items_in_flight(traits: Traits, base: Schedule) -> int:
    return clamp(
        floor_power(LOADED_BYTES // max(item_bytes(traits.streamed, base), WORD_BYTES)),
        1,
        MAX_ITEMS_IN_FLIGHT,
    )


def held_bytes(traits: Traits, schedule: Schedule) -> int:
    """Of a row that waits in registers, in each thread."""
    carried = traits.carried_bytes * schedule.vector * schedule.row_vector
    return schedule.items * max(item_bytes(traits.streamed, schedule), carried)


def fits_registers(traits: Traits, schedule: Schedule) -> bool:
    return held_bytes(traits, schedule) <= HELD_BYTES


def fit_team(problem: Problem, base: Schedule, lanes: int, threads: int = SMALL_BLOCK) -> Schedule:
    """`base` with this many lanes, the items that hold a row in registers, and teams to fill `threads`. It
    hoists the weights if they fit."""
    fitted = base.split(lanes=lanes, teams=max(1, threads // lanes)).covering(problem.width)
    hoisted = item_bytes(problem.traits.shared_by_rows, base) * fitted.items
    hoist = 0 < hoisted <= (HOISTED_BYTES if lanes < LARGE_BLOCK else HOISTED_BYTES // 2)
    return fitted._replace(hold=Registers(hoist))


def fit_span(problem: Problem, items: int, threads: int) -> Schedule:
    """Spans, with up to about this many elements of a row for each thread."""
    element_bytes = max(1, sum(x.itemsize for x in problem.traits.span_loads + problem.traits.span_stores))
    lanes = ceil_power(-(-problem.width // clamp(HELD_BYTES // element_bytes, 1, items)))
    base = Schedule(hold=Shared(), mover=Spans()).split(lanes=lanes, teams=max(1, threads // lanes))
    return base.covering(problem.width)
