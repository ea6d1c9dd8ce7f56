"""`jit`: traces a function or a module once for each kind of call, and runs it with little host time."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from minifuser.errors import FusionError, InputError
from minifuser.options import Options, OptionsLike, default, resolve
from minifuser.runtime.inputs import PLAIN_TENSORS

if TYPE_CHECKING:
    from minifuser.tracing.jit.traces import Trace, Tracer

MAX_TRACES = 256
MANY_TRACES = 32  # worth a warning

_Function = TypeVar("_Function", bound=Callable[..., Any])

_tracing = threading.RLock()  # so that threads with the same call wait for one trace


@overload
def jit(function_or_module: _Function, *, options: OptionsLike = None) -> _Function: ...
@overload
def jit(*, options: OptionsLike) -> Callable[[_Function], _Function]: ...
def jit(function_or_module: Any = ..., *, options: OptionsLike = None) -> Any:
    """A fused version of a function, or of a module whose state the result shares.

    Whatever a trace read is checked at each call, and a change gives a new trace. What a trace cannot repeat
    runs in PyTorch, with one warning. Without `options`, it follows the process's default.
    """
    fixed = None if options is None else resolve(options)
    if function_or_module is ...:
        return functools.partial(jit, options=fixed)
    inner = function_or_module._traced if isinstance(function_or_module, JitModule) else function_or_module
    if isinstance(inner, JitFunction):
        fixed = fixed or inner._fixed_options
    if isinstance(function_or_module, Module):
        return JitModule(function_or_module, fixed)
    if not callable(function_or_module):
        raise InputError(f"jit: expected a function or a module, got {type(function_or_module).__name__}")
    return JitFunction(function_or_module, fixed)


class JitFunction:
    def __init__(self, function: Callable[..., Any], options: Options | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._fixed_options = function, options
        self._start_over()

    def _start_over(self) -> None:
        self._tracer: Tracer | None = None
        self._traces: tuple[Trace, ...] = ()  # the last used first
        self._made = 0
        self._untraced: Callable[..., Any] | None = None  # runs the calls that have no trace, once one fails
        self._options = self._fixed_options or default.options

    def _follow_default(self) -> None:
        with _tracing:
            if self._options != default.options:
                self._start_over()
            self._options = default.options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        if (
            is_dynamo_compiling()
            or get_eval_frame_callback() is not None
            or _len_torch_dispatch_stack()
            or forward_ad._current_level >= 0
            or _are_functorch_transforms_active()
            or _is_tracing()
        ):
            return function(*args, **kwargs)
        if self._options is not default.options and self._fixed_options is None:
            self._follow_default()
        call, traces = {"function": function, "args": args, "kwargs": kwargs}, self._traces
        for trace in traces:
            if trace.accepts(call):
                if trace is not traces[0]:
                    self._put_first(trace)
                return trace.run(function, args, kwargs)
        return self._run_new(call)

    def _put_first(self, trace: Trace) -> None:
        if _tracing.acquire(blocking=False):
            self._traces = (trace, *[x for x in self._traces if x is not trace])[:MAX_TRACES]
            _tracing.release()

    def _run_new(self, call: dict[str, Any]) -> Any:
        from minifuser.tracing.jit.traces import Untraceable, run_in_pieces

        if not all(map(_is_plain, tree_leaves((call["args"], call["kwargs"])))):
            self._refuse_if_strict("an argument is a tensor subclass, or is sparse or nested")
            return _run_in_pytorch(**call)
        if self._untraced:
            return self._untraced(**call)
        try:
            with _tracing:
                run = self._trace(call)
        except Untraceable as error:
            cause, has_pieces = str(error), error.has_pieces
        else:
            return run()
        self._refuse_if_strict(cause)
        if has_pieces:
            in_pieces = functools.partial(run_in_pieces, self._options)
            self._stop_tracing(in_pieces, f"in pieces, with PyTorch between them: {cause}")
            return in_pieces(**call)
        result = _run_in_pytorch(**call)  # an error of the user's comes out here, and changes nothing
        self._stop_tracing(_run_in_pytorch, f"unfused: {cause}")
        return result

    def _refuse_if_strict(self, cause: str) -> None:
        if self._options.strict:
            raise FusionError(f"strict mode is on, and jit cannot trace this call whole: {cause}")

    def _trace(self, call: dict[str, Any]) -> Callable[[], Any]:
        from minifuser.tracing.jit.traces import Tracer

        for trace in self._traces:  # another thread may have made it
            if trace.accepts(call):
                return functools.partial(trace.run, **call)
        self._tracer = self._tracer or Tracer(self._options)
        new, run = self._tracer.trace(call)
        if new is None:
            return run
        self._put_first(new)
        self._made += 1
        if self._made == MANY_TRACES:
            warnings.warn(
                f"jit has traced {self._function!r} {MANY_TRACES} times. "
                "Pass a number that changes from call to call as a 0-d tensor.",
                stacklevel=4,
            )
        return run

    def _stop_tracing(self, untraced: Callable[..., Any], how: str) -> None:
        if self._untraced is None:
            self._untraced = untraced
            warnings.warn(f"jit runs {getattr(self, '__qualname__', self._function)} {how}", stacklevel=4)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Traces are not copied or saved. A decorated function goes by its name, as any function does."""
        name = getattr(self, "__qualname__", "")
        if getattr(inspect.getmodule(self._function), name, None) is self:
            return name
        return JitFunction, (self._function, self._fixed_options)


