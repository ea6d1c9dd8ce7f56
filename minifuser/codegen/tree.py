"""The statements of a kernel. Expressions are C++ text; all structure is here, where passes can see it.

The kinds in this file are printed, each by a macro of templates/statements.j2. Those of `work.py` are not.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

_NAME = re.compile(r"(?<![.\w])[A-Za-z_]\w*")  # not a member, nor a number's suffix


@dataclass(frozen=True, eq=False)
class Statement:
    @cached_property
    def blocks(self) -> dict[str, Block]:
        return {
            name: value for name, value in vars(self).items() if type(value) is tuple and _is_block(value)
        }

    @cached_property
    def mentions(self) -> frozenset[str]:
        """The names in its own expressions."""
        texts = (text for field, text in vars(self).items() if isinstance(text, str) and field != "name")
        return frozenset(_NAME.findall(" ".join(texts)))


Block: TypeAlias = tuple[Statement, ...]
_S = TypeVar("_S", bound=Statement)


def _is_block(items: tuple[Any, ...]) -> bool:
    return bool(items) and isinstance(items[0], Statement)


@dataclass(frozen=True, eq=False)
class Let(Statement):
    type: str
    name: str
    value: str
    has_effect: bool = False  # so it stays even if nothing reads it


@dataclass(frozen=True, eq=False)
class Array(Statement):
    """Registers, to be filled."""

    type: str
    name: str
    extents: str = ""
    zeroed: bool = False


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: str
    value: str


@dataclass(frozen=True, eq=False)
class Call(Statement):
    text: str


class CopyAsync(Call):
    """Starts a copy to shared memory."""


class Wait(Call):
    """For copies."""


class Barrier(Call):
    """Every thread of the block must get here."""


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: str
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class For(Statement):
    type: str
    name: str
    start: str
    condition: str
    advance: str
    body: Block
    unrolled: bool = False


@dataclass(frozen=True, eq=False)
class Scope(Statement):
    body: Block


@dataclass(frozen=True, eq=False)
class Return(Statement):
    pass


@dataclass(frozen=True, eq=False)
class Comment(Statement):
    """With no text, a blank line."""

    name: str = ""


def block(*parts: Statement | Iterable[Statement]) -> Block:
    return tuple(each for part in parts for each in ([part] if isinstance(part, Statement) else part))


def unrolled(counter: str, count: int | str, body: Block, step: int = 1) -> Block:
    """A count that is a number, and gives one turn, needs no loop."""
    if not body or (isinstance(count, int) and count <= step):
        return body
    advance = f"++{counter}" if step == 1 else f"{counter} += {step}"
    return (For("int", counter, "0", f"{counter} < {count}", advance, body, unrolled=True),)


def guarded(conditions: Iterable[str], body: Block) -> Block:
    condition = " && ".join(conditions)
    return (If(condition, body),) if condition and body else body


def walk(statements: Block) -> list[Statement]:
    found = []
    for statement in statements:
        found.append(statement)
        for inner in statement.blocks.values():
            found += walk(inner)
    return found


def find(statements: Block, kind: type[_S]) -> list[_S]:
    return [each for each in walk(statements) if isinstance(each, kind)]


def rewrite(
    statements: Block, kind: type[_S], change: Callable[[_S], Statement | Iterable[Statement]]
) -> Block:
    """With each statement of `kind` replaced, the inner ones first."""
    result: list[Statement] = []
    for each in statements:
        if each.blocks:
            inner = {name: rewrite(body, kind, change) for name, body in each.blocks.items()}
            each = each if inner == each.blocks else replace(each, **inner)
        if isinstance(each, kind):
            result += block(change(each))
        else:
            result.append(each)
    return tuple(result)
