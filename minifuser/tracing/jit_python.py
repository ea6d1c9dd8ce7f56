"""Python that Dynamo would misread, or end a graph at: NumPy's scalars, `lru_cache`, messages and logs."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

import numpy
import torch
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.variables import builder, functions, misc
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable

from minifuser.runtime.arguments import PLAIN_TENSORS

_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_MESSAGES = (print, warnings.warn, *(getattr(logging, name) for name in _LEVELS))
_NUMPY_SCALARS = (numpy.floating, numpy.integer, numpy.bool_)

_stock_wrap = builder.VariableBuilder._wrap
_stock_call_numpy = misc.NumpyVariable.call_function
_stock_call_wrapper = functions.WrapperUserFunctionVariable.call_function


def _end_graph(cause: str) -> NoReturn:
    exc.unimplemented(gb_type=cause, context="", explanation="jit cannot repeat it", hints=[])


class Reader:
    """Changes how Dynamo reads Python, for the traces of one function."""

    def __init__(self, in_pieces: bool = False) -> None:
        self._in_pieces = in_pieces
        self._lists: dict[str, tuple[list[Any], int]] = {}  # those that the last trace read, by source
        self._logs: dict[str, bool] = {}  # the lists that a call lengthens: whether it only appends to them
        self._shown: list[tuple[torch.Tensor, int]] = []  # fake tensors in messages, with their versions
        self._cached: list[Any] = []  # the calls of `lru_cache` functions that were made for this trace
        self._before_retry: Callable[[], Any] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._lists, self._shown, self._before_retry = {}, [], None
        patches = [
            (builder.VariableBuilder, "_wrap", lambda *args: self._wrap(*args)),
            (builder, "is_int_specialization_case", lambda *_: False),  # any counter may become symbolic
            (misc.NumpyVariable, "call_function", _call_numpy),
            (functions.WrapperUserFunctionVariable, "call_function", lambda *args: self._call_wrapper(*args)),
        ]
        if not self._in_pieces:
            patches.append(
                (misc.LoggingLoggerVariable, "call_method", lambda *args: self._call_logger(*args))
            )
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            yield

    def prepare_retry(self) -> bool:
        """After a trace has failed: whether another may get further."""
        if self._before_retry is None:
            return False
        self._before_retry()
        return True

    def note_growth(self) -> None:
        """After a trace's first run. Dynamo guards a list's length, so a log would need a trace a call."""
        for name, (found, length) in self._lists.items():
            if len(found) > length:
                self._logs.setdefault(name, True)
        self._lists, self._shown, self._cached = {}, [], []

    def _wrap(self, wrapper: Any, value: Any) -> Any:
        source = wrapper.source
        if isinstance(value, torch.Tensor) and type(value) not in PLAIN_TENSORS:
            _end_graph(f"A tensor of the subclass {type(value).__name__}")
        if isinstance(value, _NUMPY_SCALARS):  # Dynamo would make a tensor of it
            install_guard(source.make_guard(_guard_numpy_scalar))
            return ConstantVariable(value.item(), source=source)
        if not self._in_pieces and any(value is each for each in _MESSAGES):
            wrapper.install_guards(GuardBuilder.ID_MATCH)
            return _Message(self, source=source)
        if type(value) is list and self._logs.get(source.name):
            wrapper.install_guards(GuardBuilder.TYPE_MATCH)
            self._before_retry = lambda: self._logs.update({source.name: False})
            return _Log(source=source)
        if type(value) is list:
            self._lists[source.name] = value, len(value)
        return _stock_wrap(wrapper, value)

    def _call_logger(self, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _LEVELS:
            _end_graph(f"A call of Logger.{name}")
        return self.defer_message(tx, logger, name, args, kwargs)

    def defer_message(self, tx: Any, owner: Any, method: str, args: Any, kwargs: Any) -> Any:
        def check(x: Any) -> None:
            if isinstance(x, TensorVariable):
                fake = x.as_proxy().node.meta["example_value"]
                self._shown.append((fake, fake._version))
            elif isinstance(x, misc.StringFormatVariable | variables.TupleVariable):
                parts: Any = x
                for part in getattr(x, "items", None) or [*parts.sym_args, *parts.sym_kwargs.values()]:
                    check(part)
            elif not isinstance(x, SymNodeVariable) and not x.is_python_constant():
                _end_graph("A message that shows an object")

        for x in args:
            check(x)
        return _defer(tx, owner, method, args, kwargs)

    def check_deferred_calls(self) -> None:
        if any(fake._version != version for fake, version in self._shown):
            _end_graph("A message that shows a tensor, which is written later")

    def _call_wrapper(self, wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo would ignore a cache. Here the guards ask it at each call, and its answer is an input."""
        cached = wrapper.wrapper_obj
        if not hasattr(cached, "cache_info") or (cached.__module__ or "").partition(".")[0] == "torch":
            return _stock_call_wrapper(wrapper, tx, args, kwargs)
        if self._in_pieces or wrapper.source is None:
            _end_graph("A call of an lru_cache function")
        key = (
            [_constant(x) for x in (*wrapper.self_args(), *args)],
            {k: _constant(x) for k, x in kwargs.items()},
        )
        call = functools.partial(cached, *key[0], **key[1])
        if (cached, key) not in self._cached:  # it may run, and must not do so while Dynamo traces
            self._before_retry = lambda: (self._cached.append((cached, key)), call())
            _end_graph("A call of an lru_cache function")
        if not wrapper.self_args():
            install_guard(wrapper.source.make_guard(GuardBuilder.ID_MATCH))
        source = CallFunctionNoArgsSource(GlobalSource(tx.output.install_global("__cached", call)))
        return VariableTracker.build(tx, call(), source)


