"""The size algebra, against plain integers."""

import operator

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from minifuser.ir import sizes
from minifuser.ir.subscript import slice_bounds

SYMBOLS = [sizes.Symbol(name) for name in "abc"]
A, B, C = (symbol.expr for symbol in SYMBOLS)
OPERATIONS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "floordiv": (operator.floordiv, operator.floordiv),
    "mod": (operator.mod, operator.mod),
    "min": (lambda a, b: sizes.call("min", a, b), min),
    "max": (lambda a, b: sizes.call("max", a, b), max),
}

trees = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-4, 6),
    lambda children: st.tuples(st.sampled_from(list(OPERATIONS)), children, children),
    max_leaves=8,
)
bindings = st.fixed_dictionaries(dict.fromkeys(SYMBOLS, st.integers(0, 9)))
repeatable = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def both_ways(tree, values):
    """The tree as a size, and as the integer that it should evaluate to."""
    if not isinstance(tree, tuple):
        return (tree, tree) if isinstance(tree, int) else (tree.expr, values[tree])
    (left, a), (right, b) = both_ways(tree[1], values), both_ways(tree[2], values)
    assume(b or tree[0] not in ("floordiv", "mod"))
    symbolic, plain = OPERATIONS[tree[0]]
    return symbolic(left, right), plain(a, b)


@repeatable
@given(trees, bindings)
def test_arithmetic_and_its_text(tree, values):
    size, expected = both_ways(tree, values)
    known = dict(values)
    assert sizes.evaluate(size, known) == expected
    assert eval(sizes.render(size, lambda atom: f"({known[atom]})")) == expected
    assert sizes.substitute(size, known.__getitem__) == expected


@repeatable
@given(trees, trees, bindings)
def test_division_by_form_loses_nothing(first, second, values):
    dividend, divisor = both_ways(first, values)[0], both_ways(second, values)[0]
    quotient, remainder = sizes.divide_terms(dividend, divisor)
    assert quotient * divisor + remainder == dividend


@repeatable
@given(st.integers(0, 7), *[st.none() | st.integers(-9, 9)] * 2, st.integers(1, 4), st.booleans())
def test_slice_bounds_are_those_of_python(size, start, end, step, symbolic_bounds):
    bounds = [
        symbol if symbolic_bounds and bound is not None else bound for symbol, bound in ((B, start), (C, end))
    ]
    known = dict(zip(SYMBOLS, (size, start, end), strict=True))
    first, length = (sizes.evaluate(result, known) for result in slice_bounds(A, *bounds, step))
    assert [first + step * i for i in range(length)] == list(range(size))[start:end:step]


def test_equal_sizes_have_one_form():
    assert (A + B) * (A - B) == A * A - B * B
    assert A * B * 6 // (B * 3) == 2 * A
    assert (A * C + B * C) // (A + B) == C
    assert A // B * B + A % B == A
    assert hash(A // B + 1) == hash(1 + A // B)
    assert type(A + 2 - A) is int
    assert A != B


def test_broadcast():
    assert sizes.broadcast([1, A, A]) == A
    assert sizes.broadcast([A, 5, 1]) == 5
    assert sizes.broadcast([sizes.broadcast([A, B]), B]) == sizes.broadcast([A, B])
    assert sizes.evaluate(sizes.broadcast([A, B]), dict(zip(SYMBOLS, (1, 0, 0), strict=True))) == 0
