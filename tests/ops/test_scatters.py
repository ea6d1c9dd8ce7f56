"""Scatters against torch on the CPU, which writes in order, by each of the ways to spell one."""

import pytest
import torch

import minifuser as mf
from minifuser import ops
from minifuser.specialize import scatters
from tests.support import DEVICE, assert_within_contract, build, randn


def check(function, *inputs):
    expected = function(torch, *(x.double() if x.is_floating_point() else x for x in inputs))
    executor = mf.FusionExecutorCache(build(lambda *values: function(ops, *values), inputs))
    on_device = [x.to(DEVICE) for x in inputs]
    results, again = (executor.runFusionWithInputs(on_device) for _ in range(2))
    for n, triple in enumerate(zip(results, expected, function(torch, *inputs), strict=True)):
        assert_within_contract(triple[0].cpu(), *triple[1:], name=f"result {n}")
        assert torch.equal(results[n], again[n])
    return executor.explain(on_device)


@pytest.fixture(params=["comparing", "reducing", "sorting"])
def count(request, monkeypatch):
    if request.param == "sorting":
        monkeypatch.setattr(scatters, "MAX_PAIRS", 0)
    return 3 if request.param == "comparing" else 150


def uneven(places, *shape):
    """Most indices name one place, and some places get none."""
    index = torch.randint(1, places - 1, shape)
    return torch.where(torch.rand(shape) < 0.7, 2, index)


def test_slices(count):
    def function(t, x, index, source):
        return t.index_add(x, 0, index, source * 2, alpha=0.5), t.index_copy(x, 0, index, source)

    check(
        function, randn(9, 16, dtype=torch.bfloat16), uneven(9, count), randn(count, 16, dtype=torch.bfloat16)
    )


def test_elements_of_a_part(count):
    def function(t, x, index, source):
        return t.scatter_add(x, 1, index, source), t.scatter(x, 1, index, source)

    check(function, randn(4, 7), uneven(7, 3, count), randn(5, count + 1))


def test_indices_that_lie_apart_and_count_from_the_end():
    def function(t, x, rows, columns, values):
        put = ops.index_put if t is ops else torch.ops.aten.index_put
        return put(x, [rows, None, columns], values, True), put(x, [None, columns], values[0])

    check(function, randn(4, 3, 5), torch.tensor([[0], [-1], [0]]), torch.tensor([-1, 2, 1]), randn(3))


def test_integers_and_empty_sources():
    def function(t, x, index, source):
        return t.index_add(x, 0, index, source), t.index_copy(x, 0, index[:0], source[:0])

    check(function, torch.arange(5, dtype=torch.int8), uneven(5, 40), torch.arange(40, dtype=torch.int8))


@pytest.mark.parametrize(("count", "dim", "reads"), [(1, 1, False), (3, 2, False), (12, 1, True)])
def test_a_write_in_place_stores_only_its_slices(count, dim, reads):
    cache, index = randn(2, 40, 16), uneven(16, count)
    new = randn(*[count if d == dim else size for d, size in enumerate(cache.shape)], seed=1)

    def written(t, cache, index, new):
        return t.index_copy(cache, dim, index, new * 2 + (t.index_select(cache, dim, index) if reads else 0))

    with mf.FusionGuard(fusion := build(lambda *_: [], [cache, index, new])):
        fusion.aliasOutputToInput(written(ops, *fusion.inputs), fusion.inputs[0])
    executor, inputs = mf.FusionExecutorCache(fusion), [x.to(DEVICE, copy=True) for x in (cache, index, new)]
    executor.runFusionWithInputs(inputs)
    assert torch.equal(inputs[0].cpu(), written(torch, cache, index, new))
    assert executor.explain(inputs).segments[-1].bytes_written == new.nbytes


def test_old_slices_are_read_before_a_repeated_index_overwrites_them():
    inputs = [x.to(DEVICE) for x in (torch.zeros(5, 64), torch.tensor([1, 1, 1]), torch.ones(3, 64))]
    with mf.FusionGuard(fusion := build(lambda *_: [], inputs)):
        cache, index, new = fusion.inputs
        fusion.aliasOutputToInput(ops.index_copy(cache, 0, index, new), cache)
        fusion.addOutput(ops.index_select(cache, 0, ops.index_select(ops.iota(cache.shape[0]), 0, index)))
    (old,) = mf.FusionExecutorCache(fusion).runFusionWithInputs(inputs)
    assert not old.any() and inputs[0].sum() == 64


def test_some_picks_in_each_of_many_long_rows_are_not_sorted():
    x, source = (torch.empty(4096, width, device="meta") for width in (50000, 16))
    inputs = [x, source.long(), source]
    executor = mf.FusionExecutorCache(build(lambda x, *rest: ops.scatter_add(x, 1, *rest), inputs))
    assert [kernel.bytes_written for kernel in executor.explain(inputs).segments] == [x.nbytes]


def test_a_large_sum_reads_its_producers_inputs_once_in_vectors():
    inputs = [
        torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in ((32768, 2048), (32768, 1))
    ]
    inputs.append(torch.empty(32768, device="meta", dtype=torch.int64))

    def combine(rows, weights, owner):
        return ops.index_add(ops.full((4096, 2048), 0, rows.dtype), 0, owner, rows * weights)

    kernels = mf.FusionExecutorCache(build(combine, inputs)).explain(inputs).segments
    assert len(kernels) == 4 and kernels[-1].schedule.row_vector == 8
    assert sum(kernel.bytes_written for kernel in kernels) < 1.2 * 4096 * 2048 * 2


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 33, 256])
@pytest.mark.parametrize(("places", "indices"), [(3, 70001), (5000, 32768), (70000, 4000)])
def test_large_sums(places, indices, width):
    inputs = randn(places, width), uneven(places, indices), randn(indices, width)
    check(lambda t, x, index, source: [t.index_add(x, 0, index, source)], *inputs)
