"""Symbolic sizes with example values, and a record of every question asked about those values.

The compiler learns about real sizes, strides and addresses only through `Facts`. Each answer becomes a
guard, so what it builds is what it would build for any inputs that pass the same guards.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from minifuser.ir import sizes
from minifuser.ir.sizes import Atom, Size, Symbol

Bindings: TypeAlias = tuple[int, ...]  # the value of every symbol, for one set of inputs


def python(size: Size) -> str:
    return sizes.render(size, repr)


class Guards(NamedTuple):
    source: str
    constants: tuple[tuple[str, object], ...]  # the objects that it names

    def compile(self) -> Callable[[Any], Bindings | None]:
        """A function from a signature to its bindings, or to None if it fails a guard."""
        namespace: dict[str, Any] = dict(self.constants)
        exec(self.source, namespace)
        bind: Callable[[Any], Bindings | None] = namespace["bind"]
        return bind


class Facts:
    def __init__(self) -> None:
        self._examples: dict[Atom, int] = {}
        self._solved: dict[Atom, Size] = {}
        self._quotients: dict[tuple[Size, Size], Size] = {}
        self._statements: dict[str, None] = {}  # an ordered set: a guard protects the divisions after it
        self._constants: dict[str, object] = {}

    def symbol(self, name: str, example: int) -> Size:
        """A new symbol. A statement must assign `name` before a guard uses it."""
        symbol = Symbol(name)
        self._examples[symbol] = example
        return symbol.expr

    def statement(self, source: str) -> None:
        self._statements[source] = None

    def guard(self, condition: str, holds: bool = True) -> bool:
        self.statement(f"if {'not ' * holds}({condition}): return None")
        return holds

    def guard_object(self, name: str, expected: object) -> None:
        self._constants[f"{name}_expected"] = expected
        self.guard(f"{name} == {name}_expected")

    def example(self, size: Size) -> int:
        """The value for the inputs at hand. It sets no guard, so no decision may depend on it."""
        return sizes.evaluate(size, self._examples)

    def resolve(self, size: Size) -> Size:
        """`size` in the symbols that are still free."""
        while any(atom in self._solved for atom in sizes.atoms(size)):
            size = sizes.substitute(size, lambda atom: self._solved.get(atom, atom.expr))
        return size

    def equal(self, a: Size, b: Size) -> bool:
        return self._compare(a, "==", b, self.example(a) == self.example(b))

    def less(self, a: Size, b: Size) -> bool:
        return self._compare(a, "<", b, self.example(a) < self.example(b))

    def _compare(self, a: Size, relation: str, b: Size, holds: bool) -> bool:
        a, b = self.resolve(a), self.resolve(b)
        if not isinstance(a - b, int):
            self.guard(f"{python(a)} {relation} {python(b)}", holds)
        return holds

    def divides(self, divisor: Size, size: Size) -> bool:
        divisor, size = self.resolve(divisor), self.resolve(size)
        holds = self.example(size) % self.example(divisor) == 0
        if sizes.divide_exactly(size, divisor) is None and not isinstance(size * divisor, int):
            self.guard(f"({python(size)}) % ({python(divisor)}) == 0", holds)
        return holds

    def alignment(self, multiples: Iterable[Size], limit: int) -> int:
        """The greatest common divisor of `multiples` and `limit`, a power of two."""
        multiples = list(multiples)
        found = math.gcd(limit, *map(self.example, multiples))
        mask = min(2 * found, limit) - 1
        unknown = [size for size in multiples if any(c & mask for c in sizes.terms(size).values())]
        if not all(isinstance(size, int) for size in unknown):
            self.guard(f"({' | '.join(f'({python(size)})' for size in unknown)}) & {mask} == {found & mask}")
        return found

    def unify(self, a: Size, b: Size) -> bool:
        """Whether `a == b`. If so, they get one form where a symbol can be solved for."""
        if not self.equal(a, b):
            return False
        zero = _cancel(self.resolve(a - b))
        solutions = []
        for atom in sizes.atoms(zero):
            sign, rest = sizes.divide_terms(zero, atom.expr)
            if sign in (1, -1):
                solution = -rest * sign
                negatives = sum(coefficient < 0 for coefficient in sizes.terms(solution).values())
                solutions.append(((negatives, -atom.serial), atom, solution))
        if solutions:
            _, atom, solution = min(solutions, key=lambda entry: entry[0])
            self._solved[atom] = solution
        return True

    def specialise(self, size: Size) -> Size:
        """`size`, as a constant if it is 0 or 1: those decide what is empty and what broadcasts."""
        size, example = self.resolve(size), self.example(size)
        if example in (0, 1):
            self.unify(size, example)
            return example
        self.less(1, size if example > 0 else 1 - size)
        return size

    def define(self, source: str, example: int) -> Size:
        """A size computed by `source`. Its symbol is positive, as `unify` assumes of all free ones."""
        name = f"derived{len(self._examples)}"
        self.statement(f"{name} = {'-' * (example < 0)}({source})")
        symbol = self.symbol(name, abs(example))
        self.less(-1, symbol)
        return self.specialise(symbol) * (-1 if example < 0 else 1)

    def quotient(self, dividend: Size, divisor: Size) -> Size:
        """`dividend // divisor`. An exact one yields a fact such as C = G * D."""
        dividend, divisor = self.resolve(dividend), self.resolve(divisor)
        direct = sizes.floordiv(dividend, divisor)
        if not sizes.nesting(direct):
            return direct
        if (dividend, divisor) not in self._quotients:
            source = f"({python(dividend)}) // ({python(divisor)})"
            result = self.define(source, self.example(dividend) // self.example(divisor))
            if len(sizes.terms(dividend)) == 1 and self.divides(divisor, dividend):
                self.unify(dividend, divisor * result)
            self._quotients[dividend, divisor] = result
        return self.resolve(self._quotients[dividend, divisor])

    def guards(self) -> Guards:
        body = "".join(f"        {statement}\n" for statement in self._statements)
        source = (
            f"def bind(signature):\n    try:\n{body}"
            "    except (ValueError, TypeError):  # another count, rank or kind of input\n"
            "        return None\n"
            f"    return ({self._names()})"
        )
        return Guards(source, tuple(self._constants.items()))

    def print_sizes(self, structure: Sequence[Any]) -> str:
        """A lambda from bindings to the values of `structure`: nested sequences of sizes, as tuples."""

        def source(item: Any) -> str:
            if isinstance(item, Sequence):
                return f"({''.join(f'{source(part)}, ' for part in item)})"
            return python(item)

        return f"lambda {self._names()}: {source(structure)}"

    def compile_sizes(self, structure: Sequence[Any]) -> Callable[..., Any]:
        function: Callable[..., Any] = eval(self.print_sizes(structure))
        return function

    def _names(self) -> str:
        return "".join(f"{symbol!r}, " for symbol in self._examples)


def _cancel(zero: Size) -> Size:
    """An expression that equals zero, without the factors that all its terms share."""
    for atom in sizes.atoms(zero):
        while (reduced := sizes.divide_exactly(zero, atom.expr)) not in (None, 0):
            assert reduced is not None
            zero = reduced
    return sizes.floordiv(zero, math.gcd(*sizes.terms(zero).values()) or 1)
