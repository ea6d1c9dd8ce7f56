"""A definition as Python that defines it again, laid out as nvFuser prints it. Numbers keep every bit."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from minifuser.errors import InputError
from minifuser.ir.graph import topological
from minifuser.nvfuser.datatypes import DataType
from minifuser.nvfuser.record import Fusion, Statement, Val
from minifuser.specialize.signature import element_reach


def _literal(argument: Any) -> str:
    if isinstance(argument, Val):
        return argument.name if argument.statement else _literal(argument.value.attrs["value"])
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_literal, argument))}]"
    if argument is None or isinstance(argument, bool | DataType):
        return str(argument)
    if isinstance(argument, numbers.Integral):
        return str(int(argument))
    if not isinstance(argument, numbers.Real):
        raise InputError(f"inputs: expected tensors and numbers, got {type(argument).__name__}")
    if not math.isfinite(number := float(argument)):
        return f'float("{number}")'
    short = f"{number:#.6g}"
    return short if float(short) == number else repr(number)


def _line(statement: Statement) -> str:
    keywords = (f"{key}={_literal(argument)}" for key, argument in statement.keywords.items())
    call = f"fd.{statement.function}({', '.join([*map(_literal, statement.positional), *keywords])})"
    targets = ", ".join("_" if x is None else x.name for x in statement.results)
    return f"    {targets} = {call}\n" if targets else f"    {call}\n"


def definition_text(fusion: Fusion) -> str:
    """Only what the outputs need. Equal texts mean equal definitions."""
    ends = [[x] for x in fusion.outputs()] + [[new, x] for x, new in fusion.updates.items()]
    roots = [x.statement for x in fusion.inputs() if x.statement]
    outputs = [Statement("add_output", arguments, {}) for arguments in ends]
    body = topological([*roots, *(x for output in outputs for x in output.operands)]) + outputs
    return "def nvfuser_fusion(fd : FusionDefinition) -> None :\n" + (
        "".join(map(_line, body)) or "    pass\n"
    )


def _example(given: Any) -> str:
    if not isinstance(given, torch.Tensor):
        return _literal(given)
    shape, strides = tuple(given.shape), given.stride()
    made = shape if given.is_contiguous() else (element_reach(shape, strides),)
    text = f"torch.testing.make_tensor({made}, dtype={given.dtype}, device='{given.device}')"
    return text if given.is_contiguous() else f"{text}.as_strided({shape}, {strides})"


def inputs_text(inputs: Sequence[Any]) -> str:
    """Random inputs of the same types and layouts, and the call."""
    return "\ninputs = [\n" + "".join(f"    {_example(x)},\n" for x in inputs) + "]\nfd.execute(inputs)\n"


def script_text(fusion: Fusion) -> str:
    return (
        f"# torch {torch.__version__}\n"
        "import torch\n"
        "from minifuser.nvfuser import FusionDefinition, DataType\n"
        f"{definition_text(fusion)}"
        "with FusionDefinition() as fd:\n"
        "    nvfuser_fusion(fd)\n"
    )
