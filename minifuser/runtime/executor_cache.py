"""The graph API's view of an executor, under nvFuser's names."""

from collections.abc import Sequence
from typing import Any

import torch

from minifuser.bounded import remember
from minifuser.compiler.pipeline import Heuristic
from minifuser.diagnostics.explanation import Explanation
from minifuser.errors import FusionError, GraphError, InputError
from minifuser.ir.fusion import Fusion
from minifuser.options import OptionsLike, resolve
from minifuser.runtime.executor import MAX_RUNTIMES, Executor, Runtime
from minifuser.runtime.inputs import InputRules, KernelArgumentHolder
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.signature import Entries


class FusionKernelRuntime:
    def __init__(self, runtime: Runtime, rules: InputRules) -> None:
        self._program, self._schedules, self._rules = runtime.program, runtime.schedules, rules
        self._recent: Entries | None = None  # the last that this runtime was found to serve

    def getMaybeHeuristicsFor(self, args: KernelArgumentHolder) -> tuple[Schedule, ...] | None:
        """One schedule for each segment if a run on `args` would use this runtime, else None."""
        try:
            entries = args.entries
        except AttributeError:
            raise InputError(f"args: expected a KernelArgumentHolder, got {type(args).__name__}") from None
        if entries is not self._recent:
            if entries != self._recent and not self._serves(args):
                return None
            if not self._rules.needs_context:
                self._recent = entries
        return self._schedules

    def _serves(self, args: KernelArgumentHolder) -> bool:
        try:
            context = self._rules.context(args.inputs, args.entries)
        except (AttributeError, IndexError):  # too few inputs, or a number in the place of a tensor
            return False
        bindings = self._program.bind((args.entries, context))
        return bindings is not None and self._program.schedules(bindings) == self._schedules


class FusionExecutorCache:
    """Runs a fusion, compiling kernels as they are needed. It is safe to share between threads.

    `options` are fixed when it is made. `heuristic` and `device_model` replace the scheduler's choices, for
    tests and tuning.
    """

    def __init__(
        self,
        fusion: Fusion,
        *,
        options: OptionsLike = None,
        heuristic: Heuristic = pick_schedule,
        device_model: DeviceModel | None = None,
    ) -> None:
        if not isinstance(fusion, Fusion):
            raise GraphError(f"fusion: expected a Fusion, got {type(fusion).__name__}")
        self._executor = Executor(fusion, resolve(options), heuristic, device_model)
        self._views: dict[Runtime | None, FusionKernelRuntime] = {}

    def runFusionWithInputs(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return self._executor.run(inputs)

    def getMostRecentKernelRuntime(self) -> FusionKernelRuntime:
        if (view := self._views.get(self._executor.recent.runtime)) is None:
            runtime = self._recent_runtime()
            view = FusionKernelRuntime(runtime, self._executor.rules)
            remember(self._views, runtime, view, MAX_RUNTIMES)
        return view

    def getMostRecentCode(self) -> str:
        """The CUDA source of the latest call's kernels."""
        return "\n".join(kernel.source for kernel in self._recent_runtime().loaded.program.kernels)

    def isCompiled(self, inputs: Sequence[Any]) -> bool:
        """Whether this executor already has the kernels for `inputs`."""
        found = self._executor.find_program(self._executor.signature(inputs))
        return found is not None and (found[0], found[0].schedules(found[1])) in self._executor.runtimes

    def countRuntimes(self) -> int:
        return len(self._executor.runtimes)

    def explain(self, inputs: Sequence[Any]) -> Explanation:
        """The kernels for `inputs`, without running them. CPU and meta tensors are scheduled for an H100."""
        return self._executor.explain(self._executor.signature(inputs))

    def _recent_runtime(self) -> Runtime:
        if (runtime := self._executor.recent.runtime) is None:
            raise FusionError("this executor has not run yet")
        return runtime
