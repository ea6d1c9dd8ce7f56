"""`mf.jit`: what it fuses, what it guards on, and what it refuses."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from benchmarks.channels_first import ChannelsFirstNorm
from tests.support import DEVICE
from tests.support.tracing import NormBlock, check_compiled, counted, values

pytestmark = pytest.mark.filterwarnings("error:jit ")


def swish(x):
    return x * torch.sigmoid(x)


@mf.jit
def decorated(x):
    return swish(x)


def traces(fused):
    return len(fused._traces)


@pytest.mark.parametrize("input_grad", [True, False])
def test_channels_first_norm(input_grad):
    model = ChannelsFirstNorm(3).to(DEVICE)
    x, fused = values(2, 3, 4, 4, grad=input_grad), mf.jit(model)
    with counted() as growth:
        check_compiled(fused, model, [x], largest_term=32)
    assert growth.launches <= 3
    assert growth.fallbacks == 0


@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm2d(16), lambda: nn.LayerNorm(8)], ids=["batch", "layer"]
)
def test_norm_block_is_one_launch_and_follows_the_mode(norm):
    model = NormBlock(norm()).to(DEVICE)
    twin, fused = copy.deepcopy(model), mf.jit(model)
    for seed, training in enumerate([True, True, False, True]):
        x, y = values(2, 16, 8, 8, seed=seed), values(2, 16, 8, 8, seed=9)
        with counted() as growth:
            output = fused.train(training)(x, y)
        assert (growth.launches, growth.fallbacks) == (1, 0)
        torch.testing.assert_close(output, twin.train(training)(x, y), rtol=0, atol=3e-5)
        torch.testing.assert_close(fused.state_dict(), twin.state_dict())


def test_one_trace_serves_all_batch_sizes():
    def function(x):
        return (x - x.mean(0)).flatten() / x.shape[0]

    fused = mf.jit(function)
    check_compiled(fused, function, [values(2, 8, grad=True)], largest_term=8)
    traced = traces(fused)
    for rows in (3, 8, 17):
        check_compiled(fused, function, [values(rows, 8, grad=True)], largest_term=8)
    assert traces(fused) == traced


def test_linear_layers_with_a_symbolic_batch():
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 2)).to(DEVICE)
    fused = mf.jit(model)
    for batch in (2, 5):
        check_compiled(fused, model, [values(batch, 3, 4, grad=True)], largest_term=16)


def test_a_size_that_varies_becomes_symbolic():
    fused = mf.jit(swish)
    for width in (3, 4):
        fused(values(2, width))
    traced = traces(fused)
    for shape in [(2, 5), (7, 9)]:
        check_compiled(fused, swish, [values(*shape)])
    assert traces(fused) == traced
    check_compiled(fused, swish, [values(1, 5)])


def test_branches_on_sizes_are_guarded():
    def function(x):
        return (x + 1 if x.shape[0] > 4 else x - 1), x.shape[0]

    fused = mf.jit(function)
    for rows in (3, 6, 4):
        torch.testing.assert_close(fused(values(rows)), function(values(rows)))


def test_layouts_give_eager_strides():
    fused, base = mf.jit(swish), values(4, 4, 4, 8)
    dense = base[..., :4].contiguous()
    channels_last = dense.contiguous(memory_format=torch.channels_last)
    for x in [dense, channels_last, dense.transpose(0, 3), base[..., 1:5], dense[:1].expand(4, 4, 4, 4)]:
        torch.testing.assert_close(fused(x), swish(x), check_stride=True)


def test_gradients_of_any_layout_reach_pytorch_ops():
    def function(x, weight):
        return functional.linear(x * 2, weight)

    x, weight = values(2, 3, 4, grad=True), values(4, 4, grad=True)
    fused = mf.jit(function)
    for upstream in (values(1).expand(2, 3, 4), values(4, 3, 2).permute(2, 1, 0)):
        found, expected = (
            torch.autograd.grad(f(x, weight).relu_(), [x, weight], upstream) for f in (fused, function)
        )
        torch.testing.assert_close(found, expected)
        found, expected = (
            torch.autograd.grad(f(x, weight), [x, weight], upstream) for f in (fused, function)
        )
        torch.testing.assert_close(found, expected)


def test_each_call_uses_its_own_numbers():
    fused, x = mf.jit(lambda x, *, scale: x * scale), torch.tensor([True, False], device=DEVICE)
    for scale in (1, 1.0, True, 0.0, -0.0):
        found, expected = fused(x, scale=scale), x * scale
        torch.testing.assert_close([found, found.signbit()], [expected, expected.signbit()])


def test_a_0d_tensor_varies_without_a_new_trace():
    fused = mf.jit(lambda x, scale: x * scale)
    x = values(4, 8)
    fused(x, torch.tensor(1.0))
    traced = traces(fused)
    for step in range(100):
        torch.testing.assert_close(fused(x, torch.tensor(step / 7)), x * (step / 7))
    assert traces(fused) == traced


def test_follows_attributes_grad_mode_and_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(DEVICE)
    fused, x = mf.jit(model), values(4, 8)
    with torch.inference_mode():
        torch.testing.assert_close(fused(x), model(x))
    with torch.no_grad():
        assert not fused(x).requires_grad
    assert fused(x).requires_grad
    model[1].eps = 0.5
    torch.testing.assert_close(fused(x), model(x))
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = fused(x), model(x)
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=2**-7)
    assert torch.autograd.grad(found.sum(), model[0].weight)[0].dtype == torch.float32


def test_reads_parameters_live():
    norm, gain = nn.LayerNorm(8).to(DEVICE), values(8, seed=3, grad=True)

    def function(x):
        return norm(x) * gain

    fused, x = mf.jit(function), values(4, 8)
    fused(x)
    norm.weight = nn.Parameter(values(8, seed=1))
    with torch.no_grad():
        norm.bias.add_(1)
        gain.mul_(2)
    results = [(y := f(x), *torch.autograd.grad(y.sum(), [norm.weight, gain])) for f in (fused, function)]
    torch.testing.assert_close(*results)


def test_methods_and_nested_results():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.calls = nn.Parameter(values(4)), 0

        @mf.jit
        def forward(self, pair):
            self.calls += 1
            return {"product": pair["x"] * self.weight, "rest": [pair["x"] > 0, None, pair["name"]]}

    model, x = Scale(), values(2, 4)
    result = model({"x": x, "name": "a"})
    torch.testing.assert_close(result["product"], x * model.weight)
    assert torch.equal(result["rest"][0], x > 0)
    assert result["rest"][1:] == [None, "a"]
    model({"x": x, "name": "a"})
    assert model.calls == 2


def test_copies_use_their_own_weights():
    fused, x = mf.jit(nn.LayerNorm(8).to(DEVICE)), values(4, 8)
    before = fused(x)
    assert list(fused.state_dict()) == ["weight", "bias"]
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        other.load_state_dict({"weight": torch.full((8,), 2.0), "bias": torch.zeros(8)})
        torch.testing.assert_close([other(x), fused(x)], [2 * before, before])
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_updates_and_shared_memory():
    def function(a, b):
        a.add_(1)
        return a * b

    fused = mf.jit(function)
    for second in (lambda x: x.clone(), lambda x: x, lambda x: x.view_as(x)):
        x, twin = values(4), values(4)
        torch.testing.assert_close([fused(x, second(x)), x], [function(twin, second(twin)), twin])


@pytest.mark.parametrize(
    "function", [lambda x: x.mul_(2).sin(), lambda x: (x.t(), x * 2), lambda x: (y := x * 2, y[0], y)]
)
def test_views_and_updates_of_tensors_with_a_history(function):
    fused = mf.jit(function)
    check_compiled(lambda x: fused(x * 1), lambda x: function(x * 1), [values(3, 4, grad=True)])


def test_a_saved_tensor_that_was_written_is_an_error():
    x = values(4, grad=True) * 1
    y = decorated(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_keeps_no_tensor_alive():
    x = values(2, 4, grad=True)
    y = mf.jit(lambda x: x.exp().t())(x)
    watched = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [each() for each in watched] == [None, None]


def test_dropout_under_checkpointing():
    fused = mf.jit(lambda x: functional.dropout(x.t(), 0.5).square())
    x = torch.ones(32, 16, device=DEVICE, requires_grad=True)
    y = checkpoint(fused, x, use_reentrant=False)
    assert 0.35 < (y == 0).float().mean() < 0.65
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0].t(), 2 * y)
    with pytest.raises(mf.FusionError, match="draws random numbers"):
        torch.autograd.grad(fused(x).sum(), x, create_graph=True)


def test_double_backward():
    model = nn.LayerNorm(8).to(DEVICE)

    def function(x, y):
        return model(x) * y

    def penalty_gradients(f):
        x = values(4, 8, grad=True)
        (slope,) = torch.autograd.grad(f(x, x.sin()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), [x, model.weight])

    torch.testing.assert_close(penalty_gradients(mf.jit(function)), penalty_gradients(function))


def test_transforms_and_subclasses_go_through_pytorch():
    class Marked(torch.Tensor):
        pass

    x = values(3, 4)
    torch.testing.assert_close(torch.vmap(decorated)(x), swish(x))
    assert type(decorated(x.as_subclass(Marked))) is Marked
    with FakeTensorMode() as mode:
        assert decorated(mode.from_tensor(x)).shape == x.shape
    with forward_ad.dual_level():
        found, expected = (forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))) for f in (decorated, swish))
    torch.testing.assert_close(found, expected)


def test_nests_in_jit_and_in_torch_compile():
    norm, x = nn.LayerNorm(8).to(DEVICE), values(4, 8)
    model = nn.Sequential(mf.jit(norm), nn.ReLU())

    def function(x):
        return decorated(model(x))

    for outer in (mf.jit(function), torch.compile(function, backend=mf.backend, fullgraph=True)):
        with counted() as growth:
            torch.testing.assert_close(outer(x), swish(norm(x).relu()))
        assert growth.launches == 1


def test_threads_on_a_cold_cache():
    model, x = nn.LayerNorm(8).to(DEVICE), values(4, 8)
    fused, expected = mf.jit(model), model(x)
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(fused, [x] * 16)), [expected] * 16)


@pytest.mark.parametrize(
    "function", [lambda x: x if x.sum() > 0 else -x, lambda x: x * x.max().item(), lambda x: x[x > 0]]
)
def test_refuses_to_depend_on_data(function):
    with pytest.raises(mf.GraphError, match="depends on the values in a tensor"):
        mf.jit(function)(values(4))


@pytest.mark.parametrize("refused", [lambda x: x[x > 0], torch.special.bessel_j0])
def test_an_error_that_is_being_handled_is_not_taken_for_the_next_one(refused):
    def function(x):
        torch.manual_seed(0)
        return x * 2

    x = values(4)
    try:
        mf.jit(refused, options=mf.Options(strict=True))(x)
    except mf.FusionError:
        with pytest.warns(UserWarning, match="manual_seed"):
            torch.testing.assert_close(mf.jit(function)(x), x * 2)
    else:
        pytest.fail("nothing was refused")


def test_refuses_what_cannot_be_called():
    with pytest.raises(mf.InputError, match="expected a function or a module"):
        mf.jit(3)
