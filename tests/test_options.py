"""`mf.Options` and `mf.configure`, through every way in."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.testing import assert_close

import minifuser as mf
from minifuser.nn.apex import ln_fwd
from minifuser.runtime.executor import Executor
from tests.support import build
from tests.support.tracing import lenient, values

STRICT = mf.Options(strict=True)


@pytest.fixture(autouse=True)
def restored():
    yield
    mf.configure(strict=False)


def unfusable(x):
    return torch.special.bessel_j0(x) + 1


def test_options_are_frozen_values():
    assert {STRICT: 1}[mf.Options(strict=True)] and mf.Options() != STRICT
    with pytest.raises(dataclasses.FrozenInstanceError):
        STRICT.strict = False


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mf.Options(strict="no"), "strict: expected True or False, got 'no'"),
        (lambda: mf.configure(strict=True, fast=True), "expected only .*'strict', got 'fast'"),
        (lambda: mf.jit(torch.sin, options=True), "expected mf.Options or a dict of its fields, got bool"),
    ],
)
def test_bad_options_are_named_and_change_nothing(call, message):
    with pytest.raises(mf.InputError, match=message):
        call()
    assert_close(mf.jit(unfusable)(values(3)), unfusable(values(3)))


@pytest.mark.parametrize("trace", [lenient, mf.jit], ids=["backend", "jit"])
def test_a_traced_function_follows_the_default(trace):
    traced, x = trace(unfusable), values(3)
    assert_close(traced(x), unfusable(x))
    mf.configure(strict=True)
    with pytest.raises(Exception, match=r"(?s)strict mode is on.*bessel_j0"):
        traced(x)
    mf.configure(strict=False)
    assert_close(traced(x), unfusable(x))


def test_options_that_are_passed_win():
    x = values(3)
    mf.configure(strict=True)
    assert_close(mf.jit(unfusable, options=mf.Options())(x), unfusable(x))
    assert_close(lenient(unfusable, options={"strict": 0})(x), unfusable(x))


def test_strict_jit_refuses_a_graph_break():
    @mf.jit(options={"strict": True})
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(mf.FusionError, match="strict mode is on, and jit cannot trace"):
        broken(values(3))


class Unfusable(torch.nn.Module):
    def forward(self, x):
        return unfusable(x)


@pytest.mark.parametrize("subject", [unfusable, Unfusable()], ids=["function", "module"])
def test_copies_pickles_and_wrappers_keep_their_options(subject):
    fused = mf.jit(subject, options=STRICT)
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), mf.jit(options=None)(fused)):
        with pytest.raises(mf.FusionError, match="bessel_j0"):
            other(values(3))


def test_nn_follows_the_default():
    x = values(4, 8, grad=True)
    norm = mf.nn.BatchNorm1d(8).to(x.device)
    mf.configure(strict=True)
    y = norm(x)
    with pytest.raises(mf.FusionError, match=r"strict mode is on.*differentiated again"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(mf.FusionError, match=r"strict mode is on.*a transform"):
        torch.vmap(norm)(x[None])
    assert norm.num_batches_tracked == 1


def test_options_reach_every_executor(monkeypatch):
    """Each way in has run before, so an executor that is cached under the wrong key would show."""
    x, weight, seen = values(4, 8), values(8), []
    traced = [lenient(lambda x: x.exp()), mf.jit(lambda x: x.exp())]
    ways_in = [
        lambda: mf.FusionExecutorCache(build(mf.exp, [x])).runFusionWithInputs([x]),
        lambda: mf.nn.functional.layer_norm(x, [8]),
        lambda: ln_fwd(x, weight, weight, 1e-5),
        lambda: traced[0](x),
        lambda: traced[1](x.t()),
    ]
    for way in ways_in:
        way()
    stock = Executor.call_for
    monkeypatch.setattr(Executor, "call_for", lambda self, inputs: seen.append(self) or stock(self, inputs))
    mf.configure(strict=True)
    for way in ways_in:
        way()
        assert seen.pop().recent.runtime.loaded.program.options == STRICT
