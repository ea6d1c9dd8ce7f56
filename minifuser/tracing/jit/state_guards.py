"""Guards on what Dynamo reads and does not check, such as methods, missing keys and the order of keys."""

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    PythonModuleVariable,
    TensorVariable,
    UserFunctionVariable,
)
from torch._guards import Guard, Source

_HISTORY = {"is_leaf": "is_leaf", "grad_fn": "is_leaf", "retains_grad": "retains_grad"}  # read: guarded
_PARTS_OF_MODULES = (
    ".__dict__",
    "._parameters",
    "._buffers",
    "._modules",
    "_hooks",
    "._non_persistent_buffers_set",
)

_stock_guard_keys = ConstDictVariable.install_dict_keys_match_guard
_stock_replay = SideEffects.codegen_update_mutated
_stock_item = ConstDictVariable.getitem_const_raise_exception_if_absent
_stock_tensor_attribute = TensorVariable.var_getattr


class ObjectGuards:
    """Those of one trace. `add` takes each object that it meets."""

    def __init__(self) -> None:
        self._objects: dict[type, dict[int, Source]] = {}  # by class, then by id
        self._written: set[int] = set()

    def patches(self) -> list[tuple[Any, str, Any]]:
        """What to replace in Dynamo while it traces."""

        def replay_writes(effects: Any, *args: Any, **kwargs: Any) -> None:
            self._written |= {key for key, x in effects.id_to_variable.items() if effects.is_modified(x)}
            _stock_replay(effects, *args, **kwargs)

        return [
            (SideEffects, "codegen_update_mutated", replay_writes),
            (ConstDictVariable, "getitem_const_raise_exception_if_absent", _item),
            (ConstDictVariable, "install_dict_keys_match_guard", _guard_keys_in_order),
            (TensorVariable, "var_getattr", _tensor_attribute),
            *[
                (x, "call_obj_hasattr", _guarding_presence(x.call_obj_hasattr))
                for x in (PythonModuleVariable, UserFunctionVariable)
            ],
        ]

    def add(self, tx: Any, value: Any, source: Source, is_written: bool = False) -> None:
        kind = type(value)
        if kind in (dict, OrderedDict) and not value:  # such as the hooks for all modules
            install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        is_object = kind.__module__ != "builtins" and not isinstance(value, type | torch.Tensor)
        if not (is_object or kind in (dict, list, set)) or source.name.endswith(_PARTS_OF_MODULES):
            return
        if kind not in self._objects:
            install_guard(source.make_guard(functools.partial(self._guard_class, kind, tx.output)))
        self._objects.setdefault(kind, {}).setdefault(id(value), source)
        if is_written:
            self._written.add(id(value))

    def _guard_class(self, kind: type, output: Any, builder: Any, guard: Guard) -> None:
        """It runs once the trace is complete."""
        traced = set(map(id, output.tracing_context.traced_code))
        for path, code in _methods(type(builder.get(guard))):  # a lazy module has changed its class
            if id(code) in traced:
                source: Source = TypeSource(guard.originating_source)
                for name in path:
                    source = AttrSource(source, name)
                builder.ID_MATCH(source.make_guard(GuardBuilder.ID_MATCH))
        objects = self._objects[kind]
        if len(objects) > 1 and self._written & objects.keys():
            # A write to one of them would show in another, if they were the same object.
            ids = ", ".join(f"id({builder.arg_ref(x.name)})" for x in objects.values())
            distinct = [f"len({{{ids}}}) == {len(objects)}"]
            builder.add_python_lambda_leaf_guard_to_root(distinct, distinct)


def _methods(kind: type) -> Iterator[tuple[list[str], types.CodeType]]:
    """The code of each method and property, and the attributes that lead to it."""
    for name, member in {k: v for base in reversed(kind.__mro__) for k, v in vars(base).items()}.items():
        path = [name]
        if isinstance(member, property):
            path, member = [name, "fget"], member.fget
        elif isinstance(member, classmethod | staticmethod):
            path, member = [name, "__func__"] if isinstance(member, classmethod) else path, member.__func__
        if inspect.isfunction(member) and member is not vars(torch.nn.Module).get(name):
            yield [*path, "__code__"], member.__code__


def _item(mapping: Any, tx: Any, key: Any) -> Any:
    try:
        return _stock_item(mapping, tx, key)
    except exc.ObservedKeyError:
        if key.is_python_constant() and type(constant := key.as_python_constant()) in (str, bytes, int):
            mapping.install_dict_contains_guard(tx, [ConstantVariable.create(constant)])
        else:
            mapping.install_dict_keys_match_guard()
        raise


def _guard_keys_in_order(mapping: Any) -> None:
    _stock_guard_keys(mapping)
    if mapping.source:
        InstructionTranslator.current_tx().output.guard_on_key_order.add(mapping.source)


def _guard_presence(name: str, builder: Any, guard: Guard) -> None:
    if hasattr(builder.get(guard), name):
        builder.get_guard_manager_from_source(AttrSource(guard.originating_source, name))  # it reads it
    else:
        builder.get_guard_manager(guard).add_no_hasattr_guard(name, [f"{guard.name} has no {name}"], None)


def _guarding_presence(stock: Any) -> Any:
    def has_attribute(owner: Any, tx: Any, name: str) -> Any:
        if owner.source:
            install_guard(owner.source.make_guard(functools.partial(_guard_presence, name)))
        return stock(owner, tx, name)

    return has_attribute


def _tensor_attribute(tensor: Any, tx: Any, name: str) -> Any:
    if name in _HISTORY and tensor.source:
        install_guard(AttrSource(tensor.source, _HISTORY[name]).make_guard(GuardBuilder.CONSTANT_MATCH))
    return _stock_tensor_attribute(tensor, tx, name)
