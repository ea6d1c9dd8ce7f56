"""The faults of test_hazards.py again, through the backend, `jit` and the modules."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import DEVICE, assert_within_contract
from tests.support.nn import fused, randomize
from tests.support.tracing import TRACERS, check_compiled, counted, tracers, values

bf16, f16 = torch.bfloat16, torch.float16


@pytest.fixture(params=[*TRACERS, "nn"])
def front_end(request):
    """Takes the name of a function of `torch.nn.functional` to ours."""
    if request.param == "nn":
        return lambda name: getattr(mf.nn.functional, name)
    return lambda name: TRACERS[request.param](lambda *arguments: getattr(F, name)(*arguments))


def check(ours, theirs, inputs, largest_term=16):
    with fused():
        check_compiled(ours, theirs, inputs, largest_term)


def leaf(x):
    return x.detach().requires_grad_()


def test_one_shape_in_many_layouts(front_end):
    norm, x = front_end("layer_norm"), values(2, 8, 8, 8)
    layouts = [
        x,
        x[:, :1].expand_as(x),
        x.transpose(1, 3),
        values(2, 8, 8, 16)[..., ::2],
        x.contiguous(memory_format=torch.channels_last),
    ]
    for each in layouts:
        check(norm, F.layer_norm, [leaf(each), [8], values(8, seed=1, grad=True)])


def test_each_operand_misaligned_in_turn(front_end):
    norm, shapes = front_end("layer_norm"), [(8, 1024), (1024,), (1024,)]

    def operands(misaligned):
        for n, shape in enumerate(shapes):
            count, offset = torch.Size(shape).numel(), int(n == misaligned)
            yield leaf(values(count + 1, dtype=bf16, seed=n)[offset : offset + count].view(shape))

    for x, weight, bias in map(operands, [None, 0, 1, 2]):
        check(norm, F.layer_norm, [x, [1024], weight, bias])
    check(norm, F.layer_norm, [leaf(values(8, 1025, dtype=bf16)[:, :1024]), [1024], weight, bias])


def test_a_small_view_with_offsets_beyond_32_bits(front_end):
    norm, small = front_end("layer_norm"), values(3, 8, dtype=f16)
    spread = torch.empty(2**31 + 8, dtype=f16, device=DEVICE).as_strided((3, 8), (2**30, 1)).copy_(small)
    for x in (small, spread):
        check(norm, F.layer_norm, [x, [8]])


def test_row_counts_around_the_grid_limit(front_end):
    norm, x = front_end("layer_norm"), values(65537, 32)
    for rows in (65535, 65536, 65537):
        check(norm, F.layer_norm, [x[:rows], [32]])


NORMS = {
    "layer_norm": lambda x: [x.shape[1:], None, None],
    "rms_norm": lambda x: [x.shape[1:], None],
    "group_norm": lambda x: [1, None, None],
    "batch_norm": lambda x: [None, None, None, None, True, 0.1],
}


@pytest.mark.parametrize("name", NORMS)
def test_a_large_mean_does_not_cancel_and_eps_is_inside_the_root(front_end, name):
    norm, noise = front_end(name), values(2, 2, 16384) * 0.01
    for x, eps in [(noise + 100, 1e-5), (noise, 1e-4), (noise, 1e-3)]:
        with fused():
            output = norm(x, *NORMS[name](x), eps)
        assert (output - getattr(F, name)(x.double(), *NORMS[name](x), eps)).abs().max() < 2e-3


def test_half_squares_do_not_overflow(front_end):
    x = torch.full((2, 4096), 300, dtype=f16, device=DEVICE)
    with fused():
        assert torch.equal(front_end("rms_norm")(x, [4096], None, 1e-6), torch.ones_like(x))


def test_no_rows_give_zero_gradients(front_end):
    weight = values(512, grad=True)
    front_end("layer_norm")(values(3, 0, 512, grad=True), [512], weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))


def test_row_counts_share_a_few_kernels(front_end):
    norm, x = front_end("layer_norm"), values(2048, 72)
    with counted() as growth:
        for rows in (1, 2, 3, 5, 31, 32, 33, 100, 257, 1000, 2047, 2048):
            torch.testing.assert_close(norm(x[:rows], [72]), F.layer_norm(x[:rows], [72]))
    assert growth.launches == 12 and growth.compiles + growth.disk_hits <= 4


@tracers
def test_casts_round_and_fused_half_ops_do_not(trace):
    def formula(x, half):
        return x.half().float(), half * torch.rsqrt((half * half).mean(-1, keepdim=True))

    half = torch.full((2, 4096), 300, dtype=f16, device=DEVICE)
    with fused():
        rounded, normalized = trace(formula)(torch.full((4,), 70000.0, device=DEVICE), half)
    assert rounded.isposinf().all() and torch.equal(normalized, torch.ones_like(half))


@tracers
def test_subnormals_survive(trace):
    x = torch.tensor([2.0**-126, 1e-40], device=DEVICE)
    with fused():
        halves, logarithms = trace(lambda x: (x * 0.5, x.log()))(x)
    assert halves[0].item() == 2.0**-127 and logarithms[1].item() == pytest.approx(-92.1034, abs=1e-3)


@tracers
def test_masked_and_huge_logits(trace):
    def formula(x):
        return x.softmax(1), x.log_softmax(1)

    x = torch.full((42, 40), -torch.inf, device=DEVICE).fill_diagonal_(1.0)
    x[41] = values(40) * 1e30  # the row before it is wholly masked
    check(trace(formula), formula, [x])


@tracers
def test_promotion_and_division(trace):
    def formula(n, x, two):
        floats = x // 0.75, x % -0.75, torch.where(n > 0, 1, 0.5), x.half() * two, n * x
        return n // 3, n % -3, torch.div(n, 3, rounding_mode="trunc"), *floats

    inputs = [torch.arange(-8, 8, device=DEVICE), torch.arange(-4, 4, 0.5, device=DEVICE), torch.tensor(2.0)]
    with fused():
        actual = trace(formula)(*inputs)
    torch.testing.assert_close(actual, formula(*inputs), rtol=0, atol=0)


@tracers
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(trace, reduction):
    def formula(x, labels, weight):
        return F.cross_entropy(x, labels, weight, reduction=reduction, label_smoothing=0.1)

    loss, x, weight = trace(formula), values(6, 11, grad=True), values(11, seed=1).abs()
    check(loss, formula, [x, torch.tensor([3, -100, 0, 10, -100, 7], device=DEVICE), weight])
    ignored = torch.full((6,), -100, device=DEVICE)
    torch.testing.assert_close(loss(x, ignored, weight), formula(x, ignored, weight), equal_nan=True)


@pytest.mark.gpu
def test_a_training_step_on_a_side_stream(front_end):
    norm, source = front_end("layer_norm"), values(512, 1024)
    weight = randomize(torch.nn.LayerNorm(1024)).to(DEVICE).weight

    def step(function, x, weight):
        output = function(x, [1024], weight)
        return output, *torch.autograd.grad(output, (x, weight), output.detach())

    x = torch.zeros_like(source, requires_grad=True)
    step(norm, x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would see the zeros
        x.detach().copy_(source)
        actual = step(norm, x, weight)
    torch.cuda.synchronize()
    exact = step(F.layer_norm, leaf(x.double()), leaf(weight.double()))
    for results in zip(actual, exact, step(F.layer_norm, x, weight), strict=True):
        assert_within_contract(*results, largest_term=64)


@pytest.mark.gpu
def test_mixed_devices_are_an_error(front_end):
    with pytest.raises(RuntimeError, match="device"):
        front_end("layer_norm")(values(4, 8), [8], torch.ones(8))
