"""`FusionExecutorCache` and `FusionKernelRuntime`, as a user calls them."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.compiler.pipeline import build_program
from minifuser.scheduler.device import H100
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.specialize.signature import Context, describe
from tests.support import DEVICE, assert_within_contract, build, check_run, randn, to_device

holder = mf.KernelArgumentHolder.createKernelArgumentHolder


def norm(x, weight, eps):
    return mf.layer_norm(x, [0], weight, None, eps).output


def torch_norm(x, weight, eps):
    return F.layer_norm(x, x.shape[-1:], weight, None, eps)


def norm_inputs(rows=6, width=64):
    return [to_device(randn(rows, width)), to_device(randn(width, seed=1)), 1e-5]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def executor():
    return mf.FusionExecutorCache(build(norm, norm_inputs()))


def test_the_nvfuser_example():
    fusion = mf.Fusion()
    with mf.FusionGuard(fusion):
        x = mf.makeSymbolicTensor(4)
        fusion.addInput(x)
        result = mf.layer_norm(x, [67], None, None, 1e-5)
        fusion.addOutput(result.output)
        fusion.addOutput(result.mean)
        fusion.addOutput(result.invstd)

    fec = mf.FusionExecutorCache(fusion)
    inputs = [to_device(randn(2, 3, 5, 67))]
    outputs = fec.runFusionWithInputs(inputs)

    references, eager = (
        torch.native_layer_norm(x, [67], None, None, 1e-5) for x in (inputs[0].double(), *inputs)
    )
    for results in zip(outputs, references, eager, strict=True):
        assert_within_contract(*results, largest_term=1)
    assert fec.getMostRecentKernelRuntime().getMaybeHeuristicsFor(holder(inputs)) is not None


def test_what_is_compiled(executor):
    assert not executor.isCompiled(norm_inputs())
    assert executor.countRuntimes() == 0
    for query in (executor.getMostRecentKernelRuntime, executor.getMostRecentCode):
        with pytest.raises(mf.FusionError, match="has not run"):
            query()

    check_run(executor, torch_norm, norm_inputs())
    narrow, narrow_code = executor.getMostRecentKernelRuntime(), executor.getMostRecentCode()
    assert "__global__" in narrow_code
    assert executor.isCompiled(norm_inputs())
    assert executor.isCompiled(norm_inputs(rows=7))
    assert not executor.isCompiled(norm_inputs(width=2048))

    check_run(executor, torch_norm, norm_inputs(width=2048))
    assert executor.countRuntimes() == 2
    assert executor.getMostRecentCode() != narrow_code

    check_run(executor, torch_norm, norm_inputs(rows=7))
    assert executor.countRuntimes() == 2
    assert executor.getMostRecentKernelRuntime() is narrow


def test_additions_to_a_fusion_do_not_reach_its_executor():
    fusion = build(norm, norm_inputs())
    executor = mf.FusionExecutorCache(fusion)
    fusion.addOutput(fusion.inputs[0] + 1)
    check_run(executor, torch_norm, norm_inputs())


def test_an_executor_needs_a_whole_fusion():
    with pytest.raises(mf.GraphError, match="expected a Fusion, got function"):
        mf.FusionExecutorCache(norm)
    fusion = mf.Fusion()
    with mf.FusionGuard(fusion):
        fusion.addOutput(mf.makeSymbolicTensor(1) + 1)
    with pytest.raises(mf.GraphError, match="addInput"):
        mf.FusionExecutorCache(fusion)


BAD_INPUTS = {
    "too few": (lambda x, w, eps: [x, w], "expected 3, got 2"),
    "too many": (lambda x, w, eps: [x, w, eps, eps], "expected 3, got 4"),
    "no list": (lambda x, w, eps: x, "expected a list, got Tensor"),
    "rank": (lambda x, w, eps: [x[0], w, eps], r"input 0: expected rank 2, got shape \[64\]"),
    "dtype": (lambda x, w, eps: [x, w.half(), eps], "input 1: expected torch.float32, got torch.float16"),
    "device": (lambda x, w, eps: [x, w.to("meta"), eps], f"input 1: expected a tensor on {DEVICE}.*got meta"),
    "meta": (
        lambda x, w, eps: [x.to("meta"), w.to("meta"), eps],
        "expected CUDA tensors, got tensors on meta",
    ),
    "size": (lambda x, w, eps: [x, w[:60], eps], "weight.*(64.*60|60.*64)"),
    "size 1": (lambda x, w, eps: [x, w[:1], eps], "weight.*(64.*1|1.*64)"),
    "number": (lambda x, w, eps: [x, 1.0, eps], "input 1: expected a tensor, got float"),
    "None": (lambda x, w, eps: [x, None, eps], "input 1: expected a tensor, got NoneType"),
    "string": (lambda x, w, eps: [x, w, "1e-5"], "input 2: expected a number, got str"),
    "tensor": (lambda x, w, eps: [x, w, w], "input 2: expected a number, got Tensor"),
    "sparse": (lambda x, w, eps: [x.to_sparse(), w, eps], "input 0: expected a dense tensor"),
}


@pytest.mark.parametrize("fault", BAD_INPUTS)
def test_bad_inputs_are_named_and_leave_the_executor_usable(executor, fault):
    spoil, message = BAD_INPUTS[fault]
    for _ in ("cold", "warm"):
        with pytest.raises(mf.InputError, match=message):
            executor.runFusionWithInputs(spoil(*norm_inputs()))
        check_run(executor, torch_norm, norm_inputs())


def test_a_wrong_concrete_size_is_refused():
    executor = mf.FusionExecutorCache(build(norm, norm_inputs(), concrete=True))
    check_run(executor, torch_norm, norm_inputs())
    assert executor.getMostRecentKernelRuntime().getMaybeHeuristicsFor(holder(norm_inputs(rows=7))) is None
    with pytest.raises(mf.InputError, match=r"input 0: expected size 6 in dim 0, got shape \[7, 64\]"):
        executor.runFusionWithInputs(norm_inputs(rows=7))


def test_an_input_that_requires_grad_warns_in_grad_mode(executor):
    inputs = norm_inputs()
    executor.runFusionWithInputs(inputs)
    inputs[1].requires_grad_()
    with warnings.catch_warnings(action="error"), torch.no_grad():
        executor.runFusionWithInputs(inputs)
    with pytest.warns(UserWarning, match="input 1 requires grad.*not differentiable") as caught:
        (output,) = executor.runFusionWithInputs(inputs)
    assert caught[0].filename == __file__
    assert not output.requires_grad


def test_cpu_tensors_need_the_emulator(executor, monkeypatch):
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)
    inputs = [randn(6, 64), randn(64, seed=1), 1e-5]
    for _ in ("cold", "warm"):
        with pytest.raises(mf.SetupError, match=r"GPU.*mf\.emulate\(\).*MINIFUSER_EMULATE=1"):
            executor.runFusionWithInputs(inputs)
        with mf.emulate():
            (output,) = executor.runFusionWithInputs(inputs)
        torch.testing.assert_close(output, torch_norm(*inputs))


def test_stats_are_snapshots(tmp_path, monkeypatch, executor):
    executor.runFusionWithInputs(norm_inputs())
    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path))
    x = to_device(randn(8))
    before = mf.stats()
    for _ in range(3):
        mf.FusionExecutorCache(build(lambda x: x * 0.8125, [x])).runFusionWithInputs([x])
    after = mf.stats()
    assert (after.compiles, after.launches) == (before.compiles + 1, before.launches + 3)
    assert (after.disk_hits, after.fallbacks) == (before.disk_hits, before.fallbacks)


def test_heuristics_are_those_of_a_run_or_none(executor):
    x, weight, eps = inputs = norm_inputs()
    executor.runFusionWithInputs(inputs)
    runtime, before = executor.getMostRecentKernelRuntime(), mf.stats()
    others = {
        "width": norm_inputs(width=2048),
        "layout": [x.t().contiguous().t(), weight, eps],
        "alignment": [x.new_empty(6 * 64 + 1)[1:].view(6, 64), weight, eps],
        "dtype": [x.half(), weight, eps],
        "rank": [x[None], weight, eps],
        "count": [x, weight],
        "nothing": [],
        "size": [x, weight[:60], eps],
        "number": [1.0, weight, eps],
        "tensor": [x, weight, weight],
        "device": [x.to("meta"), weight.to("meta"), eps],
    }
    for _ in ("worked out", "remembered"):
        (schedule,) = runtime.getMaybeHeuristicsFor(holder(inputs))
        assert runtime.getMaybeHeuristicsFor(holder([*norm_inputs(rows=7)[:2], 0.5])) == (schedule,)
        assert [name for name, other in others.items() if runtime.getMaybeHeuristicsFor(holder(other))] == []
    assert mf.stats() == before
    assert executor.countRuntimes() == 1
    assert executor.explain(inputs).segments[0].schedule == schedule
    with pytest.raises(mf.InputError, match="expected a KernelArgumentHolder, got list"):
        runtime.getMaybeHeuristicsFor(inputs)


def test_explain_needs_no_memory_and_runs_nothing(executor):
    before = mf.stats()
    explanation = executor.explain([meta(4096, 1024), meta(1024), 1e-5])
    (segment,) = explanation.segments
    assert (segment.rows, segment.width, segment.launches) == (4096, 1024, 1)
    assert (segment.bytes_read, segment.bytes_written) == (4097 * 1024 * 4, 4096 * 1024 * 4)
    assert 0 < segment.registers <= 255
    assert "__global__" in segment.source
    assert str(segment.schedule) in str(explanation)
    assert mf.stats() == before
    assert executor.countRuntimes() == 0


def test_explain_gives_the_reason_for_each_cut():
    x = meta(512, 512)
    executor = mf.FusionExecutorCache(build(lambda x: mf.softmax(mf.softmax(x, 0), 1), [x]))
    explanation = executor.explain([x])
    _, *later = explanation.segments
    assert later
    assert all(segment.reason and segment.reason in str(explanation) for segment in later)


def test_results_do_not_depend_on_which_shape_came_first():
    calls = [norm_inputs(6, 64), norm_inputs(6, 2048), norm_inputs(6, 1200), norm_inputs(1, 64)]
    first, second = (mf.FusionExecutorCache(build(norm, calls[0])) for _ in range(2))
    forwards = [first.runFusionWithInputs(inputs)[0] for inputs in calls]
    backwards = [second.runFusionWithInputs(inputs)[0] for inputs in reversed(calls)]
    assert all(map(torch.equal, forwards, reversed(backwards)))


def distinct_kernels(fn, calls):
    """The sources that an executor would compile for these calls, each of which must take one kernel."""
    fusion, programs, sources = build(fn, calls[0]), [], {}
    for inputs in calls:
        signature = describe(inputs, ()), Context(inputs[0].device, frozenset())
        program = next((program for program in programs if program.bind(signature) is not None), None)
        if program is None:
            programs.append(program := build_program(fusion, signature, H100, pick_schedule, mf.Options()))
        bindings = program.bind(signature)
        schedules = program.schedules(bindings)
        if (program, schedules) not in sources:
            (kernel,) = program.kernels(bindings, schedules)
            sources[program, schedules] = kernel.source
    return set(sources.values())


@pytest.mark.parametrize("width", [67, 1024, 4096])
def test_all_row_counts_share_a_few_kernels(width):
    calls = [[meta(rows, width), meta(width), 1e-5] for rows in range(1, 2049)]
    assert len(distinct_kernels(norm, calls)) <= 4


@pytest.mark.parametrize(
    ("rows", "dtype"), [(8, torch.float32), (4096, torch.bfloat16), (1 << 18, torch.bfloat16)]
)
def test_all_softmax_widths_share_64_kernels(rows, dtype):
    calls = [[meta(rows, width, dtype=dtype)] for width in range(1, 4097)]
    assert len(distinct_kernels(lambda x: mf.softmax(x, 1), calls)) <= 64


def test_scalars_compile_nothing(executor):
    x, weight, _ = norm_inputs(rows=2)
    executor.runFusionWithInputs([x, weight, 0.0])
    before = mf.stats()
    for step in range(1000):
        (output,) = executor.runFusionWithInputs([x, weight, step / 1000])
    torch.testing.assert_close(output, torch_norm(x, weight, 0.999))
    assert (mf.stats().compiles, mf.stats().disk_hits) == (before.compiles, before.disk_hits)
    assert executor.countRuntimes() == 1


def backward(dy, x, mean, rstd, weight):
    return mf.layer_norm_backward(dy, x, [0], mean, rstd, weight, weight)


def backward_inputs(rows, width, device):
    shapes = [(rows, width), (rows, width), (rows, 1), (rows, 1), (width,)]
    return [torch.ones(shape, device=device) for shape in shapes]


@pytest.mark.parametrize("width", [67, 1024, 12288])
def test_backward_reads_its_inputs_once_and_stores_only_its_outputs(width):
    inputs = backward_inputs(16384, width, "meta")
    explanation = mf.FusionExecutorCache(build(backward, inputs)).explain(inputs)
    assert sum(segment.bytes_read for segment in explanation.segments) == sum(x.nbytes for x in inputs)
    assert sum(segment.bytes_written for segment in explanation.segments) == (16384 + 2) * width * 4


@pytest.mark.gpu
def test_backward_allocates_no_full_size_temporary():
    inputs = backward_inputs(16384, 1024, "cuda")
    executor = mf.FusionExecutorCache(build(backward, inputs))
    torch.cuda.reset_peak_memory_stats()
    outputs = executor.runFusionWithInputs(inputs)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < outputs[0].nbytes / 4
