"""What `mf.explain` reports, and that it runs the function and leaves no trace of it."""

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
from tests.support.tracing import counted, lenient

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


def texts(step):
    return [line.text for line in step.lines]


def gated(x, linear):
    y = linear(x)
    return y.sigmoid() * x


def test_each_step_has_its_costs_and_lines():
    x, linear = torch.ones(32, 8, device=DEVICE), nn.Linear(8, 8, bias=False, device=DEVICE)
    report = mf.explain(gated, x, linear)
    (forward, backward), product = report.groups, report.fallbacks[0]
    assert (forward.launches, forward.bytes_moved) == (1, 3 * x.nbytes)
    assert (backward.launches, backward.bytes_moved) == (1, backward.kernels().bytes_moved)
    assert product.bytes_moved == 2 * x.nbytes + linear.weight.nbytes
    assert texts(forward) == texts(backward) == ["return y.sigmoid() * x"]
    assert list(map(texts, report.fallbacks)) == [["y = linear(x)"]] * 2
    line = f"test_explain.py:{gated.__code__.co_firstlineno + 2}  return y.sigmoid() * x"
    assert f"launches 1, bytes moved 3,072\n           {line}" in str(report)
    assert not report.breaks


def test_a_batch_counts_the_launches_that_it_shares():
    def doubled(tensors):
        return [2 * x for x in tensors]

    tensors = [torch.ones(8, device=DEVICE) for _ in range(8)]
    with counted() as growth:
        lenient(doubled)(tensors)
    assert sum(group.launches for group in mf.explain(doubled, tensors).groups) == growth.launches == 1


def test_costs_that_depend_on_data_are_unknown():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = mf.explain(lambda x: x.nonzero() * 2, ones())
    assert [step.bytes_moved for step in (*report.groups, *report.fallbacks)] == [None, None]
    assert str(report).endswith("more that depends on data")


def test_a_break_with_no_line_of_the_users_names_none_of_ours():
    (found,) = mf.explain(torch.nn.LSTM(4, 4), torch.ones(2, 3, 4)).breaks
    assert "LSTM" in found.reason and "report.py" not in str(found)


def test_each_graph_break_has_its_reason_and_line():
    def callee(x):
        return x * 2 if x.sum() > 0 else x

    def function(x):
        x = callee(x)
        for _ in range(2):
            print(end="")
        return x

    for _ in range(2):  # the second time, Dynamo has given up on the loop
        branch, loop = mf.explain(function, ones()).breaks
        assert "Data-dependent" in branch.reason
        assert "`print`" in loop.reason
        assert (branch.line.text, loop.line.text) == ("return x * 2 if x.sum() > 0 else x", 'print(end="")')


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(16, 8), nn.BatchNorm1d(4)

    def forward(self, ids):
        x = self.embedding(ids) * torch.tensor([2.0], device=ids.device) + torch.arange(8, device=ids.device)
        torch._dynamo.graph_break()
        x = self.norm(x.relu_())[None]
        return nn.functional.scaled_dot_product_attention(x, x, x)


def test_meta_tensors_give_the_report_of_real_ones():
    def reports(device):
        with torch.device(device):
            model, ids = Attending(), torch.zeros(2, 4, dtype=torch.int64)
        model.norm.weight.grad = torch.ones_like(model.norm.weight)
        return str(mf.explain(model, ids)), str(mf.explain(torch.optim.SGD(model.parameters()).step))

    assert reports("meta") == reports("cpu")


def test_meta_tensors_take_no_memory():
    x = torch.empty(1 << 24, 1 << 16, device="meta")
    (group,) = mf.explain(torch.neg, x).groups
    assert group.bytes_moved == 2 * x.nbytes


@pytest.mark.parametrize("grad", [False, True])
def test_arguments_keep_their_gaps_repeats_and_alignment(grad):
    x = torch.ones(100, 64, requires_grad=grad)
    for view in (x[:, 1:33], x[:1].expand(9, 64), x.flatten()[1:]):
        report = mf.explain(lambda x: x + 1, view)
        (entry,) = report.groups[0]._call.signature[0]
        assert (entry.strides, entry.misalignment) == (view.stride(), view.data_ptr() % 16)
    mf.explain(lambda x: x.add_(1), x.detach()[:, 1:33])
    assert x.eq(1).all()
