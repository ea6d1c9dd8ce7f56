"""`jit`: traces a function or a module once for each kind of call, and runs it with little host time."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import torch
from torch._C import _are_functorch_transforms_active
from torch.nn import Module

from minifuser.errors import InputError
from minifuser.runtime.arguments import PLAIN_TENSORS
from minifuser.runtime.bounded import MAX_SIGNATURES, remember
from minifuser.runtime.shortcut import is_intercepted
from minifuser.tracing.jit_call import JitCall

if TYPE_CHECKING:
    from minifuser.tracing.jit_trace import Trace

MAX_TRACES = 256
MANY_TRACES = 32  # worth a warning

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Tracing puts fake tensors into modules for a while, and PyTorch's tracers keep global state.
_tracing = threading.RLock()


def jit(function_or_module: _Function) -> _Function:
    """A fused version of a function, or of a module whose state the result shares.

    It is traced again when a non-tensor argument, a module's plain attribute (`training`, `eps`), grad mode
    or autocast changes. Parameters and buffers are read at each call. Other Python state is frozen.
    """
    if isinstance(function_or_module, Module):
        return cast(_Function, JitModule(function_or_module))
    if not callable(function_or_module):
        raise InputError(f"jit: expected a function or a module, got {type(function_or_module).__name__}")
    return cast(_Function, JitFunction(function_or_module))


class JitFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._modules: tuple[Module, ...] = ()  # those that it reaches other than through its arguments
        self._volatile: set[str] = set()  # attributes that the function itself changes, such as a counter
        self._exact: dict[Hashable, Trace] = {}
        self._traces: dict[Trace, Hashable] = {}  # each with its kind of call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_intercepted() or _are_functorch_transforms_active():
            return self._function(*args, **kwargs)
        call = JitCall(args, kwargs, self._modules, self._volatile)
        try:
            trace = self._exact.get(call.key())
        except (TypeError, RuntimeError):  # `_find_trace` finds the cause
            trace = None
        if trace is None:
            with _tracing:
                if not self._traces:
                    self._modules = _named_modules(self._function)
                call = JitCall(args, kwargs, self._modules, self._volatile)
                trace = self._find_trace(call, args, kwargs)
        if trace is None or (trace.written and trace.writes_shared_memory(call.tensors)):
            return self._function(*args, **kwargs)
        return trace(call.tensors)

    def _find_trace(self, call: JitCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace | None:
        """None if the call is for PyTorch to run."""
        from minifuser.tracing.jit_trace import Trace

        if any(
            type(x) not in PLAIN_TENSORS or x.layout != torch.strided or x.is_nested for x in call.tensors
        ):
            return None
        call.check_hashable()
        kind = call.kind()
        related = [trace for trace, known in self._traces.items() if known == kind]
        trace = next((trace for trace in related if trace.accepts(call.tensors)), None)
        if trace is None:
            trace = Trace(self._function, call, args, kwargs, related)
            self._volatile |= trace.changed_attributes
            call = JitCall(args, kwargs, self._modules, self._volatile)
            remember(self._traces, trace, call.kind(), MAX_TRACES)
            if len(self._traces) == MANY_TRACES:
                warnings.warn(
                    f"jit has traced {self._function!r} {MANY_TRACES} times. "
                    "Pass a number that changes from call to call as a 0-d tensor.",
                    stacklevel=3,
                )
        return remember(self._exact, call.key(), trace, MAX_SIGNATURES)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Traces are not copied or saved. A decorated function goes by its name, as any function does."""
        name = getattr(self, "__qualname__", "")
        if getattr(inspect.getmodule(self._function), name, None) is self:
            return name
        return JitFunction, (self._function,)


def _named_modules(function: Callable[..., Any]) -> tuple[Module, ...]:
    """The modules that a function is bound to, closes over, or names as globals."""
    if isinstance(function, functools.partial):
        named = [*function.args, *function.keywords.values(), *_named_modules(function.func)]
    elif inspect.isfunction(function) or inspect.ismethod(function):
        variables = inspect.getclosurevars(function)
        named = [
            getattr(function, "__self__", None),
            *variables.nonlocals.values(),
            *variables.globals.values(),
        ]
    else:
        named = []
    return tuple(each for each in named if isinstance(each, Module))


class JitModule(Module):
    """It has the same attributes as the module, not copies: parameters, hooks, `training` and the rest."""

    __slots__ = ("_original", "_traced")
    _original: Module
    _traced: JitFunction

    def __init__(self, module: Module) -> None:
        module = module._original if isinstance(module, JitModule) else module
        object.__setattr__(self, "__dict__", module.__dict__)
        object.__setattr__(self, "_original", module)
        object.__setattr__(self, "_traced", JitFunction(module.forward))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._original.forward(*args, **kwargs)
        return self._traced(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return JitModule, (self._original,)

    def __repr__(self) -> str:
        return f"jit({self._original!r})"
