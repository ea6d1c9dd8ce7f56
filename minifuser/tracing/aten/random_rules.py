"""The random ops that fuse. Each has a twin, `torch.ops.minifuser.<name>`, which first takes a seed and the
order of its result's dims in memory. Numbers are counted in that order, since four neighbours share a
draw."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from minifuser.ir import primitives
from minifuser.ir.sizes import Shape
from minifuser.ir.value import Value
from minifuser.ops.checks import widen
from minifuser.ops.creation import dropout_from, rand_from, randn_from
from minifuser.tracing.aten.nodes import aten

WORDS_A_SEED = 2  # one is used; with two, all seeds are aligned alike, and so layers share a launch plan

# A rule first takes a function that gives uniform numbers of a shape.
_RULES: dict[OpOverload, Callable[..., Any]] = {
    aten.bernoulli.default: lambda draw, p: draw(p.shape) < widen(p),
    aten.bernoulli.p: lambda draw, x, p=0.5: draw(x.shape) < p,
    aten.native_dropout.default: lambda draw, x, p, train: dropout_from(draw, x, p, train is not False),
    aten.rand.default: rand_from,
    aten.rand_like.default: lambda draw, x, dtype: rand_from(draw, x.shape, dtype),
    aten.randn.default: randn_from,
    aten.randn_like.default: lambda draw, x, dtype: randn_from(draw, x.shape, dtype),
}

_library = torch.library.Library("minifuser", "FRAGMENT")


def _define_twin(op: OpOverload) -> OpOverload:
    def in_pytorch(seed: Tensor, _order: list[int], *args: Any, **kwargs: Any) -> Any:
        """For `explain`, which launches no kernels."""
        with torch.random.fork_rng([seed.device] * seed.is_cuda):
            generator = torch.cuda.default_generators[seed.device.index] if seed.is_cuda else None
            (generator or torch.default_generator).manual_seed(int(seed[0]))
            return op(*args, **kwargs)

    _library.define(str(op._schema).removeprefix("aten::").replace("(", "(Tensor seed, int[] order, ", 1))
    twin: OpOverload = getattr(getattr(torch.ops.minifuser, op._opname), op._overloadname)
    _library.impl(twin, in_pytorch, "CompositeExplicitAutograd")
    return twin


def _with_seed(rule: Callable[..., Any], seed: Value, order: list[int], *args: Any, **kwargs: Any) -> Any:
    def draw(shape: Shape) -> Value:
        numbers = primitives.seeded_random(seed[0], tuple(shape[dim] for dim in order))
        return primitives.permute(numbers, tuple(map(order.index, range(len(order)))))

    return rule(draw, *args, **kwargs)


SEEDED: dict[Any, OpOverload] = {op: _define_twin(op) for op in _RULES}
RANDOM: dict[Any, Callable[..., Any]] = {SEEDED[op]: partial(_with_seed, rule) for op, rule in _RULES.items()}
