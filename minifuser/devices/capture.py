"""Captures CUDA graphs. The private torch calls for that are all in this file."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

_T = TypeVar("_T")

_SYNC_WARNINGS = ("called a synchronizing CUDA operation", "Synchronization debug mode")

_capturing = threading.RLock()
_broken: list[Any] = []  # the allocator still points at a graph whose capture has failed


class CaptureFailed(Exception):
    pass


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def raw_stream(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index))


def capture(run: Callable[[], _T], device: torch.device, pool: Any) -> tuple[Any, _T]:
    """The graph of all that `run` launches, and its result, which holds no values until a replay."""
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = run()
        except Exception as error:
            _abandon(graph, device, pool)
            raise CaptureFailed(str(error).partition("\n")[0]) from error
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
    return graph, result


def _abandon(graph: Any, device: torch.device, pool: Any) -> None:
    _broken.append(graph)
    with warnings.catch_warnings(action="ignore"):
        try:
            graph.capture_end()
        except RuntimeError:  # which leaves the allocator and the generator as if it went on
            torch._C._cuda_endAllocateToPool(device.index, pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


@contextlib.contextmanager
def own_workspaces() -> Iterator[None]:
    """cuBLAS's workspace must be a temporary of the graph, since others may free the one that torch keeps."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def run_watching_for_waits(run: Callable[[], _T]) -> tuple[_T, bool]:
    """Also says whether `run` waited for the GPU, which would break a capture. Other threads may wait."""
    seen: list[tuple[int, Any]] = []
    with _capturing, warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda *warning: seen.append((threading.get_ident(), warning))
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            result = run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for _, warning in seen:
        if not str(warning[0]).startswith(_SYNC_WARNINGS):
            warnings.warn_explicit(*warning[:4])
    own = (str(warning[0]) for thread, warning in seen if thread == threading.get_ident())
    return result, any(message.startswith(_SYNC_WARNINGS[0]) for message in own)


def unowned(storage: UntypedStorage, graph: Any) -> UntypedStorage:
    """The same memory, which the pool may then give to another capture. It lasts as long as `graph`."""
    twin: Any = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    twin.graph = graph
    return twin  # type: ignore[no-any-return]


def count_users(storage: UntypedStorage) -> Callable[[], int]:
    handle, count = storage._cdata, torch._C._storage_Use_Count
    return lambda: count(handle)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_marked_static(x: Tensor) -> bool:
    """Dynamo marks parameters and buffers, and `mark_static_address` other tensors."""
    return isinstance(x, torch.nn.Parameter) or getattr(x, "_dynamo_static_input_type", None) is not None
