"""The heuristics for pointwise kernels, and for those whose neighbouring threads take neighbouring
columns."""

from collections.abc import Iterator

from minifuser.lowering.arrange import SECTOR_BYTES
from minifuser.scheduler.device import REGISTERS_PER_SM, WARP, DeviceModel
from minifuser.scheduler.heuristics.rereading import lagging, rereading
from minifuser.scheduler.heuristics.sizing import (
    BUSY_THREADS,
    LARGE_BLOCK,
    LOADED_BYTES,
    MEDIUM_BLOCK,
    SMALL_BLOCK,
    SQUARE_ELEMENTS,
    ceil_power,
    choose_vectors,
    clamp,
    fit_span,
    fit_team,
    fits_registers,
    floor_power,
    item_bytes,
    items_in_flight,
    natural_bytes,
    vector_bytes,
)
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import WORD_BYTES
from minifuser.scheduler.schedule import Registers, Resident, Schedule, Shared, Shifted, Streamed, cluster_of
from minifuser.specialize.signature import VECTOR_BYTES

POINTWISE_ITEMS = 4  # more only make fewer blocks
MAX_ITEM_BYTES = 400  # of loads: they leave a thread registers to compute in
MANY_SKIPPING = 8  # such loads take an element each, so a thread's vector only spreads them over more sectors
FEW_SKIPPING, SKIPPING_ITEMS = 4, 8  # the same for narrow loads, of which a thread then needs more in flight
RESAMPLED_LOADS = 100  # of a thread; each takes a register
HEAVY_OPS, HEAVY_ITEMS = 2, 3  # with so many costly ops, a thread has work while its later loads arrive
SPAN_ITEMS = 28  # elements of a row for each thread: enough to hide the block's two barriers
# The widths up to which a span beats narrow accesses: in vectors, or in elements by those accesses' bytes
# if there are weights, which a span reads an element at a time.
SPAN_VECTORS = 20
SPAN_WIDTHS = {1: 256, 2: 256, 4: 40, 8: 16}
SPAN_WAVES = 16  # elements for each busy thread; a smaller tensor waits for latency, which a span adds to
SHIFTED_ITEMS = 3  # of a light team, which reads its weights where it needs them
WELL_FILLED = 0.9  # the share of such a team's items that must lie inside the row
FEW_WAVES = 4  # of full SMs; in so few, each block's first load of its weights shows
WIDE_TEAM_ITEMS = 6  # that a thread may take so that its team has half the warps to wait for
STAGED_VECTORS = 16  # of a row, that one thread may hold in shared memory
MANY_ROWS = 8  # for each SM, so that small blocks can take turns
LONG_ROW_ITEMS = 32  # for each thread of a small block


