"""The torch.compile backend: fusion, fallbacks, layouts, shapes and state."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from tests.support import DEVICE, ROOT, assert_within_contract
from tests.support.tracing import NormBlock, check_compiled, counted, strict, values

NORMS = {
    "batch": lambda: nn.BatchNorm2d(16),
    "layer": lambda: nn.LayerNorm(8),
    "group": lambda: nn.GroupNorm(4, 16),
    "rms": lambda: nn.RMSNorm(8),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("norm", NORMS)
def test_norm_fuses_with_its_neighbours(norm):
    model = NormBlock(NORMS[norm]()).to(DEVICE)
    twin, compiled = copy.deepcopy(model), strict(model)
    x, y = values(2, 16, 8, 8, grad=True), values(2, 16, 8, 8, seed=1)
    with counted() as growth:
        output = compiled(x, y)
    assert (growth.launches, growth.fallbacks) == (1, 0)
    torch.testing.assert_close(output, twin(x, y), rtol=0, atol=3e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=3e-5)
    check_compiled(compiled, twin, [x, y], largest_term=128)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_state_over_steps_and_modes(momentum):
    model = nn.BatchNorm1d(6, momentum=momentum).to(DEVICE)
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend=mf.backend)
    for seed in range(3):
        x = values(8, 6, seed=seed)
        torch.testing.assert_close(compiled(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    with pytest.raises(Exception, match="more than 1 value per channel"):
        compiled(values(1, 6))
    check_compiled(compiled.eval(), twin.eval(), [values(8, 6, grad=True)], largest_term=8)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: functional.layer_norm(x, x.shape[1:]),
        lambda x: functional.group_norm(x, 1),
        lambda x: functional.batch_norm(x.transpose(0, 1), None, None, training=True),
    ],
    ids=["layer", "group", "batch"],
)
def test_no_cancellation(norm):
    x = 100 + 0.01 * values(2, 8, 4096)
    assert (strict(norm)(x) - norm(x.double())).abs().max() < 2e-3


def test_half_ops_do_not_round_but_casts_do():
    def spelled_rms(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))

    def after_a_decomposed_op(x):
        return functional.elu(x * x) / x

    large = torch.full((2, 64), 300.0, dtype=torch.float16, device=DEVICE)
    assert (strict(spelled_rms)(large) == 1).all()
    assert (strict(after_a_decomposed_op)(large) == 300).all()
    assert strict(lambda x: (x * 70000).half().float())(torch.ones(4, device=DEVICE)).isinf().all()


@pytest.mark.parametrize("norm", ["batch", "layer", "group"])
def test_autocast(norm):
    model = NormBlock(NORMS[norm]()).to(DEVICE)
    inputs = [values(2, 16, 8, 8, dtype=torch.bfloat16, seed=seed, grad=True) for seed in range(2)]
    with torch.autocast(DEVICE, torch.bfloat16), counted() as growth:
        check_compiled(strict(copy.deepcopy(model)), model, inputs, largest_term=128)
    assert growth.fallbacks == 0


def test_gradient_of_a_sum_and_a_frozen_weight():
    model = nn.LayerNorm(8).to(DEVICE)
    model.weight.requires_grad_(False).copy_(values(8))
    x = values(5, 8, grad=True)
    found, expected = (torch.autograd.grad(f(x).sum(), [x, model.bias]) for f in (strict(model), model))
    torch.testing.assert_close(found, expected)


def test_empty_input():
    model, x = nn.LayerNorm(512).to(DEVICE), values(3, 0, 512, grad=True)
    strict(model)(x).sum().backward()
    assert x.grad.shape == x.shape
    assert (model.weight.grad == 0).all()


def test_cross_entropy_reads_the_logits_once_in_its_backward_pass():
    labels, weight = torch.tensor([3, -100, 0, 39, 7, 7], device=DEVICE), values(40).abs()

    def loss(x):
        return functional.cross_entropy(x, labels, weight.to(x.dtype))

    x = values(6, 40, grad=True)
    check_compiled(strict(loss), loss, [x], largest_term=8)
    (backward,) = mf.explain(loss, x).graphs[1].groups
    assert [segment.kind for segment in backward.kernels().segments] == ["pointwise"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(2, 7, 1), (2, 7, 5), (2, 7, 3, 4), (2, 7, 2, 3, 2)], ids=str)
def test_cross_entropy_with_a_label_for_each_position(shape, reduction):
    labels = values(shape[0], 7, *shape[2:], seed=1).argmax(1)

    def loss(x):
        return functional.cross_entropy(x, labels, ignore_index=3, reduction=reduction)

    check_compiled(strict(loss), loss, [values(*shape, grad=True)], largest_term=8)


@pytest.mark.parametrize("bias", [True, False])
def test_large_products_of_odd_width_are_padded(monkeypatch, bias):
    monkeypatch.setattr("minifuser.tracing.aten.library_calls.MIN_PRODUCTS", 0)
    monkeypatch.setattr("minifuser.tracing.aten.library_calls.MIN_PRODUCTS_AN_ELEMENT", 0)
    model = nn.Linear(16, 21, bias).to(DEVICE, torch.bfloat16)
    x = values(2, 4, 16, dtype=torch.bfloat16, grad=True)
    found, expected = check_compiled(strict(model), model, [x])
    assert [each.stride() for each in found] == [each.stride() for each in expected]
    backward = mf.explain(model, x).graphs[1]
    assert [op for group in backward.groups for op in group.ops].count("aten.constant_pad_nd") == 1


def test_the_bias_of_a_convolution_joins_the_next_fusion():
    model = nn.Sequential(nn.ConvTranspose1d(4, 6, 3, groups=2), nn.Tanh()).to(DEVICE, torch.float64)
    x = values(2, 4, 5, dtype=torch.float64, grad=True)
    check_compiled(strict(model), model, [x], largest_term=16)
    forward, backward = mf.explain(model, x).groups
    assert forward.ops == ("aten.add", "aten.tanh")
    assert backward.ops == ("aten.tanh_backward", "aten.sum")


def test_masked_logits():
    x = values(3, 8)
    x[0, 1:], x[1] = -math.inf, -math.inf

    def both(x):
        return x.softmax(-1), x.log_softmax(-1)

    check_compiled(strict(both), both, [x])


def test_promotion_and_division():
    def function(n, x, scale):
        rounded = torch.div(n, 3, rounding_mode="floor") + torch.div(n, -3, rounding_mode="trunc") + n % 4
        return rounded, n / 2, x * scale, torch.where(n > 0, 1, 2.5)

    n = torch.arange(-8, 8, device=DEVICE, dtype=torch.int32)
    inputs = [n, values(16, dtype=torch.float16), torch.tensor(0.25, dtype=torch.float64)]
    torch.testing.assert_close(strict(function)(*inputs), function(*inputs))


def test_indexing():
    def function(x, rows, columns):
        return x[rows] * 2, x[:, rows, columns] + 1, x[rows, :, columns] - 1

    inputs = [
        values(5, 6, 7),
        torch.tensor([[0], [-2]], device=DEVICE),
        torch.tensor([6, -7, 2], device=DEVICE),
    ]
    torch.testing.assert_close(strict(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_results_have_eager_strides_and_aliases():
    def function(x, single):
        doubled = x * 2
        return doubled, doubled.permute(0, 2, 3, 1).view(-1), x[0], x.clone(), single + 1

    x = values(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    single = values(8).as_strided((2, 4, 1, 1), (4, 1, 4, 4))
    found, expected = strict(function)(x, single), function(x, single)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert found[1].data_ptr() == found[0].data_ptr()
    assert found[2].data_ptr() == x.data_ptr() != found[3].data_ptr()


def test_result_of_a_linear_layer_can_be_written():
    model, x = nn.Linear(4, 4, bias=False).to(DEVICE), values(2, 3, 4)
    torch.testing.assert_close(strict(model)(x).relu_(), model(x).relu_())


def test_updates_keep_program_order():
    def function(a, b, matrix):
        before = a * 2
        a.add_(b)
        product = (a + 1) @ matrix
        b[:, 0] = product[:, 1]
        a.mul_(a.mean(0))
        return before + product

    compiled = strict(function)
    for same in (False, True):
        a, b, matrix = (values(4, 4, seed=seed) for seed in range(3))
        twin_a, twin_b = a.clone(), b.clone()
        found = compiled(a, a if same else b, matrix)
        expected = function(twin_a, twin_a if same else twin_b, matrix)
        torch.testing.assert_close([found, a, b], [expected, twin_a, twin_b])


def test_an_input_is_written_only_after_its_last_reader():
    def function(state, x):
        old = state.clone()
        state.add_(x)
        return (state * 2) @ x @ old + old

    state, x = values(4, 4), values(4, 4, seed=1)
    twin = state.clone()
    torch.testing.assert_close([strict(function)(state, x), state], [function(twin, x), twin])


def test_an_updated_input_can_be_returned():
    x = values(4, 5)
    expected = x.relu()
    assert strict(lambda x: x.relu_())(x) is x
    assert torch.equal(x, expected)


def test_dynamic_shapes_share_kernels():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Flatten(0, 1)).to(DEVICE)

    def function(x):
        hidden = model(x)
        return hidden[1:] * torch.arange(1, hidden.shape[0], device=DEVICE)[:, None] / hidden.shape[0]

    compiled = strict(function, dynamic=True)
    with counted() as growth, torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in [(2, 3), (5, 7), (3, 11), (4, 2)]:
            x = values(batch, length, 8, grad=True)
            results = [(y := f(x), *torch.autograd.grad(y.square().sum(), x)) for f in (compiled, function)]
            torch.testing.assert_close(*results)
    assert growth.compiles + growth.disk_hits <= 8


def test_sizes_of_computed_tensors_and_floats_made_of_them():
    def function(x):
        merged = x.flatten().sin()
        return functional.mse_loss(merged, merged.flip(0)) * merged.shape[0] ** -0.5

    compiled = strict(function, dynamic=True)
    for shape in [(2, 3), (5, 7)]:
        check_compiled(compiled, function, [values(*shape, grad=True)], largest_term=1)


def test_each_call_uses_its_own_scalars():
    def function(x, scale, eps):
        return functional.layer_norm(x, [8], eps=eps) * scale

    compiled, x = strict(function), 0.01 * values(4, 8)
    for eps in (1e-5, 1e-2):
        torch.testing.assert_close(compiled(x, 0.5, eps), function(x, 0.5, eps))
    with counted() as growth:
        for scale in [0.5 + step / 7 for step in range(50)]:
            torch.testing.assert_close(compiled(x, scale, 1e-2), function(x, scale, 1e-2))
    assert growth.compiles + growth.disk_hits <= 2


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)])
def test_dropout_agrees_with_its_gradient_and_follows_the_seed(wrap):
    compiled = strict(lambda x: wrap(lambda x: functional.dropout(x.t() * 2, 0.5).square(), x))
    x = torch.ones(32, 16, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    with counted() as growth:
        first, second = compiled(x), compiled(x)
    assert (growth.launches, growth.fallbacks) == (2, 0)
    assert 0.35 < (first == 0).float().mean() < 0.65
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0].t(), 2 * first)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)


def test_a_checkpoint_replays_other_random_ops_in_pytorch():
    compiled = strict(lambda x: checkpoint(lambda x: x * torch.rand_like(x), x, use_reentrant=False))
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    first = compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_repeated_blocks_share_one_kernel():
    def function(x, weight):
        for _ in range(40):
            x = torch.sin(x @ weight * 0.37)
        return x

    x, weight = values(4, 4), torch.eye(4, device=DEVICE)
    with counted() as growth:
        torch.testing.assert_close(strict(function)(x, weight), function(x, weight))
    assert (growth.launches, growth.fallbacks) == (40, 40)
    assert growth.compiles + growth.disk_hits <= 1


def test_unsupported_ops_run_in_pytorch_unless_strict():
    def function(x):
        return torch.i0(x.abs() + 1).t().sort(0).values * 2

    x = values(4, 5)
    with counted() as growth:
        torch.testing.assert_close(torch.compile(function, backend="minifuser")(x), function(x))
    assert (growth.launches, growth.fallbacks) == (2, 2)
    with pytest.raises(Exception, match=r"strict mode.*\n  aten.i0: minifuser has no rule for it\n\n"):
        strict(function)(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (torch.complex(x, x) * 2j).abs() + 1,
        lambda x: x[x > 0].sin().sum() + x,
        lambda x: x * x.argmax().item() + 1,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1,
        lambda x: (x * 2).as_strided((2, 2), (1, 2), 1) + torch.tensor([1.0, 2.0], device=DEVICE),
    ],
    ids=["complex", "mask", "item", "cond", "as_strided"],
)
def test_mixes_with_what_it_cannot_fuse(function):
    x = values(4, 5)
    compiled = torch.compile(function, backend=mf.backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiled(x), function(x))


def test_cpu_tensors_run_in_pytorch(monkeypatch):
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)
    model, x = nn.LayerNorm(8), torch.randn(4, 8)
    with counted() as growth:
        assert torch.equal(torch.compile(model, backend=mf.backend)(x), model(x))
    assert (growth.launches, growth.fallbacks) == (0, 1)
    with pytest.raises(Exception, match="on the CPU"):
        strict(model)(x)


def test_vmap_inside_and_double_backward():
    def function(x):
        return torch.vmap(lambda row: row.softmax(0) * row)(x)

    x = values(3, 8, grad=True)
    compiled = strict(function)
    assert_within_contract(compiled(x), function(x.double()), function(x))
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):  # AOTAutograd's own refusal
        torch.autograd.grad(compiled(x).square().sum(), x, create_graph=True)[0].sum().backward()


def test_a_gradient_penalty_is_refused_though_no_input_was_saved():
    def critic(x, weight):
        return (x.bfloat16() @ weight.bfloat16()).tanh().sum()

    x, weight = values(3, 4, grad=True), values(4, 4, seed=1, grad=True)
    score = strict(critic)(x * 1, weight * 1)
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(critic(x, weight), x)[0], rtol=0.02, atol=0.02)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(score + slope.square().sum(), weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"options": {"strikt": True}}, "expected only .*'strict'"), ({"mode": "fastest"}, "no mode")],
)
def test_bad_options(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="minifuser", **arguments)(values(2))


def test_import_registers_the_name_without_loading_dynamo():
    script = (
        "import sys, minifuser; assert 'torch._dynamo' not in sys.modules; "
        "from torch._dynamo import lookup_backend; assert lookup_backend('minifuser') is minifuser.backend"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_explain_reports_groups_and_reasons_and_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()).to(DEVICE)
    x, state, random_state = values(64, 8), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with counted() as growth:
        report = mf.explain(model, x)
    assert growth.launches == 0
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)
    forward, backward = report.graphs
    (group,) = forward.groups
    assert {"aten.var_mean", "aten.relu", "aten.native_dropout"} <= set(group.ops)
    assert group.kernels().launches == 1
    assert [(x.op, x.by_design) for x in report.fallbacks] == [("aten.addmm", True), ("aten.mm", True)]
    assert backward.kind == "backward"
    assert "aten.addmm (matrix products are left to PyTorch by design)" in str(report)
    for _ in range(10):
        assert mf.explain(torch.i0, x).fallbacks[0].reason == "minifuser has no rule for it"


@pytest.mark.gpu
def test_cuda_graph_of_a_training_step():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).cuda()
    compiled, x = strict(model), values(64, 8)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(compiled(x).sum(), model[1].bias)
    with torch.cuda.graph(graph, stream=stream):
        output = compiled(x)
        (gradient,) = torch.autograd.grad(output.sum(), model[1].bias)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(first, output)
    torch.testing.assert_close(gradient, 2.0 * (output != 0).sum(0))
    assert model[1].num_batches_tracked == 3


def test_a_graph_that_is_passed_in_by_hand():
    def function(x):
        return (x.sin() * 2,)

    x = values(4, 8, grad=True)
    check_compiled(mf.backend(torch.fx.symbolic_trace(function), [x]), function, [x])


def test_a_compiled_optimizer_does_not_import_inductors_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", None)
    weight = torch.nn.Parameter(torch.ones(3, device=DEVICE))
    torch.compile(torch.sum, backend="minifuser")(weight).backward()
    torch.compile(torch.optim.SGD([weight], lr=0.25, momentum=0.9).step, backend="minifuser")()
    assert weight.tolist() == [0.75] * 3
