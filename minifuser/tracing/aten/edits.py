"""Changes to an ATen graph that keep each node's traced result true."""

from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from minifuser.tracing.aten.nodes import is_view, results, traced

_INHERITED = ("ac_graph_id", "partitioner_tag", "recompute", "stack_trace")


def fake_call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Any:
    """What `op` gives for the traced results of the nodes among its arguments."""
    mode = next(x.fake_mode for node in graph.nodes for x in results(node) if isinstance(x, FakeTensor))
    with mode, enable_python_dispatcher():
        return op(*map_arg(args, traced), **map_arg(kwargs, traced))


def insert(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    return insert_traced(before, fake_call(before.graph, op, *args, **kwargs), op, *args, **kwargs)


def insert_traced(before: Node, result: Any, op: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta} | {"val": result}
    return node


def views_over(old: Node, new: Node) -> dict[Node, Any]:
    """The results that `old` and its views would have, if `old` were `new`."""
    found, stack = {old: traced(new)}, [old]
    while stack:
        source = stack.pop()
        for view in (user for user in source.users if is_view(user) and user.args[0] is source):
            found[view] = fake_call(old.graph, view.target, found[source], *view.args[1:], **view.kwargs)
            stack.append(view)
    return found


def replace(old: Node, new: Node) -> None:
    """Erases `old`. Its views now share the memory of `new`, and AOTAutograd must see that they do."""
    for view, result in views_over(old, new).items():
        view.meta["val"] = result
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(graph: Graph) -> None:
    """Unused draws too, which tracing keeps."""
    graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
