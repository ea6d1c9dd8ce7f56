"""`Schedule`: how one kernel is laid over the GPU. Every legal schedule gives the right answer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from minifuser.lowering.arrange import Access
from minifuser.lowering.signature import VECTOR_BYTES
from minifuser.scheduler.device import MAX_THREADS, WARP, DeviceModel
from minifuser.scheduler.problem import Problem, Traits

BARRIER_BYTES = 16  # two mbarriers, at the start of shared memory
SPAN_ITEM_STEP = 4  # their items are single elements, so an exact count would take a kernel for each width


class Schedule(NamedTuple):
    """A team of threads works on `row_vector` rows at a time. Each of its threads takes `items` vectors of
    `vector` columns, which must just cover the row unless it is read again for each pass."""

    lanes: int  # a team's threads in one block
    teams: int  # in a block
    items: int
    vector: int = 1
    row_vector: int = 1
    across_rows: bool = False  # neighbouring threads take neighbouring rows, not neighbouring columns
    cluster: int = 1  # the blocks that a team spans, exchanging through distributed shared memory
    spread: bool = False  # a team spans a slice of the grid, exchanging through global memory
    hold: Literal["registers", "shared", "reread"] = "registers"  # where a row waits between passes
    # In shared memory: the current row and those being prefetched, or the first steps of a reread row.
    stages: int = 0
    row_loop: bool = False  # a resident grid walks the rows
    shifted: bool = False  # each row's vectors start at an aligned address, and its two edges move singly
    hoist: bool = False  # values that all rows share are loaded once, into registers
    online: bool = False  # see lowering/online.py
    blocks_per_sm: int = 0  # caps registers so that this many fit; a resident grid has no more
    spans: bool = False  # a block moves its rows through shared memory as one run of aligned vectors
    bundle: int = 1  # the neighbouring rows that share each total; see lowering/short_runs.py

    @property
    def threads(self) -> int:
        return self.lanes * self.teams

    @property
    def block_columns(self) -> int:
        return self.lanes * self.items * self.vector

    @property
    def lanes_in_warp(self) -> int:
        if not self.across_rows:
            return min(self.lanes, WARP)
        return 1 if WARP % self.teams else min(self.lanes, WARP // self.teams)

    @property
    def paired_lanes(self) -> bool:
        """Whether two lanes of a team sit side by side, so that a transposed store fills its sectors.
        Lanes that shuffle cannot, and a tile in shared memory is slower so."""
        transposes = self.across_rows and self.vector > 1 and self.row_vector > 1
        return transposes and self.hold == "reread" and self.lanes_in_warp == 1 and self.lanes % 2 == 0

    @property
    def warps(self) -> int:
        """That a team spans in one block."""
        return self.lanes // self.lanes_in_warp

    @property
    def slots(self) -> int:
        """The rows that a block works on at a time."""
        return self.teams * self.row_vector

    @property
    def prefetches(self) -> bool:
        return self.hold == "shared" and self.stages > 1

    @property
    def has_owners(self) -> bool:
        """Whether one thread combines each row's accumulators for all, at the price of a second barrier."""
        many_senders = self.spread or self.warps * self.cluster > 4
        return (self.bundle > 1 or (many_senders and self.row_vector > 1)) and self.lanes >= self.row_vector

    @property
    def edges(self) -> int:
        """The single elements of a shifted row that a thread may have to take."""
        return -(-2 * (self.vector - 1) * self.shifted // self.lanes)

    @property
    def item_step(self) -> int:
        return SPAN_ITEM_STEP if self.spans else 1

    def vectors_in(self, width: int) -> int:
        return width // self.vector if self.shifted else -(-width // self.vector)

    def items_to_cover(self, width: int) -> int:
        return round_up(-(-self.vectors_in(width) // (self.lanes * self.cluster)), self.item_step)

    def __str__(self) -> str:
        defaults = self._field_defaults
        shown = {name: value for name, value in self._asdict().items() if value != defaults.get(name)}
        return " ".join(name if value is True else f"{name}={value}" for name, value in shown.items())


@dataclass(frozen=True)
class Tile:
    """The elements of one tensor that belong to one item of one thread, moved `run` at a time."""

    rows: int
    columns: int
    run: int
    along_rows: bool
    itemsize: int
    unaligned: bool = False  # each run is cut out of two aligned ones

    @property
    def bytes(self) -> int:
        """In registers or shared memory, where a run takes whole words."""
        return self.rows * self.columns // self.run * max(4, self.run * self.itemsize)

    @property
    def copies_asynchronously(self) -> bool:
        return self.run * self.itemsize >= 4 and not self.unaligned


def tile_of(access: Access, schedule: Schedule) -> Tile:
    rows = schedule.row_vector if access.along_rows else 1
    columns = schedule.vector if access.along_columns else 1
    down, along = min(rows, access.along_rows), min(columns, access.along_columns)
    full = VECTOR_BYTES // access.itemsize
    if schedule.shifted:
        along = min(columns, full) if access.in_phase else 1
    if access.can_realign and columns >= full > 2 * along:
        return Tile(rows, columns, full, False, access.itemsize, unaligned=True)
    return Tile(rows, columns, max(down, along, 1), down > max(along, 1), access.itemsize)


class SharedLayout(NamedTuple):
    mailbox_bytes: int  # two take turns, if there is more than one exchange
    scratch_offset: int  # staged rows; after the row loop, the teams' column sums
    column_pitch: int
    total_bytes: int


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def stage_bytes(traits: Traits, schedule: Schedule) -> int:
    if schedule.spans:
        return sum(traits.span_loads) * schedule.items * schedule.threads
    tiles = (
        tile_of(access, schedule)
        for access in (traits.revisited if schedule.hold == "reread" else traits.stageable)
    )
    return sum(tile.bytes for tile in tiles if tile.copies_asynchronously) * schedule.items * schedule.threads


def shared_layout(traits: Traits, schedule: Schedule) -> SharedLayout:
    senders = schedule.warps * schedule.cluster
    if schedule.has_owners:
        senders = max(schedule.warps + schedule.cluster, schedule.spread * schedule.threads // schedule.slots)
    sends = senders > 1 or schedule.has_owners
    mailbox = round_up(sends * senders * schedule.slots * traits.row_state_bytes, VECTOR_BYTES)
    exchanges = traits.online_exchanges if schedule.online else traits.exchanges
    used_again = exchanges > 1 or schedule.row_loop or (schedule.spread and not schedule.has_owners)
    offset = round_up(BARRIER_BYTES + (2 if used_again else 1) * mailbox, 128)
    columns = schedule.block_columns + schedule.shifted * schedule.vector
    pitch = (columns + columns // WARP) | 1  # padded against bank conflicts
    staged = schedule.stages * stage_bytes(traits, schedule)
    staged += schedule.spans * sum(traits.span_stores) * schedule.items * schedule.threads
    scratch = max(staged, schedule.teams * pitch * traits.column_state_bytes)
    return SharedLayout(mailbox, offset, pitch, offset + scratch if mailbox or scratch else 0)


def _is_power_of_two(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0


def why_illegal(schedule: Schedule, problem: Problem, device: DeviceModel) -> str | None:
    s, traits = schedule, problem.traits
    in_warp = s.lanes_in_warp
    needed_items = s.items_to_cover(problem.width)
    shared = shared_layout(traits, s).total_bytes
    narrowest = min(traits.span_loads + traits.span_stores, default=1)
    rules = {
        "a block fits a launch": s.threads <= MAX_THREADS,
        "lanes that shuffle fill their warps": s.threads % WARP == 0 or (s.across_rows and in_warp == 1),
        "a team tiles its warps": _is_power_of_two(in_warp) and s.lanes % in_warp == 0,
        "a block's owners add up whole bundles": s.bundle == traits.bundle
        and (s.bundle == 1 or (s.has_owners and s.slots % s.bundle == 0)),
        "a span is dense, and starts at an aligned address": not s.spans
        or (bool(traits.span_loads) and s.teams * traits.column_divisor * narrowest % VECTOR_BYTES == 0),
        "a span waits in one block's shared memory, and is taken an element at a time": not s.spans
        or (s.hold, s.cluster, s.vector, s.row_vector, s.across_rows) == ("shared", 1, 1, 1, False),
        "vectors divide the innermost axes": traits.row_divisor % s.row_vector == 0
        and (s.shifted or traits.column_divisor % s.vector == 0),
        "only evenly spaced, contiguous rows can be shifted": not s.shifted
        or (traits.shiftable and s.row_vector == 1 and s.vector in (2, 4, 8, 16)),
        "the items of a held row just cover it": s.items == needed_items or s.hold == "reread",
        "only what waits in shared memory has stages": s.hold == "reread"
        or (s.stages > 0) == (s.hold == "shared"),
        "prefetching needs a next row": s.row_loop or not s.prefetches,
        "a cluster fits the device and shares a reduction": s.cluster == 1
        or (s.cluster <= device.max_cluster and traits.exchanges > 0 and not s.spread),
        "a spread team rereads its one row": not s.spread or (s.hold == "reread" and not s.row_loop),
        "a grid that exchanges is resident": not (s.spread and traits.exchanges)
        or problem.rows <= device.sms * s.slots,
        "column sums stay in one thread's registers": not traits.column_state_bytes
        or (s.row_loop and s.hold != "reread" and (s.cluster == 1 or s.teams == 1)),
        "only a row that is held can have hoisted values": not s.hoist or s.hold != "reread",
        "the blocks fit an SM": shared <= device.shared_bytes
        and s.blocks_per_sm <= device.resident_blocks(s.threads, shared),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)
