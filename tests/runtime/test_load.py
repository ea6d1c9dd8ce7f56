"""Long runs, scarce resources, limits and hostile text."""

import functools
import gc
import itertools
import operator
import random
import resource
import sys
from pathlib import Path

import pytest
import torch

import minifuser as mf
from minifuser.devices import disk_cache
from minifuser.ir import primitives
from minifuser.ir.fusion import MAX_RANK
from minifuser.runtime import executor as executors
from minifuser.scheduler.schedule import Grid, Reread, Schedule
from tests.support import DEVICE, build, check, check_run, randn, to_device
from tests.support.executors import backward, backward_inputs, capture, executor_for, norm, torch_norm


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize(
    ("sizes", "repeats", "limit"),
    [
        pytest.param(range(5, 25), 2, 32, id="800 calls over 400 shapes"),
        pytest.param(range(33, 133), 10, None, id="100000 calls over 10000 shapes", marks=pytest.mark.gpu),
    ],
)
def test_many_shapes_leave_memory_flat(monkeypatch, sizes, repeats, limit):
    if limit:
        monkeypatch.setattr(executors, "MAX_SIGNATURES", limit)
    shapes = list(itertools.product(sizes, sizes))
    random.Random(0).shuffle(shapes)
    memory = to_device(randn(sizes[-1] ** 2 * 8))

    def inputs(a, b):
        return [memory.as_strided((a, b, 8), (b * 8, 8, 1))]

    executor = executor_for(norm, inputs(2, 2))

    def memory_after(shapes):
        for shape in shapes:
            given = inputs(*shape)
            for _ in range(repeats):
                executor.runFusionWithInputs(given)
            assert len(executor._executor.calls) <= executors.MAX_SIGNATURES
        executor._executor.calls.clear()  # it is bounded, and how full it is would hide a leak elsewhere
        gc.collect()
        device = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if DEVICE == "cuda" else ()
        return sys.getallocatedblocks(), resident_bytes(), device

    # The first half takes in the extremes, so that the second finds its kernels.
    half = len(shapes) // 2
    objects, resident, device = memory_after([(size, size) for size in sizes] + shapes[:half])
    later_objects, later_resident, later_device = memory_after(shapes[half:])
    assert later_objects - objects < half  # less than one for each new shape
    assert later_resident - resident < 16 << 20
    assert later_device == device
    assert executor.countRuntimes() <= 8
    check_run(executor, torch_norm, inputs(*shapes[0]))


def test_plans_and_kernels_are_evicted_and_come_back(monkeypatch):
    for name in ("MAX_SIGNATURES", "MAX_PROGRAMS", "MAX_RUNTIMES"):
        monkeypatch.setattr(executors, name, 2)
    layouts = [to_device(x) for x in (randn(6, 64), randn(1, 64), randn(64, 6).t())]
    executor = executor_for(norm, layouts[:1])
    for x in layouts * 2:
        assert not executor.isCompiled([x])
        check_run(executor, torch_norm, [x])
        assert (
            max(len(executor._executor.calls), len(executor._executor.programs), executor.countRuntimes())
            <= 2
        )


def test_the_disk_cache_trims_itself(monkeypatch, tmp_path):
    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 20_000)
    for key in range(1000):
        disk_cache.cached([str(key)], lambda: bytes(1000), counted=False)
    assert 0 < len(list(tmp_path.iterdir())) < 200  # only some writes trim


@pytest.mark.gpu
def test_a_captured_graph_outlives_its_plan_and_its_executor(monkeypatch):
    for name in ("MAX_SIGNATURES", "MAX_PROGRAMS", "MAX_RUNTIMES"):
        monkeypatch.setattr(executors, name, 2)
    inputs = backward_inputs(64, 256)
    executor = executor_for(backward, inputs)
    graph, outputs = capture(executor, inputs)
    for x in inputs:
        x.normal_()
    expected = executor.runFusionWithInputs(inputs)
    for shape in [(1, 256), (64, 255)]:
        executor.runFusionWithInputs(backward_inputs(*shape))
    assert not executor.isCompiled(inputs)
    del executor
    gc.collect()
    torch.cuda.empty_cache()
    graph.replay()
    assert all(map(torch.equal, outputs, expected))


