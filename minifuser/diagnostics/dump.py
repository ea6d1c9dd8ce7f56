"""With MINIFUSER_DUMP=directory, every stage of each new set of kernels is written to a folder in it."""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from minifuser.codegen.kernel import Kernel
from minifuser.compiler.pipeline import Program
from minifuser.errors import SetupError
from minifuser.ir.graph import Node, topological
from minifuser.lowering.body import Body
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.facts import Bindings
from minifuser.specialize.signature import Buffer


def dump_stages(
    script: Callable[[], str],
    program: Program,
    bindings: Bindings,
    schedules: Sequence[Schedule],
    kernels: Sequence[Kernel],
) -> None:
    if not (root := os.environ.get("MINIFUSER_DUMP")):
        return
    nodes = topological(program.graph.results)
    names = {node: f"n{number}" for number, node in enumerate(nodes)}

    def listed(some: Iterable[Node]) -> str:
        return " ".join(names.get(node, node.op) for node in some) or "nothing"

    def line(x: Node) -> str:
        call = _call(x.op, [names[operand] for operand in x.operands], x.attrs)
        return f"{names[x]} = {call}  # {x.dtype} {list(x.shape)}\n"

    stages = {
        "1_fusion.py": script(),
        "2_concrete_graph.txt": "".join(map(line, nodes)),
        "3_segments.txt": _sections(
            f"cut: {each.reason or 'none'}\nloads: {listed(each.sources)}\n"
            f"computes: {listed(each.nodes)}\nstores: {listed(each.targets)}"
            for each in program.segments
        ),
        "4_bodies.txt": _sections(_body(each.body) for each in program.arrangements),
        "5_schedules.txt": _sections(
            f"{problem}\n{schedule}"
            for problem, schedule in zip(program.problems(bindings), schedules, strict=True)
        ),
        **{f"6_segment{number}.cu": kernel.source for number, kernel in enumerate(kernels)},
    }
    try:
        os.makedirs(root, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{kernels[0].name if kernels else 'empty'}-", dir=root))
        for name, text in stages.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"MINIFUSER_DUMP: expected a writable directory ({error})") from error


def _sections(texts: Iterable[str]) -> str:
    return "\n".join(f"# segment {number}\n{text}\n" for number, text in enumerate(texts))


def _call(op: str, operands: list[str], attrs: dict[str, object]) -> str:
    def show(x: object) -> str:
        return f"<{x.role} {x.position}, strides {list(x.strides)}>" if isinstance(x, Buffer) else str(x)

    return f"{op}({', '.join(operands + [f'{key}={show(x)}' for key, x in attrs.items()])})"


def _body(body: Body) -> str:
    lines = [
        f"level {number}{', folded' * level.folded}: {', '.join(f'{a!r} < {a.extent}' for a in level.axes)}"
        for number, level in enumerate(body.levels)
    ]
    names = {scalar: f"v{number}" for number, scalar in enumerate(body.scalars)}
    for x, name in names.items():
        attrs = {"index": x.index, "mask": x.mask, "over": sorted(x.over, key=lambda axis: axis.serial)}
        shown: dict[str, object] = {} if x.detail is None else {"detail": x.detail}
        shown |= {key: value for key, value in attrs.items() if value not in (0, (), [])}
        lines.append(f"{name} = {_call(x.op, [names[y] for y in x.operands], shown)}  # {x.dtype}")
    return "\n".join(lines)
