"""The last passes: all that is left of `work.py` becomes statements that print, and unused names go."""

from dataclasses import replace

from minifuser.codegen.accesses import Transfer, declare_fetched, fill_fetched
from minifuser.codegen.draft import Draft
from minifuser.codegen.tree import Array, Block, Comment, For, Let, Statement, block, rewrite
from minifuser.codegen.work import EachItem, EachStep, Fetch, FillStage, Load, RunLap, Store


def spell_out(draft: Draft, statements: Block) -> Block:
    def load(each: Load) -> Block:
        transfer = Transfer(draft, each.part, each.load)
        return block(transfer.declare_pack(), transfer.fill(transfer.pack))

    def items(each: EachItem) -> Block:
        return each.part.each_item(draft, each.body, ["row_live"] * each.masked) if each.body else ()

    statements = rewrite(statements, Fetch, lambda x: declare_fetched(draft, x) + fill_fetched(draft, x))
    statements = rewrite(statements, Load, load)
    statements = rewrite(statements, Store, lambda x: Transfer(draft, x.part, x.store).write())
    statements = rewrite(statements, EachItem, items)
    statements = rewrite(statements, FillStage, lambda x: x.body)
    statements = rewrite(statements, EachStep, lambda x: x.body)
    return rewrite(statements, RunLap, lambda x: x.body)


def drop_unused(_: Draft, statements: Block) -> Block:
    """So that a pass can offer a name without knowing who takes it."""
    return _used(statements)[0]


def _used(statements: Block) -> tuple[Block, set[str]]:
    """Those that do something, and the names that they take from outside."""
    kept: list[Statement] = []
    wanted: set[str] = set()
    is_explained = False  # whether the statement after a comment is still there
    for statement in reversed(statements):
        if isinstance(statement, Comment):
            kept += [statement] * is_explained
            continue
        inner = {name: _used(each) for name, each in statement.blocks.items()}
        is_unread = isinstance(statement, Let) and not statement.has_effect and statement.name not in wanted
        is_empty = bool(inner) and not any(body for body, _ in inner.values())
        if is_explained := not (is_unread or is_empty):
            mentioned = statement.mentions.union(*(names for _, names in inner.values()))
            if isinstance(statement, Let | Array):
                wanted.discard(statement.name)
            wanted |= mentioned - {statement.name} if isinstance(statement, For) else mentioned
            kept.append(
                replace(statement, **{name: body for name, (body, _) in inner.items()})
                if inner
                else statement
            )
    return tuple(reversed(kept)), wanted
