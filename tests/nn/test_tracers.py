"""`mf.nn` under `torch.fx`, and beside a tracer in another thread."""

import contextlib
import copy
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import minifuser as mf
from minifuser.nn.huggingface import TransformersLayerNorm2d, TransformersRMSNorm
from tests.support import DEVICE
from tests.support.nn import NORMS, fused, pair, randomize, sample, step

functional = mf.nn.functional
MODULES = {
    **{name: lambda name=name: pair(name)[0] for name in NORMS},
    "tracking InstanceNorm2d": lambda: mf.nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
    "FusedLayerNorm": lambda: mf.nn.FusedLayerNorm(8),
    "FusedRMSNorm": lambda: mf.nn.FusedRMSNorm(8),
    "TransformersRMSNorm": lambda: TransformersRMSNorm(8, 1e-6, 1, "input"),
    "TransformersLayerNorm2d": lambda: TransformersLayerNorm2d(6),
}
SUBMODULES = ["BatchNorm2d", "InstanceNorm2d", "tracking InstanceNorm2d"]


@pytest.mark.parametrize("name", MODULES)
def test_a_symbolic_trace_stays_fused(name):
    model = nn.Sequential(randomize(MODULES[name]())).to(DEVICE)
    fallbacks = mf.stats().fallbacks
    traced = pickle.loads(pickle.dumps(symbolic_trace(copy.deepcopy(model))))
    assert mf.stats().fallbacks == fallbacks
    assert_close(traced.state_dict(), model.state_dict())
    for training in (True, False):
        with fused(), torch.set_grad_enabled(training):
            actual = step(traced.train(training), sample())
        with torch.set_grad_enabled(training):
            assert_close(actual, step(model.train(training), sample()), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in MODULES if name not in SUBMODULES])
def test_a_norm_alone_can_be_traced(name):
    module = randomize(MODULES[name]()).to(DEVICE)
    assert_close(symbolic_trace(module)(sample()), module(sample()), rtol=0, atol=0)


def test_a_traced_hook_runs_once():
    ours, theirs = (nn.Sequential(norm) for norm in pair("BatchNorm2d"))
    for model in (ours, theirs):
        model[0].register_forward_hook(lambda _module, _inputs, output: output * 2)
    assert_close(symbolic_trace(ours)(sample()), theirs(sample()))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_trace_of_norms_on_a_constant_changes_no_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.constant, self.norms = sample(), nn.ModuleList(pair(name)[0] for name in NORMS)

        def forward(self, x):
            return [x + norm(self.constant) for norm in self.norms]

    model, twin = Model(), Model()
    assert_close(symbolic_trace(model)(sample()), twin(sample()))
    assert_close(model.state_dict(), twin.state_dict())


def test_the_functions_can_be_traced():
    def function(x, rows, weight):
        y, mu, rsigma = functional.ln_fwd(rows, weight, weight, 1e-5)
        return (
            functional.layer_norm(x, x.shape[-1:], weight, weight),
            functional.rms_norm(x, [8], weight),
            functional.group_norm(x, 3),
            functional.batch_norm(x, None, None, training=True),
            functional.instance_norm(x),
            functional.ln_bwd(y, rows, mu, rsigma, weight),
        )

    inputs, traced = (sample(), sample(5, 8), sample(8)), symbolic_trace(function)
    with fused():
        assert_close(traced(*inputs), function(*inputs), rtol=0, atol=0)


def compile_with(pause):
    torch.compile(lambda x: x + 1, backend=lambda graph, _: (pause(), graph)[1])(torch.ones(1))


def export_with(pause):
    class Pausing(nn.Module):
        def forward(self, x):
            pause()
            return x + 1

    torch.export.export(Pausing(), (torch.ones(1),), strict=False)


@contextlib.contextmanager
def in_the_middle_of(trace):
    started, finished = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        tracing = pool.submit(trace, lambda: (started.set(), finished.wait()))
        tracing.add_done_callback(lambda _: started.set())
        started.wait()
        try:
            yield
        finally:
            finished.set()
        tracing.result()


@pytest.mark.parametrize("trace", [compile_with, export_with])
def test_a_tracer_in_another_thread_changes_nothing(trace):
    norms, x = [pair(name)[0] for name in ("LayerNorm", "BatchNorm2d")], sample()
    with in_the_middle_of(trace):
        for norm in norms:
            with fused():
                step(norm, x)
        before = mf.stats().fallbacks
        functional.layer_norm(x.to("meta"), [8])
        assert mf.stats().fallbacks == before + 1


def test_a_fallback_under_a_dispatch_mode_is_counted():
    before = mf.stats().fallbacks
    with FlopCounterMode(display=False):
        functional.layer_norm(sample(), [8])
    assert mf.stats().fallbacks == before + 1


TRACERS = {
    "make_fx": lambda module, x: make_fx(module)(x),
    "pre_dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "export": lambda module, x: torch.export.export(module, (x,), strict=False).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
}


@pytest.mark.parametrize("name", TRACERS)
@pytest.mark.parametrize(
    ("norm", "op"), [("LayerNorm", "layer_norm"), ("InstanceNorm2d", "(instance|batch)_norm")]
)
def test_a_tracer_sees_the_aten_op(name, norm, op):
    ours, theirs = pair(norm)
    ours(sample())  # so that there is a shortcut to take by mistake
    before = mf.stats()
    traced = TRACERS[name](ours, sample())
    assert mf.stats() == before
    assert re.search(op, traced.code)
    assert_close(traced(sample(seed=1)), theirs(sample(seed=1)))


def test_fx_refuses_a_subclass_whose_work_it_would_repeat():
    class Doubled(mf.nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * 2

    with pytest.raises(torch.fx.proxy.TraceError, match="Doubled overrides the forward"):
        torch.fx.symbolic_trace(torch.nn.Sequential(Doubled(4)))
