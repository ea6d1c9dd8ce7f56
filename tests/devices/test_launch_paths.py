"""The ways to compile and launch that an sm_90 GPU with a full installation never takes by itself."""

import sys
from types import SimpleNamespace

import pytest
import torch

import minifuser as mf
from minifuser import doctor
from minifuser.devices import cuda, nvrtc
from minifuser.runtime import executor
from minifuser.scheduler.device import model_for
from tests.support import build, check_run, randn, to_device
from tests.support.schedules import CASES, layer_norm, layer_norm_backward

bf16 = torch.bfloat16
CACHED = (cuda.device_model, cuda._bindings, cuda._has_bindings)


@pytest.fixture(autouse=True)
def nothing_remembered():
    for function in CACHED:
        function.cache_clear()
    yield
    for function in CACHED:
        function.cache_clear()


def hide_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)


def pretend_gpu(monkeypatch, architecture):
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(name="GPU", major=major, minor=minor, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)


class PortableDevice(cuda.CudaDevice):
    """A newer GPU refuses an older one's cubin, but its driver compiles that GPU's PTX."""

    def compile(self, source, entries):
        library, _ = nvrtc.library()
        program = library.createProgram(source, "minifuser.cu", [], [])
        options = [option for option in nvrtc.OPTIONS if not option.startswith("--ptxas")]
        library.compileProgram(program, [*options, f"--gpu-architecture=compute_{self.model.architecture}"])
        ptx = library.getPTX(program)
        library.destroyProgram(program)
        return ptx.encode() if isinstance(ptx, str) else ptx


@pytest.fixture(params=["plain_launch", "sm_80", "no_bindings"])
def device(request, monkeypatch):
    index, kind = torch.cuda.current_device(), cuda.CudaDevice
    if request.param == "plain_launch":
        cuda.device_model(index)  # it keeps its clusters
        monkeypatch.setattr(cuda, "_has_bindings", lambda: False)
    elif request.param == "no_bindings":
        hide_bindings(monkeypatch)
    else:
        import cupy

        major, minor = nvrtc.library()[0].getVersion()
        if cupy.cuda.runtime.driverGetVersion() < 1000 * major + 10 * minor:
            pytest.skip("the driver is too old for this NVRTC's PTX")
        model, kind = model_for(80, cuda.device_model(index).sms), PortableDevice
        monkeypatch.setattr(cuda, "device_model", lambda _: model)
    device = kind(index)
    assert request.param == "plain_launch" or device.model.max_cluster == 1
    monkeypatch.setattr(executor, "open_device", lambda _: device)
    return device


def to_fp8(x):
    return x.to(torch.float8_e4m3fn).to(torch.float32), x.to(torch.float8_e5m2).to(torch.float32)


PROBLEMS = {
    "forward": lambda: layer_norm(512, 1024, bf16),
    "wide_forward": lambda: layer_norm(128, 65536, bf16),
    "few_long_rows": lambda: layer_norm(2, 1_000_001, torch.float32),
    "outer": lambda: layer_norm(128, 1500, torch.float32, transposed=True),
    "backward": lambda: layer_norm_backward(1024, 1023, bf16),
    "wide_backward": lambda: layer_norm_backward(128, 20000, torch.float32),
    "softmax": lambda: CASES["softmax_long"],
    "fp8": lambda: (to_fp8, to_fp8, [randn(64, 256) * 8]),
}
IN_CLUSTERS = ("wide_forward", "wide_backward")  # where a GPU has them


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_results_are_right_and_replay_in_a_graph(device, name):
    fused, formula, inputs = PROBLEMS[name]()
    inputs = list(map(to_device, inputs))
    runner = mf.FusionExecutorCache(build(fused, inputs))
    outputs = check_run(runner, formula, inputs, largest_term=16)
    assert device._modules
    if name in IN_CLUSTERS:
        (schedule, *_) = runner.getMostRecentKernelRuntime()._schedules
        assert (schedule.cluster > 1) == (device.model.max_cluster > 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = runner.runFusionWithInputs(inputs)
    graph.replay()
    torch.testing.assert_close(replayed, outputs, rtol=0, atol=0)


@pytest.mark.parametrize("name", IN_CLUSTERS)
def test_no_cluster_is_picked_without_bindings(name, monkeypatch):
    fused, _, inputs = PROBLEMS[name]()

    def largest_cluster():
        for function in CACHED:
            function.cache_clear()
        runner = mf.FusionExecutorCache(build(fused, inputs), device_model=cuda.device_model(0))
        return max(segment.schedule.cluster for segment in runner.explain(inputs).segments)

    pretend_gpu(monkeypatch, 90)
    assert largest_cluster() > 1
    hide_bindings(monkeypatch)
    assert largest_cluster() == 1


def test_an_nvrtc_older_than_the_gpu_advises_an_upgrade(monkeypatch):
    architecture = max(nvrtc.library()[0].getSupportedArchs()) + 10
    advice = f"older than this GPU.*sm_{architecture}.*Upgrade"
    with pytest.raises(mf.SetupError, match=advice):
        nvrtc.compile_cubin('extern "C" __global__ void nothing() {}', architecture)
    pretend_gpu(monkeypatch, architecture)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(mf.SetupError, match=advice):
        doctor._nvrtc()
