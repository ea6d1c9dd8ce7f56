"""A list of ATen nodes to a fusion."""

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from minifuser.errors import GraphError
from minifuser.ir import primitives
from minifuser.ir.dtypes import DECODED, NARROW_FLOATS, number_dtype
from minifuser.ir.fusion import Fusion, FusionGuard, makeConcreteTensor, makeScalar
from minifuser.ir.value import Value, from_bits, to_bits
from minifuser.specialize.signature import VECTOR_BYTES, TensorEntry
from minifuser.tracing.aten.nodes import (
    aten,
    dim_order,
    example,
    first_operand,
    same_elements,
    static,
    traced,
    typical,
    writes,
)
from minifuser.tracing.aten.rules import find_rule


def translate(
    nodes: Sequence[Node],
    outputs: Sequence[Node] = (),
    rounded: Container[Node] = (),
    reused: Mapping[Node, Node] | None = None,
) -> tuple[Fusion, list[Node]]:
    """The fusion, and the node that feeds each of its inputs. The results of `rounded` nodes are rounded
    to their dtype. An output in `reused` is not returned, but written to that input."""
    values: dict[Node, Any] = {}
    inputs: list[Node] = []

    def value_of(node: Node) -> Any:
        if node not in values:
            values[node] = _declare(traced(node))
            if isinstance(values[node], Value):
                fusion.addInput(values[node])
                inputs.append(node)
        return values[node]

    def to_store(node: Node) -> Any:
        """A store keeps a NaN's bits only if they come from a bit cast, and that may be in another step."""
        value = value_of(node)
        is_viewed = value.dtype in DECODED and value.dtype in _viewed_dtypes(node.graph)
        return from_bits(to_bits(value), value.dtype) if is_viewed else value

    with FusionGuard(Fusion()) as fusion:
        for node in nodes:
            args, kwargs = map_arg(node.args, value_of), map_arg(node.kwargs, value_of)
            if node.target is aten.copy_.default:
                fusion.aliasOutputToInput(to_store(node.all_input_nodes[-1]), value_of(first_operand(node)))
            elif writes(node):
                fusion.aliasOutputToInput(_apply(node, args, kwargs), value_of(first_operand(node)))
            elif node.target is operator.getitem:
                values[node] = _conform(operator.getitem(*args), traced(node))
            else:
                values[node] = _apply(node, args, kwargs)
            if node in rounded and node in values and traced(node).dtype in NARROW_FLOATS:
                values[node] = primitives.cast(values[node], traced(node).dtype)
        for node in outputs:
            if reused and node in reused:
                value, target = to_store(node), values[reused[node]]
                if not same_elements(traced(node), traced(reused[node])):
                    value = primitives.reshape(value, target.shape)
                fusion.aliasOutputToInput(value, target)
            else:
                fusion.addOutput(to_store(node), dim_order(traced(node)))
    return fusion, inputs


def _viewed_dtypes(graph: Graph) -> set[torch.dtype]:
    views = graph.find_nodes(op="call_function", target=aten.view.dtype, sort=False)
    return {traced(node).dtype for view in views for node in (view, first_operand(view))}


def describe_traced(fake: Any) -> tuple[Any, ...]:
    """Its entry in the signature of a call like the traced one."""
    if not isinstance(fake, torch.Tensor):
        return type(example(fake)), example(fake)
    shape, strides = torch.Size(map(typical, fake.shape)), tuple(map(typical, fake.stride()))
    misalignment = (example(fake.storage_offset()) or 0) * fake.itemsize % VECTOR_BYTES
    return TensorEntry(shape, strides, misalignment, fake.dtype, fake.device, False, torch.Tensor, False)


def _declare(fake: Any) -> Any:
    if isinstance(fake, torch.Tensor):
        return makeConcreteTensor([-1 if n is None else n for n in map(static, fake.shape)], fake.dtype)
    if isinstance(fake, int | float):
        return fake
    if isinstance(fake, torch.SymInt):
        return makeScalar(torch.int64) if static(fake) is None else static(fake)
    return makeScalar(number_dtype(example(fake) if isinstance(fake, torch.SymBool) else 0.0))


def _apply(node: Node, args: Any, kwargs: Any) -> Any:
    op: Any = node.target
    rule, fake = find_rule(op), traced(node)
    assert rule is not None
    if any(argument.name == "pin_memory" for argument in op._schema.arguments):
        kwargs = {"dtype": fake.dtype}  # the traced result also settles its device and layout
    result = rule(*args, **{name: value for name, value in kwargs.items() if name != "generator"})
    return _conform(result, fake) if isinstance(fake, torch.Tensor) else result


def _conform(value: Value | None, fake: torch.Tensor | None) -> Value | None:
    """`value` with the traced dtype, and with an int for each size that tracing knows."""
    if fake is None:
        return None
    if value is None or value.ndim != fake.ndim:
        raise GraphError(f"PyTorch gives a result of shape {list(fake.shape)} here, and minifuser {value!r}")
    known = zip(value.shape, map(static, fake.shape), strict=True)
    shape = tuple(ours if theirs is None else theirs for ours, theirs in known)
    return primitives.convert(value if shape == value.shape else primitives.reshape(value, shape), fake.dtype)
