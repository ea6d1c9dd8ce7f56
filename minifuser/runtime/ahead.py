"""Plans and compiles for calls that have not come yet, so that many fusions compile at once."""

from collections.abc import Iterable
from contextlib import suppress

import torch

from minifuser.compiler.pipeline import Program
from minifuser.devices.base import Entry
from minifuser.runtime.executor import FusionExecutorCache, backend_for
from minifuser.runtime.launch import entry_points
from minifuser.specialize.facts import Bindings
from minifuser.specialize.signature import Signature


def plan_ahead(executor: FusionExecutorCache, signature: Signature) -> tuple[Program, Bindings]:
    with executor._compiling:
        return executor._program_for(signature)


def compile_ahead(calls: Iterable[tuple[FusionExecutorCache, Signature]]) -> None:
    """A kernel that fails here fails again at its call, where the error comes with a script."""
    sources: dict[torch.device, list[tuple[str, list[Entry]]]] = {}
    for executor, signature in dict.fromkeys(calls):
        program, bindings = plan_ahead(executor, signature)
        with suppress(Exception):
            schedules = program.schedules(bindings)
            kernels = program.kernels(bindings, schedules)
            sources.setdefault(signature[1].device, []).extend(
                (kernel.source, entry_points(kernel, traits, schedule))
                for kernel, traits, schedule in zip(kernels, program.traits, schedules, strict=True)
            )
    for device, found in sources.items():
        with suppress(Exception):
            backend_for(device).load_all(found)
