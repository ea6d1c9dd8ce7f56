"""`Options.cpp_node`: builds node.cpp, and describes an executor's call to it as plain data."""

import hashlib
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from minifuser.counters import other_launches
from minifuser.devices import disk_cache
from minifuser.devices.capture import raw_stream
from minifuser.errors import SetupError
from minifuser.runtime.executor import Executor
from minifuser.runtime.inputs import PLAIN_TENSORS

_SOURCE = Path(__file__).with_name("node.cpp")


@cache
def extension() -> Any:
    from torch.utils import cpp_extension

    versions = f"{torch.__version__} {sys.implementation.cache_tag}".encode()
    name = f"minifuser_node_{hashlib.sha256(versions + _SOURCE.read_bytes()).hexdigest()[:16]}"
    (folder := disk_cache.directory() / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        module: Any = cpp_extension.load(name, [str(_SOURCE)], ["-O2"], build_directory=str(folder))
    except (RuntimeError, OSError, ImportError) as error:
        raise SetupError(f"cpp_node needs a C++ compiler, ninja and Python's headers: {error}") from error
    other_launches.append(module.launches)
    return module


class Described(NamedTuple):
    """Places count through the tensors among a pass's arguments, and then through what it allocates."""

    native: Any
    outputs: list[int]  # the places of the executor's


def link_step(
    forward: Described, saved: list[int], backward: Described, otherwise: Callable[[list[Any]], list[Any]]
) -> Callable[..., list[Tensor] | None]:
    """From the forward pass's tensors to its outputs; or to None, with nothing done, for a call unlike the
    described one. The backward pass takes what was `saved` and then the gradients, and its outputs are a
    gradient, or -1, for each input. `otherwise` runs the backward passes that are unlike it."""
    step = extension().Step(forward.native, forward.outputs, saved, *backward, otherwise)
    run: Callable[..., list[Tensor] | None] = step.run
    return run


def describe(
    executor: Executor, inputs: Sequence[Any], tensors: Sequence[Tensor], repeats: int = 0
) -> Described | None:
    """For the calls like this one, with the same numbers. `tensors` are the pass's arguments, and include
    those among `inputs`; `repeats` of them are an earlier one in every call. None for a program that needs
    more than plain launches."""
    places = {id(x): place for place, x in enumerate(tensors)}
    if len(places) + repeats < len(tensors) or not all(
        type(x) in PLAIN_TENSORS and x.is_cuda for x in tensors
    ):
        return None
    loaded, bindings, _ = executor.loaded_for(executor.signature(inputs))
    program, (layouts, sized) = loaded.program, loaded.launches(bindings)
    if executor.rules.written or any(slot.role in ("seeds", "keys") for slot in program.slots):
        return None
    if any(kernel.table_calls or kernel.entries[0].cooperative for kernel in program.kernels):
        return None
    buffers: list[tuple[Any, ...]] = []

    def allocated(*buffer: Any) -> int:
        buffers.append(buffer)
        return len(tensors) + len(buffers) - 1

    fresh = iter(layouts)
    slots = [
        places[id(inputs[x.position])] if x.role == "input" else allocated(*next(fresh), x.dtype)
        for x in program.slots
    ]
    launches, is_early = [], program.device.architecture >= 90
    for kernel, (functions, geometry, sizes) in zip(program.kernels, sized, strict=True):
        pointers = [slots[slot] for slot in kernel.pointers]
        if kernel.has_scratch:
            pointers.append(allocated([geometry.scratch_bytes], [1], torch.uint8))
        numbers = [(float if is_real else int)(inputs[cast(int, n)]) for n, is_real in kernel.scalars]
        packed = struct.pack(kernel.formats[0], *[0] * len(pointers), *numbers, sizes) + bytes(8)
        grids = geometry.grid, geometry.finish_grid
        for function, entry, grid in zip(functions, kernel.entries, grids, strict=False):
            launches.append((function, grid, entry.threads, entry.shared_bytes, is_early, packed, pointers))
    native = extension().Pass(tensors, buffers, launches, raw_stream(tensors[0].device))
    return Described(native, [slots[slot] for slot in program.outputs])
