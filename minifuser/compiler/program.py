"""A compiled program: all that a device needs to run a fusion, as plain data, with no graph or function."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from minifuser.codegen.kernel import Kernel
from minifuser.ir.sizes import Size
from minifuser.lowering import indexing
from minifuser.options import Options
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.geometry import FINISH_THREADS
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.schedule import Grid, Lagged, Schedule
from minifuser.specialize.concretize import ConcreteGraph
from minifuser.specialize.facts import Guards
from minifuser.specialize.signature import Buffer


class Entry(NamedTuple):
    """An entry point of a kernel's source, and what all its launches have in common."""

    name: str
    threads: int
    shared_bytes: int
    cluster: int = 1
    cooperative: bool = False
    blocks_per_sm: int = 1  # that a cooperative grid counts on


class Slot(NamedTuple):
    """A tensor of a run. All but the inputs are allocated by it."""

    role: str
    position: int
    dtype: torch.dtype


@dataclass(frozen=True)
class CompiledKernel:
    source: str
    entries: tuple[Entry, ...]  # the second, if there is one, finishes trailing sums
    traits: Traits
    schedule: Schedule
    # The parameters: the slots behind its pointers, its scratch memory, scalar inputs, and then sizes.
    pointers: tuple[int, ...]
    written: tuple[int, ...]
    has_scratch: bool
    scalars: tuple[tuple[Hashable, bool], ...]  # a position, and whether it is a float
    formats: tuple[str, str]  # for `struct`: of them all, and of the sizes
    table_calls: int  # that one launch can serve; 0 if it takes no table
    joins_previous: bool = False  # it is the next call in that kernel's table


@dataclass(frozen=True)
class CompiledProgram:
    guards: Guards
    # A lambda from the bindings to a shape and strides for each slot that is allocated, and to the sizes,
    # the divisors and each pointer's reach for each kernel.
    sizes: str
    slots: tuple[Slot, ...]
    outputs: tuple[int, ...]
    kernels: tuple[CompiledKernel, ...]
    device: DeviceModel
    options: Options


def link(
    graph: ConcreteGraph, kernels: Sequence[Kernel], device: DeviceModel, options: Options
) -> CompiledProgram:
    parameters = [kernel.parameters for kernel in kernels]
    buffers = dict.fromkeys([*graph.outputs, *(buffer for each in parameters for buffer in each.buffers)])
    slot_of = {buffer: slot for slot, buffer in enumerate(buffers)}
    layouts = [(buffer.shape, buffer.strides) for buffer in buffers if buffer.role != "input"]
    sizes = [(x.sizes, x.divisors, [_reach(b, b in x.written) for b in x.buffers]) for x in parameters]
    return CompiledProgram(
        graph.facts.guards(),
        graph.facts.print_sizes([layouts, sizes]),
        tuple(Slot(buffer.role, buffer.position, buffer.dtype) for buffer in buffers),
        tuple(slot_of[buffer] for buffer in graph.outputs),
        tuple(_flatten(kernel, slot_of) for kernel in kernels),
        device,
        options,
    )


def _flatten(kernel: Kernel, slot_of: dict[Buffer, int]) -> CompiledKernel:
    s, parameters = kernel.schedule, kernel.parameters
    needed = s.blocks_per_sm if s.walk == Lagged() else 1
    entries = [Entry(kernel.name, s.threads, kernel.shared_bytes, s.cluster, s.blocks == Grid(), needed)]
    if state_bytes := kernel.traits.column_state_bytes:
        entries.append(Entry(kernel.name + "_finish", FINISH_THREADS, FINISH_THREADS * state_bytes))
    return CompiledKernel(
        kernel.source,
        tuple(entries),
        kernel.traits,
        s,
        tuple(slot_of[buffer] for buffer in parameters.buffers),
        tuple(slot_of[buffer] for buffer in parameters.written),
        parameters.has_scratch,
        tuple(parameters.scalars.items()),
        parameters.formats(),
        kernel.table_calls,
    )


def _reach(buffer: Buffer, written: bool) -> Size:
    """In bytes, and negative if the kernel only reads."""
    elements = indexing.dot([size - 1 for size in buffer.shape], buffer.strides) + 1
    return elements * buffer.dtype.itemsize * (1 if written else -1)
