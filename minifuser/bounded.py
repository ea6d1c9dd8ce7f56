"""Dictionaries as caches of a bounded size."""

from collections.abc import Hashable
from typing import TypeVar

MAX_SIGNATURES = 4096

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


def remember(cache: dict[_K, _V], key: _K, value: _V, limit: int) -> _V:
    """Adds an entry. A full cache drops its older half, which keeps hits free of bookkeeping."""
    if len(cache) >= limit:
        for old in list(cache)[: limit // 2]:
            cache.pop(old, None)
    cache[key] = value
    return value
