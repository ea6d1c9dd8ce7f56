"""A kernel's functions as CUDA C++, with the constants and the helpers that they use, and no others."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2

from minifuser.codegen.helpers import helpers_for, identifiers
from minifuser.codegen.tree import Block, Call, Statement


class State(NamedTuple):
    """A struct of accumulators that are combined together."""

    name: str
    members: list[tuple[str, str]]  # types and names
    commutes: bool


class Function(NamedTuple):
    name: str
    attributes: str
    body: Block


def _printed(statement: Statement) -> str:
    return str(
        getattr(_MACROS, "Call" if isinstance(statement, Call) else type(statement).__name__)(statement)
    )


def _braced(statements: Block, short: bool = False) -> str:
    """With `short`, a lone call goes without braces."""
    if short and len(statements) == 1 and isinstance(statements[0], Call):
        return _printed(statements[0])
    return "{\n" + textwrap.indent("\n".join(map(_printed, statements)), "  ") + "\n}"


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""), undefined=jinja2.StrictUndefined, trim_blocks=True
)
_ENVIRONMENT.filters["braced"] = _braced
_MACROS = _ENVIRONMENT.get_template("statements.j2").module
_KERNEL = _ENVIRONMENT.get_template("kernel.cu.j2")


def print_kernel(
    header: Sequence[str],
    constants: Mapping[str, int],
    states: Sequence[State],
    parameters: str,
    table_calls: int,
    functions: Sequence[Function],
) -> str:
    code = _KERNEL.render(states=states, parameters=parameters, table_calls=table_calls, functions=functions)
    code = f"{helpers_for(code)}\n{code}"
    used = identifiers(code)
    defined = (
        f"constexpr {type(x).__name__} {name} = {str(x).lower()};"
        for name, x in constants.items()
        if name in used
    )
    return "\n".join([*header, *defined, "", code])
