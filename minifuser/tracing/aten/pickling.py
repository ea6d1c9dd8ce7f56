"""Pickles graphs, with their nodes' traced results, and the functions that planning makes of them.

Only the same source, under the same Python and torch, may load the result.
"""

import importlib
import io
import marshal
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from types import CellType, FunctionType
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from minifuser.runtime.executor import Executor
from minifuser.tracing.aten import aot  # noqa: F401  (it imports all that defines an op of ours)
from minifuser.tracing.aten.nodes import is_strided
from minifuser.tracing.aten.planning import shared_executor

_META = ("val", "unbacked_bindings", "minifuser_")  # how the keys that planning reads begin
_KNOWN_OF_SIZES = ("axioms", "backed_var_to_val", "divisible", "replacements", "size_like", "var_to_range")


def dumps(value: Any, outside: Any = None) -> bytes:
    """`outside` is left out, for `loads` to put another object in its place."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.memories = {}
    if outside is not None:
        pickler.persistent_id = lambda x: 0 if x is outside else None  # type: ignore[method-assign]
    with _disable_current_modes():
        pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, outside: Any = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: object) -> Any:
            return outside

    with _disable_current_modes():
        return Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    memories: dict[int, "_Memory"]

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Node):
            return _Name, (x.name,)
        if isinstance(x, OpOverload | OpOverloadPacket):
            return _op, (str(x),)
        if isinstance(x, HigherOrderOperator):
            return _op, (f"{x.namespace}.{x.name()}",)
        if isinstance(x, GraphModule):
            return _module, _describe_module(x)
        if isinstance(x, FakeTensor):
            if not is_strided(x):
                raise pickle.PicklingError("a tensor is sparse or nested")
            memory = self.memories.setdefault(x.untyped_storage()._cdata, _Memory())
            place = x.storage_offset(), tuple(x.shape), x.stride()
            return _fake, (x.fake_mode, memory, place, x.dtype, x.device, x.is_conj(), x.is_neg())
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _number, (type(x), x.node._expr, x.node.shape_env, x.node.pytype, x.node.hint)
        if isinstance(x, FakeTensorMode):
            return _fake_mode, (x.shape_env,)
        if isinstance(x, ShapeEnv):
            return _shape_env, ({name: getattr(x, name) for name in _KNOWN_OF_SIZES},)
        if isinstance(x, Executor):
            return shared_executor, (x.fusion, x.options, x.heuristic)
        if isinstance(x, FunctionType) and _is_made_at_run_time(x):
            cells = [cell.cell_contents for cell in x.__closure__ or ()]
            return _function, (marshal.dumps(x.__code__), x.__module__, x.__defaults__, cells), vars(x)
        return NotImplemented


class _Name:
    def __init__(self, name: str) -> None:
        self.name = name


class _Memory:
    """Tensors that share a storage share one of these."""

    storage: torch.UntypedStorage | None = None


def _op(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def _describe_module(module: GraphModule) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
    attributes, nodes = {}, []
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            attributes[node.target] = reduce(getattr, node.target.split("."), module)
        meta = {key: x for key, x in node.meta.items() if key.startswith(_META)}
        nodes.append((node.op, node.target, node.args, dict(node.kwargs), node.name, meta))
    return attributes, nodes


def _module(attributes: dict[str, Any], nodes: list[tuple[Any, ...]]) -> GraphModule:
    graph, named = Graph(), dict[str, Node]()
    for op, target, args, kwargs, name, meta in nodes:
        arguments = map_aggregate((args, kwargs), lambda x: named[x.name] if isinstance(x, _Name) else x)
        node = named[name] = graph.create_node(op, target, *arguments, name=name)
        node.meta = meta
    return GraphModule(attributes, graph)


def _fake(
    mode: FakeTensorMode,
    memory: _Memory,
    place: tuple[Any, ...],
    dtype: torch.dtype,
    device: torch.device,
    is_conj: bool,
    is_neg: bool,
) -> FakeTensor:
    with ExitStack() as stack:
        stack.enter_context(in_kernel_invocation_manager(mode))
        stack.enter_context(torch.inference_mode(False))
        if mode.shape_env:
            stack.enter_context(mode.shape_env.suppress_guards())
        meta = torch.empty_strided(*place[1:], dtype=dtype, device="meta")
        if memory.storage is None:
            memory.storage = meta.untyped_storage()
        meta.set_(memory.storage, *place)
        torch._C._set_conj(meta, is_conj)
        torch._C._set_neg(meta, is_neg)
        return FakeTensor(mode, meta, device)


def _number(kind: Callable[[SymNode], Any], *description: Any) -> Any:
    return kind(SymNode(*description))


def _fake_mode(sizes: ShapeEnv | None) -> FakeTensorMode:
    return FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)


def _shape_env(known: dict[str, Any]) -> ShapeEnv:
    sizes = ShapeEnv()
    vars(sizes).update(known)
    return sizes


def _is_made_at_run_time(function: FunctionType) -> bool:
    """A closure or a generated function of ours, which no import gives."""
    if not function.__module__.startswith("minifuser."):
        return False
    names = function.__qualname__.split(".")
    module: Any = importlib.import_module(function.__module__)
    return reduce(lambda owner, name: getattr(owner, name, None), names, module) is not function


def _function(code: bytes, module: str, defaults: Any, cells: list[Any]) -> FunctionType:
    scope = vars(importlib.import_module(module))
    return FunctionType(marshal.loads(code), scope, None, defaults, tuple(map(CellType, cells)))
