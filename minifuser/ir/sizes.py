"""Integer polynomials over symbols. They serve as sizes, as strides and as indices.

A constant is always a plain `int`, so `size == 1` means what it says.
"""

from __future__ import annotations

import builtins
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

_BROADCAST_ARGUMENTS = 8
_TERMS_IN_A_RUN = 32

_serials = itertools.count()


class Atom:
    """A factor that polynomial arithmetic cannot see into."""

    def __init__(self) -> None:
        self.serial = next(_serials)

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __reduce__(self) -> tuple[object, ...]:
        """It gets a serial of the process that loads it."""
        return Symbol, (self.name,)

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """One of `FUNCTIONS`, applied to sizes. Interned: build it with `call`."""

    _symbols: frozenset[Symbol] | None = None

    def __init__(self, function: str, args: tuple[Size, ...]) -> None:
        super().__init__()
        self.function = function
        self.args = args
        self.nesting: int = 1 + max(map(nesting, args))
        # A broadcast may have thousands of symbols, which few ask for. Other calls nest too deep to wait.
        if function != "broadcast":
            self._symbols = self._collect_symbols()

    def __reduce__(self) -> tuple[object, ...]:
        return _interned, (self.function, self.args)

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            self._symbols = self._collect_symbols()
        return self._symbols

    def _collect_symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*map(symbols, self.args))

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.args)) if self.nesting < 4 else '...'})"


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


class Expr:
    """An immutable polynomial that is not a constant. `==` compares its form, not its value."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, _: object) -> Expr:
        return self

    def __setstate__(self, state: tuple[None, dict[str, Terms]]) -> None:
        """The hashes and serials of the atoms are not those that were pickled."""
        pickled = state[1]["terms"].items()
        Expr.__init__(self, {tuple(sorted(atoms, key=lambda x: x.serial)): scale for atoms, scale in pickled})

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self is other or self.terms == other.terms
        return False if isinstance(other, int) else NotImplemented  # a `Value` compares elementwise

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(itertools.chain(self.terms.items(), terms(other).items()))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(
            (tuple(sorted(left + right, key=operator.attrgetter("serial"))), a * b)
            for left, a in self.terms.items()
            for right, b in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, int | Expr) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __repr__(self) -> str:
        return render(self, repr)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]

FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": operator.floordiv,
    "min": builtins.min,
    "max": builtins.max,
    "wrap": lambda index, size: index + size if index < 0 else index,
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}
_calls: weakref.WeakValueDictionary[tuple[str, Shape], Call] = weakref.WeakValueDictionary()


def call(function: str, *args: Size) -> Size:
    if all(isinstance(arg, int) for arg in args):
        return FUNCTIONS[function](*args)
    return _interned(function, args).expr


def _interned(function: str, args: Shape) -> Call:
    return _calls.get((function, args)) or _calls.setdefault((function, args), Call(function, args))


def floordiv(dividend: Size, divisor: Size) -> Size:
    quotient = divide_exactly(dividend, divisor)
    return call("floordiv", dividend, divisor) if quotient is None else quotient


def wrap(index: Size, size: Size) -> Size:
    """`index`, counted from the end if it is negative."""
    if isinstance(index, int):
        return index + size if index < 0 else index
    return call("wrap", index, size)


def broadcast(sizes: Iterable[Size]) -> Size:
    """The size that these broadcast to, provided that they do."""
    distinct: dict[Size, None] = {}
    for size in sizes:
        atom = as_atom(size)
        nested = isinstance(atom, Call) and atom.function == "broadcast"
        distinct.update(dict.fromkeys(atom.args if nested and isinstance(atom, Call) else (size,)))
    distinct.pop(1, None)
    if len(distinct) <= 1:
        return next(iter(distinct), 1)
    fixed = [size for size in distinct if isinstance(size, int)]
    return fixed[0] if fixed else call("broadcast", *_bundled(list(distinct)))


def _bundled(sizes: list[Size]) -> list[Size]:
    """Many sizes to broadcast as a few, by nesting those of equal depth. The last term of a long sum then
    costs about as much as the first."""
    if len(sizes) <= _BROADCAST_ARGUMENTS:
        return sizes
    by_depth: dict[int, list[Size]] = {}
    for size in sizes:
        by_depth.setdefault(nesting(size), []).append(size)
    result: list[Size] = []
    for alike in by_depth.values():
        is_full = len(alike) > _BROADCAST_ARGUMENTS
        result += [call("broadcast", *alike[:-1]), alike[-1]] if is_full else alike
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size).items())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def terms(size: Size) -> Terms:
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def from_terms(found: Terms) -> Size:
    if not found:
        return 0
    return found[()] if len(found) == 1 and () in found else Expr(found)


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Size:
    found: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        found[monomial] = found.get(monomial, 0) + coefficient
    return from_terms({monomial: coefficient for monomial, coefficient in found.items() if coefficient})


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def atoms(size: Size) -> list[Atom]:
    return list(dict.fromkeys(atom for monomial in terms(size) for atom in monomial))


def symbols(size: Size) -> frozenset[Symbol]:
    """Every symbol in `size`, those inside calls included."""
    found: set[Symbol] = set()
    for atom in atoms(size):
        if isinstance(atom, Call):
            found |= atom.symbols
        elif isinstance(atom, Symbol):
            found.add(atom)
    return frozenset(found)


def nesting(size: Size) -> int:
    return max((atom.nesting for atom in atoms(size) if isinstance(atom, Call)), default=0)


def divide_terms(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `dividend == q * divisor + r`, where r holds the terms that do not divide by form."""
    if len(terms(divisor)) != 1:
        return _divide_by_sum(dividend, divisor)
    ((factors, scale),) = terms(divisor).items()
    quotient, remainder = {}, {}
    for monomial, coefficient in terms(dividend).items():
        rest = _without(monomial, factors)
        if rest is None or coefficient % scale:
            remainder[monomial] = coefficient
        else:
            quotient[rest] = coefficient // scale
    return from_terms(quotient), from_terms(remainder)


