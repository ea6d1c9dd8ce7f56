"""The `torch.compile` backend, and its registration under the name "minifuser"."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from minifuser.devices.emulator import is_emulating
from minifuser.errors import FusionError, InputError

_REGISTRY = "torch._dynamo.backends.registry"


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,  # newer versions of torch.compile pass theirs on
) -> Callable[..., Any]:
    """For `torch.compile(model, backend=mf.backend)`. With `options={"strict": True}`, an op that would run
    in PyTorch is an error, unless it is left there by design."""
    from torch._dynamo.backends.common import aot_autograd

    from minifuser.tracing.aten.absent_gradients import Backward, passing_absent_gradients
    from minifuser.tracing.aten.aot import aot_options, donated_inputs, tracing_aten
    from minifuser.tracing.aten.planning import generate, plan_graph
    from minifuser.tracing.dynamo import streams
    from minifuser.tracing.dynamo.guards import guard_equal_numbers, guard_memory

    if mode not in (None, "default"):
        raise InputError(
            f"mode: minifuser has no mode {mode!r}. For CUDA graphs, capture the compiled function with "
            "torch.cuda.graph or torch.cuda.make_graphed_callables."
        )
    if unknown := sorted(set(options or ()) - {"strict"}):
        raise InputError(f"options: expected only 'strict', got {', '.join(map(repr, unknown))}")
    strict, on_cpu = bool(options and options["strict"]), is_emulating()

    guard_equal_numbers()
    if streams.uses_streams(module):
        if strict:
            raise FusionError(f"strict mode is on, and every op would run in PyTorch: {streams.REASON}")
        warnings.warn(f"minifuser leaves a graph to PyTorch: {streams.REASON}", stacklevel=1)
        return streams.run_on_streams(module)

    def compile_graph(kind: str, graph: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
        donated = donated_inputs() if kind == "backward" else ()

        def runner(graph: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
            return generate(graph, plan_graph(graph, on_cpu, strict, donated))

        return Backward(graph, runner) if kind == "backward" else runner(graph)

    with tracing_aten(), passing_absent_gradients():
        compiled = aot_autograd(**aot_options(compile_graph, on_cpu))(module, example_inputs)
    return guard_memory(compiled, module, example_inputs)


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
