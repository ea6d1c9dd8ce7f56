"""`mf.nn` under the parts of PyTorch that cannot see into a kernel."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import minifuser as mf
from tests.support.nn import NORMS, SHAPE, check_step, fused, pair, sample, step

each_norm = pytest.mark.parametrize("name", NORMS)


@each_norm
def test_cpu_tensors_run_in_pytorch(name, monkeypatch):
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)
    ours, theirs = (module.cpu() for module in pair(name))
    x, dy, before = sample().cpu(), sample(seed=1).cpu(), mf.stats()
    assert_close(step(ours, x, dy), step(theirs, x, dy))
    assert (mf.stats().launches, mf.stats().fallbacks) == (before.launches, before.fallbacks + 1)


@pytest.mark.parametrize(
    ("name", "training"),
    [*((name, True) for name in NORMS), ("BatchNorm2d", False), ("InstanceNorm2d", False)],
)
def test_double_backward(name, training):
    def penalty_gradients(module):
        x, dy = (sample(seed=seed).to(module.weight.dtype).requires_grad_() for seed in range(2))
        leaves = [x, *module.train(training).parameters()]
        penalty = sum(
            each.square().sum() for each in torch.autograd.grad(module(x), leaves, dy, create_graph=True)
        )
        return torch.autograd.grad(penalty, [x, module.weight, dy])

    ours, theirs = pair(name) if training else pair(name, track_running_stats=True)
    for actual, expected in zip(penalty_gradients(ours), penalty_gradients(theirs.double()), strict=True):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_double_backward_with_a_weight_that_depends_on_the_input():
    def gradient(layer_norm):
        x, calls = sample(8).requires_grad_(), []
        x.register_hook(calls.append)
        (result,) = torch.autograd.grad(layer_norm(x, [8], x, x * 2).sum(), x, create_graph=True)
        return result, len(calls)

    assert_close(gradient(mf.nn.functional.layer_norm), gradient(torch.nn.functional.layer_norm))


def batched_gradients(module, x):
    x = x.requires_grad_()
    return torch.autograd.grad(module(x), x, torch.stack([x, x * x]).detach(), is_grads_batched=True)


def vmap_of_backward(module, x):
    output = module(x.requires_grad_())
    return torch.vmap(lambda dy: torch.autograd.grad(output, x, dy))(torch.stack([x, x * x]).detach())


def forward_mode(module, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x * x))))


def gradient_with_no_memory(module, x):
    step(module, x)
    return torch.autograd.grad(
        module(x.requires_grad_()), x, torch._efficientzerotensor(SHAPE, device=x.device)
    )


class Tagged(torch.Tensor):
    pass


def subclass(module, x):
    output = module(x.as_subclass(Tagged))
    assert type(output) is Tagged
    return output.as_subclass(torch.Tensor)


def nested(module, x):
    return module(torch.nested.nested_tensor([x[0, 0], x[1, 0, :3]])).unbind()


USES = {
    "vmap": lambda module, x: torch.vmap(module)(x),
    "vmap around a plain input": lambda module, x: torch.vmap(lambda scale: scale * module(x))(x),
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).sin().sum())(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x * x,)),
    "make_fx": lambda module, x: make_fx(module)(x)(x * x),
    "make_fx around a plain input": lambda module, x: make_fx(lambda scale: scale * module(x))(x)(x * x),
    "jit.trace": lambda module, x: torch.jit.trace(module, x)(x * x),
    "symbolic_trace": lambda module, x: torch.fx.symbolic_trace(module)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module()(x * x),
} | {
    use.__name__: use
    for use in (batched_gradients, vmap_of_backward, forward_mode, gradient_with_no_memory, subclass, nested)
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.filterwarnings("ignore:.*(deprecated|prototype)")
@pytest.mark.parametrize("input_grad", [False, True])
def test_higher_order_use(use, input_grad):
    ours, theirs = pair("LayerNorm")
    check_step(ours, theirs, sample(), input_grad=input_grad)  # leaves a shortcut that must not be taken
    assert_close(USES[use](ours, sample()), USES[use](theirs, sample()))


@each_norm
def test_fake_and_meta_tensors(name):
    ours, x, before = pair(name)[0], sample(), mf.stats()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert ours(mode.from_tensor(x)).shape == SHAPE
    assert mf.stats() == before
    assert ours.to("meta")(x.to("meta")).shape == SHAPE


def all_norms(side, **options):
    tracking = dict.fromkeys(["BatchNorm2d", "InstanceNorm2d"], options | {"track_running_stats": True})
    modules = [pair(name, **tracking.get(name, {}))[side] for name in NORMS]
    return torch.nn.Sequential(*modules).double()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_torch_compile_sees_the_aten_ops_with_no_graph_break(momentum):
    torch.compiler.reset()
    ours, theirs, before = all_norms(0, momentum=momentum), all_norms(1, momentum=momentum), mf.stats()
    ours.compile(backend="aot_eager", fullgraph=True)
    for seed in range(2):
        x = sample(seed=seed).double()
        assert_close(step(ours, x), step(theirs, x))
    assert mf.stats() == before


def test_the_backend_fuses_a_module_with_its_neighbours():
    torch.compiler.reset()
    ours, theirs = pair("BatchNorm2d")
    compiled = torch.compile(lambda x: x + ours(x).relu(), backend=mf.backend, fullgraph=True)
    with torch.no_grad(), fused(launches=1):
        assert_close(compiled(sample()), sample() + theirs(sample()).relu())
    assert_close(ours.state_dict(), theirs.state_dict())


def test_jit_traces_through_a_module():
    ours, theirs = pair("LayerNorm")
    jitted, x = mf.jit(torch.nn.Sequential(copy.deepcopy(ours), torch.nn.ReLU())), sample()
    with torch.no_grad(), fused(launches=1):
        assert_close(jitted(x), theirs(x).relu())
