"""What tracing recorded about the nodes of an ATen graph. Nothing here adds a guard on a symbolic size."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

aten = torch.ops.aten

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_UNDECLARED_VIEWS = (
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
_BUILTIN_NAMESPACES = ("aten", "prims", "minifuser")

TYPICAL_SIZE = 1024
LAUNCH_BYTES = 8 << 20  # a further launch takes the device about as long as moving these

# Keys of a node's `meta`.
SAVED = "minifuser_saved"  # the forward pass saves this tensor, or a view of it
ROUNDED = "minifuser_rounded"  # both passes compute it, and round it as if it were saved
UNROUNDED = "minifuser_unrounded"  # both passes compute it, and neither may read back a rounded copy
SEED = "minifuser_seed"  # it draws or picks the seeds of random ops


def traced(node: Node) -> Any:
    """The fake tensor or symbolic number that stood for the result; a sequence, if it has several."""
    return node.meta.get("val")


def results(node: Node) -> list[torch.Tensor]:
    found = traced(node)
    return [x for x in (found if isinstance(found, Sequence) else [found]) if isinstance(x, torch.Tensor)]


def round_every_result(graph: Graph) -> None:
    """As in eager. No bits then depend on which values are stored, which depends on sizes."""
    for node in graph.nodes:
        if isinstance(traced(node), torch.Tensor):
            node.meta[ROUNDED] = True


def first_operand(node: Node) -> Node:
    operand = node.args[0]
    assert isinstance(operand, Node)
    return operand


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(first_operand(node))
    op = node.target
    if not isinstance(op, OpOverload) or not (op.is_view or op in _UNDECLARED_VIEWS):
        return False
    return bool(node.all_input_nodes)  # the gradient of `x * 1j` conjugates a number


def writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def bases(graph: Graph) -> dict[Node, Node]:
    """For each node, the one whose memory it views; else itself."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        found[node] = found[first_operand(node)] if is_view(node) and node.args else node
    return found


def viewed(node: Node) -> Node:
    """As `bases`, for one node."""
    return viewed(first_operand(node)) if is_view(node) and node.args else node


def written_operands(node: Node) -> list[Node]:
    found: list[Node] = []
    for position, argument in enumerate(
        node.target._schema.arguments if isinstance(node.target, OpOverload) else ()
    ):
        if argument.alias_info and argument.alias_info.is_write:
            map_arg(
                node.args[position] if position < len(node.args) else node.kwargs.get(argument.name),
                found.append,
            )
    return found


def reads_elements(node: Node) -> bool:
    """As against sizes alone."""
    return not isinstance(traced(node), NUMBERS) or node.target is aten._local_scalar_dense.default


def is_builtin(node: Node) -> bool:
    """Whether it is an op that keeps no tensor, and whose schema says all that it aliases and writes."""
    source = node.args[0] if node.target is operator.getitem else node
    op = getattr(source, "target", None)
    return isinstance(op, OpOverload) and op.namespace in _BUILTIN_NAMESPACES


def is_draw(node: Node) -> bool:
    """Whether it takes numbers from PyTorch's generator. Attention does only with dropout."""
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = {each.name: each.default_value for each in op._schema.arguments}
    arguments |= dict(zip(arguments, node.args, strict=False)) | node.kwargs
    return bool(arguments.get("dropout_p") != 0)


def is_check(node: Node) -> bool:
    return "_assert" in op_name(node)


def is_effect(node: Node) -> bool:
    """Whether it may write memory, or let others read or write it. No work may move across it."""
    if node.op != "call_function" or is_check(node):
        return False
    return op_name(node) == "with_effects" or node.is_impure(impure_random=False)


def written_memory(graph: Graph, base: dict[Node, Node]) -> set[Node]:
    found = {base[target] for node in graph.nodes for target in written_operands(node)}
    if any(is_effect(node) and not writes(node) for node in graph.nodes):  # it may reach any input
        found.update(graph.find_nodes(op="placeholder"))
    return found


def op_name(node: Node) -> str:
    target = node.target
    if isinstance(target, OpOverload):
        return str(target.overloadpacket).replace("minifuser.", "aten.")  # a random op with its seed
    return str(getattr(target, "__name__", target))


def computing_ops(nodes: Sequence[Node]) -> tuple[str, ...]:
    """The names of the ops, less views and what decompositions add to change dtypes."""
    unlisted = (operator.getitem, torch.ops.prims.convert_element_type.default)
    return tuple(op_name(node) for node in nodes if not is_view(node) and node.target not in unlisted)


def example(number: Any) -> Any:
    """The value that a number had in the traced call; None if it depends on data."""
    return number if isinstance(number, int | float) else number.node.hint


def typical(size: int | torch.SymInt) -> int:
    """As `example`, with a stand-in for what depends on data. It may steer speed, but no result."""
    if (known := example(size)) is not None:
        return int(known)
    assert isinstance(size, torch.SymInt)
    expr, hints = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expr.xreplace({symbol: hints.get(symbol, TYPICAL_SIZE) for symbol in expr.free_symbols}))


def static(size: int | torch.SymInt) -> int | None:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def has_fixed_sizes(node: Node) -> bool:
    return all(static(size) is not None for x in results(node) for size in (*x.shape, *x.stride()))


def is_single(node: Node) -> bool:
    """Whether it is one number, in a tensor or not."""
    return all(static(x.numel()) == 1 for x in results(node))


def tensor_bytes(tensor: torch.Tensor) -> int:
    return int(math.prod(map(typical, tensor.shape))) * tensor.itemsize


def byte_count(node: Node) -> int:
    return sum(map(tensor_bytes, results(node)))


def dim_order(tensor: torch.Tensor) -> list[int]:
    """Outermost first. A dim of size 1 has the stride of the dim that is just outside it."""
    sizes, strides = list(map(typical, tensor.shape)), list(map(typical, tensor.stride()))
    return sorted(range(tensor.ndim), key=lambda dim: (-strides[dim], sizes[dim] <= 1))


def moving_dims(tensor: torch.Tensor) -> list[str]:
    """The size and stride of each dim whose size is not 1, in the order of memory."""
    pairs = ((tensor.shape[dim], tensor.stride(dim)) for dim in dim_order(tensor))
    return [f"{size}, {stride}" for size, stride in pairs if static(size) != 1]


def reading(tensor: torch.Tensor) -> tuple[torch.dtype, bool, bool]:
    """How it turns bytes into values. `conj()` and the `imag` of that are views that only set a bit."""
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they would read the same values from one memory."""
    if a.ndim != b.ndim or reading(a) != reading(b):
        return False
    ours, theirs = ((*x.shape, *x.stride(), x.storage_offset()) for x in (a, b))
    return all(statically_known_true(x == y) for x, y in zip(ours, theirs, strict=True))


def misplaced_dims(tensor: torch.Tensor) -> list[int]:
    """The dims whose strides differ from those of a dense tensor with the same `dim_order`."""
    found, dense = [], 1
    for dim in reversed(dim_order(tensor)):
        if not statically_known_true(tensor.stride(dim) == dense):
            found.append(dim)
        dense *= 1 if static(tensor.shape[dim]) == 0 else tensor.shape[dim]
    return found


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_dense(tensor: torch.Tensor) -> bool:
    sizes = list(map(static, tensor.shape))
    return 0 in sizes or all(sizes[dim] == 1 for dim in misplaced_dims(tensor))
