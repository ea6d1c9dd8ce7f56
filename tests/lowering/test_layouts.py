"""Awkward layouts keep their wide accesses, and their values."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.scheduler.device import H100, TINY
from minifuser.scheduler.schedule import Spans
from minifuser.scheduler.space import legal_schedules
from tests.support import build, check, check_run, randn, run, to_device
from tests.support.schedules import problem_of

bf16 = torch.bfloat16


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def segments(fused, inputs):
    return mf.FusionExecutorCache(build(fused, inputs)).explain(inputs).segments


@pytest.mark.parametrize("pitch", [43, 48])
@pytest.mark.parametrize("widths", [(0, 5), (3, 2), (8, 13), (-3, 1)], ids=str)
def test_padded_rows_move_as_vectors(pitch, widths):
    def formula(ops, pad):
        return lambda x, scale: pad(ops.exp(x) * scale, widths)

    inputs = [randn(9, pitch, dtype=bf16)[:, :43], randn(9, 1, dtype=bf16, seed=1)]
    executor = check(formula(mf, mf.pad), formula(torch, F.pad), inputs)
    (segment,) = executor.explain(list(map(to_device, inputs))).segments
    assert segment.kind == "pointwise"
    assert segment.schedule.vector == 8 or (43 + sum(widths)) % 8


def test_a_flip_of_joined_rows():
    inputs = [randn(5, 21, dtype=bf16), randn(5, 27, dtype=bf16, seed=1)]
    check(
        lambda a, b: mf.flip(mf.cat([mf.flip(a, [1]), mf.flip(b, [1])], 1), [1]),
        lambda a, b: torch.cat([b, a], 1),
        inputs,
    )


@pytest.mark.parametrize("model", [H100, TINY], ids=lambda model: model.name)
@pytest.mark.parametrize("shape", [(2, 24, 4, 6), (3, 20, 7, 7), (2, 2100, 2, 2)], ids=str)
def test_a_reduction_over_tensors_that_lie_both_ways(shape, model):
    def formula(ops):
        def function(x, y):
            h = x + y
            return h - ops.mean(h, 1, True)

        return function

    inputs = [randn(*shape), channels_last(randn(*shape, seed=1))]
    executor = mf.FusionExecutorCache(build(formula(mf), inputs), device_model=model)
    check_run(executor, formula(torch), inputs, launches=1, largest_term=8)
    assert executor.explain(inputs).segments[0].schedule.row_vector > 1 or shape[-1] % 2


@pytest.mark.parametrize("side", [6, 7])
def test_gradients_of_a_half_layer_norm_whose_input_lies_the_other_way(side):
    def fused(dy, x, weight):
        _, mean, rstd = mf.layer_norm(x, [48], weight)
        return mf.layer_norm_backward(dy, x, [48], mean, rstd, weight, None)

    def formula(dy, *leaves):
        x, weight = (leaf.detach().requires_grad_() for leaf in leaves)
        return torch.autograd.grad(F.layer_norm(x, [48], weight), (x, weight), dy)

    x = randn(3, 48, side, side, dtype=bf16).permute(0, 2, 3, 1)
    inputs = [randn(*x.shape, dtype=bf16, seed=1), x, randn(48, dtype=bf16, seed=2)]
    (segment,) = check(fused, formula, inputs, largest_term=16).explain(inputs).segments
    assert segment.schedule.row_vector == 2 - side % 2


@pytest.mark.parametrize("side", [6, 7])
def test_small_images_move_as_vectors_if_one_pass_will_do(side):
    def formula(ops):
        return lambda x, bias: (y := ops.relu(x + bias[:, None, None]), ops.mean(y, (2, 3)))

    inputs = [randn(3, 10, side, side, dtype=bf16), randn(10, dtype=bf16, seed=1)]
    (segment,) = check(formula(mf), formula(torch), inputs).explain(inputs).segments
    assert segment.schedule.vector == 8


def group_norm_step(dy, x, weight, bias):
    output, mean, rstd = mf.group_norm(x, 4, weight, bias)
    return output, mf.group_norm_backward(dy, x, 4, mean, rstd, weight, bias)


def torch_group_norm_step(dy, *leaves):
    leaves = [leaf.detach().contiguous().requires_grad_() for leaf in leaves]
    output = F.group_norm(leaves[0], 4, *leaves[1:])
    return output, torch.autograd.grad(output, leaves, dy.contiguous())


@pytest.mark.parametrize("channels", [12, 40, 32])
def test_channels_last_group_norm(any_size, channels):
    tensors = [channels_last(randn(3, channels, 9, 8, seed=seed)) for seed in range(2)]
    inputs = [*tensors, randn(channels, seed=2), randn(channels, seed=3)]
    check(group_norm_step, torch_group_norm_step, inputs, largest_term=64)


def test_channels_last_group_norm_is_one_kernel_with_wide_vectors():
    x = channels_last(torch.empty(8, 192, 48, 48, dtype=bf16, device="meta"))
    (segment,) = segments(lambda x: mf.group_norm(x, 32).output, [x])
    assert segment.schedule.row_vector >= 4  # a group's 6 channels allow 2


@pytest.mark.parametrize("function", ["sum", "prod", "amax", "amin"])
def test_a_reduction_over_bundles(any_size, function):
    def formula(x):
        return getattr(torch, function)(x.transpose(0, 1).flatten(1), 1)

    x = 1 + randn(70, 5, 3) / 64
    executor = check(lambda x: getattr(mf, function)(x, (0, 2)), formula, [x], launches=1)
    assert executor.explain([x]).segments[0].bundle == 3
    check_run(executor, formula, [1 + randn(70, 4, 6) / 64], launches=1)


def test_an_argmax_over_bundles_takes_the_first_of_equals(any_size):
    def fused(x):
        return mf.argmax(mf.reshape(mf.transpose(x, 0, 1), [x.shape[1], -1]), 1)

    check(fused, lambda x: x.transpose(0, 1).flatten(1).argmax(1), [randn(40, 6, 5).round()])


@pytest.mark.parametrize("model", [H100, TINY], ids=lambda model: model.name)
def test_batch_norm_of_small_images_updates_each_statistic_once(any_size, model):
    def fused(x, w, b, mean, variance):
        return mf.batch_norm(x, w, b, mean, variance, True).output

    def formula(x, w, b, mean, variance):
        return F.batch_norm(x, mean, variance, w, b, training=True)

    inputs = [randn(33, 12, 7, 7), *(randn(12, seed=seed).abs() for seed in range(1, 5))]
    executor = mf.FusionExecutorCache(build(fused, inputs), device_model=model)
    check_run(executor, formula, inputs, launches=1)
    assert executor.explain(inputs).segments[0].bundle == 49


def test_results_that_lack_a_folded_axis(any_size):
    def formula(x, outer, inner):
        return x * outer[:, None] + inner, outer * 2, inner + 1

    inputs = [randn(40, 8, 5), randn(8, seed=1), randn(5, seed=2)]
    (segment,) = check(formula, formula, inputs, launches=1).explain(inputs).segments
    assert segment.schedule.row_vector == 4


@pytest.mark.parametrize("width", [3, 10, 21, 65, 127])
def test_narrow_rows_move_as_spans(width):
    def formula(ops):
        def function(x, bias, scale):
            y = ops.softmax(x + bias, 1) * scale
            return y, y.to(torch.float32), y > 0.1

        return function

    rows = 20001 // width
    inputs = [randn(rows, width, dtype=bf16), randn(rows, width, seed=1), randn(rows, 1, seed=2)]
    executor = mf.FusionExecutorCache(build(formula(mf), inputs), device_model=TINY)
    check_run(executor, formula(torch), inputs, launches=1)
    assert (executor.explain(inputs).segments[0].schedule.mover == Spans()) == (width < 80)
    inputs[0] = randn(rows * width + 1, dtype=bf16)[1:].view(rows, width)  # out of step with the others
    check_run(executor, formula(torch), inputs, launches=1)


def test_teams_past_the_end_of_a_span_check_no_index():
    def formula(ops):
        def function(x, table, positions, base):
            return ops.sum(x * ops.gather(table, 1, (positions - base).to(torch.int64)), 1)

        return function

    positions = (randn(2001, 11).abs() * 2).to(torch.int32).clamp(max=4) + 100
    inputs = [
        randn(2001, 11),
        randn(2001, 5, seed=1),
        positions,
        torch.full((2001, 1), 100, dtype=torch.int32),
    ]
    executor = mf.FusionExecutorCache(build(formula(mf), inputs), device_model=TINY)
    check_run(executor, formula(torch), inputs, launches=1)
    assert executor.explain(inputs).segments[0].schedule.mover == Spans()


@pytest.mark.parametrize("model", [H100, TINY], ids=lambda model: model.name)
@pytest.mark.parametrize("norm", ["batch", "instance", "group"])
def test_a_large_mean_does_not_cancel_in_channels_last(any_size, norm, model):
    fused, formula = {
        "batch": (
            lambda x: mf.batch_norm(x, None, None, None, None, True).output,
            lambda x: F.batch_norm(x, None, None, training=True),
        ),
        "instance": (lambda x: mf.instance_norm(x).output, F.instance_norm),
        "group": (lambda x: mf.group_norm(x, 8).output, lambda x: F.group_norm(x.contiguous(), 8)),
    }[norm]
    x = channels_last(randn(1, 32, *((64, 128) if norm == "group" else (128, 256))) * 0.01 + 100)
    executor = mf.FusionExecutorCache(build(fused, [x]), device_model=model)
    (output,) = executor.runFusionWithInputs([to_device(x)])
    assert (output.cpu() - formula(x.double())).abs().max() < 2e-3


@pytest.mark.parametrize("count", [3, 7, 49])
def test_means_across_rows_are_rounded_as_a_division_is(count):
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, 0, 3e38, 1e-44, count, 1e-38])
    x = torch.zeros(count, 4096)
    x[1] = torch.cat([special, randn(4088)])
    (segment,) = segments(lambda x: mf.mean(x, 0), [x])
    assert segment.schedule.row_vector > 1
    (output,) = run(lambda x: mf.mean(x, 0), [x])
    torch.testing.assert_close(output.cpu(), (x[1].double() / count).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("model", [H100, TINY], ids=lambda model: model.name)
def test_a_centre_that_varies_inside_a_bundle_is_not_taken_online(any_size, model):
    def formula(ops, x, shift):
        gap = x - (ops.mean(x, (1, 3), True) + shift)
        return x * ops.rsqrt(ops.sum(gap * gap, (1, 3), True))

    inputs = [randn(2, 700, 4, 10), randn(10, seed=1)]
    fusion = build(lambda *xs: formula(mf, *xs), inputs)
    online = [s for s in legal_schedules(problem_of(fusion, inputs), TINY) if s.online]
    assert not online
    check_run(mf.FusionExecutorCache(fusion, device_model=model), lambda *xs: formula(torch, *xs), inputs)


def test_padded_runs_leave_their_neighbours_alone(any_size):
    """Each vector at the end of a channel holds elements of the next, and of the storage around the input."""

    def program(x):
        x.attrs["fusion"].aliasOutputToInput(x - mf.amax(x, (0, 2), True), x)
        return mf.amin(x, (0, 2))

    storage = to_device(torch.cat([randn(3 * 5 * 77), torch.full([5], torch.inf)]))
    x = storage[:-5].view(3, 5, 77)
    expected, least = x - x.amax((0, 2), keepdim=True), x.amin((0, 2))
    executor = mf.FusionExecutorCache(build(program, [x]))
    assert "store_some" in executor.explain([x]).segments[0].source
    assert torch.equal(executor.runFusionWithInputs([x])[0], least)
    assert torch.equal(x, expected) and storage[-5:].isposinf().all()


def test_a_sum_waits_for_no_factor_of_its_centred_terms():
    def exchanges(term):
        def fused(x, mean):
            centred = term(x, mean)
            return x - mf.sum(centred * mf.sum(x * centred, 1, True), 1, True)

        return problem_of(build(fused, inputs), inputs).traits.exchanges

    inputs = [randn(4, 40), randn(4, 1)]
    assert exchanges(lambda x, mean: x - mean) == 1
    assert exchanges(lambda x, _: x) == exchanges(lambda x, _: x - 1) == 2


def test_a_sum_of_scaled_terms_does_not_overflow():
    def formula(ops, x, shift):
        return ops.sum((x - shift) * (1 / ops.amax(x, 1, True)), 1)

    inputs = [torch.linspace(0, 1e37, 4000).view(2, -1), randn(2, 1)]
    check(lambda *xs: formula(mf, *xs), lambda *xs: formula(torch, *xs), inputs)


@pytest.mark.parametrize("total", ["amax", "sum"])
def test_terms_that_cancel_one_by_one_are_not_summed_apart(total):
    def formula(ops, x, y, shift):
        return ops.sum(y - (x - shift) * (getattr(ops, total)(x, 1, True) > 0).to(torch.float32), 1)

    x = randn(4, 4096) + 1000
    inputs = [x, x - 0.5 + randn(4, 4096) / 100, torch.full((4, 1), 0.5)]
    check(lambda *xs: formula(mf, *xs), lambda *xs: formula(torch, *xs), inputs)


@pytest.mark.parametrize(("channels", "kernels"), [(300, 1), (997, 2)])
def test_a_norm_that_transposes_its_rows_takes_a_second_kernel_if_no_bundle_fits(channels, kernels):
    def fused(x):
        return mf.reshape(mf.group_norm(x, 1).output, [-1])

    x = channels_last(randn(1, channels, 40, 36))
    assert len(segments(fused, [x])) == kernels
    check(fused, lambda x: F.group_norm(x.contiguous(), 1).flatten(), [x], largest_term=4)


def test_a_bundles_total_that_no_row_changes():
    def centred(ops, x):
        spread = ops.sigmoid((mf.expand if ops is mf else torch.Tensor.expand)(x[:, None], [-1, 4, -1]))
        return ops.sum((spread - ops.mean(spread * spread)) * spread, (0, 2))

    check(lambda x: centred(mf, x), lambda x: centred(torch, x), [randn(40, 12, dtype=torch.float64)])
