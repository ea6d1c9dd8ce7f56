"""NumPy's scalars are constants of a trace, where Dynamo would compute a tensor for each at each call.

Dynamo and the graph see Python numbers. Arithmetic among them is NumPy's, which differs: `~np.True_` is no
-2.
"""

from typing import Any

import numpy
import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ListVariable,
    PolyfilledFunctionVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
)
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._dynamo.variables.user_defined import FrozenDataClassVariable
from torch.utils._python_dispatch import _disable_current_modes

SCALARS = (numpy.floating, numpy.integer, numpy.bool_)

_BUILTINS = (abs, divmod, format, isinstance, max, min, pow, repr, round, str, sum, type)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)

_stock_call_builtin = BuiltinVariable.call_function
_stock_call_polyfill = PolyfilledFunctionVariable.call_function
_stock_call_torch = TorchInGraphFunctionVariable.call_function


class NumpyScalars:
    """Those of one trace."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any]] = {}  # each variable and its scalar, by the variable's id

    def patches(self) -> list[tuple[Any, str, Any]]:
        """What to replace in Dynamo while it traces."""
        handlers = symbolic_convert.compare_op_handlers
        comparisons = handlers | {
            sign: lambda *args, owner=handler.__self__: self._call_builtin(owner, *args)
            for sign, handler in handlers.items()
            if isinstance(getattr(handler, "__self__", None), BuiltinVariable)
        }
        return [
            (BuiltinVariable, "call_function", lambda *args: self._call_builtin(*args)),
            (PolyfilledFunctionVariable, "call_function", lambda *args: self._call_builtin(*args)),
            (symbolic_convert, "compare_op_handlers", comparisons),
            (TorchInGraphFunctionVariable, "call_function", lambda *args: self._call_torch(*args)),
        ]

    def read(self, scalar: Any, source: Any) -> Any:
        install_guard(source.make_guard(_guard_scalar))
        return self._variable(scalar, source)

    def result(self, tx: Any, value: Any) -> Any:
        """The variable for a computed value; None if it is no scalar."""
        if isinstance(value, SCALARS):
            return self._variable(value, GlobalSource(tx.output.install_global("__scalar", value)))
        return None

    def _variable(self, scalar: Any, source: Any) -> Any:
        variable = ConstantVariable(scalar.item(), source=source)
        self._known[id(variable)] = variable, scalar
        return variable

    def has_scalar(self, x: Any) -> bool:
        x = x.realize()
        return any(map(self.has_scalar, x.items)) if _is_sequence(x) else id(x) in self._known

    def value(self, x: Any) -> Any:
        """Of a constant, or of a symbol, which is then guarded."""
        x = x.realize()
        if id(x) in self._known:
            return self._known[id(x)][1]
        if isinstance(x, SymNodeVariable):
            return x.evaluate_expr()
        if _is_sequence(x) and x.python_type() in (tuple, list, torch.Size):
            return x.python_type()([*map(self.value, x.items)])
        return x.as_python_constant()

    def _call_builtin(self, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        stock: Any = _stock_call_builtin if isinstance(function, BuiltinVariable) else _stock_call_polyfill
        is_operator = getattr(function.fn, "__module__", None) == "_operator"
        if kwargs or not (is_operator or function.fn in _BUILTINS):
            return stock(function, tx, args, kwargs)
        if is_operator and not all(isinstance(x, ConstantVariable | SymNodeVariable) for x in args):
            if any(isinstance(x, TensorVariable) for x in args) and "item" not in function.fn.__name__:
                args = [*map(self._as_operand, args)]
        elif all(map(_is_known, args)) and any(map(self.has_scalar, args)):
            return self._built(tx, function.fn(*map(self.value, args)))
        return stock(function, tx, args, kwargs)

    def _built(self, tx: Any, value: Any) -> Any:
        if isinstance(value, tuple):
            return TupleVariable([self._built(tx, x) for x in value])
        variable = self.result(tx, value)
        return ConstantVariable.build(tx, value) if variable is None else variable

    def _as_operand(self, x: Any) -> Any:
        """PyTorch takes NumPy's bool for a float."""
        _, scalar = self._known.get(id(x.realize()), (x, None))
        return ConstantVariable.create(float(scalar)) if isinstance(scalar, numpy.bool_) else x

    def _call_torch(self, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_constructor = any(function.value is each for each in _CONSTRUCTORS)
        if is_constructor and len(args) == 1 and "dtype" not in kwargs and self.has_scalar(args[0]):
            with _disable_current_modes():
                dtype = function.value(self.value(args[0])).dtype
            kwargs = {**kwargs, "dtype": ConstantVariable.create(dtype)}
        return _stock_call_torch(function, tx, args, kwargs)


def _is_sequence(x: Any) -> bool:
    return isinstance(x, TupleVariable | ListVariable)


def _is_known(x: Any) -> bool:
    if _is_sequence(x):
        return all(map(_is_known, x.items))
    if isinstance(x, FrozenDataClassVariable):  # asking one whose fields are not yet set raises
        return False
    return isinstance(x, SymNodeVariable) or x.is_python_constant()


def _guard_scalar(guards: Any, guard: Any) -> None:
    value = guards.get(guard)
    kind, content = type(value), value.tobytes()
    guards.get_guard_manager(guard).add_lambda_guard(
        lambda x: type(x) is kind and x.tobytes() == content, [f"{guard.name} is still {value!r}"], None
    )
