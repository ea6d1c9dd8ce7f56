"""Launch plans: for one signature, a flat function that allocates, packs parameters and launches.

The function's source is generated once for a set of kernels. A new shape only closes it over new numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from minifuser.codegen.kernel import Kernel
from minifuser.codegen.parameters import size_words
from minifuser.compiler.pipeline import Program
from minifuser.counters import counts
from minifuser.devices.base import Backend, Entry
from minifuser.errors import InputError
from minifuser.ir.sizes import Size
from minifuser.lowering import indexing
from minifuser.scheduler.geometry import FINISH_THREADS, launch_geometry
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.facts import Bindings
from minifuser.specialize.signature import Buffer

# Called with the inputs and, if the caller has read them already, with their addresses.
Plan: TypeAlias = Callable[..., list[torch.Tensor]]

MAX_ELEMENTS = 1 << 48  # only an expand gets there; it keeps every size parameter within int64


class _Step(NamedTuple):
    kernel: Kernel
    traits: Traits
    schedule: Schedule
    entries: list[Entry]
    functions: list[Any]
    resident_blocks: int
    pack_sizes: Callable[..., bytes]


def entry_points(kernel: Kernel, traits: Traits, schedule: Schedule) -> list[Entry]:
    entries = [
        Entry(kernel.name, schedule.threads, kernel.shared_bytes, schedule.cluster, bool(kernel.letter_bytes))
    ]
    if traits.column_state_bytes:
        entries.append(
            Entry(kernel.name + "_finish", FINISH_THREADS, FINISH_THREADS * traits.column_state_bytes)
        )
    return entries


def _span(buffer: Buffer, written: bool) -> Size:
    """In bytes, and negative if the kernel only reads."""
    elements = indexing.dot([size - 1 for size in buffer.shape], buffer.strides) + 1
    return elements * buffer.dtype.itemsize * (1 if written else -1)


class Planner:
    def __init__(
        self, program: Program, schedules: Sequence[Schedule], kernels: list[Kernel], backend: Backend
    ) -> None:
        self._backend = backend
        all_entries = list(map(entry_points, kernels, program.traits, schedules))
        modules = backend.load_all(
            [(kernel.source, each) for kernel, each in zip(kernels, all_entries, strict=True)]
        )
        self._steps = []
        for kernel, traits, schedule, entries, module in zip(
            kernels, program.traits, schedules, all_entries, modules, strict=True
        ):
            functions, resident = zip(*(backend.function(module, entry) for entry in entries), strict=True)
            blocks = min(resident[0], resident[0] * program.device.sms // backend.model.sms)
            if schedule.blocks_per_sm:
                blocks = min(blocks, schedule.blocks_per_sm * program.device.sms)
            pack_sizes = kernel.parameters.formats()[1].pack
            self._steps.append(_Step(kernel, traits, schedule, entries, list(functions), blocks, pack_sizes))

        used = (buffer for kernel in kernels for buffer in kernel.parameters.buffers)
        allocated = [
            *program.graph.outputs,
            *dict.fromkeys(buffer for buffer in used if buffer.role == "temporary"),
        ]
        per_kernel = [
            (each.sizes, each.divisors, [_span(buffer, buffer in each.written) for buffer in each.buffers])
            for each in (kernel.parameters for kernel in kernels)
        ]
        self._evaluate = program.graph.facts.compile_sizes(
            [[(b.shape, b.strides) for b in allocated], per_kernel]
        )
        self._close = _compile_plan(program, self._steps, allocated, backend)

    def plan(self, bindings: Bindings) -> Plan:
        layouts, per_kernel = self._evaluate(*bindings)
        launches = []
        for step, (sizes, divisors, spans) in zip(self._steps, per_kernel, strict=True):
            groups, rows, width = sizes[:3]
            if groups * rows * width > MAX_ELEMENTS:
                raise InputError(f"expected tensors of at most 2^48 elements, got {groups * rows * width}")
            geometry = launch_geometry(step.traits, step.schedule, step.resident_blocks, groups, rows, width)
            scratch = groups * geometry.chunks * width * step.traits.column_state_bytes
            scratch += geometry.grid * step.kernel.letter_bytes * step.traits.exchanges
            spans = (*spans, scratch) if scratch else spans
            main = self._backend.launcher(step.functions[0], step.entries[0], geometry.grid, spans)
            finish = None
            if geometry.finish_grid:
                finish = self._backend.launcher(
                    step.functions[1], step.entries[1], geometry.finish_grid, spans
                )
            launches.append(
                (step.pack_sizes(*size_words(geometry, sizes, divisors)), (scratch,), main, finish)
            )
        return self._close(layouts, launches)


def _compile_plan(
    program: Program, steps: Sequence[_Step], allocated: Sequence[Buffer], backend: Backend
) -> Callable[..., Plan]:
    namespace: dict[str, Any] = {
        "enter": backend.enter,
        "on_device": backend.on_device,
        "empty": backend.empty,
        "counts": counts,
        "torch": torch,
        "device": backend.device,
        "uint8": torch.uint8,
    }
    names = {buffer: f"buffer{n}" for n, buffer in enumerate(allocated)}
    namespace |= {f"{name}_dtype": buffer.dtype for buffer, name in names.items()}
    last_use = {buffer: step for step in steps for buffer in step.kernel.parameters.buffers}
    lines: list[str] = []
    alive: set[Buffer] = set()

    def tensor(buffer: Buffer) -> str:
        if buffer.role == "input":
            return f"inputs[{buffer.position}]"
        name = names.get(buffer, "seeds")
        if buffer not in alive and buffer.role == "seeds":
            # Drawn by torch, so they follow manual_seed, and are drawn again at each replay of a CUDA graph.
            lines.append(f"seeds = torch.randint(-2**63, 2**63 - 1, {buffer.shape}, device=device)")
        elif buffer not in alive:
            lines.append(f"{name} = empty({name}_shape, {name}_strides, {name}_dtype)")
        alive.add(buffer)
        return name

    def address(buffer: Buffer) -> str:
        read = f"{tensor(buffer)}.data_ptr()"
        return f"addresses[{buffer.position}] if addresses else {read}" if buffer.role == "input" else read

    for n, step in enumerate(steps):
        parameters = step.kernel.parameters
        namespace[f"pack{n}"] = parameters.formats()[0].pack_into
        arguments = list(map(address, parameters.buffers))
        if parameters.has_scratch:
            lines.append(f"scratch = empty(scratch_shape{n}, (1,), uint8)")
            arguments.append("scratch.data_ptr()")
        arguments += [
            f"{'float' if real else 'int'}(inputs[{position}])"
            for position, real in parameters.scalars.items()
        ]
        lines.append(f"pack{n}(parameters, 8, {', '.join(arguments)}, sizes{n})")
        lines += [f"{launch}{n}(stream, address, 0)" for launch in ("launch", "finish")[: len(step.entries)]]
        lines += [
            f"del {names[b]}" for b in parameters.buffers if b.role == "temporary" and last_use[b] is step
        ]
    written = [
        tensor(buffer)
        for step in steps
        for buffer in step.kernel.parameters.written
        if buffer.role == "input"
    ]
    if written:
        lines.append(f"torch.autograd.graph.increment_version([{', '.join(written)}])")
    lines.append(f"counts.launches += {sum(len(step.entries) for step in steps)}")
    outputs = ", ".join(map(tensor, program.graph.outputs))
    layouts = ", ".join(f"({name}_shape, {name}_strides)" for name in names.values())
    launches = ", ".join(f"(sizes{n}, scratch_shape{n}, launch{n}, finish{n})" for n in range(len(steps)))
    body = "".join(f"        {line}\n" for line in lines)
    exec(
        f"""\
def close(layouts, launches):
    [{layouts}] = layouts
    [{launches}] = launches
    def run(inputs, addresses=()):
        state = enter()
        if state is None:
            return on_device(run, inputs)
        parameters, address, stream = state
{body}        return [{outputs}]
    return run
""",
        namespace,
    )
    close: Callable[..., Plan] = namespace["close"]
    return close
