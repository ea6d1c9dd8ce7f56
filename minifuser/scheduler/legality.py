"""The rules that every schedule must keep. Each `Choice` adds its own."""

from minifuser.scheduler.device import MAX_THREADS, WARP, DeviceModel
from minifuser.scheduler.problem import Problem
from minifuser.scheduler.resources import shared_layout
from minifuser.scheduler.schedule import Aligned, Held, OneBlock, Resident, Rules, Schedule, Streamed


def why_illegal(schedule: Schedule, problem: Problem, device: DeviceModel) -> str | None:
    """The first rule that it breaks."""
    for rules in (*(choice.rules for choice in schedule.choices), _common_rules):
        for rule, holds in rules(schedule, problem, device).items():
            if not holds:
                return rule
    return None


def _common_rules(s: Schedule, problem: Problem, device: DeviceModel) -> Rules:
    traits, rows, in_warp = problem.traits, s.splits[0], s.lanes_in_warp
    shared = shared_layout(traits, s).total_bytes
    keeps_columns = isinstance(s.walk, Resident) and isinstance(s.hold, Held)
    keeps_columns &= 1 in (s.cluster, s.teams) or s.mover == Aligned()
    return {
        "a block fits a launch": s.threads <= MAX_THREADS,
        "lanes that shuffle fill their warps": s.threads % WARP == 0 or (s.across_rows and in_warp == 1),
        "a team divides its warps evenly": in_warp.bit_count() == 1 and s.lanes % in_warp == 0,
        "a team takes one vector of rows at a time": (rows.items, rows.blocks) == (1, OneBlock()),
        "vectors divide the innermost rows": traits.row_divisor % s.row_vector == 0,
        "one block scans a row, in order": not traits.scan_bytes
        or (s.blocks == OneBlock() and s.mover == Aligned() and not isinstance(s.hold, Streamed)),
        "a block has room for a bundle": s.tile_rows(traits) > 0,
        "trailing sums stay in one thread's registers": not traits.column_state_bytes or keeps_columns,
        "the blocks fit an SM": shared <= device.shared_bytes
        and s.blocks_per_sm <= device.resident_blocks(s.threads, shared),
    }
