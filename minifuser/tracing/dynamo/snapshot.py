"""Notes the Python state that a function can reach, so that changes to it can be undone."""

import contextlib
import functools
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

MAX_ARRAY_BYTES = 1 << 24  # a larger NumPy array is a data set rather than state

_ABSENT = object()
# Their own state, such as a queue or a compiler's cache, would break if only a part of it went back.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "minifuser", "sympy", "triton", "cupy"})
_PLAIN_HOLDERS = ("types", "argparse", "collections", "torch.optim", "torch.amp", "torch.cuda.amp")
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda x: x.bit_generator.state,
        lambda x, to: setattr(x.bit_generator, "state", to),
    ),
}


def snapshot(roots: Iterable[Any], undo: contextlib.ExitStack) -> list[torch.Tensor]:
    """Has `undo` restore all that `roots` lead to, but for the tensors among it, which it returns."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if type(value) not in (int, float, str, bool) and id(value) not in seen:
            seen[id(value)] = value
            pending.extend(_note(value, undo))
    return [value for value in seen.values() if issubclass(type(value), torch.Tensor)]


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _note(value: Any, undo: contextlib.ExitStack) -> Iterator[Any]:
    """Notes the state of `value` itself, and yields what it leads to. It runs none of `value`'s own code."""
    kind = type(value)
    if issubclass(kind, ModuleType):  # only the names that some code uses are followed
        return
    if issubclass(kind, type):
        if not _is_library(value.__module__):
            undo.callback(_restore_class, value, dict(vars(value)))
            yield from (*vars(value).values(), *value.__bases__)
        return
    yield from _note_contents(value, undo)
    if kind is FunctionType:
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__)
        if not _is_library(value.__globals__.get("__name__")):
            yield from _note_globals(value.__globals__, set(_names(value.__code__)), undo, set())
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif kind is property:
        yield from (value.fget, value.fset)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is CellType:
        yield _note_field(vars(CellType)["cell_contents"], value, undo)
    else:
        yield from _note_attributes(value, undo)


def _note_contents(value: Any, undo: contextlib.ExitStack) -> Iterable[Any]:
    """Through the base type's methods, since a subclass may refuse or count."""
    kind = type(value)
    base: Any
    for base in (OrderedDict, dict, list, deque, set, bytearray):
        if issubclass(kind, base):
            undo.callback(_restore_contents, base, value, contents := _contents(base, value))
            return contents
    for base in (tuple, frozenset):
        if issubclass(kind, base):
            return list(base.__iter__(value))
    for base, (read, write) in _GENERATORS.items():
        if issubclass(kind, base):
            undo.callback(write, value, read(value))
    if kind is np.ndarray and value.flags.writeable and value.nbytes <= MAX_ARRAY_BYTES:
        undo.callback(np.copyto, value, value.copy())
    return ()


def _contents(base: Any, container: Any) -> list[Any]:
    if issubclass(base, dict):
        return [each for item in list(base.items(container)) for each in item]
    return list(base.__iter__(container))


def _restore_contents(base: Any, container: Any, old: list[Any]) -> None:
    new = _contents(base, container)
    if len(new) == len(old) and all(map(operator.is_, new, old)):
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(old[::2], old[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, old)


def _note_attributes(value: Any, undo: contextlib.ExitStack) -> Iterator[Any]:
    kind = type(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = {}
    if issubclass(kind, torch.nn.Module):  # a lazy module changes its class
        undo.callback(object.__setattr__, value, "__class__", kind)
    elif _is_library(kind.__module__) and not (
        kind.__module__.startswith(_PLAIN_HOLDERS) or issubclass(kind, torch.Tensor)
    ):
        yield attributes.get("__wrapped__")
        return
    yield from (attributes, kind)
    for owner in kind.__mro__:
        if "__slots__" in vars(owner):
            slots = (each for each in vars(owner).values() if type(each) is MemberDescriptorType)
            yield from (_note_field(slot, value, undo) for slot in slots)


def _note_field(descriptor: Any, owner: Any, undo: contextlib.ExitStack) -> Any:
    """A slot, or a closure's variable."""

    def read() -> Any:
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):
            return _ABSENT

    def restore() -> None:
        if read() is not old:
            descriptor.__delete__(owner) if old is _ABSENT else descriptor.__set__(owner, old)

    old = read()
    undo.callback(restore)
    return old


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _note_globals(
    namespace: dict[str, Any], names: set[str], undo: contextlib.ExitStack, visited: set[int]
) -> Iterator[Any]:
    """Those of `names`, here and in the modules among them."""
    visited.add(id(namespace))
    old = {name: namespace.get(name, _ABSENT) for name in names}
    undo.callback(_restore_globals, namespace, old)
    for value in old.values():
        if not issubclass(type(value), ModuleType):
            yield value
        elif not _is_library(vars(value).get("__name__")) and id(vars(value)) not in visited:
            yield from _note_globals(vars(value), names, undo, visited)


def _restore_globals(namespace: dict[str, Any], old: Mapping[str, Any]) -> None:
    for name, value in old.items():
        if value is not _ABSENT:
            namespace[name] = value
        elif not isinstance(namespace.get(name), ModuleType):  # an import is not repeated, so it stays
            namespace.pop(name, None)


def _restore_class(kind: type, old: Mapping[str, Any]) -> None:
    for name in vars(kind).keys() - old.keys():
        type.__delattr__(kind, name)
    for name, value in old.items():
        if vars(kind).get(name, _ABSENT) is not value:
            type.__setattr__(kind, name, value)
