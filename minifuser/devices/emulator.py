"""Runs the generated CUDA on the host, compiled by the host's C++ compiler against host/twins.h."""

import contextlib
import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from minifuser.compiler.program import Entry
from minifuser.devices import disk_cache
from minifuser.devices.base import Device, Launch, parameter_buffer
from minifuser.errors import CompileError, FusionError, SetupError
from minifuser.scheduler.device import H100

_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-w", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing")
# Kernels are many and their inputs small, so they are built for compile time.
_KERNEL_FLAGS = (
    "-O0",
    "-nostdinc++",
    "-U_GNU_SOURCE",  # its part of math.h takes 35 ms to read
    "-fno-exceptions",
    "-fvisibility-inlines-hidden",
    "-fno-gnu-unique",
    "-nodefaultlibs",
    "-lm",
    "-lc",
    "-lgcc",
)

# Not a thread-local: autograd runs backward passes on threads of its own.
_open_scopes: list[object] = []


@contextlib.contextmanager
def emulate() -> Iterator[None]:
    """Inside this block, fusions take CPU tensors and run their CUDA on the host. It is slow."""
    _open_scopes.append(None)
    try:
        yield
    finally:
        _open_scopes.pop()


def is_emulating() -> bool:
    return bool(_open_scopes) or os.environ.get("MINIFUSER_EMULATE", "0") not in ("", "0")


def require_emulation() -> None:
    if not is_emulating():
        raise SetupError(
            "these tensors are on the CPU. Move them to a GPU, or run the kernels in the host emulator, "
            "inside `with mf.emulate():` or with MINIFUSER_EMULATE=1."
        )


def _host_file(name: str) -> str:
    return (files(__package__) / "host" / name).read_text()


@cache
def _compiler() -> tuple[str, str]:
    """Its path and its version."""
    path = shutil.which(os.environ.get("CXX", "g++"))
    if path is None:
        raise SetupError("the host emulator needs a C++ compiler: install g++, or name one in CXX")
    return path, subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout


def _build(source: str, flags: Sequence[str], counted: bool) -> bytes:
    path, version = _compiler()
    source = _host_file("emulator.h") + source

    def run_compiler() -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            library = Path(directory) / "library.so"
            command = [path, "-x", "c++", "-", "-o", str(library), *_FLAGS, *flags]
            result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if result.returncode:
                raise CompileError(f"{path} refused a generated kernel:\n{result.stderr}\n{source}")
            return library.read_bytes()

    return disk_cache.cached((source, *_FLAGS, *flags, version, platform.machine()), run_compiler, counted)


class Emulator(Device):
    def __init__(self) -> None:
        super().__init__()
        self.torch_device = torch.device("cpu")
        self.model = H100
        self.empty = _poisoned
        self.seed = 0  # decides the order of blocks, warps and lanes
        self._running = threading.Lock()
        self._thread = threading.local()

    def compile(self, source: str, entries: Sequence[Entry]) -> bytes:
        exports = "".join(f"HOST_ENTRY({entry.name})\n" for entry in entries)
        return _build(_host_file("twins.h") + source + exports, _KERNEL_FLAGS, counted=True)

    def load(self, image: bytes) -> Any:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(image)
            file.flush()
            return ctypes.CDLL(file.name)

    def function(self, module: Any, entry: Entry) -> tuple[Any, int]:
        # Each resident thread of a cooperative grid needs a stack, so those grids stay small.
        fitting = self.model.resident_blocks(entry.threads, entry.shared_bytes)
        per_sm = entry.blocks_per_sm if entry.cooperative else fitting
        return getattr(module, "host_" + entry.name), per_sm * self.model.sms

    @cached_property
    def _run_grid(self) -> Any:
        function = self.load(_build(_host_file("fibers.cpp"), ["-O2"], counted=False)).run_grid
        function.restype = ctypes.c_char_p
        return function

    def launcher(self, function: Any, entry: Entry, grid: int, reaches: Sequence[int]) -> Launch:
        def launch(_stream: int, parameters: int, _extra: int) -> None:
            together = grid if entry.cooperative else entry.cluster
            packed, sizes = ctypes.c_void_p(parameters + 8), (ctypes.c_int64 * len(reaches))(*reaches)
            with self._running:
                failure = self._run_grid(
                    function,
                    packed,
                    sizes,
                    len(reaches),
                    grid,
                    entry.threads,
                    entry.shared_bytes,
                    together,
                    self.seed,
                )
            if failure:
                raise FusionError(f"the emulator stopped {entry.name}: {failure.decode()}")

        return launch

    def enter(self) -> tuple[Any, int, int]:
        require_emulation()
        if not hasattr(self._thread, "parameters"):
            self._thread.parameters = parameter_buffer()
        buffer, address = self._thread.parameters
        return buffer, address, 0

    def on_device(self, run: Callable[..., list[torch.Tensor]], inputs: Any) -> list[torch.Tensor]:
        return run(inputs)


def _poisoned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """All bits set is NaN in every float type, so an element that no thread writes shows."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memset(tensor.data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
    return tensor
