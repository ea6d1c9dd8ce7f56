"""The emulator earns its trust: a kernel passes, and fails once one barrier, mask or wait is taken out."""

import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

import minifuser as mf
from minifuser.devices.emulator import Emulator
from minifuser.runtime import executor
from minifuser.scheduler.device import TINY
from minifuser.scheduler.schedule import Cluster, Grid, Reread, Resident, Schedule, Shared, Spans
from tests.support import DEVICE, ROOT, assert_within_contract, build, randn

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not shutil.which("g++"), reason="needs g++")

# Each leaves threads past the last row and past the last column of a 5 x 328 input.
BLOCK = Schedule().split(lanes=64, teams=2, items=2, vector=4)
STAGED = BLOCK._replace(hold=Shared(), walk=Resident(prefetch=1))
CLUSTER = BLOCK.split(items=1, blocks=Cluster(2))
GRID = BLOCK.split(teams=4, items=1, blocks=Grid())._replace(hold=Reread())  # two tiles, two blocks to each
SPANS = Schedule(hold=Shared(), mover=Spans()).split(lanes=32, teams=4, items=12)

WRONG_VALUES = "differ; at"


class Fault(NamedTuple):
    schedule: Schedule
    pattern: str
    replacement: str
    symptom: str


FAULTS = {
    "no block barrier": Fault(BLOCK, r"__syncthreads\(\);", "", WRONG_VALUES),
    "no column mask": Fault(BLOCK, r"col < p\.width", "true", "a read outside the tensors"),
    "no row mask": Fault(BLOCK, r"row < p\.rows", "true", "a read outside the tensors"),
    "no wait for copies": Fault(STAGED, r"wait_for_copies<[^>]*>\(\);", "", WRONG_VALUES),
    "a wait for too few copies": Fault(STAGED, r"wait_for_copies<[^>]*>", "wait_for_copies<9>", WRONG_VALUES),
    "no wait for the cluster": Fault(CLUSTER, r"wait_for_peers\(.*\);", "", WRONG_VALUES),
    "no opening of the cluster": Fault(CLUSTER, r"open_cluster_barriers\(.*\);", "", "not set up"),
    "no grid barrier": Fault(GRID, r"grid_barrier\(\);", "", WRONG_VALUES),
    "no barrier after a span's fetch": Fault(
        SPANS, r"(copies<.*>\(\);)\s*__syncthreads\(\);", r"\1", WRONG_VALUES
    ),
    "no barrier before its flush": Fault(SPANS, r"__syncthreads\(\);\s*flush", "flush", WRONG_VALUES),
    "no end to a span": Fault(SPANS, r"at \+ RUN <= count", "true", "a write outside the outputs"),
    "no store": Fault(BLOCK, r"write_global<.*\);", "", WRONG_VALUES),
    "a store past the end": Fault(BLOCK, r"p\.out0\b", "(p.out0 + 4)", "a write outside the outputs"),
    "a store to an input": Fault(BLOCK, r"p\.out0\b", "((float*)p.in0)", "a write outside the outputs"),
    "a misaligned load": Fault(BLOCK, r"p\.in0\b", "(p.in0 + 1)", "a misaligned access"),
    "an underrun of shared memory": Fault(
        BLOCK, r"shared_memory\(\)", "(shared_memory() - 512)", "outside shared memory"
    ),
    "a barrier under a condition": Fault(
        BLOCK,
        r"__syncthreads\(\);",
        "if (threadIdx.x) __syncthreads();",
        "a barrier that not all threads reach",
    ),
}


class Faulty(Emulator):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def compile(self, source, entries):
        hardware, end, portable = source.partition("\n#endif\n\n")  # the emulator has twins of the first part
        portable, count = re.subn(self.fault.pattern, self.fault.replacement, portable)
        if not count:
            pytest.fail(f"{self.fault.pattern!r} is no longer in the kernel:\n{portable}")
        return super().compile(hardware + end + portable, entries)


def check_softmax(monkeypatch, schedule, device):
    monkeypatch.setattr(executor, "open_device", lambda _: device)
    x = randn(5, 328)
    fusion = build(lambda x: mf.softmax(x, 1), [x])
    with mf.emulate():
        runner = mf.FusionExecutorCache(fusion, heuristic=lambda *_: schedule, device_model=TINY)
        (output,) = runner.runFusionWithInputs([x])
    assert_within_contract(output, x.double().softmax(1), x.softmax(1))
    return output


@pytest.mark.parametrize("schedule", [BLOCK, STAGED, CLUSTER, GRID, SPANS], ids=str)
def test_a_whole_kernel_gives_the_same_bits_in_any_order_of_threads(monkeypatch, schedule):
    device, outputs = Emulator(), []
    for seed in range(4):
        device.seed = seed
        outputs.append(check_softmax(monkeypatch, schedule, device))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_shows_in_any_order_of_threads(monkeypatch, name):
    fault = FAULTS[name]
    device = Faulty(fault)
    for seed in range(4):
        device.seed = seed
        with pytest.raises((AssertionError, mf.FusionError), match=fault.symptom) as caught:
            check_softmax(monkeypatch, fault.schedule, device)
        assert not isinstance(caught.value, mf.CompileError)


SHORT_OF_MEMORY = """
import resource, torch, minifuser as mf
from minifuser.scheduler.schedule import Cluster, Reread, Schedule
from tests.support import build

x, base = torch.ones(1, 1 << 16), Schedule(hold=Reread())
fusion = build(lambda x: mf.sum(x, 1), [x])
few, many = (
    mf.FusionExecutorCache(fusion, heuristic=lambda *_, s=s: s)
    for s in (base.split(lanes=32), base.split(lanes=1024, blocks=Cluster(8)))
)
for executor in (few, many):
    executor._executor.call_for([x])
few.runFusionWithInputs([x])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in (100, 500, 2048):  # MiB, where the stacks alone take 2048
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), resource.RLIM_INFINITY))
    try:
        many.runFusionWithInputs([x])
    except mf.FusionError as error:
        print(error)
    assert len(bytearray(50 << 20)) and few.runFusionWithInputs([x])[0] == 1 << 16
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
assert many.runFusionWithInputs([x])[0] == 1 << 16
"""


def test_too_little_memory_for_stacks_is_an_error_that_the_process_survives():
    result = subprocess.run(
        [sys.executable, "-c", SHORT_OF_MEMORY],
        cwd=ROOT,
        env=os.environ | {"MINIFUSER_EMULATE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("too little memory for the stacks of 8192 threads") == 3
