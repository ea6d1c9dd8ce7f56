"""The graph API's view of an executor, under nvFuser's names."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling

from minifuser.bounded import remember
from minifuser.compiler.pipeline import Heuristic
from minifuser.diagnostics.explanation import Explanation
from minifuser.errors import FusionError, GraphError, InputError
from minifuser.ir.fusion import Fusion, decoded
from minifuser.options import Options, OptionsLike, resolve
from minifuser.runtime import custom_op  # noqa: F401  (it defines the op that traced calls use)
from minifuser.runtime.bridge import Bridge
from minifuser.runtime.executor import MAX_RUNTIMES, Executor, Runtime
from minifuser.runtime.inputs import InputRules, KernelArgumentHolder
from minifuser.runtime.portable import call_op
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.signature import Entries

_OWN_ATTRIBUTES = ("_tuning", "_bridge", "_executor", "_portable", "_views")

# Dynamo would otherwise trace the compiler. Unlike `torch.compiler.disable`, this does not import it.
_run_between_graphs = _disable_dynamo(Executor.run)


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


@dataclass(frozen=True, eq=False, repr=False)
class Backward:
    """The fusion that computes a call's gradients, and inputs like those that it would get."""

    fusion: Fusion
    inputs: list[Any]
    _executor: Executor

    def explain(self) -> Explanation:
        return self._executor.explain(self._executor.signature(self.inputs))

    def __str__(self) -> str:
        return str(self.fusion)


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
        self._tuning = heuristic, device_model
        make = partial(Executor, options=resolve(options), heuristic=heuristic, device_model=device_model)
        self._bridge = Bridge(fusion, make)
        self._executor, self._portable = self._bridge.executor, self._bridge.portable
        self._views: dict[Runtime | None, FusionKernelRuntime] = {}

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        """The outputs, which carry gradients. Tracers see this call as one op."""
        if is_dynamo_compiling():
            return call_op(self._portable, inputs)
        return self._bridge.call(inputs)

    def backward(self, inputs: Sequence[Any]) -> Backward:
        """The backward pass of a call on `inputs`, for those that require grad. It runs nothing."""
        self._executor.rules.check(inputs)
        executor, examples = self._bridge.example_backward(inputs)
        return Backward(executor.fusion.snapshot(), examples, executor)

    def __copy__(self) -> "FusionExecutorCache":
        """An executor never changes but for its caches, so a copy shares them."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The graph's text, the options and any attributes of a user's; no kernels."""
        state = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        state |= {"_graph": self._portable.graph, "_options": asdict(self._executor.options)}
        if self._tuning != (pick_schedule, None):
            state["_tuning"] = self._tuning
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        fusion, options = decoded(vars(self).pop("_graph")), vars(self).pop("_options")
        heuristic, device_model = state.get("_tuning", (pick_schedule, None))
        FusionExecutorCache.__init__(
            self, fusion, options=asdict(Options()) | options, heuristic=heuristic, device_model=device_model
        )

    def runFusionWithInputs(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        if is_dynamo_compiling():
            return _run_between_graphs(self._executor, inputs)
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