def pointwise(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, threads = problem.traits, 2 * SMALL_BLOCK
    if traits.transposed:
        # Each thread turns a square in its registers; a warp covers whole sectors both ways.
        whole = Schedule().split(vector=traits.natural_vector, row_vector=traits.natural_row_vector)
        vector, row_vector = (fitting := _fitting(traits, whole)).vector, fitting.row_vector
        most_lanes = 8 if vector * row_vector > SQUARE_ELEMENTS else 16
        lanes = min(most_lanes, ceil_power(-(-problem.width // vector)))
        items = clamp(SQUARE_ELEMENTS // (whole.vector * whole.row_vector), 1, POINTWISE_ITEMS)
        squares = Schedule(hold=Streamed(), blocks_per_sm=1).split(vector=vector, row_vector=row_vector)
        yield squares.split(lanes=lanes, teams=16 * most_lanes // lanes, items=items)
    base = choose_vectors(problem)._replace(hold=Streamed())
    if not base.across_rows and base.mover != Shifted():
        base = _fitting(traits, base)
    if base.across_rows and any(x.resamples for x in traits.streamed):
        yield _resampling(problem, base)
    if base.across_rows:  # a folded run; see lowering/short_runs.py
        yield base.split(lanes=SMALL_BLOCK // WARP, teams=WARP, items=POINTWISE_ITEMS)
    elif traits.columns_contiguous and not traits.transposed:
        yield from _spans(problem, device)
    skipping = [x for x in traits.streamed if x.skips]
    if len(skipping) >= MANY_SKIPPING and base.mover != Shifted() and problem.rows == 1:
        vector = clamp(WORD_BYTES // skipping[0].itemsize, 1, base.vector)
        yield base.split(lanes=SMALL_BLOCK, items=2, vector=vector)
    count = base.vectors_in(problem.width)
    fills_device = problem.rows * count >= device.sms * device.threads_per_sm
    only_skips = len(skipping) == len(traits.streamed) >= FEW_SKIPPING and skipping[0].itemsize < WORD_BYTES
    if only_skips and fills_device and base.mover != Shifted() and problem.rows == 1:
        yield base.split(lanes=threads, items=SKIPPING_ITEMS, vector=1)
    items = clamp(items_in_flight(traits, base) // 2, 1, POINTWISE_ITEMS) if fills_device else 1
    is_heavy = traits.costly >= HEAVY_OPS and HEAVY_ITEMS * item_bytes(traits.streamed, base) <= LOADED_BYTES
    if fills_device and is_heavy and vector_bytes(traits, base) == VECTOR_BYTES:
        items, threads, base = max(items, HEAVY_ITEMS), SMALL_BLOCK, base._replace(blocks_per_sm=1)
    fewest = max(4, SECTOR_BYTES // vector_bytes(traits, base))
    lanes = threads if problem.rows == 1 else clamp(floor_power(count // (4 * items)), fewest, threads)
    yield base.split(lanes=lanes, teams=threads // lanes, items=min(items, -(-count // lanes)))


def _resampling(problem: Problem, base: Schedule) -> Schedule:
    """A thread's items share its rows' indices. Each load takes one element, so a longer vector would only
    spread a warp's loads over more sectors."""
    loads, row_vector = len(problem.traits.streamed), min(base.row_vector, 2)
    teams = min(WARP, ceil_power(-(-problem.rows // row_vector)))
    items = clamp(floor_power(RESAMPLED_LOADS // (row_vector * loads)), 1, 8)
    return base.split(row_vector=row_vector, teams=teams, lanes=SMALL_BLOCK // teams, items=items)


def _fitting(traits: Traits, s: Schedule) -> Schedule:
    """Narrower vectors, if an item has so many loads that they would spill."""
    while item_bytes(traits.streamed, s) > MAX_ITEM_BYTES and max(s.vector, s.row_vector) > 2:
        s = (
            s.split(vector=s.vector // 2)
            if s.vector > s.row_vector
            else s.split(row_vector=s.row_vector // 2)
        )
    return s


def _spans(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    """For narrow rows whose width allows only narrow accesses."""
    traits, full = problem.traits, problem.traits.full_vector
    if traits.shared_by_rows:
        widest = SPAN_WIDTHS.get(natural_bytes(traits), 0) * (full > 4)
    else:
        widest = SPAN_VECTORS * full * (natural_bytes(traits) < VECTOR_BYTES)
    if problem.width < widest and problem.rows * problem.width >= SPAN_WAVES * device.sms * BUSY_THREADS:
        yield fit_span(problem, SPAN_ITEMS, SMALL_BLOCK)


def _team_size(problem: Problem, base: Schedule) -> int:
    """Threads for one row. A team grows to a warp before its threads take more than a few items each."""
    count, items = base.vectors_in(problem.width), items_in_flight(problem.traits, base)
    # A fifth item is better than twice the lanes, a third of them idle.
    few = 5 if count >= WARP or problem.traits.shared_by_rows else 4
    lanes = ceil_power(-(-count // min(few, items + 1)))
    if lanes > WARP:
        lanes = max(WARP, ceil_power(-(-count // (items + max(1, items // 4)))))
    return max(lanes, min(floor_power(count), SECTOR_BYTES // VECTOR_BYTES))


def along_rows(problem: Problem, device: DeviceModel) -> Iterator[Schedule]:
    traits, base = problem.traits, choose_vectors(problem)
    count, lanes = base.vectors_in(problem.width), _team_size(problem, base)
    if problem.rows * lanes < device.sms * BUSY_THREADS and count <= 2 * LARGE_BLOCK:
        yield fit_team(problem, base, min(ceil_power(count), LARGE_BLOCK))
    yield from _spans(problem, device)
    if traits.shared_by_rows:
        yield from _with_costly_weights(problem, device, base, lanes)
    if lanes <= LARGE_BLOCK:
        yield fit_team(problem, base, lanes)
    yield from _in_a_cluster(problem, device, base, lanes)
    yield from lagging(problem, device, base.split(lanes=SMALL_BLOCK))
    is_long = count >= LONG_ROW_ITEMS * SMALL_BLOCK
    lanes = SMALL_BLOCK * (1 + is_long) if problem.rows >= MANY_ROWS * device.sms else LARGE_BLOCK
    yield from rereading(problem, device, base.split(lanes=lanes))


def _with_costly_weights(
    problem: Problem, device: DeviceModel, base: Schedule, lanes: int
) -> Iterator[Schedule]:
    """Weights that are wide or out of step cost more than the row, unless a resident team keeps them."""
    traits, full = problem.traits, problem.traits.full_vector
    count, is_shifted = base.vectors_in(problem.width), isinstance(base.mover, Shifted)
    if is_shifted:
        light = fit_team(problem, base, ceil_power(-(-count // SHIFTED_ITEMS)))._replace(hold=Registers())
        if light.lanes <= 2 * SMALL_BLOCK and count >= WELL_FILLED * light.lanes * light.items:
            yield light
    few_waves = problem.rows * lanes <= FEW_WAVES * device.sms * device.threads_per_sm
    if traits.stageable and (is_shifted or (lanes > LARGE_BLOCK and (base.vector < full or few_waves))):
        can_halve = lanes > 2 * SMALL_BLOCK and 2 * count <= WIDE_TEAM_ITEMS * lanes * (full // base.vector)
        team = lanes // 2 if can_halve else lanes
        cluster = clamp(team // SMALL_BLOCK, 1, device.max_cluster) if team > 2 * SMALL_BLOCK else 1
        in_block = team // cluster
        resident = fit_team(
            problem,
            base.split(blocks=cluster_of(cluster)),
            min(in_block, LARGE_BLOCK),
            max(SMALL_BLOCK, in_block),
        )
        weights = item_bytes(traits.shared_by_rows, base) * resident.items * resident.threads
        if (
            problem.rows * team >= FEW_WAVES * device.sms * BUSY_THREADS
            and weights <= REGISTERS_PER_SM * 3 // 2
        ):
            yield resident._replace(hold=Shared(hoist=True), walk=Resident(prefetch=1))


def _in_a_cluster(problem: Problem, device: DeviceModel, base: Schedule, lanes: int) -> Iterator[Schedule]:
    traits, count = problem.traits, base.vectors_in(problem.width)
    cluster = clamp(lanes // (LARGE_BLOCK if traits.shared_by_rows else SMALL_BLOCK), 1, device.max_cluster)
    if lanes > SMALL_BLOCK * cluster and -(-2 * count // lanes) <= WIDE_TEAM_ITEMS:
        lanes //= 2
    if traits.reading_laps > 1 and problem.rows * cluster * 2 >= device.sms:
        held = fit_team(problem, base.split(blocks=cluster_of(cluster)), min(lanes // cluster, LARGE_BLOCK))
        if (held.lanes < LARGE_BLOCK or traits.shared_by_rows) and fits_registers(traits, held):
            yield held._replace(hold=Registers())
        if held.items * vector_bytes(traits, base) <= STAGED_VECTORS * VECTOR_BYTES and traits.stageable:
            # A third exchange costs more than online statistics, and each warp sends a letter in each.
            if traits.exchanges > 2:
                held = fit_team(problem, held, MEDIUM_BLOCK)._replace(online=traits.online_exchanges < 3)
            yield held._replace(hold=Shared())
