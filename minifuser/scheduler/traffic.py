"""The one rule for whether a value is stored or computed again: between kernels, between regions, and between
the forward and the backward pass. Whichever moves fewer bytes wins, within limits on arithmetic."""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from minifuser.ir import sizes
from minifuser.ir.sizes import Size

MAX_STEPS = 48  # a longer chain is stored even if that moves more bytes
MAX_COSTLY = 3  # exponentials, divisions and the like; more would outlast the loads

Less: TypeAlias = Callable[[Any, Any], bool]  # compares sizes, which may be symbolic


class Recipe(NamedTuple):
    """What it takes to compute a value again."""

    reads: Mapping[Any, Size]  # the bytes of each tensor that it starts from
    steps: int
    costly: int  # of the steps that are taken for each element
    writes: Size = 0  # the bytes of the tensors that would be stored for it alone


class Traffic(NamedTuple):
    """The bytes that each way moves. Within an eighth neither pays, and the caller keeps to its default."""

    storing: Size
    recomputing: Size
    is_too_slow: bool  # to compute again

    def storing_pays(self, less: Less = operator.lt) -> bool:
        return self.is_too_slow or less(8 * self.storing, 7 * self.recomputing)

    def recomputing_pays(self, less: Less = operator.lt) -> bool:
        return not self.is_too_slow and less(8 * self.recomputing, 7 * self.storing)


def weigh(
    size: Size, recipe: Recipe, laps: Sequence[Container[Any]] = ((),), in_memory: bool = False
) -> Traffic:
    """`laps` has an entry for each kernel or lap that needs the value: the tensors that it reads anyway.
    A value that is `in_memory` anyway costs no write."""
    reads = (count for lap in laps for tensor, count in recipe.reads.items() if tensor not in lap)
    return Traffic(
        storing=size * (len(laps) + (not in_memory)),
        recomputing=recipe.writes + sizes.total(reads),
        is_too_slow=recipe.steps > MAX_STEPS or recipe.costly > MAX_COSTLY,
    )
