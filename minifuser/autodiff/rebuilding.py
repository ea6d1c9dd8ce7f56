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
    values = rebuilt([x.value for x in fusion.outputs] + [x.value for x in fusion.updates], seeded)
    outputs = [(value, x.dim_order) for value, x in zip(values, fusion.outputs, strict=False)]
    updates = [(value, x.position) for value, x in zip(values[len(outputs) :], fusion.updates, strict=True)]
    return assembled(Graph([*fusion.inputs, seeds], outputs, updates))


def without_writes(fusion: Fusion) -> Fusion:
    """What it would write to its inputs comes after its outputs, with no gradient."""
    outputs = [(x.value, x.dim_order) for x in fusion.outputs]
    return assembled(
        Graph(fusion.inputs[:], outputs + [(detached(x.value), None) for x in fusion.updates], [])
    )