@pytest.mark.gpu
def test_out_of_memory_is_torchs_error_and_leaves_the_executor_usable():
    x = to_device(randn(4, 1024))
    executor = check(norm, torch_norm, [x])
    terabyte = x[:1].expand(2**28, 1024)
    for _ in range(2):  # when it plans, and when it has the plan
        with pytest.raises(torch.OutOfMemoryError):
            executor.runFusionWithInputs([terabyte])
    check_run(executor, torch_norm, [x])
    check_run(executor, torch_norm, [terabyte[:8]])


@pytest.mark.gpu
def test_a_cooperative_kernel_shares_the_gpu_with_busy_streams():
    """A grid barrier would hang here if its blocks were not all resident, or if two grids shared its word."""
    schedule = Schedule(hold=Reread()).split(lanes=512, items=2, vector=4, blocks=Grid())
    x, square = torch.randn(2, 2**22, device="cuda"), torch.randn(4096, 4096, device="cuda")
    executor = executor_for(norm, [x], heuristic=lambda *_: schedule)
    (expected,) = check_run(executor, torch_norm, [x])
    assert "grid_barrier" in executor.getMostRecentCode()
    busy, *ours = (torch.cuda.Stream() for _ in range(3))
    outputs = []
    torch.cuda.synchronize()
    for _ in range(10):
        with torch.cuda.stream(busy):
            (square @ square).sin_()
        for stream in ours:
            with torch.cuda.stream(stream):
                outputs += executor.runFusionWithInputs([x])
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)


def test_the_highest_rank_runs_and_the_next_is_refused():
    x = randn(*[1, 2, 1, 1] * (MAX_RANK // 4))
    check(lambda x: mf.softmax(x, 5), lambda x: x.softmax(5), [x], launches=1)
    with mf.FusionGuard(mf.Fusion()):
        for make in (mf.makeSymbolicTensor, lambda rank: mf.makeConcreteTensor([1] * rank)):
            with pytest.raises(mf.GraphError, match=f"{MAX_RANK}.*got {MAX_RANK + 1}"):
                make(MAX_RANK + 1)
    with pytest.raises(mf.GraphError, match=f"reshape: expected at most {MAX_RANK} dims"):
        executor_for(lambda x: mf.reshape(x, [1] * MAX_RANK + [-1]), [x])


def test_more_operands_than_one_kernel_takes():
    def total(*terms):
        return functools.reduce(operator.add, terms)

    check(total, total, [randn(8, seed=n).round() for n in range(300)], launches=16)


def test_an_int_beyond_64_bits_is_refused_on_a_cold_and_a_warm_call():
    x = to_device(torch.arange(4))
    executor = executor_for(operator.add, [x, 1])
    for _ in range(2):
        with pytest.raises(mf.InputError, match="input 1: expected an int that fits int64"):
            executor.runFusionWithInputs([x, 2**63])
        assert executor.runFusionWithInputs([x, 1])[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "message",
    [
        "'); raise SystemExit('marker') #",
        '"""\nraise SystemExit("marker")\n"""\\',
        "*/ }\n#error marker\n/*",
        "{marker} {0} %s {{ 1 / 0 }} {% marker %}",
    ],
    ids=["quote", "lines", "cuda", "templates"],
)
def test_a_message_never_becomes_code(message):
    x = to_device(randn(8))
    fusion = build(lambda x: primitives.require(x, x.shape[0], "<", 9, message) + 1, [x])
    rebuilt = {}
    exec(str(fusion), rebuilt)
    for each in (fusion, rebuilt["fusion"]):
        executor = mf.FusionExecutorCache(each)
        check_run(executor, lambda x: x + 1, [x])
        assert "marker" not in executor.getMostRecentCode() + executor.explain([x]).dot
        with pytest.raises(mf.InputError) as caught:
            executor.runFusionWithInputs([to_device(randn(9))])
        assert str(caught.value).startswith(message)
