"""What `FusionExecutorCache.explain` returns."""

import os
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from minifuser.codegen.kernel import kind_of
from minifuser.compiler.pipeline import Program
from minifuser.devices import nvrtc
from minifuser.diagnostics import drawing
from minifuser.errors import SetupError
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.facts import Bindings

_UNLISTED = ("input", "scalar", "constant", "output", "convert", "size_value")


@dataclass(frozen=True)
class SegmentReport:
    kind: str  # pointwise, transpose, inner, outer or inner_outer
    name: str  # of its kernel, as profilers show it
    ops: dict[str, int]
    reason: str  # why it is not part of an earlier segment; empty for the first
    rows: int
    width: int
    bundle: int  # the neighbouring rows that share each total
    schedule: Schedule
    launches: int
    bytes_read: int  # each tensor once
    bytes_written: int
    shared_bytes: int
    registers: int | None  # None where NVRTC is not installed
    spilled_bytes: int | None
    source: str

    def __str__(self) -> str:
        registers = (
            "unknown" if self.registers is None else f"{self.registers}, {self.spilled_bytes} bytes spilled"
        )
        rows = {
            "cut": self.reason,
            "kernel": self.name,
            "ops": ", ".join(name + f" x{count}" * (count > 1) for name, count in self.ops.items()) or "copy",
            "schedule": self.schedule,
            "registers": f"{registers}; {self.shared_bytes} bytes of shared memory",
            "bytes": f"{self.bytes_read:,} read, {self.bytes_written:,} written",
        }
        title = f"{self.kind}, {self.rows} x {self.width}, {self.launches} launch{'es' * (self.launches > 1)}"
        return "\n".join([title, *(f"  {name:<10}{text}" for name, text in rows.items() if text)])


@dataclass(frozen=True)
class Explanation:
    device: str
    segments: tuple[SegmentReport, ...]
    dot: str = field(repr=False)  # the segmented graph, in Graphviz's language

    @property
    def launches(self) -> int:
        return sum(each.launches for each in self.segments)

    @property
    def bytes_moved(self) -> int:
        return sum(each.bytes_read + each.bytes_written for each in self.segments)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Saves the segmented graph in the format that the suffix names. All but `.dot` need Graphviz."""
        suffix = Path(path).suffix[1:] or "dot"
        Path(path).write_bytes(self.dot.encode() if suffix == "dot" else drawing.render(self.dot, suffix))

    def _repr_svg_(self) -> str | None:
        """What a notebook shows."""
        try:
            return drawing.render(self.dot, "svg").decode()
        except SetupError:
            return None

    def __repr__(self) -> str:
        title = f"{self.device}: launches {self.launches}, bytes moved {self.bytes_moved:,}"
        return "\n".join([title, *(f"segment {n}: {each}" for n, each in enumerate(self.segments))])


def bytes_moved(program: Program, bindings: Bindings) -> int:
    """As in its explanation, but with no kernel compiled."""
    counts = [each.bytes_read + each.bytes_written for each in program.segments]
    return int(sum(program.graph.facts.compile_sizes(counts)(*bindings)))


def explain_program(program: Program, bindings: Bindings) -> Explanation:
    schedules = program.schedules(bindings)
    reports = []
    for each, traits, schedule, kernel in zip(
        program.segments, program.traits, schedules, program.kernels(bindings, schedules), strict=True
    ):
        read, written = each.bytes_read, each.bytes_written
        evaluate = program.graph.facts.compile_sizes([*kernel.parameters.sizes[:3], read, written])
        groups, rows, width, bytes_read, bytes_written = evaluate(*bindings)
        try:
            cubin = nvrtc.compile_cubin(kernel.source, program.device.architecture, counted=False)
        except SetupError:
            cubin = None
        reports.append(
            SegmentReport(
                kind=kind_of(traits),
                name=kernel.name,
                ops=dict(Counter(node.label for node in each.nodes if node.op not in _UNLISTED)),
                reason=each.reason,
                rows=groups * rows,
                width=width,
                bundle=traits.bundle,
                schedule=schedule,
                launches=each.launches,
                bytes_read=bytes_read,
                bytes_written=bytes_written,
                shared_bytes=kernel.shared_bytes,
                registers=cubin and cubin.registers,
                spilled_bytes=cubin and cubin.spilled_bytes,
                source=kernel.source,
            )
        )
    titles = [
        "\n".join([f"segment {n}: {each.kind}, {each.rows} x {each.width}", *textwrap.wrap(each.reason, 40)])
        for n, each in enumerate(reports)
    ]
    return Explanation(program.device.name, tuple(reports), drawing.to_dot(program, bindings, titles))
