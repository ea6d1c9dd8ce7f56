"""Launch plans: for one signature, a flat function that allocates, packs parameters and launches.

The function's source is generated once for a compiled program. A new shape only closes it over new numbers.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from struct import Struct, calcsize
from typing import Any, NamedTuple, TypeAlias

import torch

from minifuser.codegen.parameters import size_words, struct_bytes
from minifuser.compiler.program import CompiledKernel, CompiledProgram
from minifuser.counters import counts
from minifuser.devices.base import Device
from minifuser.errors import InputError
from minifuser.scheduler.geometry import Geometry, launch_geometry
from minifuser.specialize.facts import Bindings

# Called with the inputs and, if the caller has read them already, with their addresses.
Plan: TypeAlias = Callable[..., list[torch.Tensor]]

MAX_ELEMENTS = 1 << 48  # only an expand gets there; it keeps every size parameter within int64


class _LoadedKernel(NamedTuple):
    kernel: CompiledKernel
    functions: tuple[Any, ...]
    resident_blocks: int
    pack_sizes: Callable[..., bytes]
    calls: int  # that share its launch


class LoadedProgram:
    def __init__(self, program: CompiledProgram, device: Device) -> None:
        self.program, self._device = program, device
        tables = _tables(program.kernels)
        modules = device.load_all([(kernel.source, kernel.entries) for kernel, *_ in tables])
        self._kernels = []
        for (kernel, *others), module in zip(tables, modules, strict=True):
            functions, resident = zip(*(device.function(module, x) for x in kernel.entries), strict=True)
            blocks = min(resident[0], resident[0] * program.device.sms // device.model.sms)
            if kernel.schedule.blocks_per_sm:
                blocks = min(blocks, kernel.schedule.blocks_per_sm * program.device.sms)
            pack_sizes = Struct(kernel.formats[1]).pack
            self._kernels.append(_LoadedKernel(kernel, functions, blocks, pack_sizes, 1 + len(others)))
        self.evaluate = eval(program.sizes)
        self._close = _compile_plan(program, device)

    def plan(self, bindings: Bindings) -> Plan:
        layouts, per_kernel = self.evaluate(*bindings)
        calls = iter(per_kernel)
        launches = [
            self._table(x, islice(calls, x.calls)) if x.kernel.table_calls else self._single(x, *next(calls))
            for x in self._kernels
        ]
        return self._close(layouts, launches)

    def launches(self, bindings: Bindings) -> tuple[list[Any], list[tuple[Any, Geometry, bytes]]]:
        """For another launcher: the layouts to allocate; and each kernel's functions, geometry and sizes."""
        layouts, per_kernel = self.evaluate(*bindings)
        pairs = zip(self._kernels, per_kernel, strict=False)
        return layouts, [(x.functions, *_sized(x, sizes, divisors)) for x, (sizes, divisors, _) in pairs]

    def _single(self, loaded: _LoadedKernel, sizes: Any, divisors: Any, reaches: Any) -> tuple[Any, ...]:
        launcher, functions, entries = self._device.launcher, loaded.functions, loaded.kernel.entries
        geometry, packed = _sized(loaded, sizes, divisors)
        scratch = geometry.scratch_bytes
        reaches = (*reaches, scratch) if scratch else reaches
        main, finish = launcher(functions[0], entries[0], geometry.grid, reaches), None
        if geometry.finish_grid:
            finish = launcher(functions[1], entries[1], geometry.finish_grid, reaches)
        return packed, (scratch,), main, finish

    def _table(self, loaded: _LoadedKernel, calls: Iterable[Any]) -> tuple[Any, ...]:
        """The packed sizes of each call, and after them the first block of each."""
        kernel, packed, first_blocks, all_reaches = loaded.kernel, [], [0], []
        for sizes, divisors, reaches in calls:
            geometry, own = _sized(loaded, sizes, divisors)
            packed.append(own)
            first_blocks.append(first_blocks[-1] + geometry.grid)
            all_reaches += [*reaches, *[0] * (struct_bytes(kernel.formats[0]) // 8 - len(reaches))]
        first_blocks += first_blocks[-1:] * kernel.table_calls
        packed.append(Struct(f"={kernel.table_calls}I").pack(*first_blocks[: kernel.table_calls]))
        launch = self._device.launcher(loaded.functions[0], kernel.entries[0], first_blocks[-1], all_reaches)
        return packed, None, launch, None


def _sized(loaded: _LoadedKernel, sizes: Sequence[int], divisors: Sequence[int]) -> tuple[Geometry, bytes]:
    kernel, (groups, rows, width) = loaded.kernel, sizes[:3]
    if groups * rows * width > MAX_ELEMENTS:
        raise InputError(f"expected tensors of at most 2^48 elements, got {groups * rows * width}")
    geometry = launch_geometry(kernel.traits, kernel.schedule, loaded.resident_blocks, groups, rows, width)
    return geometry, loaded.pack_sizes(*size_words(geometry, sizes, divisors))


def _tables(kernels: Sequence[CompiledKernel]) -> list[list[CompiledKernel]]:
    """The kernels of each launch."""
    tables: list[list[CompiledKernel]] = []
    for kernel in kernels:
        tables += [] if kernel.joins_previous else [[]]
        tables[-1].append(kernel)
    return tables


def _table_format(kernel: CompiledKernel, calls: int) -> str:
    packed, size = kernel.formats[0], struct_bytes(kernel.formats[0])
    call = f"{packed[1:]}{size - calcsize(packed)}x"
    return f"={call * calls}{size * (kernel.table_calls - calls)}x{4 * kernel.table_calls}s"


def _compile_plan(program: CompiledProgram, device: Device) -> Callable[..., Plan]:
    namespace: dict[str, Any] = {
        "enter": device.enter,
        "on_device": device.on_device,
        "empty": device.empty,
        "counts": counts,
        "torch": torch,
        "device": device.torch_device,
        "uint8": torch.uint8,
    }
    slots, kernels, tables = program.slots, program.kernels, _tables(program.kernels)
    names = {n: f"buffer{n}" for n, slot in enumerate(slots) if slot.role != "input"}
    namespace |= {f"{name}_dtype": slots[n].dtype for n, name in names.items()}
    last_use = {n: kernel for kernel in kernels for n in kernel.pointers}
    lines: list[str] = []
    alive: set[int] = set()

    def tensor(n: int) -> str:
        if n not in names:
            return f"inputs[{slots[n].position}]"
        name = names[n]
        if n not in alive and slots[n].role == "seeds":
            # Drawn by torch, so they follow manual_seed, and are drawn again at each replay of a CUDA graph.
            lines.append(f"{name} = torch.randint(-2**63, 2**63 - 1, {name}_shape, device=device)")
        elif n not in alive:
            lines.append(f"{name} = empty({name}_shape, {name}_strides, {name}_dtype)")
        alive.add(n)
        return name

    def address(n: int) -> str:
        read = f"{tensor(n)}.data_ptr()"
        return read if n in names else f"addresses[{slots[n].position}] if addresses else {read}"

    def packed(kernel: CompiledKernel, k: int, sizes: str) -> str:
        arguments = list(map(address, kernel.pointers))
        if kernel.has_scratch:
            lines.append(f"scratch = empty(scratch_shape{k}, (1,), uint8)")
            arguments.append("scratch.data_ptr()")
        arguments += [f"{'float' if real else 'int'}(inputs[{n}])" for n, real in kernel.scalars]
        return ", ".join([*arguments, sizes])

    for k, table in enumerate(tables):
        if (kernel := table[0]).table_calls:
            layout = _table_format(kernel, len(table))
            arguments = (
                "".join(packed(x, k, f"sizes{k}[{n}], ") for n, x in enumerate(table)) + f"sizes{k}[-1]"
            )
        else:
            layout, arguments = kernel.formats[0], packed(kernel, k, f"sizes{k}")
        namespace[f"pack{k}"] = Struct(layout).pack_into
        lines.append(f"pack{k}(parameters, 8, {arguments})")
        lines += [f"{name}{k}(stream, address, 0)" for name in ("launch", "finish")[: len(kernel.entries)]]
        keys = (names[n] for x in table for n in x.written if slots[n].role == "keys")
        lines += [f"{name}.copy_({name}.argsort(stable=True))" for name in keys]
        done = (n for x in table for n in x.pointers if slots[n].role == "temporary" and last_use[n] is x)
        lines += [f"del {names[n]}" for n in done]
    if written := [tensor(n) for kernel in kernels for n in kernel.written if n not in names]:
        lines.append(f"torch.autograd.graph.increment_version([{', '.join(written)}])")
    lines.append(f"counts.launches += {sum(len(table[0].entries) for table in tables)}")
    outputs = ", ".join(map(tensor, program.outputs))
    layouts = ", ".join(f"({name}_shape, {name}_strides)" for name in names.values())
    launches = ", ".join(f"(sizes{k}, scratch_shape{k}, launch{k}, finish{k})" for k in range(len(tables)))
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
