"""Traced scatters, and the gradients that are scatters."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.specialize import scatters
from minifuser.tracing.aten import scatter_rules
from tests.support import DEVICE
from tests.support.tracing import check_compiled, check_with_inputs, counted, strict, values


def indices(places, *shape):
    return torch.randint(places, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def few(x, index, source):
    unique = index[:1].sum() + torch.arange(2, device=x.device)
    return (
        x.index_copy(0, unique, source[:2] * 2),
        x.index_fill(1, unique - 6, 0.5),
        x.index_put((index, index.flip(0)), source[:, 0], accumulate=True),
    )


def many(x, index, source):
    combined = torch.zeros_like(x).index_add(0, index, source * source[:, :1], alpha=2)
    return combined, F.embedding(index.view(2, -1), x, padding_idx=1) * 2


def check_fused(function, *inputs, **options):
    with counted() as growth:
        check_compiled(strict(function, **options), function, inputs, largest_term=64)
    assert growth.fallbacks == 0


def test_few_indices():
    check_fused(few, values(6, 8, grad=True), indices(4, 6), values(6, 8, seed=1, grad=True))


def test_a_cache_is_written_by_the_kernel_that_computes_its_rows():
    def step(cache, at, new):
        before = cache.sum()
        cache[0].index_copy_(1, at, F.rms_norm(new, [8]))
        cache[:, :, at + 1] = new.sin()
        return before, cache * 2

    with counted() as growth:
        check_with_inputs(strict(step), step, [values(2, 3, 6, 8), indices(5, 1), values(3, 1, 8, seed=1)])
    assert growth.fallbacks == 0


def test_a_number_at_a_mask_is_pointwise():
    def function(x, columns):
        y = x * 2
        y[y < 0] = 0.5
        y[:, columns] = -1
        return y.index_put((x[..., 0] > 0,), x.detach().amax(), accumulate=True)

    check_fused(function, values(3, 4, 2, grad=True), values(4, seed=1) > 0)


def test_sums_by_sorting_with_symbolic_sizes(monkeypatch):
    monkeypatch.setattr(scatters, "MAX_PAIRS", 0)
    monkeypatch.setattr(scatter_rules, "MIN_SORTED_ELEMENTS", 0)
    check_fused(many, values(6, 32, grad=True), indices(4, 40), values(40, 32, seed=1), dynamic=True)


@pytest.mark.parametrize(
    ("rows", "width", "is_ours"), [(32768, 1024, True), (2048, 512, False), (1 << 24, 2, False)]
)
def test_atomics_are_left_what_they_do_faster(rows, width, is_ours):
    def combine(index, source):
        return source.new_zeros(4096, width).index_add(0, index, source * 2)

    with torch._subclasses.FakeTensorMode():
        inputs = torch.empty(rows, dtype=torch.int64), torch.empty(rows, width)
    graph = torch.fx.experimental.proxy_tensor.make_fx(combine, tracing_mode="fake")(*inputs).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.index_add.default)
    assert scatter_rules.beats_pytorch(node) == is_ours


@pytest.mark.gpu
@pytest.mark.parametrize("places", [2, 5000])
def test_a_large_sum_repeats_its_bits(places):
    inputs = values(places, 512, grad=True), indices(places, 20000), values(20000, 512, seed=1)
    compiled = strict(many)
    before = mf.stats().fallbacks
    first, _ = check_compiled(compiled, many, inputs)
    assert torch.equal(first[0], compiled(*inputs)[0]) and mf.stats().fallbacks == before
