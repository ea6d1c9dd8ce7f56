"""Checks that a fusion is well formed."""

from collections.abc import Iterator

from minifuser.errors import GraphError
from minifuser.ir import primitives, sizes
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.fusion import MAX_FUSION_VALUES, MAX_RANK, Fusion
from minifuser.ir.sizes import Expr, Symbol
from minifuser.ir.value import Value


def attribute_sizes(value: Value) -> Iterator[Expr]:
    """The symbolic sizes among the arguments of a primitive."""
    for attr in value.attrs.values():
        yield from (item for item in (attr if isinstance(attr, tuple) else (attr,)) if isinstance(item, Expr))


def size_scalars(fusion: Fusion) -> frozenset[int]:
    """The positions of the scalar inputs that decide a size."""
    computed = (value for value in fusion.values() if value.op != "scalar")
    used = {symbol for value in computed for size in attribute_sizes(value) for symbol in sizes.symbols(size)}
    return frozenset(
        position
        for position, value in enumerate(fusion.inputs)
        if value.op == "scalar" and sizes.symbols(value.attrs["size"]) <= used
    )


def verify(fusion: Fusion) -> None:
    if not fusion.outputs and not fusion.updates:
        raise GraphError("the fusion has no outputs: call addOutput or aliasOutputToInput")
    values = fusion.values()
    if len(values) > MAX_FUSION_VALUES:
        raise GraphError(
            f"a fusion has at most {MAX_FUSION_VALUES} values, got {len(values)}: split it into several"
        )
    inputs = set(fusion.inputs)
    bound: set[Symbol] = set()
    for value in values:
        if value in inputs:
            bound.update(*map(sizes.symbols, (*value.shape, *attribute_sizes(value))))
        elif value.op in ("input", "scalar"):
            raise GraphError(f"the fusion uses {value!r}, which was not passed to its addInput")
        elif any(not sizes.symbols(size) <= bound for size in attribute_sizes(value)):
            raise GraphError(f"{value!r} uses the size of a value that was not passed to addInput")
        else:
            _verify_primitive(value)


def _verify_primitive(value: Value) -> None:
    if value.ndim > MAX_RANK:
        raise GraphError(f"{value.label}: expected at most {MAX_RANK} dims, got {value.ndim}")
    if value.op not in primitives.__all__:
        raise GraphError(f"{value.op} is not a primitive")
    rebuilt = getattr(primitives, value.op)(*value.operands, **value.attrs)
    if (rebuilt.shape, rebuilt.dtype) != (value.shape, value.dtype):
        raise GraphError(f"{value!r} does not follow from its operands, which give {rebuilt!r}")
    if value.op == "elementwise":
        row = ELEMENTWISE[value.label]
        found = [operand.dtype for operand in value.operands]
        if len(found) != row.arity or len(set(found[row.rule is Rule.SELECT :])) != 1:
            raise GraphError(f"{value.label}: expected {row.arity} operands of one dtype, got {found}")
