"""One captured run of a function, and how its inputs get in and its results out.

A result that a user can see is copied out of the graph's memory, so it lives as any tensor does. What a
forward pass saves is lent to autograd, and no graph of that pool runs until all of it has come back.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from minifuser.counters import counts
from minifuser.devices.capture import CaptureFailed, capture, count_users, own_workspaces, unowned
from minifuser.runtime.inputs import byte_reach

Runner: TypeAlias = Callable[[list[Any]], Any]

# The storages, by address, that a forward graph lends or reads in place. A backward graph need not copy them.
steady: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()


class Pool:
    """Memory for graphs that never run at once."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.lock = threading.RLock()
        self.graph: Any = None  # torch frees a pool with its last graph
        self.loans: Sequence[tuple[Callable[[], int], int]] = ()  # each count of users, and its idle value
        self.lender: object = None

    def is_free(self) -> bool:
        return all(count() == idle for count, idle in self.loans)


class Capture(NamedTuple):
    """What CUDA graphs must know about a function. It is plain data."""

    obstacle: str | None  # why it cannot be captured
    written: tuple[int, ...]  # inputs
    addressed: tuple[int, ...]  # inputs that are read by their place in a storage
    host_seeds: tuple[int, ...]  # inputs that must be on the CPU, except in a graph
    first_saved: int | None  # of the results of a forward pass
    saved_seeds: tuple[int, ...]  # results that are on the CPU, except in a graph


class _Copies:
    """Pairs of tensors, grouped so that each group is one launch."""

    def __init__(self, fixed: Sequence[Tensor]) -> None:
        groups: dict[torch.dtype, list[int]] = {}
        for position, x in enumerate(fixed):
            groups.setdefault(x.dtype, []).append(position)
        self._groups = [(positions, [fixed[n] for n in positions]) for positions in groups.values()]

    def read(self, sources: Sequence[Tensor]) -> None:
        for positions, fixed in self._groups:
            _copy_all(fixed, [sources[n] for n in positions])

    def write(self, targets: Sequence[Tensor]) -> None:
        for positions, fixed in self._groups:
            _copy_all([targets[n] for n in positions], fixed)


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        torch._foreach_copy_(targets, sources)


class Recording:
    """It serves arguments with these layouts and numbers, and with these addresses, except for `copied`."""

    def __init__(
        self, run: Runner, facts: Capture, arguments: list[Any], copied: list[int], pool: Pool, device: Any
    ) -> None:
        self.pool, self._copied, self._written = pool, copied, facts.written
        inputs = list(arguments)

        def run_on_buffers() -> Any:
            """They are temporaries of the pool, so that its graphs share their memory."""
            for position in copied:
                x = arguments[position]
                inputs[position] = _like(x, UntypedStorage(byte_reach(x), device=device))
            return run(list(inputs))

        launches, fallbacks = counts.launches, counts.fallbacks
        try:
            with own_workspaces():
                self._graph, results = capture(run_on_buffers, device, pool.handle)
        except CaptureFailed:
            pool.handle = torch.cuda.graph_pool_handle()  # torch may take the old one to be still capturing
            raise
        self._launches, self._fallbacks = counts.launches - launches, counts.fallbacks - fallbacks
        counts.launches, counts.fallbacks = launches, fallbacks
        pool.graph = self._graph
        buffers = (_like(inputs[n], unowned(inputs[n].untyped_storage(), self._graph)) for n in copied)
        self._inputs = _Copies([*map(_unexpanded, buffers)])
        self._expanded = [n for n, at in enumerate(copied) if 0 in arguments[at].stride()]
        self._results = _Results(results, inputs, facts.first_saved, self._graph)
        if facts.first_saved is not None:
            in_place = (x for n, x in enumerate(arguments) if n not in copied and isinstance(x, Tensor))
            steady.update({x.data_ptr(): x for x in (each.untyped_storage() for each in in_place)})

    def replay(self, arguments: list[Any]) -> list[Any]:
        """Call it with the pool free and locked."""
        sources = [arguments[position] for position in self._copied]
        for n in self._expanded:
            sources[n] = _unexpanded(sources[n])
        self._inputs.read(sources)
        self._graph.replay()
        counts.launches += self._launches
        counts.fallbacks += self._fallbacks
        if self._written:
            torch.autograd.graph.increment_version([arguments[position] for position in self._written])
        self.pool.loans, self.pool.lender = self._results.loans, self._results
        results = self._results.hand_out(arguments)
        arguments.clear()
        return results


