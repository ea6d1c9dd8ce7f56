"""The forward and backward pass of one of Dynamo's graphs, in a form that can be stored."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

from torch._C._autograd import _get_current_graph_task_keep_graph
from torch.fx import GraphModule

from minifuser.counters import counts
from minifuser.devices import disk_cache
from minifuser.options import Options
from minifuser.runtime.executor import Executor, Seed, plant_all
from minifuser.runtime.recording import Capture
from minifuser.runtime.replayer import Replayer
from minifuser.tracing.aten import pickling
from minifuser.tracing.aten.absent_gradients import (
    Runner,
    Variants,
    Zeros,
    compile_variant,
    gradient_positions,
)
from minifuser.tracing.aten.capturing import describe_capture
from minifuser.tracing.aten.planning import Plan, generate, plan_graph

_log = logging.getLogger("minifuser")
_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True)
class Planned:
    """A graph, ready to run. An unpickled one gives its executors their seeds."""

    run: Runner
    capture: Capture | None
    seeds: list[tuple[Executor, Seed]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        plant_all(self.seeds)

    def runner(self) -> Runner:
        return Replayer(self.run, self.capture) if self.capture else self.run


def plan(kind: str, on_cpu: bool, options: Options, donated: Sequence[int], module: GraphModule) -> Planned:
    capture = describe_capture(kind, module) if options.cuda_graphs else None
    planned = plan_graph(module, on_cpu, options, donated)
    run = generate(module, planned)
    # An executor that tunes picks its schedules at its first call.
    calls = {} if options.autotune else dict.fromkeys(_calls(planned))
    return Planned(run, capture, [(x, seed) for x, signature in calls if (seed := x.seeds.get(signature))])


def _calls(planned: Plan) -> Iterator[tuple[Executor, Any]]:
    yield from ((call.executor, call.signature) for call in planned.calls)
    for _, body in planned.bodies.values():
        yield from _calls(body)


_Variant: TypeAlias = tuple[Planned, list[Zeros]]


@dataclass
class BackwardPass:
    """Each variant is planned when it is first run, and stored by itself if the pass has a `key`."""

    whole: GraphModule | bytes  # once stored, it is unpickled only to plan a variant
    gradients: list[int]
    donated: Sequence[int]
    on_cpu: bool
    options: Options
    key: str | None = None
    variants: dict[tuple[bool, tuple[int, ...]], _Variant] = field(default_factory=dict)

    @classmethod
    def of(
        cls, module: GraphModule, donated: Sequence[int], on_cpu: bool, options: Options
    ) -> "BackwardPass":
        whole = GraphModule(module, copy.deepcopy(module.graph))
        return cls(whole, gradient_positions(whole), donated, on_cpu, options)

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.whole, bytes):
            return vars(self)
        whole = pickling.dumps(self.whole)
        pickling.loads(whole)  # a later process may find out only in a backward pass, too late to trace
        return vars(self) | {"whole": whole}

    def runner(self) -> Runner:
        donating, sparing = (Variants(self.gradients, partial(self._runner, x)) for x in (True, False))
        if not self.donated:
            return donating

        def run(arguments: list[Any]) -> Any:
            return (sparing if _get_current_graph_task_keep_graph() else donating)(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def variant(self, donates: bool = True, absent: tuple[int, ...] = ()) -> _Variant:
        key = self.key and (self.key, repr((donates, absent)))
        found = self.variants.get((donates, absent)) or (key and load(key, lambda variant: variant))
        if not found:
            if isinstance(self.whole, bytes):
                self.whole = pickling.loads(self.whole)
            assert isinstance(self.whole, GraphModule)
            compiler = partial(plan, "backward", self.on_cpu, self.options, self.donated if donates else ())
            found = compile_variant(self.whole, compiler, absent)
            if key:
                store(key, found)
        return self.variants.setdefault((donates, absent), found)

    def _runner(self, donates: bool, absent: tuple[int, ...]) -> tuple[Runner, list[Zeros]]:
        planned, zeros = self.variant(donates, absent)
        return planned.runner(), zeros


def load(key: Sequence[str], finish: Callable[[Any], _Loaded]) -> _Loaded | None:
    """`finish` of what was stored; None if there is no such entry, or if it fails in any way."""
    if (data := disk_cache.load_graph(key)) is None:
        return None
    try:
        loaded = finish(pickling.loads(data))
    except Exception:
        _log.info("a stored graph did not load", exc_info=True)
        return None
    counts.graph_hits += 1
    return loaded


def store(key: Sequence[str], value: Any) -> None:
    try:
        data = pickling.dumps(value)
    except Exception:
        _log.info("a graph could not be stored", exc_info=True)
    else:
        disk_cache.store_graph(key, data)
