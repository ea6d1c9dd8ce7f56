"""Asks an `lru_cache` function for a result without ever running it. A miss must run at its place in the
caller: in the modes that hold there, and after the writes before it."""

import functools
import gc
from typing import Any


class Absent:
    """What a `Lookup` gives for a miss."""


class Lookup:
    def __init__(self, cached: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        probe = functools.lru_cache(None, cached.cache_parameters()["typed"])(lambda *_, **__: None)
        probe(*args, **kwargs)
        (self._key,) = _entries(probe)
        self._entries, self._call = _entries(cached), functools.partial(cached, *args, **kwargs)

    def hits(self) -> bool:
        return self._key in self._entries

    def __call__(self) -> Any:
        return self._call() if self._key in self._entries else Absent()


class CacheMiss(Exception):
    """PyTorch must run this call, which fills the cache."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup


def _entries(cached: Any) -> dict[Any, Any]:
    """Only the garbage collector is shown this dict. Cached results come before it."""
    return [x for x in gc.get_referents(cached) if type(x) is dict and x is not vars(cached)][-1]
