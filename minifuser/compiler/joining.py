"""Joins the programs of calls that do not depend on each other, so that equal kernels share a launch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minifuser.compiler.program import CompiledKernel, CompiledProgram, Slot


class Part(NamedTuple):
    program: CompiledProgram
    sizes: tuple[list[Any], list[Any]]  # what the program's `sizes` give for this call
    positions: Sequence[int]  # of its inputs among those of all parts


def join(parts: Sequence[Part]) -> CompiledProgram:
    """For these very sizes: it takes no bindings, and the caller answers for its guards."""
    slots: list[Slot] = []
    outputs: list[int] = []
    layouts: list[Any] = []
    alike: dict[tuple[int, str], list[tuple[CompiledKernel, Any]]] = {}
    for program, (own_layouts, sizes), positions in parts:
        first = len(slots)
        slots += [
            x._replace(position=positions[x.position]) if x.role == "input" else x for x in program.slots
        ]
        outputs += [first + slot for slot in program.outputs]
        layouts += own_layouts
        for turn, (kernel, own_sizes) in enumerate(zip(program.kernels, sizes, strict=True)):
            alike.setdefault((turn, kernel.source), []).append((_moved(kernel, first, positions), own_sizes))
    ordered = [
        (replace(kernel, joins_previous=bool(kernel.table_calls and n % kernel.table_calls)), sizes)
        for key in sorted(alike, key=lambda key: key[0])
        for n, (kernel, sizes) in enumerate(alike[key])
    ]
    return replace(
        parts[0].program,
        sizes=f"lambda: {(layouts, [sizes for _, sizes in ordered])!r}",
        slots=tuple(slots),
        outputs=tuple(outputs),
        kernels=tuple(kernel for kernel, _ in ordered),
    )


def _moved(kernel: CompiledKernel, first_slot: int, positions: Any) -> CompiledKernel:
    return replace(
        kernel,
        pointers=tuple(first_slot + slot for slot in kernel.pointers),
        written=tuple(first_slot + slot for slot in kernel.written),
        scalars=tuple((positions[position], is_real) for position, is_real in kernel.scalars),
    )
