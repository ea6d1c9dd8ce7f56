"""The two ops that stand for an executor in a traced graph. Each takes the text of a fusion.

`minifuser::fusion` is what Dynamo and torch.export record. It draws the seeds, settles the layouts of the
results, and calls `minifuser::launch_fusion`. That is a pure function with a gradient, which Inductor calls
and our own tracer inlines.
"""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from minifuser.autodiff.passes import refuse_lost_gradients
from minifuser.autodiff.rebuilding import with_seeds, without_reals, without_writes
from minifuser.bounded import MAX_SIGNATURES, remember
from minifuser.errors import InputError
from minifuser.ir.encoding import Graph, encode
from minifuser.ir.fusion import assembled, decoded
from minifuser.options import Options, resolve
from minifuser.runtime.bridge import Bridge, Route, draw_seeds, requiring_grad
from minifuser.runtime.executor import Executor
from minifuser.runtime.extents import Extents, dim_order, example
from minifuser.runtime.portable import in_order, sorted_by_kind
from minifuser.specialize.concretize import concretize

MAX_GRAPHS = 1024

_SCHEMA = "(str graph, str options, Tensor[] tensors, SymInt[] integers, float[] reals) -> Tensor[]"

_library = torch.library.Library("minifuser", "FRAGMENT")
_library.define("fusion" + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
_library.define("launch_fusion" + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout])

LAUNCH = torch.ops.minifuser.launch_fusion.default

_ordered_graphs: dict[Hashable, str] = {}


@lru_cache(MAX_GRAPHS)
def bridge_of(graph: str, options: str) -> Bridge:
    return Bridge(decoded(graph), partial(Executor, options=resolve(asdict(Options()) | json.loads(options))))


@lru_cache(MAX_GRAPHS)
def _pure(bridge: Bridge) -> Bridge:
    return Bridge(without_writes(with_seeds(bridge.executor.fusion)), bridge.make)


@lru_cache(MAX_GRAPHS)
def _taking_tensors(bridge: Bridge) -> Bridge:
    return Bridge(without_reals(bridge.executor.fusion), bridge.make)


