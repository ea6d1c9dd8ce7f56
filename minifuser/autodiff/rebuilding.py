"""Graphs that are made from another by replacing some of its values."""

from collections.abc import Mapping, Sequence

import torch

from minifuser.ir import primitives
from minifuser.ir.encoding import Graph
from minifuser.ir.fusion import Fusion, FusionGuard, assembled, makeConcreteTensor
from minifuser.ir.graph import topological
from minifuser.ir.value import Value
from minifuser.ops.twins import detached


def rebuilt(
    results: Sequence[Value],
    replacements: Mapping[Value, Value],
) -> list[Value]:
    """Sizes keep their symbols, so the new graph must have inputs that bind them."""
    new = dict(replacements)
    for value in topological(results, replacements.__contains__):
        if value not in new:
            operands = [new[operand] for operand in value.operands]
            is_same = all(a is b for a, b in zip(operands, value.operands, strict=True))
            new[value] = value if is_same else getattr(primitives, value.op)(*operands, **value.attrs)
    return [new[value] for value in results]


def tensor_like(value: Value, dtype: torch.dtype) -> Value:
    """An input with symbols of its own."""
    with FusionGuard(Fusion()):
        return makeConcreteTensor([size if isinstance(size, int) else -1 for size in value.shape], dtype)


def count_draws(fusion: Fusion) -> int:
    return sum(value.op == "random" for value in fusion.values())


def with_seeds(fusion: Fusion) -> Fusion:
    """Its random numbers come from a further input, with a seed for each draw. So they can be had again."""
    draws = [value for value in fusion.values() if value.op == "random"]
    if not draws:
        return fusion
    with FusionGuard(Fusion()):
        seeds = makeConcreteTensor([len(draws)], torch.int64)
    seeded = {draw: primitives.seeded_random(seeds[n], draw.shape) for n, draw in enumerate(draws)}
    return _with_inputs(fusion, [*fusion.inputs, seeds], seeded)


def without_reals(fusion: Fusion) -> Fusion:
    """Its float scalars come from 0-d fp64 tensors, after its other inputs."""
    reals = [x for x in fusion.inputs if x.op == "scalar" and x.dtype.is_floating_point]
    tensors = {x: tensor_like(x, torch.float64) for x in reals}
    numbers = {x: primitives.as_number(primitives.convert(tensors[x], x.dtype)) for x in reals}
    return _with_inputs(fusion, [*(x for x in fusion.inputs if x not in tensors), *tensors.values()], numbers)


def _with_inputs(fusion: Fusion, inputs: list[Value], replacements: Mapping[Value, Value]) -> Fusion:
    values = rebuilt([x.value for x in fusion.outputs] + [x.value for x in fusion.updates], replacements)
    outputs = [(value, x.dim_order) for value, x in zip(values, fusion.outputs, strict=False)]
    positions = {x: position for position, x in enumerate(inputs)}
    written = (positions[fusion.inputs[x.position]] for x in fusion.updates)
    return assembled(Graph(inputs, outputs, list(zip(values[len(outputs) :], written, strict=True))))


def without_writes(fusion: Fusion) -> Fusion:
    """What it would write to its inputs comes after its outputs, with no gradient."""
    outputs = [(x.value, x.dim_order) for x in fusion.outputs]
    return assembled(
        Graph(fusion.inputs[:], outputs + [(detached(x.value), None) for x in fusion.updates], [])
    )
