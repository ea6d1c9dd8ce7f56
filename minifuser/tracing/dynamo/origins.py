"""Where in a user's code an op, or a graph break, comes from."""

import contextlib
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.fx import Node

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in ', re.MULTILINE)
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_OURS = (_PACKAGE, str(Path(torch.__file__).parent) + os.sep)
_STANDARD = re.compile(re.escape(sysconfig.get_path("stdlib") + os.sep) + "(?!(site|dist)-packages)")


@dataclass(frozen=True, order=True)
class SourceLine:
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}  {self.text}".rstrip()


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    line: SourceLine | None

    def __str__(self) -> str:
        return f"graph break: {self.reason}" + (f"\n  at {self.line}" if self.line else "")


def source_lines(nodes: Iterable[Node]) -> tuple[SourceLine, ...]:
    """A node of a backward graph has the line whose gradient it computes."""
    stacks = {node.meta.get("stack_trace") or "" for node in nodes}
    found = (_users_line([(file, int(n)) for file, n in _FRAME.findall(stack)]) for stack in stacks)
    return tuple(sorted({line for line in found if line}))


def _users_line(stack: Sequence[tuple[str, int]]) -> SourceLine | None:
    """The innermost that is not in torch, minifuser or Python's own library."""
    frames = (x for x in reversed(stack) if not (x[0].startswith(_OURS) or _STANDARD.match(x[0])))
    return next((SourceLine(*frame) for frame in frames), None)


@contextlib.contextmanager
def noting_graph_breaks() -> Iterator[dict[GraphBreak, None]]:
    """Dynamo's own list leaves out a break for which it skips the whole function, as in a loop."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    found: dict[GraphBreak, None] = {}  # a break in a callee comes again when that is compiled alone
    log = InstructionTranslatorBase.log_graph_break

    def note(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            frames = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
            stack = [(x.filename, x.lineno or 0) for x in frames if not x.filename.startswith(_PACKAGE)]
            line = _users_line(stack) or (SourceLine(*stack[-1]) if stack else None)
            found[GraphBreak(_summary(str(exc)), line)] = None
        log(translator, code_options, reason, exc)

    _forget_skips()
    with mock.patch.object(InstructionTranslatorBase, "log_graph_break", note):
        yield found


def _forget_skips() -> None:
    """Dynamo would not look again at a function that it once gave up on, and so would not say why."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._dynamo.convert_frame import input_codes

    for reference in input_codes.seen:
        if code := reference():
            set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.DEFAULT, _FrameAction.DEFAULT))


def _summary(message: str) -> str:
    """Dynamo's message has a title and an explanation, for the cause and for each thing that follows."""
    causes = re.findall(r"^(\S.*)\n\s+Explanation: (.*)", message, re.MULTILINE)
    sentences = [part.rstrip(". ") for cause in causes for part in cause]
    return ". ".join(sentences) or message.strip().partition("\n")[0]
