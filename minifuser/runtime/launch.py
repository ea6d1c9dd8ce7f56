"""Launch plans: for one signature, a flat function that allocates, packs parameters and launches.

The function's source is generated once for a compiled program. A new shape only closes it over new numbers.
"""

from collections.abc import Callable
from struct import Struct
from typing import Any, NamedTuple, TypeAlias

import torch

from minifuser.codegen.parameters import size_words
from minifuser.compiler.program import CompiledKernel, CompiledProgram
from minifuser.counters import counts
from minifuser.devices.base import Device
from minifuser.errors import InputError
from minifuser.scheduler.geometry import launch_geometry
from minifuser.specialize.facts import Bindings

# Called with the inputs and, if the caller has read them already, with their addresses.
Plan: TypeAlias = Callable[..., list[torch.Tensor]]

MAX_ELEMENTS = 1 << 48  # only an expand gets there; it keeps every size parameter within int64


class _LoadedKernel(NamedTuple):
    kernel: CompiledKernel
    functions: tuple[Any, ...]
    resident_blocks: int
    pack_sizes: Callable[..., bytes]


class LoadedProgram:
    def __init__(self, program: CompiledProgram, device: Device) -> None:
        self.program, self._device = program, device
        modules = device.load_all([(kernel.source, kernel.entries) for kernel in program.kernels])
        self._kernels = []
        for kernel, module in zip(program.kernels, modules, strict=True):
            functions, resident = zip(*(device.function(module, x) for x in kernel.entries), strict=True)
            blocks = min(resident[0], resident[0] * program.device.sms // device.model.sms)
            if kernel.schedule.blocks_per_sm:
                blocks = min(blocks, kernel.schedule.blocks_per_sm * program.device.sms)
            self._kernels.append(_LoadedKernel(kernel, functions, blocks, Struct(kernel.formats[1]).pack))
        self._evaluate = eval(program.sizes)
        self._close = _compile_plan(program, device)

    def plan(self, bindings: Bindings) -> Plan:
        layouts, per_kernel = self._evaluate(*bindings)
        launcher, launches = self._device.launcher, []
        for loaded, (sizes, divisors, reaches) in zip(self._kernels, per_kernel, strict=True):
            kernel, functions, resident_blocks, pack_sizes = loaded
            groups, rows, width = sizes[:3]
            if groups * rows * width > MAX_ELEMENTS:
                raise InputError(f"expected tensors of at most 2^48 elements, got {groups * rows * width}")
            geometry = launch_geometry(kernel.traits, kernel.schedule, resident_blocks, groups, rows, width)
            scratch = geometry.scratch_bytes
            reaches = (*reaches, scratch) if scratch else reaches
            main, finish = launcher(functions[0], kernel.entries[0], geometry.grid, reaches), None
            if geometry.finish_grid:
                finish = launcher(functions[1], kernel.entries[1], geometry.finish_grid, reaches)
            launches.append((pack_sizes(*size_words(geometry, sizes, divisors)), (scratch,), main, finish))
        return self._close(layouts, launches)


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
    slots, kernels = program.slots, program.kernels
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

    for k, kernel in enumerate(kernels):
        namespace[f"pack{k}"] = Struct(kernel.formats[0]).pack_into
        arguments = list(map(address, kernel.pointers))
        if kernel.has_scratch:
            lines.append(f"scratch = empty(scratch_shape{k}, (1,), uint8)")
            arguments.append("scratch.data_ptr()")
        arguments += [f"{'float' if real else 'int'}(inputs[{n}])" for n, real in kernel.scalars]
        lines.append(f"pack{k}(parameters, 8, {', '.join(arguments)}, sizes{k})")
        lines += [f"{name}{k}(stream, address, 0)" for name in ("launch", "finish")[: len(kernel.entries)]]
        done = (n for n in kernel.pointers if slots[n].role == "temporary" and last_use[n] is kernel)
        lines += [f"del {names[n]}" for n in done]
    if written := [tensor(n) for kernel in kernels for n in kernel.written if n not in names]:
        lines.append(f"torch.autograd.graph.increment_version([{', '.join(written)}])")
    lines.append(f"counts.launches += {sum(len(kernel.entries) for kernel in kernels)}")
    outputs = ", ".join(map(tensor, program.outputs))
    layouts = ", ".join(f"({name}_shape, {name}_strides)" for name in names.values())
    launches = ", ".join(f"(sizes{k}, scratch_shape{k}, launch{k}, finish{k})" for k in range(len(kernels)))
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
