"""Cuts a definition's graph into a list of calls: to fusions, to torch, and to Python for sizes and views.

The level of a value is the number of fusions that must run before the one that can compute it. Each level
has at most one fusion, which runs after that level's other calls. Only the last writes to inputs.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import Any, TypeAlias

import torch

from minifuser.bounded import MAX_SIGNATURES
from minifuser.ir import dtypes, primitives, sizes
from minifuser.ir.encoding import Graph
from minifuser.ir.fusion import Fusion, assembled
from minifuser.ir.graph import topological
from minifuser.ir.reference import MEANINGS
from minifuser.ir.sizes import Atom, Expr
from minifuser.ir.value import Value
from minifuser.nvfuser.leaves import Call, Extent, evaluator, is_leaf, symbols_of, tensor_leaf
from minifuser.ops.checks import with_shape

Compile: TypeAlias = Callable[[Fusion], Callable[[list[Any]], Sequence[Any]]]

# A fusion that has no other tensor with dims takes this one too, and so runs on its device.
ANCHOR = tensor_leaf([], torch.float32)

_VIEWS: dict[str, Callable[..., torch.Tensor]] = {
    **{op: MEANINGS[op] for op in ("expand", "permute", "reshape", "require")},
    "take_slice": lambda x, dim, start, length, step: x.narrow(dim, start, length),  # slices have no step
}
_FREE = (*_VIEWS, "convert", "mark")  # done again in a later fusion, rather than stored for it


class Fused(Call):
    """The call of a fusion."""


def dependencies(roots: Iterable[Value]) -> dict[Value, Sequence[Value]]:
    """All that `roots` need, through calls and sizes too. Each comes after what it needs."""
    needs: dict[Value, Sequence[Value]] = {}
    pending = list(roots)
    while pending:
        if (value := pending.pop()) in needs:
            continue
        if not is_leaf(value):
            needs[value] = [*value.operands, *(symbol.leaf for symbol in symbols_of([value]))]
        elif extent := value.attrs.get("extent"):
            needs[value] = [extent.tensor]
        else:
            needs[value] = call.arguments if (call := value.attrs["call"]) else ()
        pending += needs[value]
    return {value: needs[value] for value in TopologicalSorter(needs).static_order()}


def concrete(attr: Any, known: dict[Atom, int]) -> Any:
    if isinstance(attr, tuple):
        return tuple(concrete(item, known) for item in attr)
    return sizes.evaluate(attr, known) if isinstance(attr, Expr) else attr


def _repeats(value: Value) -> bool:
    """Whether it is an expansion, which a stride of 0 gives for nothing. The result of `full` is not."""
    if value.op != "expand" or value.operands[0].ndim != value.ndim:
        return False
    return any(old == 1 and new != 1 for old, new in zip(value.operands[0].shape, value.shape, strict=True))


def cut(
    inputs: Sequence[Value], outputs: Sequence[Value], updates: dict[Value, Value], compile: Compile
) -> list[Call]:
    """`updates` has the new value of each input that is written."""
    return _Cutter(inputs, outputs, updates, compile).run()


class _Cutter:
    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], updates: dict[Value, Value], compile: Compile
    ) -> None:
        self.inputs, self.outputs, self.compile = inputs, outputs, compile
        self.updates = {x: with_shape(new, x.shape, "add_output: output") for x, new in updates.items()}
        self.needs = dependencies([*outputs, *self.updates.values()])
        self.calls: list[Call] = list(dict.fromkeys(c for x in self.needs if (c := x.attrs.get("call"))))
        self.ready = {*inputs, ANCHOR}
        self.steps: list[Call] = []
        self.size_steps: dict[Value, list[Call]] = defaultdict(list)

        # The tensors that must exist, and those among them that take a kernel. The others are views.
        arguments = [x for call in self.calls for x in call.arguments if not x.is_number]
        self.wanted = dict.fromkeys([*outputs, *arguments])
        self.wanted |= dict.fromkeys(x.operands[0] for x in self.wanted if _repeats(x))
        stale = {x for x in outputs if x.op in _VIEWS and self._base(x, is_leaf) in updates}
        self.stored = dict.fromkeys(x for x in self.wanted if x in stale or not self._is_view(x))

    def run(self) -> list[Call]:
        levels = self._levels()
        last = max(levels.values())
        results: list[dict[Value, None]] = [{} for _ in range(last + 1)]
        for value in self.stored:
            results[levels[value]][value] = None
        imports = self._hand_over(results)
        for level in range(last + 1):
            for call in self.calls:
                if levels[next(x for x in call.results if x in levels)] == level:
                    self._emit(call)
            updates = self.updates if level == last else {}
            if results[level] or updates:
                self._emit(self._fuse(list(results[level]), updates, imports[level]))
        for output in self.outputs:
            self._provide(output)
        # A size is read as soon as its tensor exists, so that it does not keep the tensor alive.
        steps = [step for x in self.inputs for step in self.size_steps[x]]
        for step in self.steps:
            steps += [step, *(read for x in step.results for read in self.size_steps[x])]
        return steps

    def _base(self, value: Value, exists: Callable[[Value], bool]) -> Value:
        """The first tensor under the view `value` that exists, or else is no view."""
        value = value.operands[0]
        while value.op in _VIEWS and not exists(value):
            value = value.operands[0]
        return value

    def _is_view(self, value: Value) -> bool:
        if value.op not in _VIEWS:
            return is_leaf(value)
        base = self._base(value, self.wanted.__contains__)
        return base.ndim > 0 and (is_leaf(base) or base in self.wanted)  # a 0-d tensor may be on the CPU

    def _levels(self) -> dict[Value, int]:
        levels: dict[Value, int] = {}
        after_fusion: set[Value] = set()
        for value, needed in self.needs.items():
            is_result = bool(value.attrs.get("call"))
            levels[value] = max((levels[x] + (is_result and x in after_fusion) for x in needed), default=0)
            if value in self.stored or (value.op in _VIEWS and value.operands[0] in after_fusion):
                after_fusion.add(value)
        return levels

    def _hand_over(self, results: list[dict[Value, None]]) -> list[set[Value]]:
        """What each level takes from earlier fusions, to whose `results` it is added."""
        from_data: set[Value] = set()
        for value in self.needs:
            if value.op in ("input", "random") or not from_data.isdisjoint(value.operands):
                from_data.add(value)
        owners: dict[Value, int] = {}
        imports = []
        for level, own in enumerate(results):
            written = self.updates.values() if own is results[-1] else ()
            values = topological([*own, *written], owners.__contains__)
            imports.append({x for x in values if x in owners})
            for value in values:
                if value in owners:
                    results[owners[value]][value] = None
                elif value in from_data and value.op not in _FREE and not is_leaf(value):
                    owners[value] = level
        return imports

    def _fuse(self, results: list[Value], updates: dict[Value, Value], imports: set[Value]) -> Call:
        # Alone, a fusion takes the definition's inputs as they come.
        taken = [x for x in self.inputs if x.dtype in dtypes.SUPPORTED and not self.calls]
        inputs = {x: x for x in (*taken, *updates)}  # by what is passed for them
        twins: dict[Value, Value] = {}
        for value in topological([*results, *updates.values()], imports.__contains__):
            if value in imports:
                inputs[value] = tensor_leaf(
                    [x if isinstance(x, int) else -1 for x in value.shape], value.dtype
                )
                twins[value] = primitives.expand(inputs[value], value.shape)
            elif is_leaf(value):
                twins[value] = inputs[value] = value
            elif value.op == "mark":
                twins[value] = twins[value.operands[0]]
            else:
                twins[value] = copy.copy(value)
                twins[value].operands = tuple(twins[x] for x in value.operands)
        for symbol in symbols_of(twins.values()):
            if not (isinstance(symbol, Extent) and symbol.tensor in inputs):
                inputs[symbol.leaf] = symbol.leaf
        if not any(x.ndim for x in inputs):
            inputs[ANCHOR] = ANCHOR
        positions = {x: position for position, x in enumerate(inputs)}
        graph = Graph(
            list(inputs.values()),
            [(twins[x], x.attrs.get("dim_order")) for x in results],
            [(twins[new], positions[x]) for x, new in updates.items()],
        )
        return Fused(self.compile(assembled(graph)), list(inputs), results)

    def _emit(self, call: Call) -> None:
        for argument in call.arguments:
            self._provide(argument)
        self.steps.append(call)
        self.ready.update(call.results)

    def _provide(self, value: Value) -> None:
        """What is not ready by its turn is a size, a computed scalar or a view."""
        if value in self.ready:
            return
        if extent := value.attrs.get("extent"):
            read = Call(lambda given: (given[0].shape[extent.dim],), [extent.tensor], [value])
            self.size_steps[extent.tensor].append(read)
            self.ready.add(value)
        elif value.is_number:
            function, leaves = evaluator(value)
            remembered = lru_cache(MAX_SIGNATURES, typed=True)(function)
            self._emit(Call(lambda given: (remembered(*given),), leaves, [value]))
        else:
            self._emit(_view(value, self._base(value, self.ready.__contains__)))


def _view(value: Value, base: Value) -> Call:
    chain = topological([value], lambda x: x is base)[1:]
    symbols = symbols_of(chain)

    @lru_cache(MAX_SIGNATURES)
    def sized(*amounts: int) -> list[tuple[Callable[..., torch.Tensor], dict[str, Any]]]:
        known: dict[Atom, int] = dict(zip(symbols, amounts, strict=True))
        return [(_VIEWS[x.op], {key: concrete(attr, known) for key, attr in x.attrs.items()}) for x in chain]

    def run(given: list[Any]) -> Sequence[torch.Tensor]:
        x = given[0].detach() if given[0].requires_grad else given[0]
        for view, attrs in sized(*given[1:]):
            x = view(x, **attrs)
        return (x,)

    return Call(run, [base, *(symbol.leaf for symbol in symbols)], [value])