def _divide_by_sum(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if divisor == 0:
        return 0, dividend
    leading = max(terms(divisor), key=lambda monomial: (len(monomial), [atom.serial for atom in monomial]))
    quotient, _ = divide_terms(dividend, from_terms({leading: terms(divisor)[leading]}))
    return quotient, dividend - quotient * divisor


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    quotient, remainder = divide_terms(dividend, divisor)
    return quotient if remainder == 0 and divisor != 0 else None


def substitute(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """`size` with each atom replaced. It does not look inside calls."""
    if isinstance(size, int):
        return size
    if (atom := as_atom(size)) is not None:
        return replace(atom)
    return total(product(map(replace, monomial)) * scale for monomial, scale in size.terms.items())


def evaluate(
    size: Size, values: dict[Atom, int], functions: Mapping[str, Callable[..., int]] = FUNCTIONS
) -> int:
    """The value of `size`, given that of its symbols. Calls are memoised into `values`."""
    if isinstance(size, int):
        return size
    for atom in atoms(size):
        if isinstance(atom, Call) and atom not in values:
            values[atom] = functions[atom.function](*(evaluate(arg, values, functions) for arg in atom.args))
    return sum(
        math.prod((values[atom] for atom in monomial), start=coefficient)
        for monomial, coefficient in size.terms.items()
    )


def render(size: Size, name: Callable[[Atom], str]) -> str:
    """`size` as Python or C."""
    parts = []
    for monomial, coefficient in sorted(terms(size).items(), key=lambda term: (not term[0], term[1] < 0)):
        factors = [name(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        parts.append(("- " if coefficient < 0 else "+ ") + " * ".join(factors))
    while len(parts) > _TERMS_IN_A_RUN:  # Python's compiler recurses over the terms of a sum
        runs = range(0, len(parts), _TERMS_IN_A_RUN)
        parts = [f"+ (0 {' '.join(parts[start : start + _TERMS_IN_A_RUN])})" for start in runs]
    text = " ".join(parts) or "+ 0"
    return text[2:] if text[0] == "+" else "-" + text[2:]
