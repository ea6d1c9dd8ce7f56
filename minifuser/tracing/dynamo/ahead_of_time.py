"""For torch's `aot_compile`, whose function can be saved, and loaded with no tracing at all."""

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config
from torch.fx import GraphModule

from minifuser.errors import FusionError, SetupError
from minifuser.options import Options
from minifuser.tracing.aten import pickling
from minifuser.tracing.dynamo.compiling import Traced, trace
from minifuser.tracing.dynamo.guards import guard_memory, held_tensors
from minifuser.tracing.dynamo.keys import build_key, describe_devices, gpus
from minifuser.tracing.dynamo.updates import repair_updates


def is_ahead_of_time() -> bool:
    """`aot_compile` tells a backend only through these settings."""
    return bool(config.bypass_autograd_cache_key and config.force_autograd_cache)


def compile_ahead_of_time(
    module: GraphModule, inputs: Sequence[Any], options: Options, on_cpu: bool
) -> "SavedFunction":
    repair_updates(module)
    compiled, traced = trace(module, inputs, options, on_cpu, describe=True)
    assert traced is not None
    if traced.backward:
        traced.backward.variant()
    guarded, indices = guard_memory(compiled, module, inputs), gpus(module)
    # Dynamo saves the guards on sizes itself.
    traced = dataclasses.replace(
        traced, description=dataclasses.replace(traced.description, guards_expr=None)
    )
    has_autocast = torch._C._is_any_autocast_enabled()

    def save() -> bytes:
        if held_tensors(module):
            raise FusionError("the graph holds tensors, which cannot be saved: pass them as arguments")
        parts = pickling.dumps(traced), pickling.dumps(guarded, outside=compiled)
        return pickle.dumps((build_key(), indices, describe_devices(indices), has_autocast, *parts))

    return SavedFunction(guarded, save)


class SavedFunction(SerializableCallable):
    """Saved files name this class."""

    def __init__(self, run: Callable[..., Any], save: Callable[[], bytes]) -> None:
        self._run, self._save = run, save

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "SavedFunction") -> bytes:
        return fn._save()

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedFunction":
        build, *rest = pickle.loads(data)
        if build != build_key():
            raise SetupError(
                "this function was saved with another version of minifuser, torch or Python: compile it again"
            )
        indices, devices, has_autocast, stored, guarded = rest
        if devices != describe_devices(indices):
            raise SetupError(f"this function was saved for other GPUs, {devices}: compile it again")
        traced: Traced = pickling.loads(stored)
        # The wrappers turn autocast off for each call, if it is on while they are made.
        with torch.autocast("cpu", enabled=has_autocast):
            compiled = traced.wrap([])
        return cls(pickling.loads(guarded, outside=compiled), lambda: data)
