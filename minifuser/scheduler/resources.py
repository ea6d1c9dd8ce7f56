"""The registers and shared memory that a schedule takes. Heuristics, legality and code generation all ask
here."""

from dataclasses import dataclass
from typing import NamedTuple

from minifuser.lowering.arrange import Access
from minifuser.scheduler.device import WARP
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.schedule import Grid, Lagged, Once, Schedule, Shifted, Spans, round_up
from minifuser.specialize.signature import VECTOR_BYTES

BARRIER_BYTES = 16  # two mbarriers, at the start of shared memory
LINE_BYTES = 128
WORD_BYTES = 4  # a register, and the least that an asynchronous copy moves
FEW_SENDERS = 4  # every thread can afford to read the letters of this many


@dataclass(frozen=True)
class Patch:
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
        return self.rows * self.columns // self.run * max(WORD_BYTES, self.run * self.itemsize)


def patch_of(access: Access, schedule: Schedule) -> Patch:
    rows = schedule.row_vector if access.along_rows else 1
    columns = schedule.vector if access.along_columns else 1
    down, along = min(rows, access.along_rows), min(columns, access.along_columns)
    full = VECTOR_BYTES // access.itemsize
    if isinstance(schedule.mover, Shifted):
        along = min(columns, full) if access.in_phase else 1
    if access.can_realign and columns >= full > 2 * along:
        return Patch(rows, columns, full, False, access.itemsize, unaligned=True)
    return Patch(rows, columns, max(down, along, 1), down > max(along, 1), access.itemsize)


def staged_loads(traits: Traits, schedule: Schedule) -> dict[Access, int]:
    """The loads that a stage of shared memory has room for, each with its bytes for one item."""
    if isinstance(schedule.mover, Spans):
        return {access: access.itemsize for access in traits.span_loads}
    patches = {access: patch_of(access, schedule) for access in schedule.hold.candidates(traits)}
    return {
        access: patch.bytes
        for access, patch in patches.items()
        if patch.run * patch.itemsize >= WORD_BYTES and not patch.unaligned
    }


def staged_stores(traits: Traits, schedule: Schedule) -> dict[Access, int]:
    return {access: access.itemsize for access in traits.span_stores if isinstance(schedule.mover, Spans)}


def stage_bytes(traits: Traits, schedule: Schedule) -> int:
    return sum(staged_loads(traits, schedule).values()) * schedule.items * schedule.threads


def has_owners(traits: Traits, s: Schedule) -> bool:
    """Whether one thread combines each row's accumulators for all, at the price of a second barrier."""
    many_senders = isinstance(s.blocks, Grid) or s.warps * s.cluster > FEW_SENDERS
    is_crowded = s.row_vector > 1 or (traits.bundle > 1 and s.across_rows)
    return many_senders and is_crowded and s.lanes >= s.row_vector


def letter_bytes(traits: Traits, schedule: Schedule) -> int:
    """Of global memory, for each block and each exchange across a grid; or for each piece, with marks."""
    letter = round_up(schedule.slots * traits.row_state_bytes, 8) * isinstance(schedule.blocks, Grid)
    return letter * (2 if isinstance(schedule.walk, Lagged) else 1)


class SharedLayout(NamedTuple):
    mailbox_bytes: int  # two take turns, if there is more than one exchange
    bundles_offset: int  # of two more, for the totals of bundles
    scratch_offset: int  # the stages; after the last tile, the teams' trailing sums
    column_pitch: int
    total_bytes: int


def shared_layout(traits: Traits, s: Schedule) -> SharedLayout:
    owners, is_grid = has_owners(traits, s), isinstance(s.blocks, Grid)
    senders = max(s.warps + s.cluster, is_grid * s.threads // s.slots) if owners else s.warps * s.cluster
    mailbox = round_up((senders > 1) * senders * s.slots * traits.row_state_bytes, VECTOR_BYTES)
    runs = (s.warps > 1) * s.warps * (1 if s.across_rows else s.items)  # each sends a letter in a scan
    mailbox = max(mailbox, round_up(runs * s.slots * traits.scan_bytes, VECTOR_BYTES))
    used_again = (
        traits.scan_bytes > 0
        or traits.summing_laps[s.online] > 1
        or not isinstance(s.walk, Once)
        or (is_grid and not owners)
    )
    bundles_offset = BARRIER_BYTES + (2 if used_again else 1) * mailbox
    offset = round_up(bundles_offset + (traits.bundle > 1) * 2 * s.slots * traits.row_state_bytes, LINE_BYTES)
    columns = s.block_columns + isinstance(s.mover, Shifted) * s.vector
    pitch = (columns + columns // WARP) | 1  # padded against bank conflicts
    staged = s.stages * stage_bytes(traits, s) + sum(staged_stores(traits, s).values()) * s.items * s.threads
    scratch = max(staged, s.teams * pitch * traits.column_state_bytes)
    is_used = mailbox or scratch or traits.bundle > 1
    return SharedLayout(mailbox, bundles_offset, offset, pitch, offset + scratch if is_used else 0)
