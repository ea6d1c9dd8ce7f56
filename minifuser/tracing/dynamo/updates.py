"""Updates in place that AOTAutograd would get wrong are made on a clone, and copied back."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from minifuser.runtime.inputs import PLAIN_TENSORS

# AOTAutograd puts an op's functional form in its place, and that of these gives a contiguous tensor.
_FORGET_STRIDES = re.compile(r"(index_(add|copy|reduce)|(masked_)?scatter\w*|cum\w+|b?add(b?mm|mv)|tri[lu])_")


def repair_updates(module: GraphModule) -> None:
    """For a graph of Dynamo's."""
    given = {memory_of(node) for node in module.graph.nodes if node.op in ("placeholder", "get_attr")}
    for each in (x for x in module.modules() if isinstance(x, GraphModule)):
        for node in each.graph.nodes:
            name = getattr(node.target, "__name__", str(node.target))
            if node.op == "call_method" and _FORGET_STRIDES.fullmatch(name):
                target: Any = node.args[0]
                if memory_of(target) not in (None, *given) and _is_permuted(example(target)):
                    node.op, node.target, node.args = "call_function", _update_a_clone, (name, *node.args)
                    each.recompile()
            elif node.op == "call_function" and _updates_tracked_views(node, name):
                node.target, node.args = _update_clones, (name, *node.args)
                each.recompile()


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def memory_of(node: Any) -> int | None:
    x = example(node)
    is_plain = isinstance(x, torch._subclasses.FakeTensor) or type(x) in PLAIN_TENSORS
    return x.untyped_storage()._cdata if is_plain and x.layout == torch.strided else None


def _is_permuted(x: Tensor) -> bool:
    return not torch._prims_common.is_contiguous_or_false(x)


def _updates_tracked_views(node: Node, name: str) -> bool:
    """On a GPU, the traced gradient of such a view would miss the update."""
    is_update = (
        name.startswith("_foreach_") and name.endswith("_") and node.target is getattr(torch, name, None)
    )
    targets = node.args[0] if is_update and node.args and isinstance(node.args[0], list | tuple) else ()
    return any(isinstance(x, Tensor) and x.grad_fn and x._is_view() for x in map(example, targets))


def _update_a_clone(name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(getattr(x.clone(), name)(*args, **kwargs))


def _update_clones(name: str, targets: list[Tensor], /, *args: Any, **kwargs: Any) -> list[Tensor]:
    clones = [x.clone() for x in targets]
    getattr(torch, name)(clones, *args, **kwargs)
    return [x.copy_(clone) for x, clone in zip(targets, clones, strict=True)]
