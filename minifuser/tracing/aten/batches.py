"""Finds many like pieces of work that do not depend on each other, such as an optimizer's updates. A piece is
pointwise work and totals.

Each piece becomes a region of its own, so like ones are planned once, and all run as one batch.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from minifuser.tracing.aten.nodes import (
    bases,
    has_fixed_sizes,
    is_single,
    is_view,
    results,
    writes,
    written_operands,
)
from minifuser.tracing.aten.recipes import cone, is_pointwise
from minifuser.tracing.aten.regions import MIN_ALIKE, Region
from minifuser.tracing.aten.totals import cut_after_totals, cut_into_laps, is_total


def batch_regions(graph: Graph, steps: Sequence[Node | Region]) -> list[Node | Region]:
    """The regions of a batch follow each other, and have the same number in `batch`."""
    steps = [x for step in steps for x in (cut_after_totals(step) if isinstance(step, Region) else [step])]
    memory = bases(graph)
    batched: list[Node | Region] = []
    for _, run in itertools.groupby(steps, type):
        neighbours = list(run)
        pieces = [x for step in neighbours if isinstance(step, Region) for x in _split(step, memory)]
        batched += [] if pieces else neighbours
        for wave in _independent(pieces, memory):
            alike, others = _partition(wave)
            batched += others
            for lap in itertools.zip_longest(*map(cut_into_laps, alike)):
                batched += [replace(x, batch=len(batched)) for x in lap if x]
    return batched


def _kind(region: Region) -> Hashable:
    """None if it cannot be in a batch."""
    operands = [x for node in region.operands for x in results(node)]
    updates = any(map(writes, region.nodes))  # such as each batch norm's count
    if not any((x.ndim or updates) and x.device == region.device for x in operands):
        return None
    if not all(writes(x) or is_pointwise(x) or is_total(x) for x in region.nodes):
        return None
    if not all(map(has_fixed_sizes, [*region.nodes, *region.operands])):
        return None
    ops = Counter((x.target, *(y.dtype for y in results(x))) for x in region.nodes if not is_view(x))
    return region.device, frozenset(ops.items())


def _partition(regions: Sequence[Region]) -> tuple[list[Region], list[Region]]:
    """Those that have enough like them, and the others."""
    kinds = list(map(_kind, regions)) if len(regions) >= MIN_ALIKE else [None] * len(regions)
    counts = Counter(kinds)
    alike, others = list[Region](), list[Region]()
    for region, kind in zip(regions, kinds, strict=True):
        (alike if kind is not None and counts[kind] >= MIN_ALIKE else others).append(region)
    return alike, others


def _written(region: Region, memory: Mapping[Node, Node]) -> set[Node]:
    return {memory[x] for node in region.nodes for x in written_operands(node)}


def _split(region: Region, memory: Mapping[Node, Node]) -> list[Region]:
    """Pieces share only single numbers, such as a learning rate, and each repeats the arithmetic on those."""
    if len(region.roots) < MIN_ALIKE:
        return [region]
    written, leaves = _written(region, memory), set(region.operands)
    leader = {x: x for x in [*region.nodes, *leaves, *(memory[x] for x in leaves)]}

    def find(x: Node) -> Node:
        while leader[x] is not x:
            leader[x] = leader[leader[x]]
            x = leader[x]
        return x

    shared = {x for x in leaves if is_single(x) and memory[x] not in written}
    for leaf in leaves - shared:
        leader[find(leaf)] = find(memory[leaf])
    for node in region.nodes:
        if is_single(node) and is_pointwise(node) and shared.issuperset(node.all_input_nodes):
            shared.add(node)
        for operand in set(node.all_input_nodes) - shared:
            leader[find(operand)] = find(node)

    position = {node: n for n, node in enumerate(region.nodes)}

    def piece(own: Sequence[Node]) -> Region:
        nodes = sorted(cone(own, leaves.__contains__)[0], key=position.__getitem__)
        return replace(region, nodes=nodes, outputs=[x for x in own if not writes(x)])

    connected: dict[Node, list[Node]] = {}
    for root in region.roots:
        connected.setdefault(find(root), []).append(root)
    alike, others = _partition(list(map(piece, connected.values())))
    if not alike:
        return [region]
    rest = [x for each in others for x in each.roots]
    return [piece(rest)] * bool(rest) + alike


def _independent(regions: Sequence[Region], memory: Mapping[Node, Node]) -> Iterator[list[Region]]:
    """Runs of regions that may come in any order. They share no tensor that a result might overwrite."""
    wave: list[Region] = []
    touched: set[Node] = set()
    owned: set[Node] = set()
    for region in regions:
        leaves = region.operands
        own = _written(region, memory) | {memory[x] for x in region.outputs}
        own |= {memory[x] for x in leaves if not is_single(x)}
        reads = {memory[x] for x in leaves}
        if not (touched.isdisjoint(own) and owned.isdisjoint(reads)):
            yield wave
            wave, touched, owned = [], set(), set()
        wave.append(region)
        touched |= own | reads
        owned |= own
    yield wave
