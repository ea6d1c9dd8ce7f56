"""A fusion and a signature to a concrete graph.

In a concrete graph every size that is 0 or 1 is that constant, sizes that must be equal have one form,
nothing is empty, and each reshape knows which dims it regroups. Other sizes stay symbolic.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from minifuser.errors import InputError
from minifuser.ir import dtypes, sizes
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.fusion import Fusion
from minifuser.ir.graph import Node, topological
from minifuser.ir.sizes import Expr, Shape
from minifuser.ir.table import Table
from minifuser.ir.value import Value
from minifuser.ir.verifier import size_scalars
from minifuser.specialize import bits
from minifuser.specialize import signature as signatures
from minifuser.specialize.facts import Facts
from minifuser.specialize.layout import Layouts, dense_strides
from minifuser.specialize.links import Dims
from minifuser.specialize.scatters import spell_scatter, spell_writes
from minifuser.specialize.shapes import ShapeInference
from minifuser.specialize.signature import Buffer, Signature, TensorEntry
from minifuser.specialize.simplify import GraphBuilder


@dataclass(frozen=True)
class ConcreteGraph:
    facts: Facts
    # "output" nodes. The `buffer` of one is an output, or an input to update. A second operand has the places
    # along `dim` at which to store.
    results: list[Node]
    outputs: list[Buffer]  # empty ones included
    layouts: Layouts
    overlapping: frozenset[int]


def concretize(fusion: Fusion, signature: Signature) -> ConcreteGraph:
    """Count, ranks, dtypes and devices have been checked. Sizes that do not fit raise `InputError`."""
    return _Concretizer(fusion, signature).run()


class _Concretizer:
    def __init__(self, fusion: Fusion, signature: Signature) -> None:
        self.fusion = fusion
        self.entries, self.context = signature
        self.facts = Facts()
        self.inference = ShapeInference(self.facts)
        self.build = GraphBuilder()
        self.layouts = Layouts()
        self.buffers: dict[int, Buffer] = {}
        self.nodes: dict[Value, Node] = {}
        self.streams: dict[Value, int] = {}
        self.spellings: dict[Value, Value] = {}
        self.writes: dict[Value, tuple[Value, ...]] = {}
        signatures.bind_signature(self.facts, signature)

    def run(self) -> ConcreteGraph:
        fusion = self.fusion
        self._bind_inputs()
        computed = [each for value in fusion.values()[len(fusion.inputs) :] for each in self._infer(value)]
        # Only now are all equalities known, so only now do sizes have their final form.
        self.streams = {value: n for n, value in enumerate(v for v in computed if v.op == "random")}
        for position, value in enumerate(fusion.inputs):
            self.nodes[value] = self._input(position, value)
        for value in computed:
            self.nodes[value] = self._compute(value)
        returned = [bits.to_store(self.build, self.nodes[output.value]) for output in fusion.outputs]
        written = [self._update(self.nodes[update.value], update.position) for update in fusion.updates]
        for node in topological([*returned, *(x for update in written for x in update.operands)]):
            if node.op == "reshape":
                node.attrs["groups"] = self._reshape_groups(node.shape, node.operands[0].shape)
            self.layouts.infer(node)
        outputs = []
        for position, (node, output) in enumerate(zip(returned, fusion.outputs, strict=True)):
            order = self.layouts.dim_order(node) if output.dim_order is None else output.dim_order
            strides = dense_strides(node.shape, order)
            outputs.append(Buffer("output", position, output.value.dtype, node.shape, strides))
        stored = [_output([node], buffer=buffer) for node, buffer in zip(returned, outputs, strict=True)]
        results = [node for node in stored + written if 0 not in node.shape]
        return ConcreteGraph(self.facts, results, outputs, self.layouts, self.context.overlapping)

    def _infer(self, value: Value) -> list[Value]:
        """Checks its sizes. A scatter comes after the values that spell it, which depend on those sizes."""
        shapes = self.inference.shapes
        self.inference.visit(value)
        if value.op != "scatter":
            return [value]
        spelled = self.spellings[value] = spell_scatter(value, shapes, self.facts)
        self.writes[value] = (spell_writes(value, shapes, self.facts) if self.fusion.updates else None) or ()
        roots = spelled, *self.writes[value]
        added = [x for x in topological(roots, shapes.__contains__) if x not in shapes]
        for each in added:
            self.inference.visit(each)
        return [*added, value]

    def _bind_inputs(self) -> None:
        sized = size_scalars(self.fusion)
        for position, (value, entry) in enumerate(zip(self.fusion.inputs, self.entries, strict=True)):
            if value.op == "scalar":
                size = signatures.bind_scalar(self.facts, position, entry, position in sized)
                if size is not None:
                    self.inference.bind(value.attrs["size"], size, f"input {position}")
                self.inference.shapes[value] = ()
                continue
            buffer = signatures.bind_tensor(self.facts, position, TensorEntry(*entry), value)
            for dim, (declared, actual) in enumerate(zip(value.shape, buffer.shape, strict=True)):
                self.inference.bind(declared, actual, f"dim {dim} of input {position}")
            self.buffers[position], self.inference.shapes[value] = buffer, buffer.shape

    def _resolve(self, attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(self._resolve, attr))
        return self.facts.resolve(attr) if isinstance(attr, Expr) else attr

    def _input(self, position: int, value: Value) -> Node:
        if value.op == "scalar" or TensorEntry(*self.entries[position]).device != self.context.device:
            return self.build.node("scalar", (), (), value.dtype, position=position)
        shape = self._resolve(self.buffers[position].shape)
        strides, order = signatures.canonical_strides(self.facts, shape, self.buffers[position].strides)
        buffer = self.buffers[position] = replace(self.buffers[position], shape=shape, strides=strides)
        node = self.build.node("input", (), shape, value.dtype, buffer=buffer)
        self.layouts.declare(node, order)
        if node.dtype in dtypes.DECODED:
            self.layouts.declare(bits.loaded_bits(self.build, node), order)
        return self._honour_negation(node, position)

    def _honour_negation(self, node: Node, position: int) -> Node:
        if TensorEntry(*self.entries[position]).negated:
            return self.build.elementwise("neg", [node], node.shape, node.dtype)
        return node

    def _update(self, node: Node, position: int) -> Node:
        buffer = self.buffers[position]
        pairs = zip(buffer.shape, buffer.strides, strict=True)
        if 0 not in buffer.shape and any(size != 1 and stride == 0 for size, stride in pairs):
            raise InputError(f"input {position} is written in place, but its elements share memory: clone it")
        operands, attrs, target = [node], {}, self.nodes[self.fusion.inputs[position]]
        for scatter, parts in self.writes.items():
            if parts and self.nodes[scatter] is node and self.nodes[scatter.operands[0]] is target:
                operands, attrs = [self.nodes[x] for x in parts], {"dim": scatter.attrs["dim"]}
        value = bits.to_store(self.build, self._honour_negation(operands[0], position))
        return _output([value, *operands[1:]], buffer=buffer, **attrs)

    def _compute(self, value: Value) -> Node:
        shape: Shape = self._resolve(self.inference.shapes[value])
        attrs = {key: self._resolve(attr) for key, attr in self.inference.attrs[value].items()}
        operands = [self.nodes[operand] for operand in value.operands]
        if 0 in shape:
            return self.build.node("empty", (), shape, value.dtype)
        if value in self.spellings:
            operands = [self.nodes[self.spellings[value]]]
        if value in self.streams:
            operands = [self._seed(self.streams[value])]
        return BUILDERS[value.op](self.build, Node(value.op, operands, shape, value.dtype, attrs))

    def _seed(self, stream: int) -> Node:
        shape = (len(self.streams),)
        buffer = self.buffers.setdefault(-1, Buffer("seeds", 0, torch.int64, shape, (1,)))
        seeds = self.build.node("input", (), shape, torch.int64, buffer=buffer)
        return self.build.reshape(self.build.take_slice(seeds, 0, stream, 1, 1), ())

    def _reshape_groups(self, target: Shape, source: Shape) -> tuple[tuple[Dims, Dims], ...]:
        """The shortest runs of target and source dims that hold the same elements."""
        left, right = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (target, source))
        groups = []
        while left:
            ours, theirs = [left.pop(0)], [right.pop(0)]
            while True:
                a, b = sizes.product(target[d] for d in ours), sizes.product(source[d] for d in theirs)
                if self.facts.equal(a, b):
                    break
                if self.facts.less(a, b):
                    ours.append(left.pop(0))
                else:
                    theirs.append(right.pop(0))
            groups.append((tuple(ours), tuple(theirs)))
        return tuple(groups)


def _output(operands: list[Node], **attrs: Any) -> Node:
    return Node("output", operands, operands[0].shape, operands[0].dtype, attrs)


def _unchanged(build: GraphBuilder, x: Node) -> Node:
    return build.node(x.op, x.operands, x.shape, x.dtype, **x.attrs)


def _size_value(build: GraphBuilder, x: Node) -> Node:
    size = x.attrs["size"]
    return build.constant(size, x.dtype) if isinstance(size, int) else _unchanged(build, x)


def _elementwise(build: GraphBuilder, x: Node) -> Node:
    if ELEMENTWISE[x.label].rule is Rule.BITS:
        return bits.bit_cast(build, x.operands[0], x.dtype)
    return build.elementwise(x.label, x.operands, x.shape, x.dtype)


def _take_slice(build: GraphBuilder, x: Node) -> Node:
    dim = x.attrs["dim"]
    return build.take_slice(x.operands[0], dim, x.attrs["start"], x.shape[dim], x.attrs["step"])


# A row gets the primitive with concrete operands and sizes, and gives the node that takes its place.
BUILDERS: Table[Callable[[GraphBuilder, Node], Node]] = Table(
    "BUILDERS",
    **dict.fromkeys(("require", "as_number", "scatter"), lambda _, x: x.operands[0]),
    **dict.fromkeys(("iota", "random", "gather", "argsort"), _unchanged),
    **dict.fromkeys(("cast", "convert"), lambda build, x: build.change_dtype(x.op, x.operands[0], x.dtype)),
    seeded_random=lambda build, x: build.node("random", x.operands, x.shape, x.dtype, **x.attrs),
    constant=lambda build, x: build.constant(x.attrs["value"], x.dtype),
    size_value=_size_value,
    elementwise=_elementwise,
    reduce=lambda build, x: build.reduce(x.operands[0], x.shape, x.dtype, **x.attrs),
    scan=lambda build, x: build.scan(x.operands[0], **x.attrs),
    expand=lambda build, x: build.expand(x.operands[0], x.shape),
    reshape=lambda build, x: build.reshape(x.operands[0], x.shape),
    permute=lambda build, x: build.permute(x.operands[0], x.shape, **x.attrs),
    take_slice=_take_slice,
    cat=lambda build, x: build.cat(x.operands, **x.attrs),
)
