"""Gives each random op that fuses a seed of its own, by its place in the trace.

One call of PyTorch draws all of a graph's seeds, and from there on a random op is a pure function. So it
gives the same numbers however the graph is cut, with or without gradients, and when the backward pass
computes it again.
"""

import torch
from torch.fx import Graph, Node

from minifuser.tracing.aten.edits import erase_unused, insert
from minifuser.tracing.aten.fallbacks import can_fuse, uses_gpu
from minifuser.tracing.aten.nodes import SEED, aten, dim_order, is_draw, is_strided, results
from minifuser.tracing.aten.random_rules import SEEDED, WORDS_A_SEED

_ANY_SEED = -(2**63), 2**63 - 1


def seed_draws(graph: Graph, on_cpu: bool, skip_backward: bool = False) -> None:
    on_cpu = on_cpu and not uses_gpu(graph)
    by_device: dict[torch.device, list[Node]] = {}
    for node in graph.nodes:
        if node.target is aten.randint.low and node.args[:2] == _ANY_SEED:  # as an executor draws its own
            node.meta[SEED] = True
        is_skipped = skip_backward and node.meta.get("partitioner_tag") == "is_backward"
        takes_a_seed = node.target in SEEDED and node.kwargs.get("generator") is None
        if takes_a_seed and not (is_skipped or SEED in node.meta) and is_strided(results(node)[0]):
            by_device.setdefault(results(node)[0].device, []).append(node)
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for device, draws in by_device.items():
        shape = [len(draws), WORDS_A_SEED]
        seeds = insert(start, aten.randint.low, *_ANY_SEED, shape, device=device)
        added = [seeds]
        for place, node in enumerate(draws):
            added.append(insert(start, aten.select.int, seeds, 0, place))
            op, args = node.target, node.args
            node.target, node.args = SEEDED[op], (added[-1], dim_order(results(node)[0]), *args)
            if not can_fuse(node, on_cpu):
                node.target, node.args = op, args
        for node in added:
            node.meta = {"val": node.meta["val"], SEED: True}
    if any(map(is_draw, graph.nodes)):  # tracing kept the unused ones, since they have a place too
        erase_unused(graph)
