"""`fd.ops`: checks the arguments of a call, runs the op's row on the graph, and records it."""

import inspect
import numbers
import typing
from functools import cache, partial
from typing import Any, NamedTuple

from minifuser.ir.primitives import wrap_dim
from minifuser.nvfuser.arguments import Check, check_tensor
from minifuser.nvfuser.datatypes import DATA_TYPES, DataType, torch_type
from minifuser.nvfuser.missing import COMPLEX, FP4, look_up, stand_ins
from minifuser.nvfuser.operators import OPS, REDUCTIONS
from minifuser.nvfuser.record import Fusion, Statement, TensorView, Val

_MISSING_OPS = stand_ins(
    {
        COMPLEX: "complex imag",
        FP4: """cutlass_nvfp4_grouped_mm nv_block_quantize nv_grouped_block_quantize
            preprocess_grouped_matmul_input_sf""",
    }
)


class _Parameter(NamedTuple):
    check: Check
    takes_none: bool
    default: Any


@cache
def _parameters(name: str) -> tuple[inspect.Signature, dict[str, _Parameter]]:
    signature, found = inspect.signature(OPS[name]), {}
    for key, parameter in signature.parameters.items():
        kind = parameter.annotation
        takes_none = typing.get_origin(kind) is not typing.Annotated
        (check,) = (typing.get_args(kind)[0] if takes_none else kind).__metadata__
        found[key] = _Parameter(check, takes_none, parameter.default)
    return signature, found


def _as_list_of_dims(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A reduction also takes one `dim`, or a dtype in the place of its dims."""
    if len(args) == 2 and isinstance(args[1], DataType):
        return args[:1], {**kwargs, "dtype": args[1]}
    if len(args) > 1 and isinstance(args[1], numbers.Integral):
        return (args[0], [args[1]], *args[2:]), kwargs
    if "dim" in kwargs and "dims" not in kwargs:
        kwargs["dims"] = [kwargs.pop("dim")]
    return args, kwargs


def _without_bias_and_mask(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Thunder, and scripts from before `sdpfa_fwd` had those two, give its scalars right after `value`."""
    has_scalars = any(not (x is None or isinstance(x, TensorView)) for x in args[3:5])
    return (*args[:3], None, None, *args[3:]) if has_scalars else args


def _for_op(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_for_op, argument))
    if isinstance(argument, DataType):
        return torch_type(argument)
    return argument.value if isinstance(argument, Val) else argument


def _statement(name: str, arguments: dict[str, Any], result: Any) -> Statement:
    """One spelling for equal calls, as in nvFuser: handles come first, and defaults are left out."""
    if "dims" in arguments:
        arguments["dims"] = [wrap_dim(dim, arguments["arg"].ndim) for dim in arguments["dims"]]
    if "dim" in arguments and "arg" in arguments:
        arguments["dim"] = wrap_dim(arguments["dim"], arguments["arg"].ndim)
    if name in ("sum", "prod"):
        arguments["dtype"] = DATA_TYPES[result.dtype]
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for key, parameter in _parameters(name)[1].items():
        argument = arguments.get(key)
        if parameter.default is not inspect.Parameter.empty:
            if argument is not None and argument != parameter.default:
                keywords[key] = argument
        elif not keywords and (argument is None or isinstance(argument, Val)):
            positional.append(argument)
        else:
            keywords[key] = argument
    return Statement(f"ops.{name}", positional, keywords)


def call_op(fusion: Fusion, name: str, /, *args: Any, **kwargs: Any) -> Any:
    signature, parameters = _parameters(name)
    if name in REDUCTIONS:
        args, kwargs = _as_list_of_dims(args, kwargs)
    elif name == "sdpfa_fwd":
        args = _without_bias_and_mask(args)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    arguments = {}
    for key, argument in given.items():
        check, takes_none, _ = parameters[key]
        if not (takes_none and (argument is None or argument is DataType.Null)):
            arguments[key] = check(fusion, argument, f"{name}: {key}")
    result = OPS[name](**{key: _for_op(arguments.get(key)) for key in given})
    statement = _statement(name, arguments, result)
    if isinstance(result, tuple):
        return tuple(fusion.record(statement, result))
    return fusion.record(statement, [result])[0]


class Operators:
    """The ops of one definition, as attributes."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion

    def __getattr__(self, name: str) -> Any:
        return partial(call_op, self._fusion, name) if name in OPS else look_up(_MISSING_OPS, name, "fd.ops")

    def __dir__(self) -> list[str]:
        return [*OPS, *_MISSING_OPS, "shape"]

    def shape(self, arg: Any) -> list[Val]:
        check_tensor(self._fusion, arg, "shape: arg")
        shape: list[Val] = arg.shape()
        return shape
