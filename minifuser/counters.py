"""Process-wide counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass
class Stats:
    compiles: int = 0  # kernels that a compiler built
    disk_hits: int = 0  # kernels that came from the disk cache
    launches: int = 0
    fallbacks: int = 0  # ops that ran in PyTorch, views aside
    graph_hits: int = 0  # forward and backward graphs that were loaded, and so not traced or planned


counts = Stats()
other_launches: list[Callable[[], int]] = []  # counted outside Python


def stats() -> Stats:
    """A snapshot of the counts."""
    return replace(counts, launches=counts.launches + sum(count() for count in other_launches))
