"""The random ops that fuse. Each has a twin, `torch.ops.minifuser.<name>`, which first takes a seed and the
order of its result's dims in memory. Numbers are counted in that order, since four neighbours share a
draw."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from minifuser.errors import GraphError
from minifuser.ir import primitives
from minifuser.ir.primitives import convert
from minifuser.ir.sizes import Shape
from minifuser.ir.value import Value, apply
from minifuser.ops.checks import as_shape, widen
from minifuser.ops.creation import dropout_from, rand_from, randn_from
from minifuser.tracing.aten.nodes import aten

WORDS_A_SEED = 2  # so all seeds are aligned alike, and layers share a launch plan
_MAX_RANGE = 1 << 32
_RANDOM_BITS = 24  # in one uniform number


def _randint(draw: Callable[..., Value], low: Any, high: Any, shape: Any, dtype: torch.dtype) -> Value:
    """Two draws make 48 bits, so that no value is favoured by more than one part in 2**16."""
    count = high - low if isinstance(low, int) and isinstance(high, int) else 0
    if not 0 < count <= _MAX_RANGE:
        raise GraphError("its range is not fixed, or is over 2**32")
    shape = as_shape(shape, "randint: size")
    if count.bit_count() == 1 and count <= 1 << _RANDOM_BITS:
        steps = (draw(shape) * count).to(torch.int32)
    else:
        upper, lower = (convert(draw(shape, word), torch.float64) for word in range(WORDS_A_SEED))
        steps = (upper + lower * 2.0**-_RANDOM_BITS) * count
    return apply("add", steps.to(torch.int64), low).to(dtype)


# A rule first takes a function that gives uniform numbers of a shape.
_RULES: dict[OpOverload, Callable[..., Any]] = {
    aten.bernoulli.default: lambda draw, p: draw(p.shape) < widen(p),
    aten.bernoulli.p: lambda draw, x, p=0.5: draw(x.shape) < p,
    aten.native_dropout.default: lambda draw, x, p, train: dropout_from(draw, x, p, train is not False),
    aten.rand.default: rand_from,
    aten.rand_like.default: lambda draw, x, dtype: rand_from(draw, x.shape, dtype),
    aten.randint.default: lambda draw, high, shape, dtype: _randint(draw, 0, high, shape, dtype),
    aten.randint.low: _randint,
    aten.randint_like.default: lambda draw, x, high, dtype: _randint(draw, 0, high, x.shape, dtype),
    aten.randint_like.low_dtype: lambda draw, x, low, high, dtype: _randint(draw, low, high, x.shape, dtype),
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
    def draw(shape: Shape, word: int = 0) -> Value:
        numbers = primitives.seeded_random(seed[word], tuple(shape[dim] for dim in order))
        return primitives.permute(numbers, tuple(map(order.index, range(len(order)))))

    return rule(draw, *args, **kwargs)


SEEDED: dict[Any, OpOverload] = {op: _define_twin(op) for op in _RULES}
RANDOM: dict[Any, Callable[..., Any]] = {SEEDED[op]: partial(_with_seed, rule) for op, rule in _RULES.items()}
