"""The executor of a definition, and the caches that share one among equal definitions."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import is_grad_enabled
from torch._C import _set_grad_enabled

from minifuser.errors import InputError
from minifuser.ir import dtypes
from minifuser.nvfuser.missing import (
    FUSION_IR,
    MULTI_DEVICE,
    Missing,
    Unsupported,
    look_up,
    refuse,
    stand_ins,
)
from minifuser.nvfuser.printing import definition_text
from minifuser.nvfuser.program import Program, device_for, flattened
from minifuser.nvfuser.record import Fusion
from minifuser.options import Options, resolve
from minifuser.runtime import executor_cache

Device: TypeAlias = torch.device | int | str | None

_MISSING_MEMBERS = stand_ins(
    {
        FUSION_IR: "get_cuda_kernel get_most_recent_scheduled_ir get_scheduled_ir is_compiled",
        MULTI_DEVICE: "get_output_shardings",
    }
)


class FusionExecutorCache:
    """Runs a complete definition. It is safe to share between threads."""

    def __init__(self, fusion: Fusion) -> None:
        if not (fusion.returned or fusion.updates):
            raise Unsupported("this definition is empty: it needs a call of add_output")
        fusion.is_open = False
        self._fusion = fusion
        program = Program(fusion, lambda x: executor_cache.FusionExecutorCache(x).runFusionWithInputs)
        self._run: Callable[[Any], list[torch.Tensor]] = program.run
        self._takes_vectors = any(
            x.value.is_number and dtypes.kind(x.value.dtype) == "i" for x in fusion.inputs()
        )

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Sequence[Any],
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """The options steer nvFuser's compiler, and change no result, so they are ignored."""
        if "matmul_expr_eval" in _disable_options:
            refuse("_disable_options", "matrix products outside torch")
        if device is not None:
            return self._execute_on(torch.device(device), inputs)
        was_enabled = is_grad_enabled()
        _set_grad_enabled(False)  # as in nvFuser, autograd knows nothing of the call
        try:
            return self._run(flattened(inputs) if self._takes_vectors else inputs)
        finally:
            _set_grad_enabled(was_enabled)

    def _execute_on(self, device: torch.device, inputs: Sequence[Any]) -> list[torch.Tensor]:
        found = device_for(inputs)
        if found.type != device.type or (None not in (found.index, device.index) and found != device):
            raise InputError(f"device: expected that of the inputs, {found}; got {device}")
        with torch.cuda.device(-1 if device.index is None else device.index):
            return self.execute(inputs)

    def __getattr__(self, name: str) -> Missing:
        return look_up(_MISSING_MEMBERS, name, "FusionExecutorCache")


class LRUCache:
    """The executors of the `max_fusions` definitions that were asked for last."""

    def __init__(self, max_fusions: int) -> None:
        self._limit, self._lock = max_fusions, threading.Lock()
        self._executors: OrderedDict[tuple[str, Options], FusionExecutorCache] = OrderedDict()
        self._hits = self._misses = 0

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        key = definition_text(fusion), resolve(None)
        with self._lock:
            if (executor := self._executors.pop(key, None)) is None:
                executor = FusionExecutorCache(fusion)
                self._misses += 1
            else:
                fusion.is_open = False
                self._hits += 1
            self._executors[key] = executor
            if len(self._executors) > self._limit:
                self._executors.popitem(last=False)
        return executor

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        return f"{self.num_fusions()} of {self._limit} fusions; {self._hits} hits, {self._misses} misses"


class LruFusionCache:
    """Decorates a function that returns a `FusionDefinition`, so that equal ones share an executor."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(define)
        def shared(*args: Any, **kwargs: Any) -> Any:
            definition = define(*args, **kwargs)
            definition.fec = self.cache.cache_compile(definition.fusion)
            return definition

        vars(shared).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return shared
