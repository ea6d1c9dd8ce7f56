"""Which dims of a node run in step with which dims of its operands."""

from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from minifuser.ir.graph import Node
from minifuser.ir.table import Table

Dims: TypeAlias = tuple[int, ...]
Link: TypeAlias = tuple[Dims, Node, Dims]  # dims of the node, an operand, dims of that operand


def links(node: Node) -> Iterable[Link]:
    """Dims of size 1 have no links. Only a reshape links several dims at once."""
    return LINKS[node.op](node)


def _aligned(node: Node, operands: Iterable[Node], skipped: Container[int] = ()) -> Iterable[Link]:
    """Dim for dim, counted from the last, as in a broadcast."""
    for operand in operands:
        shift = node.ndim - operand.ndim
        for dim, size in enumerate(operand.shape):
            if size != 1 and node.shape[dim + shift] != 1 and dim not in skipped:
                yield (dim + shift,), operand, (dim,)


def _permute(node: Node) -> Iterable[Link]:
    (source,), dims = node.operands, node.attrs["dims"]
    return [((dims.index(dim),), source, (dim,)) for dim, size in enumerate(source.shape) if size != 1]


def _gather(node: Node) -> Iterable[Link]:
    source, index = node.operands
    cropped = [dim for dim, size in enumerate(source.shape) if size != node.shape[dim]]
    return [*_aligned(node, [source], [node.attrs["dim"], *cropped]), *_aligned(node, [index])]


LINKS: Table[Callable[[Node], Iterable[Link]]] = Table(
    "LINKS",
    **dict.fromkeys(("input", "scalar", "constant", "size_value", "iota", "random", "empty"), lambda _: ()),
    **dict.fromkeys(
        ("elementwise", "cast", "convert", "reduce", "scan", "argsort", "expand", "output"),
        lambda x: _aligned(x, x.operands),
    ),
    **dict.fromkeys(("take_slice", "cat"), lambda x: _aligned(x, x.operands, [x.attrs["dim"]])),
    reshape=lambda x: [(own, x.operands[0], theirs) for own, theirs in x.attrs["groups"]],
    permute=_permute,
    gather=_gather,
)
