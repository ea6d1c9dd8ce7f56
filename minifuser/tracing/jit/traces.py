"""Dynamo's traces of a `jit` function: guards on all that one read, and code that repeats all that it did.

A trace is called directly, without Dynamo's frame hook or its cache, which is faster and keeps it private.
"""

import builtins
import collections
import contextlib
import functools
import sys
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_eval_frame
from torch._dynamo import config, convert_frame, exc, pgo
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import TensorPropertySource
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables import builder
from torch._functorch._aot_autograd.utils import saved_tensors_hooks_are_inlineable, top_saved_tensors_hooks
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes

from minifuser.errors import FusionError, GraphError
from minifuser.options import Options
from minifuser.tracing.jit.autograd import compile_graph
from minifuser.tracing.jit.caches import CacheMiss, Lookup
from minifuser.tracing.jit.python import Attempt, Reader

MAX_OUTDATED_TRACES = 4
MAX_CACHE_MISSES = 32  # with no new trace between them
MAX_PIECE_TRACES = 32  # of one frame

_SETTINGS = {
    "specialize_float": True,
    "specialize_int": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "allow_rnn": True,
    "rewrite_assert_with_torch_assert": False,
    "record_runtime_overhead": False,
    "suppress_errors": False,
    "error_on_recompile": False,
    "fail_on_recompile_limit_hit": False,
    "recompile_limit": MAX_PIECE_TRACES,
    "accumulated_recompile_limit": MAX_PIECE_TRACES,
    # By default, Dynamo takes these things to stay as they are.
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
}
# What launches kernels. The frame hook meets it when a function runs a backward pass, or calls a fusion.
_NEVER_TRACED = (
    "minifuser.runtime",
    "minifuser.tracing.jit.autograd",
    "minifuser.tracing.jit.native",
    "minifuser.tracing.jit.passes",
    "minifuser.tracing.aten.absent_gradients",
)
_DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    symbolic_shapes.GuardOnDataDependentSymNode,
)
_DATA_DEPENDENT_BREAKS = (
    "data-dependent",
    "data dependent",
    "dynamic shape operator",
    "tensor.item()",
    "tolist",
)
_stock_guard_hooks = GuardBuilder.AUTOGRAD_SAVED_TENSORS_HOOKS


class Untraceable(Exception):
    """Dynamo made no single graph. `has_pieces` if it may still trace what is around the cause."""

    def __init__(self, cause: str, has_pieces: bool) -> None:
        super().__init__(cause)
        self.has_pieces = has_pieces


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Trace:
    """`accepts` takes a dict of `_call`'s arguments, and `run` takes those arguments."""

    def __init__(self, code: types.CodeType, guards: Any, scope: dict[str, Any], pinned: list[Any]) -> None:
        for name, value in scope.items():
            if name.startswith("__compiled_fn"):  # it is wrapped, to be hidden from the frame hook
                scope[name] = value._torchdynamo_orig_callable
        CleanupManager.instance[code].clear()  # `__del__` does that work
        self.accepts: Callable[[dict[str, Any]], bool] = guards.root.check
        self.run = types.FunctionType(code, scope)
        self._guards, self._scope, self._pinned = guards, scope, pinned

    def refusal(self, call: dict[str, Any]) -> str:
        """The guard that `call` fails."""
        failed = self._guards.check_verbose(call).verbose_code_parts
        return "; ".join(part.partition("  #")[0].strip() for part in failed[:1])

    def __del__(self) -> None:
        self._scope.clear()  # the guards hold it from C++, where the garbage collector finds no cycle


