"""The `torch.compile` backend, and its registration under the name "minifuser"."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from minifuser.devices.emulator import is_emulating
from minifuser.errors import InputError
from minifuser.options import OptionsLike, default, resolve

_REGISTRY = "torch._dynamo.backends.registry"
_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: OptionsLike = None,
    mode: str | None = None,
    name: str | None = None,  # newer versions of torch.compile pass theirs on
) -> Callable[..., Any]:
    """For `torch.compile(model, backend=mf.backend)`. The keys of `options` are the fields of `Options`."""
    from torch._guards import TracingContext

    from minifuser.tracing.dynamo import streams
    from minifuser.tracing.dynamo.ahead_of_time import compile_ahead_of_time, is_ahead_of_time
    from minifuser.tracing.dynamo.compiling import compile_module
    from minifuser.tracing.dynamo.guards import guard_equal_numbers, guard_memory
    from minifuser.tracing.dynamo.optimizers import skip_unheard_hint

    skip_unheard_hint()
    options = _with_mode(options, mode or "default")
    resolved, on_cpu = resolve(options), is_emulating()
    has_guards = TracingContext.try_get() is not None  # not for a graph that is passed in by hand
    if has_guards:
        guard_equal_numbers()
        _guard_options(options)
    if streams.uses_streams(module):
        return streams.run_on_streams(module, resolved)
    if has_guards and is_ahead_of_time():
        return compile_ahead_of_time(module, example_inputs, resolved, on_cpu)
    compiled = compile_module(module, example_inputs, resolved, on_cpu)
    return guard_memory(compiled, module, example_inputs) if has_guards else compiled


def _with_mode(options: OptionsLike, mode: str) -> OptionsLike:
    if mode not in _MODES:
        raise InputError(f"mode: minifuser has no mode {mode!r}, only {', '.join(map(repr, _MODES))}")
    if options is not None and not isinstance(options, Mapping):
        return replace(resolve(options), **_MODES[mode])
    return {**_MODES[mode], **{key: bool(x) if key == "strict" else x for key, x in (options or {}).items()}}


def _guard_options(given: OptionsLike) -> None:
    """A function is compiled again once `configure` has changed its options."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    then, resolved = default.options, resolve(given)

    def holds(_frame: Any) -> bool:
        nonlocal then
        if (now := default.options) is not then and resolve(given) == resolved:
            then = now
        return now is then

    def add(builder: Any, _guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, [f"the options are {resolved}"], None)

    install_guard(GlobalStateSource().make_guard(add))


def _register() -> None:
    """Does what the package's entry point does, for a checkout that is not installed."""
    if _REGISTRY in sys.modules:
        _add_entry_point(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


def _add_entry_point(registry: ModuleType) -> None:
    from importlib.metadata import EntryPoint

    entry = EntryPoint("minifuser", "minifuser:backend", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(entry.name, entry)


class _RegistryWatcher:
    """Importing Dynamo takes seconds, so this waits for someone else to."""

    _searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_and_register(registry: ModuleType) -> None:
            execute(registry)
            if registry.__name__ == _REGISTRY:
                _add_entry_point(registry)

        spec.loader.exec_module = execute_and_register
        found: ModuleSpec = spec
        return found


_register()
