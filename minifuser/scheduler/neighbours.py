"""The schedules near a given one, for a search to try."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.heuristics.sizing import clamp, item_bytes
from minifuser.scheduler.legality import why_illegal
from minifuser.scheduler.problem import Problem, Traits
from minifuser.scheduler.resources import shared_layout, stage_bytes
from minifuser.scheduler.schedule import (
    Grid,
    Held,
    Lagged,
    Once,
    Registers,
    Reread,
    Resident,
    Schedule,
    Shared,
    cluster_of,
)

MAX_ITEMS = 32
MAX_LOADED_BYTES = 320  # in one thread's registers


def other_kinds(s: Schedule, problem: Problem, device: DeviceModel) -> list[Schedule]:
    """With the same block, but another walk, hold or count of blocks."""
    hoist = s.hold.hoist if isinstance(s.hold, Held) else False
    found = [s._replace(hold=replace(s.hold, warm=not s.hold.warm))] if isinstance(s.hold, Reread) else []
    plain = s._replace(walk=Once(), blocks_per_sm=0)
    walk = Resident() if problem.traits.column_state_bytes else Once()
    for hold in (Registers(hoist), Shared(hoist)):
        held = (plain.split(blocks=cluster_of(n))._replace(hold=hold, walk=walk) for n in (1, 2, 4, 8))
        found += _usable(held, problem, device)[:: 2 if isinstance(hold, Shared) else 4]
    for cluster, threads in itertools.product((2, 4, 8), (128, 256)):
        if problem.traits.column_state_bytes and s.across_rows:  # a wider tile
            teams = max(1, s.teams * cluster * threads // s.threads // s.cluster)
            wide = plain.split(teams=teams, lanes=max(1, threads // teams), blocks=cluster_of(cluster))
            found += [
                wide._replace(walk=walk, hold=Registers(hoist)),
                wide._replace(walk=Resident(1), hold=Shared(hoist)),
            ]
    items = clamp(64 // max(1, item_bytes(problem.traits.streamed, s)), 1, 16)
    steps = plain.split(items=items)._replace(hold=Reread())
    for blocks, count in ((cluster_of(1), 0), (cluster_of(4), 1), (cluster_of(8), 1), (Grid(), 1)):
        found.append(steps.split(blocks=blocks)._replace(blocks_per_sm=count * max(1, 512 // s.threads)))
    lagged = s.split(blocks=Grid())._replace(walk=Lagged(), hold=Shared())
    lagged = lagged.split(lanes=128) if s.teams == 1 else lagged
    found += [lagged._replace(blocks_per_sm=count) for count in (3, 4)]
    return _usable(found, problem, device)


def other_blocks(s: Schedule, problem: Problem, device: DeviceModel) -> list[Schedule]:
    """With one thing changed, and what must change with it."""
    found = [s._replace(online=not s.online), s.split(items=s.items + 1)]
    if s.walk != Once() or not isinstance(s.hold, Held):
        found += [s._replace(blocks_per_sm=s.blocks_per_sm + n) for n in (-1, 1) if s.blocks_per_sm + n >= 0]
    if problem.traits.transposed:
        found.append(s._replace(fastest="columns" if s.across_rows else "rows"))
    if isinstance(s.hold, Held) and problem.traits.shared_by_rows:
        found.append(s._replace(hold=replace(s.hold, hoist=not s.hold.hoist)))
    if isinstance(s.hold, Reread):
        found.append(s._replace(hold=replace(s.hold, warm=not s.hold.warm)))
    if isinstance(s.hold, Shared) and s.walk != Lagged():
        found += [s._replace(walk=Resident(prefetch)) for prefetch in (1, 2)]
    if s.across_rows and (vectors := -(-problem.rows // s.row_vector)) <= 256:  # tiles that are all full
        for teams in (-(-vectors // -(-vectors // most)) for most in (32, 64, 128)):
            found.append(s.split(teams=teams, lanes=s.threads // teams))
    for factor in (2, 0.5):
        up, down = partial(_scaled, factor), partial(_scaled, 1 / factor)
        blocks = s.blocks if s.blocks == Grid() else cluster_of(up(s.cluster))
        found += [
            s.split(lanes=up(s.lanes))._replace(blocks_per_sm=s.blocks_per_sm and down(s.blocks_per_sm)),
            s.split(teams=up(s.teams))._replace(blocks_per_sm=s.blocks_per_sm and down(s.blocks_per_sm)),
            s.split(lanes=up(s.lanes), teams=down(s.teams)),
            s.split(teams=up(s.teams), lanes=down(s.lanes), blocks=blocks),
            s.split(items=up(s.items)),
            s.split(blocks=blocks),
            s.split(blocks=blocks, lanes=down(s.lanes)),
            s.split(vector=up(s.vector), items=down(s.items)),
            s.split(row_vector=up(s.row_vector), teams=down(s.teams), lanes=up(s.lanes)),
            s.split(row_vector=up(s.row_vector), teams=down(s.teams)),
        ]
    return _usable(found, problem, device)


def _scaled(factor: float, count: int) -> int:
    return max(1, int(count * factor))


def _usable(schedules: Iterable[Schedule], problem: Problem, device: DeviceModel) -> list[Schedule]:
    fitted = dict.fromkeys(_fitted(s, problem, device) for s in schedules)
    return [s for s in fitted if _is_plausible(s, problem.traits) and not why_illegal(s, problem, device)]


def _fitted(s: Schedule, problem: Problem, device: DeviceModel) -> Schedule:
    """It covers the row, or fills its share of shared memory."""
    traits = problem.traits
    is_held = isinstance(s.hold, Held) and s.walk != Lagged()
    s = s._replace(online=traits.online_exchanges < traits.exchanges and (s.online or not is_held))
    if is_held:
        return s.covering(problem.width)
    room = device.shared_bytes * 7 // 8 // s.blocks_per_sm if s.blocks_per_sm else 0
    if s.walk == Lagged():
        return s.split(items=min(16, room // max(1, s.stages * stage_bytes(traits, s.split(items=1)))))
    if isinstance(s.hold, Reread) and stage_bytes(traits, s):
        room -= shared_layout(traits, s._replace(hold=Reread())).total_bytes
        steps = -(-problem.width // (s.cluster * s.block_columns))
        return s._replace(hold=replace(s.hold, kept_steps=clamp(room // stage_bytes(traits, s), 0, steps)))
    return s


def _is_plausible(s: Schedule, traits: Traits) -> bool:
    loaded = item_bytes(traits.streamed, s) * s.items
    room = MAX_LOADED_BYTES * (2 if isinstance(s.hold, Shared) else 1)
    fits = max(s.vector, s.row_vector) <= 2 * traits.full_vector and 0 < s.items <= MAX_ITEMS
    return fits and s.threads >= 32 and 16 <= loaded <= room