class Tracer:
    """Makes the traces of one function, and remembers what has varied."""

    def __init__(self, options: Options) -> None:
        self._options, self._reader = options, Reader()
        self._integers: Any = collections.defaultdict(pgo.CodeState)
        self._sizes: dict[tuple[str, int], tuple[Any, ...]] = {}
        self._outdated: tuple[Trace, str] | None = None  # the last trace, if its own run made a guard fail
        self._outdated_in_a_row = 0
        self._misses = 0

    def trace(self, call: dict[str, Any]) -> tuple[Trace | None, Callable[[], Any]]:
        """A new trace, and a function that runs it for this call. There is none while an `lru_cache`
        misses."""
        try:
            found = self._trace_and_runner(call)
        except CacheMiss as miss:
            if self._misses >= MAX_CACHE_MISSES:
                raise Untraceable("an lru_cache function keeps missing", has_pieces=False) from None
            return None, functools.partial(self._fill_cache, miss.lookup, call)
        self._misses = 0
        return found

    def _fill_cache(self, lookup: Lookup, call: dict[str, Any]) -> Any:
        result = _call(**call)
        self._misses = self._misses + 1 if lookup.hits() else MAX_CACHE_MISSES
        return result

    def _trace_and_runner(self, call: dict[str, Any]) -> tuple[Trace, Callable[[], Any]]:
        is_outdated = self._outdated and self._outdated[0].refusal(call) == self._outdated[1]
        self._outdated_in_a_row = self._outdated_in_a_row + 1 if is_outdated else 0
        if self._outdated and self._outdated_in_a_row >= MAX_OUTDATED_TRACES:
            raise Untraceable(f"each call changes what it reads ({self._outdated[1]})", has_pieces=False)
        with convert_frame.compile_lock:
            try:
                trace, attempt = self._trace(call, is_symbolic=True)
            except Untraceable:  # some Python takes a number, and not a symbol
                trace, attempt = self._trace(call, is_symbolic=False)

        def run_first() -> Any:
            result = trace.run(**call)
            self._reader.note_growth(attempt)
            self._outdated = None if trace.accepts(call) else (trace, trace.refusal(call))
            return result

        return trace, run_first

    def _trace(self, call: dict[str, Any], is_symbolic: bool) -> tuple[Trace, Attempt]:
        handled = sys.exception()
        try:
            return self._reader.until_traced(lambda: self._convert(call, is_symbolic)), self._reader.finish()
        except Exception as error:
            explained, attempt = _explained(error, handled), self._reader.finish()
            if attempt.miss:
                raise CacheMiss(attempt.miss) from None
            if isinstance(explained, GraphError) and attempt.has_arrays:
                explained = Untraceable("It reads the values in a NumPy array", has_pieces=True)
            raise explained from error

    def _convert(self, call: dict[str, Any], is_symbolic: bool) -> Trace:
        scope = {"__name__": __name__, "__builtins__": vars(builtins), "torch": torch}
        frame: Any = types.SimpleNamespace(
            f_code=_call.__code__, f_globals=scope, f_locals=dict(call), f_builtins=vars(builtins), closure=()
        )
        pinned: list[Any] = []

        def pin(_manager: Any, value: Any, _name: str) -> int:
            """An object that is guarded by its id must not die, and leave the id to another."""
            pinned.append(value)
            return id(value)

        def backend(module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            _refuse_data_dependence(module)
            self._reader.check_deferred_calls()
            return compile_graph(self._options, module, inputs)

        with (
            _tracing(self._reader),
            config.patch(automatic_dynamic_shapes=is_symbolic),
            mock.patch.object(convert_frame, "has_tensor_in_frame", lambda _: True),
            mock.patch.object(TensorPropertySource, "reconstruct", _read_size),
            mock.patch.object(GuardBuilder, "AUTOGRAD_SAVED_TENSORS_HOOKS", _guard_traced_hooks),
            mock.patch.object(CheckFunctionManager, "id_ref", pin),
            mock.patch.object(pgo, "_CODE_STATE", self._integers),
            mock.patch.object(builder, "record_automatic_dynamic", self._symbolic_sizes),
        ):
            found = convert_frame.convert_frame_assert(backend)(frame, None, Hooks(), {}).guarded_code
        if found is None:
            raise exc.Unsupported("Dynamo skipped the call")
        return Trace(found.code, found.guard_manager, scope, pinned)

    def _symbolic_sizes(self, _translator: Any, name: str, x: torch.Tensor) -> pgo.FrameStateSizeEntry:
        """An argument's batch size is symbolic from the start, and any other size once it has varied."""
        sizes: list[Any] = list(x.shape)
        if not name.endswith("._base"):
            if sizes and name.startswith(("L['args']", "L['kwargs']")):
                sizes[0] = pgo.auto_dynamic
            earlier = self._sizes.get((name, x.ndim), sizes)
            sizes = [a if a == b else pgo.auto_dynamic for a, b in zip(sizes, earlier, strict=True)]
            self._sizes[name, x.ndim] = tuple(sizes)
        return pgo.FrameStateSizeEntry.make_tensor(tuple(sizes), x.stride())


def _read_size(source: Any, codegen: Any) -> None:
    """Emits `x.size(i)` and the like without the slow wrapper that hides it from the frame hook."""
    codegen(source.base)
    codegen.load_method(source.prop.method_name())
    if source.idx is not None:
        codegen.append_output(codegen.create_load_const(source.idx))
    codegen.call_method(int(source.idx is not None))


def _guard_traced_hooks(guards: Any, guard: Any) -> None:
    """This guard is in Python. A trace with no saved-tensor hooks in its graphs is right under any."""
    if saved_tensors_hooks_are_inlineable(top_saved_tensors_hooks()):
        _stock_guard_hooks(guards, guard)


@contextlib.contextmanager
def _tracing(reader: Reader) -> Iterator[None]:
    try:
        with config.patch(_SETTINGS), reader.installed():
            yield
    finally:
        torch.clear_autocast_cache()  # it may hold casts of fake tensors


def _depends_on_data(cause: str) -> GraphError:
    return GraphError(
        f"jit: the function's control flow, or a size, depends on the values in a tensor ({cause}). "
        "Use torch.where, or torch.compile."
    )


def _refuse_data_dependence(module: torch.fx.GraphModule) -> None:
    for graph in (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in graph.nodes:
            if node.meta.get("unbacked_bindings"):
                if node.target is torch.ops.higher_order.while_loop:
                    raise Untraceable("A while_loop carries a Python int", has_pieces=False)
                raise _depends_on_data(getattr(node.target, "__name__", node.target))


def _causes(error: BaseException | None, handled: BaseException | None) -> Iterator[BaseException]:
    """What the caller was handling is in the chain too. It is no cause, and its own chain may be a cycle."""
    while error is not None and error is not handled:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def _explained(error: Exception, handled: BaseException | None) -> Exception:
    causes = list(_causes(error, handled))
    title, _, details = str(error).strip().partition("\n")
    explanation = details.strip().partition("\n")[0].removeprefix("Explanation:").strip()
    summary = ": ".join(filter(None, [title, textwrap.shorten(explanation, 200).rstrip(".")]))
    if stack := getattr(error, "real_stack", None):
        summary += f", at {stack[-1].filename}:{stack[-1].lineno}"
    kind = title.lower()
    if isinstance(inner := getattr(error, "inner_exception", None), FusionError | Untraceable):
        return inner
    if any(isinstance(x, _DATA_DEPENDENT) for x in causes) or any(x in kind for x in _DATA_DEPENDENT_BREAKS):
        return _depends_on_data(summary)
    is_break = isinstance(error, exc.Unsupported | exc.UserError | exc.UncapturedHigherOrderOpError)
    return Untraceable(summary, is_break and "observed exception" not in kind)


class _Pieces:
    """Dynamo's frame hook, for calls with graph breaks. Their traces live with the code of each function that
    they enter, as torch.compile's do."""

    def __init__(self, options: Options) -> None:
        def backend(module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            return compile_graph(options, module, inputs)

        # Dynamo finds a frame's traces by this attribute of its hook.
        self._torchdynamo_orig_backend = convert_frame.catch_errors_wrapper(
            convert_frame.convert_frame(backend, Hooks()), Hooks()
        )

    def __call__(self, frame: Any, *state: Any) -> ConvertFrameReturn:
        if frame.f_globals.get("__name__", "").startswith(_NEVER_TRACED):
            return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
        with convert_frame.compile_lock, _tracing(Reader(in_pieces=True)):
            try:
                return self._torchdynamo_orig_backend(frame, *state)
            except Exception as error:
                if isinstance(inner := getattr(error, "inner_exception", None), FusionError):
                    raise inner from None
                # PyTorch runs the frame, and raises the error if it is the user's.
                return ConvertFrameReturn(apply_to_code=not isinstance(error, exc.TorchRuntimeError))


_pieces: Callable[[Options], Any] = functools.cache(_Pieces)


def run_in_pieces(
    options: Options, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    prior = set_eval_frame(_pieces(options))
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(prior)
