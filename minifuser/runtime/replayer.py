"""Runs a function through CUDA graphs: once as it is for each layout of its inputs, and then from recordings.

An input is read in place while its address stays, and is otherwise copied to a buffer. Parameters, marked
tensors, written inputs and large ones are never copied: a new address gets a new recording.
"""

import threading
import warnings
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minifuser.bounded import remember
from minifuser.devices.capture import (
    CaptureFailed,
    has_saved_tensor_hooks,
    is_marked_static,
    raw_stream,
    run_watching_for_waits,
)
from minifuser.devices.cuda import tensor_guards
from minifuser.runtime.inputs import PLAIN_TENSORS, byte_reach
from minifuser.runtime.recording import Capture, Pool, Recording, Runner, steady
from minifuser.runtime.shortcut import is_intercepted

MAX_RECORDINGS = 256  # of one function
MAX_LAYOUTS = 1024
MAX_COPIED_BYTES = 32 << 20  # of one input; the copy takes about as long as a few launches do
PROMPT_RECORDINGS = 4  # of one layout; after these, addresses must come twice

# For the graphs that lend nothing, by stream. It goes with the last of them.
_shared_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


class _Layout:
    """The calls with the same sizes, strides, dtypes and numbers."""

    def __init__(self, arguments: list[Any], device: torch.device) -> None:
        self.device, self.stream = device, raw_stream(device)
        self.tensors = [n for n, x in enumerate(arguments) if isinstance(x, Tensor)]
        self.on_device = [n for n in self.tensors if arguments[n].is_cuda]
        self._on_host = sorted(set(range(len(arguments))).difference(self.on_device))
        self._numbers = self._read_numbers(arguments)
        tensors = [arguments[n] for n in self.tensors]
        guards: Any = tensor_guards
        self._same_tensors = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.in_place = self.on_device
        self.last_addresses = self.addresses(arguments)
        self.seen: dict[Hashable, None] = {}
        self.recordings: dict[Hashable, list[Recording]] = {}

    def accepts(self, arguments: list[Any]) -> bool:
        return (
            self._same_tensors(*[arguments[n] for n in self.tensors])
            and raw_stream(self.device) == self.stream
            and (not self._on_host or self._read_numbers(arguments) == self._numbers)
        )

    def addresses(self, arguments: list[Any]) -> tuple[int, ...]:
        return tuple([arguments[n].data_ptr() for n in self.in_place])

    def _read_numbers(self, arguments: list[Any]) -> list[Hashable]:
        return [_number(arguments[n]) for n in self._on_host]


def _number(x: Any) -> Hashable:
    """`repr` tells 0.0 from -0.0, and finds NaN equal to itself."""
    return x if type(x) is int else repr(x.item() if isinstance(x, Tensor) else x)


