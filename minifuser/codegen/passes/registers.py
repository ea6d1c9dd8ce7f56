"""Loads a held row, and the weights, into registers before the first lap."""

from collections.abc import Callable
from dataclasses import replace

from minifuser.codegen.accesses import Transfer
from minifuser.codegen.draft import Draft, Part
from minifuser.codegen.tree import Block, Statement, block, find, rewrite
from minifuser.codegen.work import EachTile, Fetch, Load, RunLap
from minifuser.lowering.body import Scalar
from minifuser.scheduler.problem import is_streamed
from minifuser.scheduler.schedule import Held, Registers, Resident


def hoist_weights(draft: Draft, statements: Block) -> Block:
    def is_hoisted(each: Load) -> bool:
        hoists = isinstance(each.part.hold, Held) and each.part.hold.hoist
        return hoists and draft.body.per_column(each.load) and not each.load.operands

    masked = not isinstance(draft.schedule.walk, Resident)  # a resident team has no row yet
    fetches = block(replace(each, masked=masked) for each in _fetches(statements, is_hoisted))
    statements = rewrite(statements, EachTile, lambda tiles: replace(tiles, once=tiles.once + fetches))
    return _take(draft, statements, is_hoisted)


def hold_in_registers(draft: Draft, statements: Block) -> Block:
    def is_held(each: Load) -> bool:
        return isinstance(each.part.hold, Registers) and is_streamed(draft.body, each.load)

    fetched: set[tuple[Part, Scalar]] = set()

    def fetch_gathered(lap: RunLap) -> RunLap:
        """These wait for a value of the row, and so for the first lap that needs them."""
        found = _fetches(
            lap.body, lambda x: is_held(x) and bool(x.load.operands) and (x.part, x.load) not in fetched
        )
        fetched.update((each.part, load) for each in found for load in each.loads)
        return replace(lap, body=block(found, lap.body))

    fetches = block(_fetches(statements, lambda each: is_held(each) and not each.load.operands))
    statements = rewrite(statements, EachTile, lambda tiles: replace(tiles, fetch=tiles.fetch + fetches))
    return _take(draft, rewrite(statements, RunLap, fetch_gathered), is_held)


def _fetches(statements: Block, wanted: Callable[[Load], bool]) -> list[Fetch]:
    by_part: dict[Part, dict[Scalar, None]] = {}
    for each in filter(wanted, find(statements, Load)):
        by_part.setdefault(each.part, {})[each.load] = None
    return [Fetch(part, tuple(loads)) for part, loads in by_part.items()]


def _take(draft: Draft, statements: Block, is_ready: Callable[[Load], bool]) -> Block:
    def take(each: Load) -> Statement:
        return Transfer(draft, each.part, each.load).take_own_pack() if is_ready(each) else each

    return rewrite(statements, Load, take)
