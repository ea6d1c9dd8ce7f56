"""Products of one row and a weight."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.tracing.aten import matvecs
from tests.support import DEVICE
from tests.support.tracing import check_compiled, counted, strict, values

WIDTH, HIDDEN = (1024, 2730) if DEVICE == "cuda" else (16, 22)


def feed_forward(x, gate, up, down, bias):
    h = F.rms_norm(x, x.shape[-1:])
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down, bias)


def operands(rows, dtype, grad=False):
    shapes = (1, rows, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN), (WIDTH,)
    return [(values(*shape, dtype=dtype, seed=n) / 8).requires_grad_(grad) for n, shape in enumerate(shapes)]


@pytest.fixture(autouse=True)
def any_weight(monkeypatch):
    monkeypatch.setattr(matvecs, "MIN_SIDE", 2)


def test_products_of_one_row_share_a_kernel_with_what_follows():
    with counted() as growth:
        check_compiled(strict(feed_forward), feed_forward, operands(1, torch.bfloat16))
    assert (growth.launches, growth.fallbacks) == (3, 0)


def test_gradients():
    check_compiled(strict(feed_forward), feed_forward, operands(1, torch.float32, grad=True), WIDTH)


def test_more_rows_stay_in_pytorch():
    assert len(mf.explain(feed_forward, *operands(2, torch.float32)).fallbacks) == 3


def test_a_product_that_modulates_a_norm_leaves_it_one_kernel():
    def modulated(x, condition, weight):
        scale, shift = F.linear(condition, weight).chunk(2, 1)
        return F.layer_norm(x, [WIDTH]) * (1 + scale) + shift

    report = mf.explain(modulated, values(9, WIDTH), values(1, WIDTH), values(2 * WIDTH, WIDTH))
    assert [group.launches for group in report.groups] == [1]


@pytest.mark.parametrize(
    ("count", "width", "bundles"), [(16, 2048, [1, 1]), (16, 16, [64]), (4096, 2048, [64])]
)
def test_a_norm_of_each_head_joins_the_product_unless_that_idles_the_device(count, width, bundles):
    def heads(x, weight):
        return F.rms_norm(F.linear(x, weight).view(1, count, 64), [64])

    x, weight = (torch.empty(rows, width, device="meta") for rows in (1, count * 64))
    (group,) = mf.explain(heads, x, weight).groups
    assert [segment.bundle for segment in group.kernels().segments] == bundles


def test_batch_invariance_leaves_one_row_to_the_product_of_many():
    x, weight = operands(1, torch.float32)[:2]
    compiled = torch.compile(F.linear, backend="minifuser", options={"batch_invariant": True})
    with counted() as growth:
        assert torch.equal(compiled(x[0], weight), F.linear(x[0], weight))
    assert (growth.launches, growth.fallbacks) == (0, 1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda bias, x, weight: (bias, x, weight.half()),
        lambda bias, x, weight: (bias, x, weight.char()),
        lambda bias, x, weight: (bias, x.half(), weight.half()),
        lambda bias, x, weight: (bias[:, None], x, weight),
        lambda bias, x, weight: (bias[None, None], x, weight),
    ],
)
def test_operands_that_eager_refuses_are_refused(spoil):
    inputs = spoil(values(HIDDEN), values(1, WIDTH), values(HIDDEN, WIDTH).t())
    for function in (torch.addmm, torch.compile(torch.addmm, backend="minifuser")):
        with pytest.raises(RuntimeError):
            function(*inputs)
