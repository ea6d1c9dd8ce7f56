"""`map_logits` against its function of all the logits."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from minifuser.nn.chunked import loop
from minifuser.nn.functional import map_logits
from tests.support import DEVICE
from tests.support.losses import (
    CHUNK,
    CLASSES,
    TOKENS,
    Products,
    check,
    check_under_autocast,
    compilers,
    labels,
    no_emulator,  # noqa: F401
    peak_bytes,
    projection,
)
from tests.support.tracing import counted, lenient, values

without_kernels = pytest.mark.usefixtures("no_emulator")


def chunked(*arguments, **settings):
    return map_logits(*arguments, chunk_size=CHUNK, **settings)


def whole(function, *arguments, shared=(), reduction="none"):
    results = function(*[F.linear(*x) if isinstance(x, tuple) else x for x in arguments], *shared)
    return results if reduction == "none" else getattr(results, reduction)()


def both(use):
    return functools.partial(use, chunked), functools.partial(use, whole)


def statistics(logits, target):
    log_probs = logits.log_softmax(-1)
    picked = log_probs[torch.arange(logits.shape[0], device=logits.device), target]
    return {"picked": picked, "entropy": -(log_probs.exp() * log_probs).sum(-1), "best": logits.topk(2)}


def divergence(student, teacher, mask, temperature):
    student /= temperature
    return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="none").sum(1) * mask


def log_sum(logits):
    return logits.logsumexp(-1)


def with_statistics(mapper, x, w, b, target):
    return mapper(statistics, (x, w, b), target)


@without_kernels
@pytest.mark.parametrize("tokens", [0, 1, TOKENS])
def test_several_results(tokens):
    check(*both(with_statistics), [*projection(tokens), labels(tokens)])


@without_kernels
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_every_kind_of_argument_gets_its_gradient(reduction, monkeypatch):
    def distil(mapper, x, w, b, teacher_x, teacher_w, mask, temperature):
        arguments = (x, w, b), (teacher_x, teacher_w, None), mask
        return mapper(divergence, *arguments, shared=[temperature], reduction=reduction)

    monkeypatch.setattr(loop, "MAX_PIECE_ELEMENTS", 4 * CLASSES)  # two pieces in a chunk
    temperature = torch.tensor(2.0, device=DEVICE, requires_grad=True)
    check(*both(distil), [*projection(), *projection(seed=3)[:2], values(TOKENS, grad=True), temperature])


@without_kernels
def test_tokens_may_have_several_dims():
    def shifted(mapper, x, w, target):
        return mapper(lambda logits, target: logits.gather(-1, target), (x[:, :-1], w), target[:, 1:])

    check(*both(shifted), [values(2, 6, 8, grad=True), projection()[1], labels(2, 6, 3)])


@without_kernels
def test_what_a_result_does_not_reach_has_no_gradient(monkeypatch):
    def some_tokens(mapper, x, w, mask):
        return mapper(lambda z, mask: log_sum(z) * mask if mask.any() else mask, (x, w), mask)

    (x, w, _), (teacher_x, teacher_w, _) = projection(), projection(seed=3)
    used, _ = chunked(lambda a, b: (log_sum(a - b.detach()), b.sum(1)), (x, w), (teacher_x, teacher_w))
    used.sum().backward()
    assert [each.grad is None for each in (x, w, teacher_x, teacher_w)] == [False, False, True, True]
    monkeypatch.setattr(loop, "MAX_PIECE_ELEMENTS", 2 * CLASSES)
    check(*both(some_tokens), [x, w, (torch.arange(TOKENS, device=DEVICE) > 5).float()])


@without_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_autocast_holds_in_both_passes(dtype, reduction):
    def use(mapper, x, w, b, head):
        return mapper(
            lambda z, head: log_sum(z @ head), (x, w, b), shared=[head], reduction=reduction
        ).float()

    check_under_autocast(*both(use), [*projection(), values(CLASSES, 3, grad=True)], dtype)


@without_kernels
def test_a_sum_needs_no_second_product():
    for reduction, expected in (("sum", 3), ("none", 4)):
        with Products() as products:
            chunked(log_sum, tuple(projection()), reduction=reduction).sum().backward()
        assert products.count == 3 * expected


@without_kernels
def test_checkpoints_and_second_derivatives():
    def checkpointed(mapper, x, w, b):
        return checkpoint(lambda x: mapper(log_sum, (x.sin(), w, b)).square(), x, use_reentrant=False)

    def penalty(mapper, x, w, b):
        return torch.autograd.grad(mapper(log_sum, (x, w, b)).sum(), x, create_graph=True)

    for use in (checkpointed, penalty):
        check(*both(use), projection())


@without_kernels
@compilers
def test_compiled_with_what_the_function_closes_over(compiler):
    def use(mapper, x, w, b, target, scale, offset):
        shift = scale.exp()
        total = mapper(lambda z: log_sum(z * shift + offset), (x, w), reduction="mean")
        return total, mapper(lambda z, target: statistics(z.mul_(shift), target), (x, w, b), target)

    ours, plain = both(use)
    compiled, scale = compiler(ours), values(CLASSES, grad=True)
    for tokens, offset in ((TOKENS, 1), (18, 2), (3, 3)):
        check(compiled, plain, [*projection(tokens), labels(tokens), scale, offset])


@compilers
def test_a_compiled_function_is_fused_when_a_float_varies(compiler):
    def use(mapper, x, w, temperature):
        return mapper(lambda z: (z / temperature**2).sum(1), (x, w))

    ours, plain = both(use)
    compiled, (x, w, _) = compiler(ours), projection(2 * CHUNK)
    for temperature in (2.0, 3.0):
        with counted() as growth, torch.no_grad():
            check(compiled, plain, [x, w, temperature])
        assert growth.launches == 2  # one for each piece


@without_kernels
def test_a_function_that_dynamo_cannot_trace_runs_as_it_is():
    def untraceable(logits):
        torch._dynamo.graph_break()
        return log_sum(logits)

    ours, plain = both(lambda mapper, x, w: mapper(untraceable, (x * 2, w)).sin())
    check(torch.compile(ours, backend="minifuser"), plain, projection()[:2])


@without_kernels
@pytest.mark.parametrize("compiler", [lambda function: function, lenient], ids=["eager", "backend"])
def test_it_never_holds_all_the_logits(compiler):
    tokens, classes = 1024, 512
    function = compiler(lambda x, w, b: map_logits(log_sum, (x, w, b), chunk_size=64))
    assert peak_bytes(function, *projection(tokens, (classes,))) < tokens * classes * 4 / 2


@without_kernels
def test_a_function_whose_gradients_would_be_wrong_is_refused():
    x, w, b = projection()
    for source, reduction in ((b, "none"), (b * 2, "sum")):
        for pair in ((x, w), (x.detach(), w.detach())):
            with pytest.raises(mf.InputError, match="none of its arguments"):
                chunked(lambda z, source=source: log_sum(z + source), pair, reduction=reduction)
    temperature = 1
    stale = chunked(lambda z: log_sum(z / temperature), (x, w))
    temperature = 2
    for result in (stale, chunked(lambda z: log_sum(F.dropout(z)), (x, w))):
        with pytest.raises(mf.InputError, match="got other results"):
            result.sum().backward()
    with pytest.raises(mf.InputError, match="draws random numbers"):
        lenient(lambda x, w: chunked(lambda z: log_sum(F.dropout(z)), (x, w)))(x, w)
    with pytest.raises(mf.InputError, match="writes to an argument"):
        chunked(lambda z, target: log_sum(z) * target.add_(1), (x, w), labels())


@without_kernels
def test_bad_arguments():
    x, w, b = projection()
    for message, arguments, settings in [
        ("at least one argument", (log_sum, x), {}),
        ("got a float", (log_sum, (x, w), 2.0), {}),
        ("goes in shared=", (log_sum, (x, w), b), {}),
        ("shared: expected", (log_sum, (x, w)), {"shared": b}),
        ("a row for each", (torch.sum, (x, w)), {}),
        ("needs one result", (lambda z: (log_sum(z), log_sum(z)), (x, w)), {"reduction": "sum"}),
        ("at first, and later", (lambda z: z[:, : len(z)], (x, w)), {}),
    ]:
        with pytest.raises(mf.InputError, match=message):
            chunked(*arguments, **settings)
