"""One suite for both machines: on a GPU it runs there, and elsewhere in the emulator. NVRTC reads every
kernel either way."""

import gc
import os
import tempfile

import pytest
import torch
from torch._functorch import config as tracing_config

from minifuser import configure
from minifuser.devices import nvrtc
from minifuser.devices.emulator import Emulator

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["MINIFUSER_EMULATE"] = "1"
    compile_for_host = Emulator.compile

    def compile_for_both(self, source, entries):
        # Machine code takes six times as long. tests/scheduler/test_architectures.py asks for that.
        check_only = "--gpu-architecture=sm_90", "--fdevice-syntax-only", "--minimal"
        nvrtc._compile(source, (*nvrtc.OPTIONS, *check_only))
        return compile_for_host(self, source, entries)

    Emulator.compile = compile_for_both

# Tests never touch the user's cache. Set MINIFUSER_CACHE_DIR to keep kernels from one run to the next.
if "MINIFUSER_CACHE_DIR" not in os.environ:
    cache_directory = tempfile.TemporaryDirectory(prefix="minifuser-tests-")
    os.environ["MINIFUSER_CACHE_DIR"] = cache_directory.name

# Many tests change a constant of the compiler, which the key of a stored graph does not see.
tracing_config.enable_autograd_cache = False

torch.set_num_threads(1)
# Such as "cpp_node" or "cuda_graphs,autotune": the same tests, with these options on.
configure(**dict.fromkeys(filter(None, os.environ.get("MINIFUSER_TEST_OPTIONS", "").split(",")), True))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and the test modules have imported


@pytest.fixture
def any_size(monkeypatch):
    """Small tensors are arranged as large ones are."""
    monkeypatch.setattr("minifuser.lowering.short_runs.MIN_ELEMENTS", 0)
