"""Improves on the segmenter's first answer, which took each root without knowing the later ones."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from minifuser.ir.graph import Node
from minifuser.lowering.refusal import Refusal
from minifuser.scheduler.segments import UNRELATED, Segment
from minifuser.specialize.signature import Buffer

Builder: TypeAlias = Callable[[dict[Node, Buffer], dict[Node, Buffer]], Segment]


def join_neighbours(segments: list[Segment], build: Builder) -> list[Segment]:
    """Kernels that began apart, and came to read the same tensor, as a divergence's two softmaxes do."""
    joined = segments[:1]
    for later in segments[1:]:
        earlier = joined[-1]
        joined.append(later)
        if later.reason == UNRELATED and _large_loads(earlier) & _large_loads(later):
            sources = {x: b for x, b in (earlier.sources | later.sources).items() if x not in earlier.targets}
            with suppress(Refusal):
                joined[-2:] = [
                    replace(build(earlier.targets | later.targets, sources), reason=earlier.reason)
                ]
    return joined


def _large_loads(segment: Segment) -> set[Buffer]:
    return {access.buffer for access in segment.body.large_accesses if access.op == "load"}


def write_later(segments: list[Segment], build: Builder) -> list[Segment]:
    """If the next kernel reads all that a norm's output needs, as to pool it, that one writes it. The norm's
    own kernel is left with the statistics, and has no second lap."""
    segments = list(segments)
    loaded = {buffer for each in segments for buffer in each.sources.values()}
    for n in range(len(segments) - 1):
        earlier, later = segments[n : n + 2]
        body = earlier.body
        moved = {
            node: store.buffer
            for node, store in zip(earlier.targets, body.stores, strict=True)
            if not body.per_row(store) and (node.op == "output" or store.buffer in loaded)
        }
        can_move = all(buffer.role == "output" and buffer not in loaded for buffer in moved.values())
        continues = later.sources.keys() & earlier.targets and _large_loads(earlier) <= _large_loads(later)
        if moved and can_move and continues and body.totals and not body.trailing:
            left = {node: buffer for node, buffer in earlier.targets.items() if node not in moved}
            sources = earlier.sources | later.sources | {x: b for x, b in left.items() if x.op != "output"}
            with suppress(Refusal):
                segments[n : n + 2] = (
                    replace(build(left, earlier.sources), reason=earlier.reason),
                    replace(build(later.targets | moved, sources), reason=later.reason),
                )
    return segments
