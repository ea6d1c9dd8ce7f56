"""Index arithmetic: sizes extended with variables whose range is known."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from minifuser.ir import sizes
from minifuser.ir.sizes import Atom, Call, Shape, Size, Symbol
from minifuser.lowering.refusal import Refusal
from minifuser.specialize.facts import Facts
from minifuser.specialize.links import Dims

MAX_NESTED_DIVISIONS = 3

Index: TypeAlias = tuple[Size, ...]
Mask: TypeAlias = tuple[Size, ...]  # holds where every entry is at least 0


class Variable(Symbol):
    """Takes values from 0 up to `extent`."""

    def __init__(self, extent: Size) -> None:
        super().__init__("")
        self.name = f"i{self.serial}"
        self.extent = extent


class Axis(Variable):
    """A variable of the iteration domain. Any other variable stands for a gathered index."""


def varies(atom: Atom) -> bool:
    return isinstance(atom, Variable | Call)


def variables(*exprs: Size) -> frozenset[Variable]:
    return frozenset(s for expr in exprs for s in sizes.symbols(expr) if isinstance(s, Variable))


def bearing_on(index: Size, mask: Mask) -> Mask:
    """The entries that can keep `index` in range: those tied to it by shared variables."""
    if not mask:
        return mask
    reached, used = variables(index), list(map(variables, mask))
    while (wider := reached.union(*(found for found in used if found & reached))) != reached:
        reached = wider
    return tuple(entry for entry, found in zip(mask, used, strict=True) if found & reached)


def linear_form(expr: Size) -> dict[Atom | None, Size]:
    """The coefficient of each variable and quotient; under None, the rest. Indices are linear in those."""
    form: dict[Atom | None, dict[sizes.Monomial, int]] = {}
    for monomial, scale in sizes.terms(expr).items():
        atom = next((atom for atom in monomial if varies(atom)), None)
        form.setdefault(atom, {})[tuple(other for other in monomial if other is not atom)] = scale
    return {atom: sizes.from_terms(terms) for atom, terms in form.items()}


def inside_quotient(variable: Variable, expr: Size) -> bool:
    return any(isinstance(atom, Call) and variable in atom.symbols for atom in sizes.atoms(expr))


def bounds(expr: Size, facts: Facts) -> tuple[Size, Size] | None:
    """The least and greatest value of `expr`, unless it holds a quotient."""
    form = linear_form(expr)
    low = high = form.pop(None, 0)
    for atom, coefficient in form.items():
        if not isinstance(atom, Variable):
            return None
        reach = coefficient * (atom.extent - 1)
        low, high = (low + reach, high) if facts.less(coefficient, 0) else (low, high + reach)
    return low, high


def floordiv(index: Size, divisor: Size, facts: Facts) -> Size:
    """`index // divisor`, for an index that is not negative where it matters."""
    if not variables(index):
        return facts.quotient(index, divisor)
    quotient, rest = sizes.divide_terms(index, divisor)
    if (limits := bounds(rest, facts)) is not None:
        low, high = limits
        if facts.less(low, 0):  # as after a flip
            quotient, rest, low, high = quotient - 1, rest + divisor, low + divisor, high + divisor
        if not facts.less(low, 0):
            if facts.less(high, divisor):
                return quotient
            if not variables(rest):
                return quotient + facts.quotient(rest, divisor)
            return quotient + sizes.call("floordiv", rest, divisor)
    return sizes.call("floordiv", index, divisor)


def modulo(index: Size, divisor: Size, facts: Facts) -> Size:
    return index - floordiv(index, divisor, facts) * divisor


def dot(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    total: Size = 0
    for position, stride in zip(index, strides, strict=True):
        total = total + position * stride
    return total


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def flatten_axes(axes: Sequence[Axis]) -> Size:
    return flatten([axis.expr for axis in axes], [axis.extent for axis in axes])


def regroup(
    index: Index, shape: Shape, target: Shape, groups: Iterable[tuple[Dims, Dims]], facts: Facts
) -> Index:
    """The same element in `target`. `groups` pair runs of dims of the two shapes that hold the same."""
    found: dict[int, Size] = {}
    for own, theirs in groups:
        flat = flatten([index[dim] for dim in own], [shape[dim] for dim in own])
        if len(theirs) > 1 and sizes.nesting(flat) >= MAX_NESTED_DIVISIONS:
            raise Refusal("its reshapes would need too much index arithmetic")
        found.update(zip(theirs, unflatten(flat, tuple(target[dim] for dim in theirs), facts), strict=True))
    return tuple(found.get(dim, 0) for dim in range(len(target)))


def unflatten(flat: Size, shape: Shape, facts: Facts) -> Index:
    """Remainders are spelled with quotients, so that `(i // n) * n + i % n` cancels by itself."""
    quotients = [floordiv(flat, sizes.product(shape[dim:]), facts) for dim in range(1, len(shape))]
    outer: list[Size] = [0, *quotients]
    return tuple(q - above * size for q, above, size in zip([*quotients, flat], outer, shape, strict=True))
