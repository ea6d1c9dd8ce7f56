"""Graphs that come from the disk cache, or from a file of `aot_compile`, behave as freshly traced ones do."""

import contextlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._functorch import config
from torch.testing import assert_close

import minifuser as mf
from minifuser.devices import disk_cache
from minifuser.tracing.aten import planning
from minifuser.tracing.dynamo import ahead_of_time
from tests.support import DEVICE, ROOT
from tests.support.second_process import check_layer, check_saved, layer, settle_attention
from tests.support.tracing import counted, lenient, strict, values

SUITES_CACHE = disk_cache.directory()


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Lists the stored graphs, of which there are none at first."""
    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path))
    with config.patch(enable_autograd_cache=True):
        yield lambda: sorted(tmp_path.glob("*.graph"))


@contextlib.contextmanager
def warm(hits, plans=False):
    """As in a second process. It may not trace; nor plan, without `plans`."""
    planners = ["minifuser.runtime.executor.build_program", "minifuser.tracing.dynamo.passes.plan_graph"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(planning._executors, clear=True))
        for name in ["minifuser.tracing.dynamo.compiling.trace", *([] if plans else planners)]:
            stack.enter_context(mock.patch(name, side_effect=AssertionError(name)))
        growth = stack.enter_context(counted())
        yield growth
    assert growth.graph_hits == hits


def saved(function, path, *inputs, **settings):
    with torch._dynamo.config.patch(enable_aot_compile=True):  # for torch 2.11
        lenient(function, **settings).aot_compile((inputs, {})).save_compiled_function(str(path))
    return path


def loaded(path):
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)


def test_a_fresh_process_neither_traces_nor_plans(tmp_path):
    settle_attention()
    check_layer(lenient(layer), trains=True)
    for name, trains in [("inference", False), ("training", True)]:
        check_saved(
            saved(layer, tmp_path / name, values(4, 8, grad=trains), values(8, 8, grad=trains)), trains
        )
    for kernel in SUITES_CACHE.glob("*.kernel"):  # some were loaded before this test
        with contextlib.suppress(FileExistsError):
            (tmp_path / kernel.name).symlink_to(kernel)
    command = [sys.executable, "-m", "tests.support.second_process", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split() == ["2"], result.stderr


def test_a_hit_gives_the_same_bits_and_counts():
    def function(x, weight, steps):
        steps.add_(1)
        with torch.autocast(DEVICE, torch.bfloat16):
            y = torch.nn.functional.dropout(x @ weight, 0.5) * torch.tensor([1.0, 2.0] * 4, device=DEVICE)
        return y, x[1:]

    def run():
        torch.manual_seed(0)
        x, weight, steps = values(4, 8, grad=True), values(8, 8, seed=1), values(1)
        with counted() as growth:
            y, view = lenient(function)(x, weight, steps)
            y.sum().backward()
        assert view._base is x
        return [y, view, x.grad, steps, growth.launches, growth.fallbacks]

    cold = run()
    with warm(hits=2):
        assert_close(run(), cold, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
@pytest.mark.filterwarnings("error:minifuser runs a graph without")
def test_a_loaded_graph_is_still_replayed_or_tuned(mode):
    def run():
        torch._dynamo.reset()
        fused = torch.compile(lambda x, w: (x @ w).tanh(), backend="minifuser", mode=mode)
        x, weight = values(4, 8, grad=True), values(8, 8, seed=1)
        for _ in range(4):
            assert_close(*(torch.autograd.grad(y.sum(), x) for y in (fused(x, weight), (x @ weight).tanh())))

    run()
    with warm(hits=2, plans=True):
        run()
        assert any(x.programs for x in planning._executors.values()) == ("autotune" in mode)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loaded_backward_pass_has_all_its_variants(dynamic):
    def function(x, weight):
        return (x @ weight).tanh() @ weight, x.sqrt()

    def check(fused, used, retains=False):
        x, weight = values(4, 8).abs().requires_grad_(), values(8, 8, seed=1)
        x.detach()[0] = used  # at 0, a gradient of zeros for the root would give NaN
        ours, theirs = (sum(y.sum() for y in f(x, weight)[: 1 + used]) for f in (fused, function))
        (expected,) = torch.autograd.grad(theirs, x)
        for is_last in [False] * retains + [True]:
            assert_close(torch.autograd.grad(ours, x, retain_graph=not is_last)[0], expected)

    check(lenient(function, dynamic=dynamic), used=1)
    with warm(hits=2, plans=True):
        fused = lenient(function, dynamic=dynamic)
        check(fused, used=1, retains=True)
        check(fused, used=0)
    with warm(hits=2):
        check(lenient(function, dynamic=dynamic), used=0)


def test_a_hit_keeps_the_guards_that_tracing_added_and_plans_other_sizes():
    def function(x):
        return x * 2

    def guarding(graph, *settings):
        assert graph.graph.find_nodes(op="placeholder")[0].meta["val"] > 6
        return planning.plan_graph(graph, *settings)

    with mock.patch("minifuser.tracing.dynamo.passes.plan_graph", guarding):
        lenient(function, dynamic=True)(values(8))
    with warm(hits=1, plans=True):
        fused = lenient(function, dynamic=True)
        for size in (8, 5000):
            assert_close(fused(values(size)), function(values(size)))
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        fused(values(4))


def test_loaded_functions_are_told_apart_by_compiled_autograd():
    functions = [lambda x: x * 2, lambda x: x * 3]
    for function in functions:
        with mock.patch("torch._functorch.aot_autograd.AOT_COUNTER", iter([0])):
            lenient(function)(values(8, grad=True))
    with warm(hits=2):
        inputs = [values(8, grad=True) for _ in functions]
        outputs = [lenient(function)(x) for function, x in zip(functions, inputs, strict=True)]
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        for y in outputs:
            y.sum().backward()
    assert [x.grad[0].item() for x in inputs] == [2, 3]


def test_a_loaded_graph_reads_the_tensors_that_its_module_holds():
    def check(seed):
        scale = values(8, seed=seed)
        torch._dynamo.mark_static_address(scale, guard=True)  # as Dynamo does for an optimizer's state
        assert_close(lenient(lambda x: x * scale)(values(8)), values(8) * scale)

    check(seed=1)
    with warm(hits=1):
        check(seed=2)


def update(a, b):
    a.add_(1)
    return b * 2


def check_overlapping_update(fused):
    fused(values(8), values(8))
    ours, theirs = values(9), values(9)
    with counted() as growth:
        assert_close([fused(ours[:8], ours[1:]), ours], [update(theirs[:8], theirs[1:]), theirs])
    assert growth.fallbacks == 1


def test_inputs_that_overlap_still_run_in_pytorch(tmp_path):
    check_overlapping_update(lenient(update))
    path = saved(update, tmp_path / "update", values(8), values(8))
    with warm(hits=1):
        check_overlapping_update(lenient(update))
        check_overlapping_update(loaded(path))


def test_an_error_of_an_op_is_still_raised():
    def function(x):
        return torch.linalg.inv(x)

    identity = torch.eye(2, device=DEVICE)
    lenient(function)(identity)
    with warm(hits=1):
        fused = lenient(function)
        assert_close(fused(identity), identity)
        with pytest.raises(torch.linalg.LinAlgError):
            fused(identity * 0)


def test_strict_mode_refuses_what_another_mode_stored(entries):
    def function(x):
        return torch.special.bessel_j0(x)

    lenient(function)(values(8))
    for _ in range(2):
        with pytest.raises(Exception, match="strict mode is on"):
            strict(function)(values(8))
    assert len(entries()) == 1


def test_a_damaged_or_foreign_entry_is_a_miss(entries):
    lenient(lambda x: x.t() @ x.t())(values(8, 8))
    (other,) = entries()
    x = values(8, 8)
    with mock.patch.object(disk_cache, "store_graph", wraps=disk_cache.store_graph) as store:
        lenient(lambda x: x @ x)(x)
    (path,), (key, payload) = set(entries()) - {other}, store.call_args.args
    whole = path.read_bytes()
    for damage in [
        lambda: path.write_bytes(whole[: len(whole) // 2]),
        lambda: path.write_bytes(whole[:-1] + b"?"),
        lambda: path.write_bytes(other.read_bytes()),
        lambda: disk_cache.store_graph(key, payload[:100]),
    ]:
        damage()
        with counted() as growth:
            assert_close(lenient(lambda x: x @ x)(x), x @ x)
        assert growth.graph_hits == 0
    with warm(hits=1):
        assert_close(lenient(lambda x: x @ x)(x), x @ x)


def test_a_saved_function_keeps_autocast_out_of_its_graph(tmp_path):
    def function(x):
        with torch.autocast(DEVICE, enabled=False):
            return x @ x

    x = values(8, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        path = saved(function, tmp_path / "product", x)
    fused = loaded(path)
    fused.disable_guard_check()  # they ask for the autocast state in which they were loaded
    with torch.autocast(DEVICE, torch.bfloat16):
        found = fused(x)
    assert_close(found, x @ x)


@pytest.mark.parametrize(("changed", "message"), [("build_key", "version"), ("describe_devices", "GPUs")])
def test_a_function_that_was_saved_elsewhere_is_refused(tmp_path, changed, message):
    path = saved(lambda x: x @ x, tmp_path / "product", values(8, 8))
    with mock.patch.object(ahead_of_time, changed), pytest.raises(mf.SetupError, match=message):
        loaded(path)
