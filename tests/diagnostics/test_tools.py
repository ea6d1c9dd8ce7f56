"""The command line, failure reports, logging, dumps, pictures and kernel names."""

import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

import minifuser as mf
from minifuser.__main__ import main
from minifuser.compiler import pipeline
from minifuser.devices import disk_cache, nvrtc
from minifuser.runtime import executor as executors
from minifuser.scheduler.device import TINY
from minifuser.scheduler.schedule import Schedule
from minifuser.specialize.signature import describe
from tests.support import randn, to_device
from tests.support.executors import executor_for, norm, write


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def raising(error):
    def fail(*_):
        raise error

    return fail


def two_softmaxes(x):
    return mf.softmax(mf.softmax(x, 0), 1)


def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    assert re.search(r"ok +self-test", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:minifuser cannot write")
def test_doctor_names_each_fix(cache, capsys, monkeypatch):
    cache.write_text("a file in the way")
    monkeypatch.setattr(nvrtc, "library", raising(mf.SetupError(nvrtc.INSTALL_ADVICE)))
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"FAILED +cache .*\s+Set MINIFUSER_CACHE_DIR", output)
    assert re.search(r"NVRTC .*pip install", output)


def test_cache_clear_deletes_only_our_entries(cache, capsys):
    assert main(["cache", "info"]) == 0
    assert "0 entries" in capsys.readouterr().out
    for key in "ab":
        disk_cache.cached([key], lambda: b"kernel", counted=False)
    disk_cache.save_script("pass")
    others = {cache / name for name in ("notes.txt", "linux.kernel", "reproduce_it.py")}
    for path in others:
        path.write_text("not ours")
    assert main(["cache", "info"]) == 0
    assert f"{cache}: 3 entries" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    disk_cache.trim(0)
    assert set(cache.iterdir()) == others


def script_of(error):
    return Path(str(error).rpartition("script: ")[2]).read_text()


@pytest.mark.parametrize("method", ["runFusionWithInputs", "explain"])
@pytest.mark.parametrize("stage", ["segment", "generate"])
def test_a_fault_comes_with_a_script_that_reproduces_it(monkeypatch, stage, method):
    inputs = [
        to_device(randn(13, 9, dtype=torch.float16)[1:, :8].t()),
        torch._neg_view(to_device(randn(1, 12)).expand(8, 12)),
        torch.tensor(2.0),
        0.5,
        4,
    ]
    executor = executor_for(
        lambda x, y, z, scale, n: mf.reshape(x * y * z * scale, [n, -1]), inputs, device_model=TINY
    )
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, stage, raising(KeyError("planted")))
        with pytest.raises(mf.CompileError, match="KeyError: 'planted'") as caught:
            getattr(executor, method)(inputs)
        assert isinstance(caught.value.__cause__, KeyError)
        script = script_of(caught.value)
        with pytest.raises(mf.CompileError, match="planted"):
            exec(script, {})
    exec(script, rebuilt := {})
    assert describe(rebuilt["inputs"], [4]) == describe(inputs, [4])
    assert rebuilt["executor"].getMostRecentCode() == executor.explain(inputs).segments[0].source


def test_a_script_keeps_the_overlap_of_inputs(monkeypatch):
    x = to_device(randn(8, 8))
    executor = executor_for(lambda x, y: write(x + y, x), [x, x])
    with monkeypatch.context() as patch, pytest.raises(mf.CompileError, match="planted") as caught:
        patch.setattr(executors, "LoadedProgram", raising(mf.CompileError("planted")))
        executor.runFusionWithInputs([x, x.t()])
    exec(script_of(caught.value), rebuilt := {})
    assert rebuilt["executor"]._executor.signature(rebuilt["inputs"]) == executor._executor.signature(
        [x, x.t()]
    )


def test_a_script_that_cannot_be_saved_is_in_the_message(cache, monkeypatch):
    cache.write_text("a file in the way")
    monkeypatch.setattr(pipeline, "segment", raising(AssertionError()))
    x = torch.empty(4, 8, device="meta")
    with pytest.raises(mf.CompileError, match=r"(?s)mf\.Fusion\(\).*explain\(inputs\)"):
        executor_for(norm, [x]).explain([x])