class _Results:
    """Results that share a storage when they are captured share one when they are handed out."""

    def __init__(self, results: Sequence[Any], inputs: list[Any], first_saved: int | None, graph: Any):
        self._graph = graph
        self._inputs = {
            x.untyped_storage()._cdata: (n, x) for n, x in enumerate(inputs) if isinstance(x, Tensor)
        }
        self._same = {id(x): n for n, x in enumerate(inputs) if isinstance(x, Tensor)}
        self._lent: dict[int, UntypedStorage] = {}
        self._visible: dict[int, int] = {}  # from a storage to its place in `_wholes`
        self._wholes: list[Tensor] = []
        self._whole_results: dict[int, int] = {}
        saved = range(len(results) if first_saved is None else first_saved, len(results))
        self._makers = [self._maker(x, n in saved) for n, x in enumerate(results)]
        self._copies = _Copies(self._wholes)
        self._allocators = [
            partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in self._wholes
        ]
        del self._inputs
        self.loans = [(count, count()) for count in map(count_users, self._lent.values())]
        steady.update({x.data_ptr(): x for x in self._lent.values()})

    def hand_out(self, arguments: list[Any]) -> list[Any]:
        fresh = [allocate() for allocate in self._allocators]
        self._copies.write(fresh)
        return [make(arguments, fresh) for make in self._makers]

    def _maker(self, x: Any, is_saved: bool) -> Callable[[list[Any], list[Tensor]], Any]:
        if not isinstance(x, Tensor):
            return lambda *_: x
        if (position := self._same.get(id(x))) is not None:
            return lambda arguments, _: arguments[position]
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            raise CaptureFailed("a result is sparse, or a conjugated view")
        storage = x.untyped_storage()
        if storage._cdata in self._inputs:
            return _view_of_input(x, *self._inputs[storage._cdata])
        if not x.is_cuda:
            return lambda *_: x.clone()
        view = partial(_view, x.dtype, x.storage_offset(), x.shape, x.stride())
        if is_saved:
            lent = view(self._lent.setdefault(storage._cdata, unowned(storage, self._graph)))
            return lambda *_: lent.data  # with a version counter of its own
        if storage._cdata not in self._visible:
            self._visible[storage._cdata] = len(self._wholes)
            twin = unowned(storage, self._graph)
            if _is_dense(x) and x.nbytes == storage.nbytes():
                self._whole_results[id(x)] = len(self._wholes)
                self._wholes.append(view(twin))
            else:
                self._wholes.append(_view(torch.uint8, 0, (storage.nbytes(),), (1,), twin))
        place = self._visible[storage._cdata]
        if id(x) in self._whole_results:
            return lambda _, fresh: fresh[place]
        return lambda _, fresh: view(fresh[place].untyped_storage())


def _view_of_input(x: Tensor, position: int, base: Tensor) -> Callable[[list[Any], list[Tensor]], Tensor]:
    if x.dtype != base.dtype or base.is_conj() or base.is_neg():
        raise CaptureFailed("a result reads an input's bits as another type")
    shape, strides, offset = x.shape, x.stride(), x.storage_offset() - base.storage_offset()

    def view(arguments: list[Any], _: list[Tensor]) -> Tensor:
        given: Tensor = arguments[position]
        return given.as_strided(shape, strides, given.storage_offset() + offset)

    return view


def _view(dtype: torch.dtype, offset: Any, shape: Any, strides: Any, storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _is_dense(x: Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def _like(x: Tensor, storage: UntypedStorage) -> Tensor:
    return _view(x.dtype, 0, x.shape, x.stride(), storage)


def _unexpanded(x: Tensor) -> Tensor:
    shape = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(shape, x.stride())
