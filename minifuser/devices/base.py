"""What a GPU and the host emulator have in common."""

import ctypes
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

from minifuser.compiler.program import Entry
from minifuser.scheduler.device import DeviceModel

MAX_PARAMETER_BYTES = 32768

# Called with a stream, the address of a pointer to the parameters, and 0: cuLaunchKernel's last arguments.
Launch: TypeAlias = Callable[[int, int, int], None]


class Device(ABC):
    torch_device: torch.device
    model: DeviceModel
    empty: Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

    def __init__(self) -> None:
        # Modules are never unloaded: a captured CUDA graph may refer to any of them.
        self._modules: dict[str, Any] = {}
        self._loading = threading.Lock()

    def load_all(self, sources: Sequence[tuple[str, Sequence[Entry]]]) -> list[Any]:
        """A module for each source. Equal ones compile once, and different ones in parallel."""
        with self._loading:
            missing = {source: entries for source, entries in sources if source not in self._modules}
            if len(missing) > 1:
                with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
                    images = list(pool.map(self.compile, missing, missing.values()))
            else:
                images = list(map(self.compile, missing, missing.values()))
            self._modules.update(
                {source: self.load(image) for source, image in zip(missing, images, strict=True)}
            )
            return [self._modules[source] for source, _ in sources]

    @abstractmethod
    def compile(self, source: str, entries: Sequence[Entry]) -> bytes: ...

    @abstractmethod
    def load(self, image: bytes) -> Any: ...

    @abstractmethod
    def function(self, module: Any, entry: Entry) -> tuple[Any, int]:
        """A handle for `launcher`, and how many of its blocks the device runs at once."""

    @abstractmethod
    def launcher(self, function: Any, entry: Entry, grid: int, reaches: Sequence[int]) -> Launch:
        """`reaches` are the bytes behind each 8-byte word of the parameters. A kernel may start while the
        one before it is still running, and waits for it by itself."""

    @abstractmethod
    def enter(self) -> tuple[Any, int, int] | None:
        """This thread's parameter buffer, its address and the current stream; or None if another device is
        current. The buffer starts with a pointer to the rest of it."""

    @abstractmethod
    def on_device(self, run: Callable[..., list[torch.Tensor]], inputs: Any) -> list[torch.Tensor]:
        """`run(inputs)`, in a state in which `enter` succeeds."""


def parameter_buffer() -> tuple[Any, int]:
    buffer = (ctypes.c_uint64 * (1 + MAX_PARAMETER_BYTES // 8))()
    address = ctypes.addressof(buffer)
    buffer[0] = address + 8
    return memoryview(buffer).cast("B"), address
