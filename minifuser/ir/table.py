"""The rules of one concern, with a row for each op and no default."""

from typing import NoReturn, TypeVar

from minifuser.errors import CompileError

_Row = TypeVar("_Row")


class Table(dict[str, _Row]):
    def __init__(self, name: str, /, **rows: _Row) -> None:
        super().__init__(rows)
        self.name = name

    def __missing__(self, op: str) -> NoReturn:
        raise CompileError(f"`{op}` has no row in the table {self.name}")
