"""The device helpers that a kernel calls, and no others.

In templates/*.cuh, blank lines separate definitions, and each may use only those before it.
"""

import re
from importlib.resources import files
from typing import NamedTuple

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"//.*")
_DEFINED = re.compile(r"(?:template <.*?> )?(?:struct (?:alignas\(\w+\) )*(\w+)|.*?(\w+)(?:\(| =))")


class _Helper(NamedTuple):
    name: str
    text: str
    uses: frozenset[str]


def identifiers(code: str) -> frozenset[str]:
    return frozenset(_IDENTIFIER.findall(_COMMENT.sub("", code)))


def _read(*headers: str) -> list[_Helper]:
    helpers = []
    for header in headers:
        for text in (files(__package__) / "templates" / header).read_text().strip().split("\n\n")[1:]:
            defined = _DEFINED.match(_COMMENT.sub("", text).strip())
            assert defined is not None, text
            helpers.append(_Helper(defined[1] or defined[2], text, identifiers(text)))
    return helpers


_HARDWARE = _read("intrinsics.cuh")
_PORTABLE = _read(
    "memory.cuh",
    "spans.cuh",
    "math.cuh",
    "accumulators.cuh",
    "team.cuh",
    "scans.cuh",
    "bundles.cuh",
    "letters.cuh",
    "columns.cuh",
)


def helpers_for(code: str) -> str:
    used = set(identifiers(code))
    sections = []
    for helpers in (_PORTABLE, _HARDWARE):
        chosen = []
        for helper in reversed(helpers):
            if helper.name in used:
                used |= helper.uses
                chosen.append(helper.text)
        sections.append("\n\n".join(reversed(chosen)))
    return f"#ifndef MINIFUSER_HOST\n{sections[1]}\n#endif\n\n{sections[0]}\n"