def _is_plain(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return type(x) in PLAIN_TENSORS and x.layout == torch.strided and not x.is_nested
    return not isinstance(x, torch.fx.Proxy)


def _run_in_pytorch(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class JitModule(Module):
    """It has the same attributes as the module, not copies: parameters, hooks, `training` and the rest. All
    its methods but `forward` are the module's, so that overrides count."""

    __slots__ = ("_original", "_traced")
    _original: Module
    _traced: JitFunction

    def __new__(cls, module: Module, options: Options | None = None) -> JitModule:
        original = module._original if isinstance(module, JitModule) else module
        return super().__new__(cls if type(original).__call__ is Module.__call__ else _JitCall)

    def __init__(self, module: Module, options: Options | None = None) -> None:
        module = module._original if isinstance(module, JitModule) else module
        object.__setattr__(self, "__dict__", module.__dict__)
        object.__setattr__(self, "_original", module)
        object.__setattr__(self, "_traced", JitFunction(module.forward, options))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._original.forward(*args, **kwargs)
        return self._traced(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return JitModule, (self._original, self._traced._fixed_options)

    def __repr__(self) -> str:
        return f"jit({self._original!r})"


class _JitCall(JitModule):
    """For a module with a `__call__` of its own, which is traced whole, hooks and all."""

    __slots__ = ("_traced_call",)
    _traced_call: JitFunction

    def __init__(self, module: Module, options: Options | None = None) -> None:
        super().__init__(module, options)
        object.__setattr__(self, "_traced_call", JitFunction(self._original.__call__, options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._original(*args, **kwargs)
        return self._traced_call(*args, **kwargs)


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(Module, name))
    def method(self: JitModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._original, name)(*args, **kwargs)
        return self if result is self._original else result

    return method


# These call the wrapper, or list it in the tree of modules.
_OWN_METHODS = ("_call_impl", "_wrapped_call_impl", "_slow_forward", "compile", "modules", "named_modules")

for _name, _value in vars(Module).items():
    _is_delegated = not _name.startswith("__") or _name in ("__setattr__", "__delattr__", "__dir__")
    if inspect.isfunction(_value) and _is_delegated and _name not in (*vars(JitModule), *_OWN_METHODS):
        setattr(JitModule, _name, _delegate(_name))
