"""Cuts a region after the totals of many tensors, such as norms for clipping, so that they make a batch."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from minifuser.ir.dtypes import NARROW_FLOATS
from minifuser.tracing.aten.edits import insert
from minifuser.tracing.aten.nodes import is_single, is_view, traced, writes
from minifuser.tracing.aten.recipes import cone, is_pointwise
from minifuser.tracing.aten.regions import MAX_JOINT_UPDATES, MIN_ALIKE, Region

_CONVERT = torch.ops.prims.convert_element_type.default  # it does not round


def is_total(node: Node) -> bool:
    """Whether it reduces a whole tensor to one number."""
    if is_pointwise(node) or writes(node) or not isinstance(traced(node), Tensor) or not is_single(node):
        return False
    return len(node.all_input_nodes) == 1 and not is_single(node.all_input_nodes[0])


def _first_totals(region: Region) -> list[Node]:
    """Those that only pointwise work comes before."""
    early = set(region.operands)
    for node in region.nodes:
        if is_pointwise(node) and early.issuperset(node.all_input_nodes):
            early.add(node)
    return [x for x in region.nodes if is_total(x) and x.all_input_nodes[0] in early]


def cut_into_laps(piece: Region) -> list[Region]:
    """For a piece of a batch that uses its own totals, as LAMB does: a kernel with one lap can share its
    launch with tensors of other sizes."""
    totals = _first_totals(piece)
    if not totals or all(map(is_single, _cut(piece, totals)[1].nodes)):
        return [piece]
    first, rest = _cut(*_widened(piece, totals))
    return [first, *cut_into_laps(rest)]


def cut_after_totals(region: Region) -> list[Region]:
    """The totals; then the numbers that many of them make, which no later piece should compute again; then
    the rest."""
    totals = _first_totals(region)
    if len(totals) < MIN_ALIKE:
        return [region]
    first, rest = _cut(region, totals)
    repeats_work = any(not is_single(x) and not is_view(x) for x in set(first.nodes) & set(rest.nodes))
    if repeats_work and len(totals) <= MAX_JOINT_UPDATES:
        return [region]
    region, totals = _widened(region, totals)
    first, rest = _cut(region, totals)
    sources: dict[Node, set[Node]] = {x: {x} for x in totals}
    for node in rest.nodes:
        found = set[Node]().union(*(sources.get(x, ()) for x in node.all_input_nodes))
        sources[node] = set(list(found)[:MIN_ALIKE])
    large = (x for x in rest.nodes if not is_single(x))
    common = {x for node in large for x in node.all_input_nodes if len(sources.get(x, ())) == MIN_ALIKE}
    numbers = [x for x in rest.nodes if x in common and is_single(x) and not is_view(x)]
    return [x for x in (first, *_cut(*_widened(rest, numbers))) if x.nodes]


def _widened(region: Region, numbers: Collection[Node]) -> tuple[Region, list[Node]]:
    """Has the readers of each half number take it by way of fp32, and gives those to store. So a cut rounds
    nothing, and a sum of squares does not overflow."""
    inside, outputs = set(region.nodes), set(region.outputs)
    detours: dict[Node, list[Node]] = {}
    for x in numbers:
        # PyTorch may take the views of an output too.
        readers = [y for y in x.users if y in inside and not (x in outputs and is_view(y))]
        if readers and (fake := traced(x)).dtype in NARROW_FLOATS and x not in region.rounded:
            wide = insert(x, _CONVERT, x, torch.float32)
            narrow = insert(x, _CONVERT, wide, fake.dtype)
            wide.prepend(x)
            detours[x] = [wide, narrow]
            for reader in readers:
                reader.replace_input_with(x, narrow)
    nodes = [y for x in region.nodes for y in (x, *detours.get(x, ()))]
    return replace(region, nodes=nodes), [detours.get(x, [x])[0] for x in numbers]


def _cut(region: Region, results: Collection[Node]) -> tuple[Region, Region]:
    """What computes `results`, and what is left to do after that."""
    outside, stored = set(region.operands), set(results)
    before = cone(results, outside.__contains__)[0]
    stored |= {x for x in region.outputs if x in before and is_single(x)}
    later = [x for x in region.roots if x not in stored]
    after = cone(later, (outside | stored).__contains__)[0]
    return (
        replace(
            region,
            nodes=[x for x in region.nodes if x in before],
            outputs=[x for x in region.nodes if x in stored],
        ),
        replace(
            region, nodes=[x for x in region.nodes if x in after], outputs=[x for x in later if not writes(x)]
        ),
    )
