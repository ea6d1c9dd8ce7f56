"""The first half of concretisation: check the real sizes, and learn which of them are equal."""

from collections.abc import Callable, Sequence
from typing import Any

from minifuser.errors import InputError
from minifuser.ir import sizes, views
from minifuser.ir.sizes import Atom, Call, Expr, Shape, Size
from minifuser.ir.table import Table
from minifuser.ir.value import Value
from minifuser.specialize.facts import Facts


class ShapeInference:
    """Maps a fusion's sizes to sizes over `facts`, in which no broadcast, min or max is left open."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.shapes: dict[Value, Shape] = {}
        self.attrs: dict[Value, dict[str, Any]] = {}
        self._atoms: dict[Atom, Size] = {}
        self._origins: dict[Size, str] = {}

    def bind(self, declared: Size, actual: Size, origin: str) -> None:
        if (atom := sizes.as_atom(declared)) is not None:
            self._atoms[atom] = actual
            self._origins[declared] = origin

    def visit(self, value: Value) -> None:
        """Operands come first."""
        self.attrs[value] = {key: self._attribute(attr) for key, attr in value.attrs.items()}
        SHAPE_CHECKS[value.op](self, value, *(self.shapes[operand] for operand in value.operands))
        self._shape(value)

    def _shape(self, value: Value) -> Shape:
        if value not in self.shapes:
            shape = self.shapes[value] = tuple(self.facts.specialise(self._size(x)) for x in value.shape)
            if any(self.facts.example(size) < 0 for size in shape):
                raise InputError(f"{value.label}: expected sizes of at least 0, got {self._show(shape)}")
        return self.shapes[value]

    def _attribute(self, attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(self._attribute, attr))
        return self._size(attr) if isinstance(attr, Expr) else attr

    def _size(self, size: Size) -> Size:
        return self.facts.resolve(sizes.substitute(size, self._atom))

    def _atom(self, atom: Atom) -> Size:
        if atom not in self._atoms:
            assert isinstance(atom, Call)
            self._atoms[atom] = self._call(atom.function, [self._size(arg) for arg in atom.args])
        return self._atoms[atom]

    def _call(self, function: str, args: Sequence[Size]) -> Size:
        facts = self.facts
        if function == "broadcast":
            return next((size for size in map(facts.specialise, args) if size != 1), 1)
        a, b = args
        if function == "wrap":
            return a + b if facts.less(a, 0) else a
        if function == "floordiv":
            if facts.equal(b, 0):
                raise InputError(f"a size is computed as {facts.example(a)} // 0")
            return facts.quotient(a, b)
        return b if (facts.less(b, a) if function == "min" else facts.less(a, b)) else a

    def _show(self, shape: Shape) -> list[int]:
        return [self.facts.example(size) for size in shape]

    def _blame(self, *declared: Size) -> str:
        symbols = sorted(
            {symbol for size in declared for symbol in sizes.symbols(size)}, key=lambda s: s.serial
        )
        origins = [self._origins[symbol.expr] for symbol in symbols]
        return f" (from {', '.join(origins)})" if origins else ""

    def _check_elementwise(self, value: Value, *shapes: Shape) -> None:
        for dim in range(-value.ndim, 0):
            column = [shape[dim] for shape in shapes if len(shape) >= -dim and shape[dim] != 1]
            if not all(self.facts.unify(column[0], size) for size in column[1:]):
                declared = [operand.shape[dim] for operand in value.operands if operand.ndim >= -dim]
                raise InputError(
                    f"{value.label}: expected shapes that broadcast, got "
                    f"{' and '.join(str(self._show(shape)) for shape in shapes)}{self._blame(*declared)}"
                )

    def _check_expand(self, value: Value, shape: Shape) -> None:
        target = self.attrs[value]["shape"]
        for old, new in zip(reversed(shape), reversed(target), strict=False):
            if old != 1 and not self.facts.unify(old, new):
                raise InputError(
                    f"expand: cannot expand {self._show(shape)} to {self._show(target)}"
                    + self._blame(*value.operands[0].shape, *value.shape)
                )

    def _check_take_slice(self, value: Value, shape: Shape) -> None:
        facts, attrs = self.facts, self.attrs[value]
        first, size = attrs["start"], shape[attrs["dim"]]
        last = first + (attrs["length"] - 1) * attrs["step"]
        if facts.less(0, attrs["length"]) and any(
            facts.less(i, 0) or facts.less(size - 1, i) for i in (first, last)
        ):
            raise InputError(
                f"slice: expected indices below {facts.example(size)}, got "
                f"{facts.example(first)} to {facts.example(last)}"
            )

    def _check_cat(self, value: Value, *shapes: Shape) -> None:
        for shape in shapes[1:]:
            for dim, (a, b) in enumerate(zip(shapes[0], shape, strict=True)):
                if dim != value.attrs["dim"] and not self.facts.unify(a, b):
                    found = f"{self._show(shapes[0])} and {self._show(shape)}"
                    raise InputError(f"cat: expected equal sizes in dim {dim}, got {found}")

    def _check_gather(self, value: Value, source: Shape, index: Shape) -> None:
        for dim, (available, wanted) in enumerate(zip(source, index, strict=True)):
            too_small = self.facts.less(available, 1 if dim == value.attrs["dim"] else wanted)
            if too_small and 0 not in index:
                raise InputError(
                    f"gather: an index of shape {self._show(index)} does not fit "
                    f"dim {dim} of {self._show(source)}"
                )

    def _check_scatter(self, value: Value, target: Shape, index: Shape, source: Shape) -> None:
        dim = value.attrs["dim"]
        pairs = [
            *zip(index, source, strict=True),
            *zip(index, views.with_size(target, dim, index[dim]), strict=True),
        ]
        if not all(self.facts.unify(a, b) for a, b in pairs) or (target[dim] == 0 and 0 not in index):
            raise InputError(
                f"scatter: an index of shape {self._show(index)} and a source of shape {self._show(source)} "
                f"do not fit dim {dim} of {self._show(target)}"
            )

    def _check_require(self, value: Value, _: Shape) -> None:
        facts, attrs = self.facts, self.attrs[value]
        left, relation, right = attrs["left"], attrs["relation"], attrs["right"]
        if not views.holds(facts.example(left), relation, facts.example(right)):
            message = views.unmet(attrs["message"], facts.example(left), relation, facts.example(right))
            raise InputError(message + self._blame(value.attrs["left"], value.attrs["right"]))
        if relation == "==":
            facts.unify(left, right)
        elif relation in ("<", ">="):
            facts.less(left, right)
        else:
            facts.less(right, left)

    def _check_reshape(self, value: Value, source: Shape) -> None:
        """Factors sizes from the outermost dim inwards, for as long as one side divides the other."""
        facts, target = self.facts, self._shape(value)
        if not facts.equal(sizes.product(source), sizes.product(target)):
            raise InputError(f"reshape: cannot reshape {self._show(source)} to {self._show(target)}")
        if 0 in source:
            return
        facts.unify(sizes.product(source), sizes.product(target))
        left, right = ([size for size in reversed(shape) if size != 1] for shape in (source, target))
        while left and right:
            a, b = left.pop(), right.pop()
            if facts.unify(a, b):
                continue
            if facts.divides(b, a):
                left.append(facts.quotient(a, b))
            elif facts.divides(a, b):
                right.append(facts.quotient(b, a))
            else:
                return


SHAPE_CHECKS: Table[Callable[..., None]] = Table(
    "SHAPE_CHECKS",
    **dict.fromkeys(("constant", "size_value", "iota", "random", "seeded_random"), lambda *_: None),
    **dict.fromkeys(
        ("argsort", "as_number", "cast", "convert", "permute", "reduce", "scan"), lambda *_: None
    ),  # any sizes
    elementwise=ShapeInference._check_elementwise,
    expand=ShapeInference._check_expand,
    reshape=ShapeInference._check_reshape,
    take_slice=ShapeInference._check_take_slice,
    cat=ShapeInference._check_cat,
    gather=ShapeInference._check_gather,
    scatter=ShapeInference._check_scatter,
    require=ShapeInference._check_require,
)