def _unpacking(kernel: Callable[[Bridge, list[Any]], Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    def unpacked(graph: str, options: str, *by_kind: Any) -> list[Tensor]:
        bridge = bridge_of(graph, options)
        if "f" in bridge.portable.kinds and not by_kind[2]:
            bridge = _taking_tensors(bridge)
        return list(kernel(bridge, in_order(bridge.portable.kinds, *by_kind)))

    return unpacked


@lru_cache(MAX_GRAPHS)
def _copier(bridge: Bridge, position: int) -> Bridge:
    declared = bridge.executor.fusion.inputs[position]
    return Bridge(assembled(Graph([declared], [(declared, None)], [])), bridge.make)


def _fusion(bridge: Bridge, inputs: list[Any]) -> Sequence[Tensor]:
    pure, written = _pure(bridge), bridge.portable.written
    if written and torch.is_grad_enabled() and (wanted := requiring_grad(inputs)):
        refuse_lost_gradients(bridge.executor.fusion, wanted)
        # The caller overwrites these. Inductor would make a clone again in the backward pass, after that.
        for position in set(written).intersection(pure.trainer(wanted).training.saved_inputs):
            (inputs[position],) = _launch(_copier(bridge, position), [inputs[position]])
    return _launch(pure, [*inputs, draw_seeds(bridge.draws, inputs)] if bridge.draws else inputs)


class _Example(NamedTuple):
    """An input as it was in the traced call. None is a number that depends on data."""

    kind: torch.dtype | type
    shape: tuple[int | None, ...]  # for a scalar that serves as a size, its value
    strides: tuple[int | None, ...] = ()

    @classmethod
    def of(cls, x: Any, is_size: bool) -> "_Example":
        if isinstance(x, Tensor):
            return cls(x.dtype, tuple(map(example, x.shape)), tuple(map(example, x.stride())))
        return cls(int if isinstance(x, torch.SymInt) else type(x), (example(x) if is_size else 0,))

    def stand_in(self) -> Any:
        shape, strides = [n or 0 for n in self.shape], [n or 0 for n in self.strides]
        if isinstance(self.kind, torch.dtype):
            return torch.empty_strided(shape, strides, dtype=self.kind, device="meta")
        return self.kind(shape[0])


def _launch(bridge: Bridge, inputs: Sequence[Any]) -> list[Tensor]:
    examples = tuple(_Example.of(x, n in bridge.executor.rules.by_value) for n, x in enumerate(inputs))
    if (graph := _ordered_graphs.get((bridge, examples))) is None:
        graph = _with_dim_orders(bridge.executor, examples)
        remember(_ordered_graphs, (bridge, examples), graph, MAX_SIGNATURES)
    by_kind = sorted_by_kind(bridge.portable.kinds, inputs)
    outputs: list[Tensor] = LAUNCH(graph, bridge.portable.options, *by_kind)
    return outputs


def _with_dim_orders(executor: Executor, examples: Sequence[_Example]) -> str:
    """The graph with the layouts that its outputs have in an untraced call. It also checks the inputs."""
    fusion = executor.fusion
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        signature = executor.signature([each.stand_in() for each in examples])
        if any(None in each.shape + each.strides for each in examples):
            orders = [tuple(range(output.value.ndim)) for output in fusion.outputs]
        else:
            concrete = concretize(fusion, signature)
            known = partial(map, concrete.facts.example)
            orders = [dim_order([*known(x.shape)], [*known(x.strides)]) for x in concrete.outputs]
    outputs = [(x.value, x.dim_order or order) for x, order in zip(fusion.outputs, orders, strict=True)]
    return encode(Graph(fusion.inputs, [*outputs], []))


def _with_gradients(graph: str, options: str, *by_kind: Any) -> list[Tensor]:
    if any(forward_ad.unpack_dual(x).tangent is not None for x in by_kind[0]):
        raise InputError("an executor has no forward-mode derivative: use torch.autograd.grad")
    if not (torch.is_grad_enabled() and requiring_grad(by_kind[0])):
        with torch._C._AutoDispatchBelowAutograd():
            outputs: list[Tensor] = LAUNCH(graph, options, *by_kind)
            return outputs
    bridge = bridge_of(graph, options)
    inputs = in_order(bridge.portable.kinds, *by_kind)
    trainer = bridge.trainer(requiring_grad(inputs))
    with torch._C._AutoDispatchBelowAutograd():
        outputs = _launch(trainer.forward, inputs)
    with enable_single_level_autograd_function():  # each level of torch.func comes here in turn
        return list(Route(trainer, inputs).attach(inputs, outputs))


def _refuse_batches(*_: Any) -> NoReturn:
    raise InputError("an executor cannot run under vmap, jacrev or hessian: give the fusion a batch dim")


def _run(bridge: Bridge, inputs: list[Any]) -> Sequence[Tensor]:
    with torch.no_grad():
        return bridge.executor.run(inputs)


def _fake(bridge: Bridge, inputs: list[Any]) -> Sequence[Tensor]:
    executor, tensors = bridge.executor, [x for x in inputs if isinstance(x, Tensor)]
    extents = Extents(executor.fusion.inputs, inputs)
    for position in executor.rules.tensors:
        for size, actual in zip(executor.fusion.inputs[position].shape, inputs[position].shape, strict=True):
            if isinstance(size, int):
                torch._check(actual == size)
    device = executor.rules.context([], ()).device if not tensors else torch.device("cpu")
    device = next((x.device for x in tensors if not x.is_cpu), device)
    return [
        torch.empty_permuted(
            [*map(extents, x.value.shape)], x.dim_order or (), dtype=x.value.dtype, device=device
        )
        for x in executor.fusion.outputs
    ]


_library.impl("fusion", _unpacking(_fusion), "CompositeImplicitAutograd")
_library.impl("launch_fusion", _with_gradients, "Autograd")
_library.impl("launch_fusion", _unpacking(_run), "CompositeExplicitAutograd")
torch.library.register_fake(LAUNCH, _unpacking(_fake), lib=_library)
for _name in ("fusion", "launch_fusion"):
    _library.impl(_name, _refuse_batches, "FuncTorchBatched")
