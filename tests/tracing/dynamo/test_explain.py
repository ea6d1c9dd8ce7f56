"""`mf.explain` runs the function, and leaves no trace of it."""

import collections
import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import minifuser as mf
from tests.support import DEVICE

CALLS = 0
TOTAL = torch.zeros(4, device=DEVICE)


def ones():
    return torch.ones(4, device=DEVICE)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_optimizer_takes_no_step(earlier_steps):
    weight = nn.Parameter(ones())
    weight.grad = ones()
    optimizer = torch.optim.AdamW([weight])
    for _ in range(earlier_steps):
        optimizer.step()
    before, state = weight.detach().clone(), copy.deepcopy(optimizer.state_dict())
    pending = (weight * weight).sum()
    assert mf.explain(optimizer.step).groups
    assert_same(weight, before)
    assert_same(optimizer.state_dict()["state"], state["state"])
    assert optimizer.state_dict()["param_groups"] == state["param_groups"]
    assert_same(torch.autograd.grad(pending, weight)[0], 2 * before)


def test_training_goes_on_as_if_a_step_had_not_been_explained():
    def train(explained):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def step(x):
            model(x).square().sum().backward()  # gradients add up, so that they are state too
            optimizer.step()
            schedule.step()

        x = torch.randn(8, 4, device=DEVICE)
        step(x)
        if explained:
            assert mf.explain(step, x).groups
        step(x)
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    assert_same(train(explained=True), train(explained=False))


def test_tensors_are_put_back_however_they_were_written():
    hidden, replaced, reshaped, cache = ones(), nn.Parameter(ones()), ones(), ones()
    weight, norm = nn.Parameter(ones()), nn.BatchNorm1d(1).to(DEVICE)
    out_of_sight = iter([unseen := ones()])

    @torch.compiler.disable
    def untraced(x):
        hidden.data[1:].mul_(3)
        replaced.data = replaced.data * 2
        replaced.requires_grad_(False)
        reshaped.unsqueeze_(0).resize_(100)
        torch.neg(x, out=next(out_of_sight))
        norm(x[:, None])

    def function(x):
        TOTAL.add_(x.mul_(2))
        untraced(x)
        cache[:2] = weight[:2] * 5
        cache[2:] = weight[2:] * 5
        cache.sum().backward()

    x, state, address = ones(), copy.deepcopy(norm.state_dict()), replaced.data_ptr()
    mf.explain(function, x)
    for tensor in (x, hidden, replaced, reshaped, cache, unseen, TOTAL + 1):
        assert_same(tensor, ones())
        assert tensor._version == 0
    assert_same(norm.state_dict(), state)
    assert (replaced.requires_grad, replaced.data_ptr()) == (True, address)
    assert (weight.grad, cache.grad_fn, cache.requires_grad) == (None, None, False)


class Slotted:
    __slots__ = ("count", "late")


class Counting(nn.Module):
    instances_called = 0

    def __init__(self):
        super().__init__()
        self.steps, self.seen, self.history = 0, set(), collections.deque([1], maxlen=1)
        self.slotted, self.options, self.counts = Slotted(), types.SimpleNamespace(scale=1), np.zeros(2)
        self.slotted.count = 0

    def forward(self, x, cache):
        global CALLS
        y = x.sin()
        torch._dynamo.graph_break()
        CALLS += 1
        Counting.instances_called += 1
        self.steps += 1
        self.seen.add(1)
        self.history.append(2)
        self.slotted.count = self.slotted.late = self.options.scale = self.counts[0] = 5
        self.register_buffer("made", y)
        self.eval()
        cache.layers[0].append(y)
        return y * 2


def test_python_state_is_put_back():
    model, cache = Counting(), types.SimpleNamespace(layers={0: []})
    assert mf.explain(model, ones(), cache).groups
    assert (CALLS, Counting.instances_called, model.steps, model.slotted.count) == (0, 0, 0, 0)
    assert (model.seen, list(model.history), model.options.scale, model.counts[0]) == (set(), [1], 1, 0)
    assert (cache.layers, model.state_dict(), model.training) == ({0: []}, {}, True)
    assert not hasattr(model.slotted, "late")


def test_every_random_state_is_put_back():
    generators = torch.Generator(), random.Random(), np.random.default_rng()

    @torch.compiler.disable
    def draws():
        own = torch.rand((), generator=generators[0]).item(), generators[1].random(), generators[2].random()
        return *own, torch.rand((), device=DEVICE).item(), random.random(), np.random.rand()

    def function():
        raise ArithmeticError(draws())  # its only way out, since all else is undone

    with pytest.raises(ArithmeticError) as inside:
        mf.explain(function)
    assert inside.value.args[0] == draws()


def test_a_function_that_fails_is_undone_too():
    calls, total = 0, ones()

    def function(x):
        nonlocal calls
        calls += 1
        total.add_(x)
        torch._dynamo.graph_break()
        raise KeyError("late")

    with pytest.raises(KeyError, match="late"):
        mf.explain(function, ones())
    assert calls == 0
    assert_same(total, ones())


def test_autograd_history_is_left_alone():
    leaf = ones().requires_grad_()
    hidden = leaf.exp()
    mf.explain(lambda x: x.mul_(2).sum().backward(), hidden)
    with pytest.raises(mf.InputError, match="cannot be undone"):
        mf.explain(lambda: hidden.mul_(2))
    hidden.sum().backward()
    assert_same(leaf.grad, ones().exp())


def test_a_function_of_parameters_sees_their_gradients():
    weight = nn.Parameter(ones())
    weight.grad = ones()
    assert mf.explain(nn.utils.clip_grad_norm_, [weight], 0.1).groups
    assert_same(weight.grad, ones())


def test_a_lazy_module_stays_lazy():
    model = nn.LazyBatchNorm1d(device=DEVICE)
    assert mf.explain(model, torch.randn(8, 4, device=DEVICE)).groups
    assert model.has_uninitialized_params()
    assert model(torch.randn(8, 6, device=DEVICE)).shape == (8, 6)
