"""The index algebra, against plain integers at every point of a small domain."""

import itertools
import math
import random

import pytest

from minifuser.ir import sizes
from minifuser.lowering import indexing
from minifuser.lowering.indexing import Axis
from minifuser.specialize.facts import Facts


class Domain:
    """Three axes, of which some have symbolic extents, and a linear index over them."""

    def __init__(self, seed):
        self.draw, self.facts = random.Random(seed), Facts()
        self.axes = [Axis(self.size()) for _ in range(3)]
        strides = [0, 1, -1, 2, self.size(), self.axes[1].extent, -self.axes[2].extent]
        self.index = indexing.dot([axis.expr for axis in self.axes], self.draw.choices(strides, k=3))
        self.index += self.draw.randrange(-3, 12)

    def size(self):
        example = self.draw.randrange(2, 7)
        return self.facts.symbol(f"n{example}", example) if self.draw.random() < 0.5 else example

    def values(self, *exprs):
        for point in itertools.product(*(range(self.facts.example(axis.extent)) for axis in self.axes)):
            known = self.facts._examples | dict(zip(self.axes, point, strict=True))
            yield [sizes.evaluate(expr, known) for expr in exprs]


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_unflatten_gives_the_digits(first):
    for domain in map(Domain, range(first, first + 200)):
        shape = tuple(domain.draw.choice([domain.size(), domain.axes[2].extent]) for _ in range(3))
        digits = indexing.unflatten(domain.index, shape, domain.facts)
        _, middle, inner = extents = list(map(domain.facts.example, shape))
        for flat, *found in domain.values(domain.index, *digits):
            if 0 <= flat < math.prod(extents):
                assert found == [flat // (middle * inner), flat // inner % middle, flat % inner]


def test_bounds_are_reached():
    for domain in map(Domain, range(200)):
        taken = [value for (value,) in domain.values(domain.index)]
        low, high = map(domain.facts.example, indexing.bounds(domain.index, domain.facts))
        assert (low, high) == (min(taken), max(taken))


def test_splitting_and_merging_cancel():
    facts = Facts()
    shape = (facts.symbol("a", 4), facts.symbol("b", 6), 5)
    flat, axes = Axis(sizes.product(shape)), list(map(Axis, shape))
    assert indexing.flatten(indexing.unflatten(flat.expr, shape, facts), shape) == flat.expr
    assert indexing.unflatten(indexing.flatten_axes(axes), shape, facts) == tuple(x.expr for x in axes)


def test_a_mask_bears_on_an_index_through_shared_variables():
    a, b, c = (Axis(8).expr for _ in range(3))
    assert indexing.bearing_on(a, (3 - b, c - 1, a - b)) == (3 - b, a - b)
    assert indexing.bearing_on(0, (a - 1,)) == ()