@pytest.mark.parametrize(
    "error",
    [
        mf.InputError("bad"),
        mf.SetupError("missing"),
        MemoryError(),
        torch.OutOfMemoryError("full"),
        RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_other_errors_are_not_blamed_on_the_compiler(cache, monkeypatch, error):
    monkeypatch.setattr(executors, "LoadedProgram", raising(error))
    x = to_device(randn(6, 64))
    with pytest.raises(type(error)) as caught:
        executor_for(norm, [x]).runFusionWithInputs([x])
    assert caught.value is error
    assert not cache.exists()


def test_the_log_says_what_changed(caplog):
    def heuristic(problem, _):
        return Schedule().split(lanes=32, teams=4, items=-(-problem.width // 32))

    def logged(x):
        caplog.clear()
        executor.runFusionWithInputs([to_device(x)])
        return caplog.text

    caplog.set_level(logging.INFO, "minifuser")
    executor = executor_for(norm, [randn(6, 64)], heuristic=heuristic)
    assert "the first call" in logged(randn(6, 64))
    assert logged(randn(6, 64)) == logged(randn(10, 64)) == ""
    assert "segment 0 items 2 -> 4\n" in logged(randn(6, 128))
    assert ": input 0 address mod 16 0 -> 4\n" in logged(randn(385)[1:].view(6, 64))
    assert ": input 0 strides [64, 1] -> [1, 6]\n" in logged(randn(64, 6).t())


def test_one_switch_dumps_every_stage(monkeypatch, tmp_path):
    monkeypatch.setenv("MINIFUSER_DUMP", str(tmp_path / "dump"))
    x = to_device(randn(64, 64))
    executor = executor_for(two_softmaxes, [x])
    for _ in range(2):
        executor.runFusionWithInputs([x])
    (folder,) = (tmp_path / "dump").iterdir()
    script, graph, segments, bodies, schedules, *kernels = (x.read_text() for x in sorted(folder.iterdir()))
    exec(script, rebuilt := {})
    assert "\n".join(kernels) == executor.getMostRecentCode() == rebuilt["executor"].getMostRecentCode()
    assert graph.count("= reduce(") == bodies.count("= reduce(") == 4
    assert not re.search("object at 0x", graph + segments + bodies + schedules)
    for report in executor.explain([x]).segments:
        assert report.reason in segments
        assert str(report.schedule) in schedules


@pytest.fixture
def explanation():
    x = torch.empty(64, 64, device="meta")
    return executor_for(two_softmaxes, [x]).explain([x])


def test_the_graph_leads_from_input_to_output_through_each_segment(explanation):
    dot = explanation.dot
    assert dot.count("subgraph cluster") == len(explanation.segments) > 1
    labels, edges = dict(re.findall(r'(\w+) \[label="(.*?)"', dot)), re.findall(r"(\w+) -> (\w+)", dot)
    starts, ends = map(set, zip(*edges, strict=True))
    assert starts | ends == set(labels)
    assert [labels[name] for name in starts - ends] == [r"input 0\nfloat32 [64, 64]"]
    assert [labels[name] for name in ends - starts] == [r"output 0\nfloat32 [64, 64]"]
    assert {"amax over [0]", "exp", "sum over [1]"} <= set(labels.values())


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_pictures(explanation, tmp_path):
    explanation.draw(tmp_path / "graph.png")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    assert "segment 1" in explanation._repr_svg_()
    with pytest.raises(mf.SetupError, match="no 'docx' picture"):
        explanation.draw(tmp_path / "graph.docx")


def test_without_graphviz_there_is_text(explanation, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    explanation.draw(tmp_path / "graph.dot")
    assert (tmp_path / "graph.dot").read_text() == explanation.dot
    assert explanation._repr_svg_() is None
    with pytest.raises(mf.SetupError, match="Install Graphviz"):
        explanation.draw(tmp_path / "graph.svg")


@pytest.mark.parametrize(
    ("fused", "name"),
    [
        (norm, r"minifuser_inner_\w*rsqrt"),
        (lambda x: mf.softmax(x, 0), r"minifuser_outer_\w*exp\w*"),
        (lambda x: mf.argmax(x, 1), r"minifuser_inner_argmax"),
        (lambda x: mf.tanh(x) * 2, r"minifuser_pointwise_tanh"),
        (lambda x: x * x + 1, r"minifuser_pointwise_add_mul"),
        (lambda x: x.to(torch.float16), r"minifuser_pointwise_copy"),
    ],
)
def test_a_kernel_is_named_after_its_main_ops(fused, name):
    x = torch.empty(6, 64, device="meta")
    (segment,) = executor_for(fused, [x]).explain([x]).segments
    assert re.fullmatch(name, segment.name)
    assert f" {segment.name}(" in segment.source


@pytest.mark.gpu
def test_the_profiler_shows_that_name():
    x = to_device(randn(6, 64))
    executor = executor_for(norm, [x])
    executor.runFusionWithInputs([x])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        executor.runFusionWithInputs([x])
        torch.cuda.synchronize()
    assert executor.explain([x]).segments[0].name in {event.name for event in profile.events()}
