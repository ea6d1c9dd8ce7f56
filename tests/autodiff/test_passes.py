"""The kernels of a derived backward pass, beside those of the backward ops. Nothing here runs."""

import pytest
import torch

import minifuser as mf
from tests.support.executors import executor_for
from tests.support.gradients import layer_norm


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype == torch.bfloat16)


def work(fusion, inputs):
    """For each kernel: its launches, its bytes, its totals, and the exchanges that follow each other."""
    executor = mf.FusionExecutorCache(fusion)._executor
    program, bindings = executor.program_for(executor.signature(inputs))
    return [
        (
            segment.launches,
            *program.graph.facts.compile_sizes([segment.bytes_read + segment.bytes_written])(*bindings),
            len(arranged.body.totals),
            max((arranged.body.depths[x] for x in arranged.body.totals), default=0),
        )
        for segment, arranged in zip(program.segments, program.arrangements, strict=True)
    ]


def derived(formula, inputs):
    backward = executor_for(formula, inputs).backward(inputs)
    return work(backward.fusion, backward.inputs)


def by_hand(formula, inputs):
    return work(executor_for(formula, inputs)._executor.fusion, inputs)


def with_var(x, weight, bias):
    wide = x.to(torch.float32)
    variance = mf.unsqueeze(mf.var(wide, -1, correction=0), -1)
    return ((wide - mf.mean(wide, -1, True)) / mf.sqrt(variance + 1e-5) * weight + bias).to(x.dtype)


def softmax(x):
    weights = mf.exp(x - mf.unsqueeze(mf.amax(x, -1), -1))
    return weights / mf.sum(weights, -1, True)


X, ROW, STATISTIC = meta(4096, 768), meta(768), meta(4096, 1, dtype=torch.float32)
IMAGE, CHANNELS, GROUPS = meta(16, 64, 32, 32), meta(64), meta(16, 8, dtype=torch.float32)
STATISTIC_BYTES = 4096 * 4

LAYER_NORM = (
    lambda dy, x, mean, rstd, weight: mf.layer_norm_backward(dy, x, [0], mean, rstd, weight, weight),
    [X, X, STATISTIC, STATISTIC, ROW],
)
SOFTMAX = lambda dy, y: mf.softmax_backward(dy, y, -1), [X, X]

# A formula and its inputs, the backward op and its inputs, and the statistics that only the formula reads.
CASES = {
    "layer norm": ((layer_norm, [X, ROW, ROW]), LAYER_NORM, 0),
    "mf.layer_norm": ((lambda x, w, b: mf.layer_norm(x, [0], w, b).output, [X, ROW, ROW]), LAYER_NORM, 0),
    "layer norm with a mean beside var": ((with_var, [X, ROW, ROW]), LAYER_NORM, 1),
    "RMS norm": (
        (lambda x, w: x * mf.rsqrt(mf.mean(x**2, -1, True) + 1e-5) * w, [X, ROW]),
        (lambda dy, x, rstd, w: mf.rms_norm_backward(dy, x, [0], rstd, w), [X, X, STATISTIC, ROW]),
        0,
    ),
    "softmax": ((softmax, [X]), SOFTMAX, 2),
    "log_softmax": ((lambda x: mf.log_softmax(x, -1), [X]), SOFTMAX, 2),
    "group norm": (
        (lambda x, w, b: mf.group_norm(x, 8, w, b).output, [IMAGE, CHANNELS, CHANNELS]),
        (
            lambda dy, x, mean, rstd, w: mf.group_norm_backward(dy, x, 8, mean, rstd, w, w),
            [IMAGE, IMAGE, GROUPS, GROUPS, CHANNELS],
        ),
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_does_the_work_of_the_backward_op(name):
    formula, op, statistics = CASES[name]
    (launches, moved, totals, exchanges), *later = by_hand(*op)
    ours, *our_later = derived(*formula)
    assert ours == (launches, moved + statistics * STATISTIC_BYTES, totals, exchanges)
    assert our_later == later


def test_the_gradient_of_cross_entropy_is_one_pass_with_no_totals():
    labels = meta(4096, dtype=torch.int64)
    ((launches, moved, totals, _),) = derived(lambda x, y: mf.cross_entropy(x, y).output, [X, labels])
    assert (launches, totals) == (1, 0) and moved < 2.02 * X.nbytes


def test_one_statistic_is_saved_for_each_total():
    executor = executor_for(lambda x: x / mf.clamp(mf.std(x, -1, keepdim=True), 1e-12), [X])
    assert [x.shape for x in executor.backward([X]).inputs] == [X.shape] * 2 + [STATISTIC.shape] * 2


def test_a_backward_pass_prints_as_python_that_rebuilds_it():
    inputs = [X, 0.5, 3]
    backward = executor_for(lambda x, p, n: mf.dropout(x[:n] * p).output, inputs).backward(inputs)
    exec(str(backward), names := {})
    assert str(names["fusion"]) == str(backward)
    assert backward.explain().launches == 1
    with pytest.raises(mf.InputError, match="no output depends on an input that requires grad"):
        executor_for(softmax, [X]).backward([X.detach()])
