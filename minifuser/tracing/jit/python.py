"""Python that Dynamo would misread, or end a graph at: NumPy, `random`, `lru_cache`, messages and logs."""

import contextlib
import functools
import inspect
import logging
import random
import re
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar
from unittest import mock

import numpy
import torch
from torch._dynamo import exc, utils, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import builder, functions, misc
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable

from minifuser.runtime.inputs import PLAIN_TENSORS
from minifuser.tracing.jit.caches import Lookup
from minifuser.tracing.jit.numpy_scalars import SCALARS, NumpyScalars
from minifuser.tracing.jit.state_guards import ObjectGuards

_T = TypeVar("_T")

_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
_MESSAGES = (print, warnings.warn, *(getattr(logging, name) for name in _LEVELS))
_CHECKS_VALUES = re.compile("linalg_(?!.*norm)|cholesky|inverse|multinomial")  # and raises for bad ones

_stock_wrap = builder.VariableBuilder._wrap
_stock_class_attribute = misc.AutogradFunctionVariable.var_getattr
_stock_global = InliningInstructionTranslator.get_globals_source_and_value
_stock_record = SubgraphTracer.create_proxy
_stock_format = misc.StringFormatVariable.create
_stock_call_numpy = misc.NumpyVariable.call_function
_stock_call_wrapper = functions.WrapperUserFunctionVariable.call_function


def _end_graph(cause: str) -> NoReturn:
    exc.unimplemented(gb_type=cause, context="", explanation="", hints=[])


class _Globals:
    """Its attributes are the globals of a function that is in no module."""


@dataclass
class Attempt:
    """What one pass of Dynamo's has met. Lists go by the names of their sources."""

    lists: dict[str, tuple[Sized, int]] = field(default_factory=dict)  # each with its length
    logs: dict[str, Sized] = field(default_factory=dict)
    shown: list[tuple[torch.Tensor, int]] = field(default_factory=list)  # in messages, each with its version
    objects: ObjectGuards = field(default_factory=ObjectGuards)
    scalars: NumpyScalars = field(default_factory=NumpyScalars)
    scopes: dict[int, tuple[Any, GlobalSource]] = field(default_factory=dict)
    has_arrays: bool = False
    miss: Lookup | None = None  # it ended the pass


