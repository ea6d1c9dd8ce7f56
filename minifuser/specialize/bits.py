"""Bit casts that keep every pattern.

A half value in a register has lost the bits of a NaN, and a bool those of any byte above 1. So where such
elements are only moved from memory or from a bit cast, and then viewed or stored, integers move instead.
"""

import torch

from minifuser.ir import dtypes
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.graph import Node
from minifuser.specialize.simplify import VIEWS, GraphBuilder


def bit_cast(build: GraphBuilder, x: Node, dtype: torch.dtype) -> Node:
    """One of the two types is the other's `bits_dtype`."""
    if dtype == dtypes.bits_dtype(dtype):
        return _bits(build, x)
    if _is_bit_cast(x) and x.operands[0].dtype == dtype:
        return build.change_dtype("cast", x.operands[0], dtype)
    # Never folded, since a Python float does not keep a NaN's bits either.
    return build.node("elementwise", [x], x.shape, dtype, function=f"{dtypes.short_name(dtype)}_from_bits")


def to_store(build: GraphBuilder, x: Node) -> Node:
    """`x`, or its bits if a bit cast made some of its elements."""
    return _bits(build, x) if x.dtype in dtypes.DECODED and any(map(_is_bit_cast, _sources(x))) else x


def loaded_bits(build: GraphBuilder, x: Node) -> Node:
    """An input's memory, read as integers."""
    return build.node("input", (), x.shape, dtypes.bits_dtype(x.dtype), **x.attrs)


def _is_bit_cast(x: Node) -> bool:
    return x.op == "elementwise" and ELEMENTWISE[x.label].rule is Rule.BITS


def _moved(x: Node) -> range:
    """The positions of the operands whose elements it passes on untouched."""
    if x.dtype not in dtypes.DECODED:
        return range(0)
    if x.op == "cat":
        return range(len(x.operands))
    return range(1, 3) if x.label == "where" else range(x.op in (*VIEWS, "gather"))


def _sources(x: Node) -> list[Node]:
    """`x` and all that is moved into it, operands first."""
    found: dict[Node, None] = {}
    stack = [x]
    while stack:
        moved = (stack[-1].operands[position] for position in _moved(stack[-1]))
        if pending := [operand for operand in moved if operand not in found]:
            stack += pending
        else:
            found[stack.pop()] = None
    return list(found)


def _bits(build: GraphBuilder, x: Node) -> Node:
    dtype = dtypes.bits_dtype(x.dtype)
    kept: dict[Node, Node] = {}  # the bits of those that hold some element which was not computed

    def bits_of(node: Node) -> Node:
        if node in kept:
            return kept[node]
        if node.op == "cast":  # encoding rounds anyway
            node = build.change_dtype("convert", node.operands[0], node.dtype)
        return build.elementwise(f"{dtypes.short_name(x.dtype)}_to_bits", [node], node.shape, dtype)

    for node in _sources(x):
        moved = _moved(node)
        if _is_bit_cast(node):
            kept[node] = node.operands[0]
        elif node.op == "input" and node.dtype in dtypes.DECODED:
            kept[node] = loaded_bits(build, node)
        elif any(node.operands[position] in kept for position in moved):
            operands = [bits_of(each) if n in moved else each for n, each in enumerate(node.operands)]
            kept[node] = build.node(node.op, operands, node.shape, dtype, **node.attrs)
    return bits_of(x)