def _constant(x: Any) -> Any:
    if isinstance(x, SymNodeVariable):
        return x.evaluate_expr()
    if isinstance(x, variables.TupleVariable) and not x.is_python_constant():
        return x.python_type()(map(_constant, x.items))
    if (
        isinstance(x, variables.UserDefinedObjectVariable)
        and x.source
        and type(x.value).__hash__ is object.__hash__
    ):
        install_guard(x.source.make_guard(GuardBuilder.ID_MATCH))
        return x.value
    if not x.is_python_constant():
        _end_graph("A call of an lru_cache function")
    return x.as_python_constant()


def _guard_numpy_scalar(guards: Any, guard: Any) -> None:
    value = guards.get(guard)
    kind, content = type(value), value.tobytes()
    guards.get_guard_manager(guard).add_lambda_guard(
        lambda x: type(x) is kind and x.tobytes() == content, [f"{guard.name} is still {value!r}"], None
    )


def _call_numpy(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """`np.sqrt(width)` is a number, where Dynamo would compute a tensor at each call."""
    ufunc, are_numbers = function.value, all(isinstance(x, ConstantVariable | SymNodeVariable) for x in args)
    found = (
        ufunc(*map(_constant, args))
        if isinstance(ufunc, numpy.ufunc) and are_numbers and not kwargs
        else None
    )
    if isinstance(found, _NUMPY_SCALARS):
        return ConstantVariable.create(found.item())
    return _stock_call_numpy(function, tx, args, kwargs)


def _defer(tx: Any, owner: Any, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Has the trace call a method once its graph has run."""
    output, names = tx.output, list(kwargs)
    if not output.is_root_tracer():
        _end_graph("A side effect in a checkpoint or an autograd.Function")

    def call(target: Any, *values: Any) -> None:
        count = len(values) - len(names)
        getattr(target, method)(*values[:count], **dict(zip(names, values[count:], strict=True)))

    deferred = misc.DebuggingVariable(call, source=GlobalSource(output.install_global("__deferred", call)))
    output.root_tx.debug_locals.append((deferred, [owner, *args, *kwargs.values()]))
    return ConstantVariable.create(None)


class _Message(VariableTracker):
    def __init__(self, reader: Reader, **options: Any) -> None:
        super().__init__(**options)
        self._show = reader.defer_message

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return self._show(tx, self, "__call__", args, kwargs)

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.source)


class _Log(VariableTracker):
    """A list that is only appended to. Any other use ends the trace, and the next sees a plain list."""

    def var_getattr(self, tx: Any, name: str) -> Any:
        return misc.GetAttrVariable(self, name)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "append":
            _end_graph("A read of a list that grows")
        return _defer(tx, self, name, args, kwargs)

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.source)