class Reader:
    """Changes how Dynamo reads Python, for the traces of one function."""

    def __init__(self, in_pieces: bool = False) -> None:
        self._in_pieces = in_pieces
        self._logs: dict[str, bool] = {}  # the lists that a call lengthens: whether it only appends to them
        self._last = Attempt()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._last = Attempt()
        patches = [
            *self._last.objects.patches(),
            *self._last.scalars.patches(),
            (SubgraphTracer, "create_proxy", _record),
            (builder.VariableBuilder, "_wrap", lambda *args: self._wrap(*args)),
            (builder, "is_int_specialization_case", lambda *_: False),  # any counter may become symbolic
            (misc.NumpyVariable, "call_function", lambda *args: self._call_numpy(*args)),
            (functions.WrapperUserFunctionVariable, "call_function", lambda *args: self._call_wrapper(*args)),
            (misc.AutogradFunctionVariable, "var_getattr", _class_attribute),
            (misc.StringFormatVariable, "create", self._format),
            (
                InliningInstructionTranslator,
                "get_globals_source_and_value",
                lambda *args: self._global(*args),
            ),
            (utils, "warn_once", lambda *_, **__: None),  # jit gives its own
        ]
        if not self._in_pieces:
            patches.append(
                (misc.LoggingLoggerVariable, "call_method", lambda *args: self._call_logger(*args))
            )
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            yield

    def until_traced(self, attempt: Callable[[], _T]) -> _T:
        """Tries again for as long as a failure shows how to get further."""
        logs = dict(self._logs)
        try:
            while True:
                try:
                    return attempt()
                except Exception:
                    if self._last.miss or not self._last.logs:
                        raise
                    self._logs |= dict.fromkeys(self._last.logs, False)
        except Exception:
            self._logs = logs
            raise

    def finish(self) -> Attempt:
        last, self._last = self._last, Attempt()
        return last

    def note_growth(self, attempt: Attempt) -> None:
        """After a trace's first run. Dynamo guards a list's length, so a log would need a trace a call."""
        for name, (found, length) in attempt.lists.items():
            if len(found) > length:
                self._logs.setdefault(name, True)

    def _wrap(self, wrapper: Any, value: Any) -> Any:
        source = wrapper.source
        if isinstance(value, torch.Tensor) and type(value) not in PLAIN_TENSORS:
            _end_graph(f"A tensor of the subclass {type(value).__name__}")
        if _draws_in_python(value):
            return misc.DelayGraphBreakVariable(source=source, msg="a draw outside PyTorch")
        if isinstance(value, random.Random):
            _end_graph("A generator of Python's random numbers")
        if value is torch.use_deterministic_algorithms:  # AOTAutograd would drop it
            return misc.DelayGraphBreakVariable(source=source, msg="a switch of deterministic algorithms")
        if isinstance(value, SCALARS):
            return self._last.scalars.read(value, source)
        if not self._in_pieces and any(value is each for each in _MESSAGES):
            wrapper.install_guards(GuardBuilder.ID_MATCH)
            return _Message(self, source=source)
        log = self._wrap_log(wrapper, value) if type(value) in (list, deque) else None
        self._last.has_arrays |= isinstance(value, numpy.ndarray)
        self._last.objects.add(wrapper.tx, value, source, is_written=log is not None)
        return log or _stock_wrap(wrapper, value)

    def _global(self, tx: Any, name: str) -> Any:
        """Dynamo finds a function's globals by importing their `__name__`, which misses those of `exec`."""
        scope, known = tx.f_globals, self._last.scopes
        if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope:
            return _stock_global(tx, name)
        if id(scope) not in known:
            holder = _Globals()
            holder.__dict__ = scope
            known[id(scope)] = holder, GlobalSource(tx.output.install_global("__globals", holder))
        holder, source = known[id(scope)]
        return holder, builder.VariableBuilder(tx, source)(holder), AttrSource(source, name)

    def _wrap_log(self, wrapper: Any, value: Any) -> Any:
        name, is_bounded = wrapper.source.name, getattr(value, "maxlen", None) is not None
        if self._logs.get(name, is_bounded and not self._in_pieces):
            wrapper.install_guards(GuardBuilder.TYPE_MATCH)
            self._last.logs[name] = value
            return _Log(source=wrapper.source)
        if is_bounded:  # Dynamo would lose the bound
            _end_graph("A read of a deque with a maxlen")
        if any(value is log for log in self._last.logs.values()):
            _end_graph("A read of a list that grows")
        self._last.lists[name] = value, len(value)
        return None

    def _call_numpy(self, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """`np.sqrt(width)` is a number, where Dynamo would compute a tensor at each call."""
        if function.value in misc.get_np_to_tnp_map() and args and not kwargs and all(map(_is_numbers, args)):
            scalars = self._last.scalars
            if (found := scalars.result(tx, function.value(*map(scalars.value, args)))) is not None:
                return found
        self._last.has_arrays = True
        return _stock_call_numpy(function, tx, args, kwargs)

    def _call_logger(self, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _LEVELS:
            _end_graph(f"A call of Logger.{name}")
        return self.defer_message(tx, logger, name, args, kwargs)

    def defer_message(self, tx: Any, owner: Any, method: str, args: Any, kwargs: Any) -> Any:
        def check(x: Any) -> None:
            if isinstance(x, TensorVariable):
                self._note_shown(x)
            elif isinstance(x, misc.StringFormatVariable | variables.TupleVariable):
                parts: Any = x
                for part in getattr(x, "items", None) or [*parts.sym_args, *parts.sym_kwargs.values()]:
                    check(part)
            elif not isinstance(x, SymNodeVariable) and not x.is_python_constant():
                _end_graph("A message that shows an object")

        for x in args:
            check(x)
        return _defer(tx, owner, method, args, kwargs)

    def _format(self, text: str, args: Any, kwargs: Any) -> Any:
        """Dynamo formats a string once the graph has run."""
        parts = [*args, *kwargs.values()]
        if any(isinstance(x, _Log) for x in parts):
            _end_graph("A read of a list that grows")
        if all(x.is_python_constant() for x in parts):
            value = self._last.scalars.value
            return ConstantVariable.create(
                text.format(*map(value, args), **{k: value(x) for k, x in kwargs.items()})
            )
        VariableTracker.visit(self._note_shown, parts)
        return _stock_format(text, args, kwargs)

    def _note_shown(self, x: Any) -> None:
        if isinstance(x, TensorVariable):
            if self._in_pieces:
                _end_graph("A message that shows a tensor")
            fake = x.as_proxy().node.meta["example_value"]
            self._last.shown.append((fake, fake._version))

    def check_deferred_calls(self) -> None:
        if any(fake._version != version for fake, version in self._last.shown):
            _end_graph("A message that shows a tensor, which is written later")

    def _call_wrapper(self, wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo would ignore a cache. Here the guards ask it at each call, and its answer is an input."""
        cached = wrapper.wrapper_obj
        if not hasattr(cached, "cache_info") or (cached.__module__ or "").partition(".")[0] == "torch":
            return _stock_call_wrapper(wrapper, tx, args, kwargs)
        if self._in_pieces or wrapper.source is None:
            _end_graph("A call of an lru_cache function")
        key = functools.partial(_constant, self._last.scalars)
        lookup = Lookup(
            cached, [*map(key, (*wrapper.self_args(), *args))], {k: key(x) for k, x in kwargs.items()}
        )
        if not lookup.hits():
            self._last.miss = lookup
            _end_graph("A call of an lru_cache function")
        if not wrapper.self_args():
            install_guard(wrapper.source.make_guard(GuardBuilder.ID_MATCH))
        source = CallFunctionNoArgsSource(GlobalSource(tx.output.install_global("__cached", lookup)))
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))  # a miss fails it
        return VariableTracker.build(tx, lookup(), source)


def _draws_in_python(value: Any) -> bool:
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return isinstance(value.__self__, random.Random | numpy.random.RandomState)
    return inspect.isroutine(value) and str(getattr(value, "__module__", "")).startswith("numpy.random")


def _class_attribute(function: Any, tx: Any, name: str) -> Any:
    """Dynamo reads no setting that is kept on an `autograd.Function`."""
    value = getattr(function.fn_cls, name, None)
    if function.source and isinstance(value, int | float | str | tuple | torch.Tensor):
        return VariableTracker.build(tx, value, AttrSource(function.source, name))
    return _stock_class_attribute(function, tx, name)


def _record(tracer: Any, kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """Keeps out of the graph the ops that would act otherwise there."""
    name = getattr(target, "__name__", str(target)) if kind.startswith("call") else ""
    if _CHECKS_VALUES.match(name) and _is_in_try(tracer.output_graph.current_tx):
        _end_graph(f"A call of {name} in a try block")
    if name.startswith("_foreach_") and name.endswith("_") and _reads_earlier_writes(args):
        _end_graph(f"A call of {name} that reads a tensor that it has written")
    return _stock_record(tracer, kind, target, args, *rest, **options)


def _is_in_try(tx: Any) -> bool:
    if tx is None:
        return False
    handler, blocks = tx.current_instruction.exn_tab_entry, tx.block_stack  # `with` has a handler too
    is_try = handler and not (blocks and handler.target is blocks[-1].target)
    return bool(is_try) or not all(x.can_restore() for x in blocks) or _is_in_try(tx.parent)


def _reads_earlier_writes(args: Any) -> bool:
    """Of a list op in place, which eager runs item by item."""
    written: set[Any] = set()
    for operands in zip(*(x for x in args if isinstance(x, list | tuple)), strict=False):
        fakes = [x.node.meta.get("example_value") for x in operands if isinstance(x, torch.fx.Proxy)]
        starts = [
            (x.untyped_storage()._cdata, str(x.storage_offset()))
            for x in fakes
            if isinstance(x, torch.Tensor) and x.layout == torch.strided
        ]
        if written.intersection(starts):
            return True
        written.update(starts[:1])
    return False


def _is_numbers(x: Any) -> bool:
    if isinstance(x, variables.TupleVariable | variables.ListVariable):
        return all(map(_is_numbers, x.items))
    return isinstance(x, ConstantVariable | SymNodeVariable)


def _constant(scalars: NumpyScalars, x: Any) -> Any:
    if isinstance(x, variables.TupleVariable | variables.ListVariable) and not x.is_python_constant():
        return x.python_type()(_constant(scalars, item) for item in x.items)
    if (
        isinstance(x, variables.UserDefinedObjectVariable)
        and x.source
        and type(x.value).__hash__ is object.__hash__
    ):
        install_guard(x.source.make_guard(GuardBuilder.ID_MATCH))
        return x.value
    if not (isinstance(x, SymNodeVariable) or x.is_python_constant()):
        _end_graph("A call of an lru_cache function")
    return scalars.value(x)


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