def _describe(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return _number(x)
    value = None if x.is_cuda else _number(x)
    return (
        type(x),
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
        x.requires_grad,
        x.is_inference(),
        x.is_neg(),
        value,
    )


def _is_capturable(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return x is None or isinstance(x, int | float)
    is_plain = type(x) in PLAIN_TENSORS and x.layout == torch.strided and not x.is_conj() and not x.is_neg()
    return is_plain and (x.is_cuda or (x.is_cpu and not x.ndim))


def _with_seeds_on_device(run: Runner, seeds: tuple[int, ...], arguments: list[Any]) -> list[Any]:
    """A checkpoint requires both its runs to save alike, though only one of them may be a replay."""
    results = [*run(arguments)]
    for position in seeds:
        device = next(x.device for x in results if isinstance(x, Tensor) and x.is_cuda)
        results[position] = results[position].to(device, non_blocking=True)
    return results


class Replayer:
    """It takes and empties a list of arguments, as `run` does."""

    def __init__(self, run: Runner, facts: Capture) -> None:
        self._run, self._facts, self._obstacle = run, facts, facts.obstacle
        self._boxed_call = True  # on the instance, so that wrappers copy it
        self._layouts: dict[Hashable, _Layout] = {}
        self._recent: _Layout | None = None
        self._pools: dict[Hashable, list[Pool]] = {}
        self._recorded, self._has_warned = 0, False
        self._lock = threading.RLock()
        # A hook may free what is saved, or read it on another stream. So it gets copies, and no loans.
        self._under_hooks = None
        if facts.first_saved is not None and not facts.obstacle:
            copying = facts._replace(first_saved=None)
            self._under_hooks = Replayer(partial(_with_seeds_on_device, run, facts.saved_seeds), copying)

    def __call__(self, arguments: list[Any]) -> Any:
        if self._under_hooks and has_saved_tensor_hooks():  # first, so that runs without a graph save alike
            return self._under_hooks(arguments)
        if self._obstacle:
            return self._run_plain(arguments, self._obstacle)
        if is_intercepted() or torch.cuda.is_current_stream_capturing():
            return self._run(arguments)
        with self._lock:
            layout = self._recent
            results = self._replay(layout, arguments) if layout and layout.accepts(arguments) else None
            return self._run_other(arguments) if results is None else results

    def _replay(self, layout: _Layout, arguments: list[Any]) -> list[Any] | None:
        for recording in layout.recordings.get(layout.addresses(arguments), ()):
            with recording.pool.lock:
                if recording.pool.is_free():
                    return recording.replay(arguments)
        return None

    def _run_other(self, arguments: list[Any]) -> Any:
        if not all(map(_is_capturable, arguments)):
            return self._run_plain(arguments, "an input is neither a dense CUDA tensor nor a number")
        devices = {x.device for x in arguments if isinstance(x, Tensor) and x.is_cuda}
        if len(devices) != 1:
            return self._run_plain(arguments, "its inputs are not on one GPU")
        (device,) = devices
        modes = raw_stream(device), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        key = *modes, *map(_describe, arguments)
        if (layout := self._layouts.get(key)) is None:
            remember(self._layouts, key, _Layout(arguments, device), MAX_LAYOUTS)
            return self._warm_up(arguments)
        self._recent = layout
        if (results := self._replay(layout, arguments)) is not None:
            return results
        if self._recorded >= MAX_RECORDINGS:
            return self._run_plain(arguments, f"it has {MAX_RECORDINGS}, for other sizes or addresses")
        self._choose_copies(layout, arguments)
        addresses = layout.addresses(arguments)
        is_unlikely = len(layout.recordings) >= PROMPT_RECORDINGS and addresses not in layout.seen
        remember(layout.seen, addresses, None, 2 * MAX_RECORDINGS)
        if is_unlikely or any(not arguments[n].is_cuda for n in self._facts.host_seeds):
            return self._run_plain(arguments)
        try:
            return self._record(layout, arguments)
        except CaptureFailed as error:
            self._obstacle = f"its capture failed: {error}"
        return self._run_plain(arguments, self._obstacle)

    def _warm_up(self, arguments: list[Any]) -> Any:
        """Kernels are compiled and libraries set up outside a capture."""
        self._seeds_to_host(arguments)
        results, has_waited = run_watching_for_waits(lambda: self._run(arguments))
        if has_waited:
            self._obstacle = "it waits for the GPU, as for a value or a size that depends on data"
            self._warn(self._obstacle)
        return results

    def _choose_copies(self, layout: _Layout, arguments: list[Any]) -> None:
        last = dict(zip(layout.in_place, layout.last_addresses, strict=True))
        in_place = [
            n
            for n in layout.on_device
            if last.get(n) == arguments[n].data_ptr() or self._is_never_copied(n, arguments[n])
        ]
        if in_place != layout.in_place:
            layout.in_place, layout.recordings = in_place, {}
        layout.last_addresses = layout.addresses(arguments)

    def _is_never_copied(self, position: int, x: Tensor) -> bool:
        return (
            position in self._facts.written
            or position in self._facts.addressed
            or is_marked_static(x)
            or byte_reach(x) > MAX_COPIED_BYTES
            or x.untyped_storage().data_ptr() in steady
        )

    def _record(self, layout: _Layout, arguments: list[Any]) -> list[Any]:
        copied = sorted(set(layout.on_device).difference(layout.in_place))
        pool = self._free_pool((layout.device, layout.stream))
        with pool.lock:
            recording = Recording(self._run, self._facts, arguments, copied, pool, layout.device)
            layout.recordings.setdefault(layout.addresses(arguments), []).append(recording)
            self._recorded += 1
            return recording.replay(arguments)

    def _free_pool(self, stream: Hashable) -> Pool:
        if self._facts.first_saved is None:
            return _shared_pools.setdefault(stream, Pool())
        pools = self._pools.setdefault(stream, [])
        if not any(map(Pool.is_free, pools)):
            pools.append(Pool())
        return next(filter(Pool.is_free, pools))

    def _run_plain(self, arguments: list[Any], reason: str | None = None) -> Any:
        if reason:
            self._warn(reason)
        self._seeds_to_host(arguments)
        return self._run(arguments)

    def _seeds_to_host(self, arguments: list[Any]) -> None:
        for position in self._facts.host_seeds:
            arguments[position] = arguments[position].cpu()

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"minifuser runs a graph without CUDA graphs: {reason}", stacklevel=1)
