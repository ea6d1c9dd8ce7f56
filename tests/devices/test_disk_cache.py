"""The disk cache, and what a user sees when something is not installed."""

import multiprocessing
import os
import subprocess
import sys
import warnings

import pytest

import minifuser as mf
from minifuser.devices import disk_cache, emulator, nvrtc
from tests.support import ROOT, build, check, randn

SOFTMAX = """
import torch
import minifuser as mf
from tests.support import check, randn

check(lambda x: mf.softmax(x, 1), lambda x: x.softmax(1), [randn(4, 32)])
print(mf.stats().compiles, mf.stats().disk_hits)
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(program):
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_second_process_compiles_nothing(directory):
    assert python(SOFTMAX).split() == ["1", "0"]
    assert python(SOFTMAX).split() == ["0", "1"]


def payload(key):
    return key.encode() * 200_000


def fill(start):
    start.wait()
    keys = list("abcdefghij") * 3
    sys.exit(any(disk_cache.cached([key], lambda key=key: payload(key)) != payload(key) for key in keys))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_on_an_empty_cache(directory):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)
    processes = [context.Process(target=fill, args=[start]) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert [path.suffix for path in directory.iterdir()] == [".kernel"] * 10


@pytest.mark.parametrize(
    "damage",
    [lambda entry: entry[:-100], lambda entry: b"", lambda entry: entry[:-1] + bytes([entry[-1] ^ 1])],
    ids=["truncated", "empty", "flipped bit"],
)
def test_a_bad_entry_is_a_miss_and_is_replaced(directory, damage):
    source = 'extern "C" __global__ void one(int* x) { *x = 1; }'
    cubin = nvrtc.compile_cubin(source, 90)
    (path,) = directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    before = mf.stats()
    rebuilt, reloaded = (nvrtc.compile_cubin(source, 90) for _ in range(2))
    assert rebuilt == reloaded
    assert rebuilt.image.startswith(b"\x7fELF") and rebuilt.registers == cubin.registers > 0
    assert (mf.stats().compiles, mf.stats().disk_hits) == (before.compiles + 1, before.disk_hits + 1)


def test_each_architecture_has_its_own_entry(directory):
    source = 'extern "C" __global__ void one(int* x) { *x = 1; }'
    assert nvrtc.compile_cubin(source, 80).image != nvrtc.compile_cubin(source, 90).image


def test_an_unwritable_cache_warns_once(directory):
    directory.write_text("a file in the way stops even root, unlike permissions")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for factor in (0.4375, 0.3125):
            check(lambda x, factor=factor: x * factor, lambda x, factor=factor: x * factor, [randn(8)])
    assert ["MINIFUSER_CACHE_DIR" in str(warning.message) for warning in caught] == [True]


def test_a_full_disk_leaves_no_litter(directory, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert disk_cache.cached(["key"], lambda: b"kernel") == b"kernel"
    assert list(directory.iterdir()) == []


def test_the_oldest_entries_go_first(directory):
    for key in "abc":
        disk_cache.cached([key], lambda key=key: payload(key))
    for path in directory.iterdir():
        age = path.read_bytes()[-1]
        os.utime(path, (age, age))
    disk_cache.trim(500_000)
    assert sorted(path.read_bytes()[-1:] for path in directory.iterdir()) == [b"b", b"c"]


def test_the_default_directory_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("MINIFUSER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.directory() == tmp_path / "minifuser"


def test_without_cupy_import_works_and_the_error_names_the_fix():
    output = python("""
import sys
sys.modules["cupy"] = sys.modules["transformers"] = None
import minifuser as mf
from minifuser.devices.cuda import CudaDevice

try:
    CudaDevice(0)
except mf.SetupError as error:
    print(error)
""")
    assert "CuPy" in output
    assert "pip install" in output


def test_explain_works_without_nvrtc(monkeypatch):
    def missing():
        raise mf.SetupError("no NVRTC")

    monkeypatch.setattr(nvrtc, "library", missing)
    x = randn(4, 32)
    explanation = mf.FusionExecutorCache(build(lambda x: mf.softmax(x, 1), [x])).explain([x])
    assert explanation.segments[0].registers is None
    assert "unknown" in str(explanation)


def test_the_emulator_names_its_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    emulator._compiler.cache_clear()
    x = randn(8)
    with mf.emulate(), pytest.raises(mf.SetupError, match=r"install g\+\+"):
        mf.FusionExecutorCache(build(lambda x: x * 0.1875, [x])).runFusionWithInputs([x])
