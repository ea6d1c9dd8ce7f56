"""`Options.batch_invariant`: a row's bits depend on neither the batch, its place in it, nor its address."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.scheduler.device import H100, TINY
from tests.support import DEVICE, assert_within_contract, build
from tests.support.tracing import lenient, values

INVARIANT = {"batch_invariant": True}
ON_GPU = DEVICE == "cuda"


def forms(x):
    """Each with the rows of `x` that it holds."""
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    yield slice(1, 2), x[1:2].clone()
    yield slice(None), shifted
    yield slice(0, 8), x[:8].T.contiguous().T
    if ON_GPU:
        yield from ((slice(3, stop), x[3:stop]) for stop in (5, 20, 150))


def check_rows(function, x):
    whole = function(x)
    for rows, form in forms(x):
        for position, (part, all_rows) in enumerate(zip(function(form), whole, strict=True)):
            assert torch.equal(part, all_rows[rows]), f"result {position}, {form.shape}, {form.stride()}"
    return whole


def statistics(ops, x, weight):
    scaled = x * weight
    return ops.sum(scaled, 1), ops.var(x, 1), ops.softmax(scaled, 1)


WIDTHS = [(1023, torch.float32), (67, torch.bfloat16), (10243, torch.bfloat16)]
WIDTHS += [
    pytest.param(width, dtype, marks=pytest.mark.gpu)
    for width in (8, 130, 768, 4096, 12288, 50257, 131072, 300000, 300001)
    for dtype in (torch.float32, torch.bfloat16)
]


@pytest.mark.parametrize(("width", "dtype"), WIDTHS, ids=str)
def test_a_fusion(width, dtype):
    x, weight = values(2**25 // (width + 20000) if ON_GPU else 9, width, dtype=dtype), values(width, seed=1)

    def fused(x, weight):
        return *statistics(mf, x, weight), mf.cumsum(x.to(torch.float32), 1)

    executor = mf.FusionExecutorCache(build(fused, [x, weight]), options=INVARIANT)
    results = check_rows(lambda x: executor.runFusionWithInputs([x, weight]), x)
    exact, eager = statistics(torch, x.double(), weight.double()), statistics(torch, x, weight)
    for each in zip(results, exact, eager, strict=False):
        assert_within_contract(*each, largest_term=width**0.5)


@pytest.mark.parametrize("model", [H100, TINY], ids=["H100", "TINY"])
def test_what_fixes_the_order_follows_from_the_width(model):
    def backward(dy, x, weight):
        return dy * mf.sum(dy * x * weight, 1, True), mf.sum(dy * x, 0)

    for width in (3, 67, 130, 768, 1023, 4096, 10240, 12288, 50257, 131072, 1 << 20):
        orders = set()
        for rows, strides in ((1, None), (5, None), (100_000, None), (64, (1, 64))):
            x = torch.empty_strided((rows, width), strides or (width, 1), dtype=torch.half, device="meta")
            inputs = [x, x, torch.empty(width, device="meta")]
            fusion = build(backward if not strides else lambda *x: backward(*x)[0], inputs)
            executor = mf.FusionExecutorCache(fusion, options=INVARIANT, device_model=model)._executor
            program, bindings = executor.program_for(executor.signature(inputs))
            pairs = zip(program.problems(bindings), program.schedules(bindings), strict=True)
            s = next(s for problem, s in pairs if 0 <= problem.width - width < 8 and problem.traits.exchanges)
            orders.add((s.vector, s.lanes * s.cluster, s.online))
        assert len(orders) == 1, (width, orders)


@pytest.mark.parametrize("shape", [(12, 40), (40, 40)])
def test_a_sum_of_one_sample_does_not_ride_along_in_a_batch_of_one(shape):
    def both_ways(x):
        return mf.sum(x, 2), mf.sum(x, 1)

    def with_a_weights_gradient(x):
        return mf.sum(x, 2), mf.sum(x, [0, 1])

    def kinds(function, batch):
        x = torch.empty(batch, *shape, device="meta")
        executor = mf.FusionExecutorCache(build(function, [x]), options=INVARIANT)
        return [segment.kind for segment in executor.explain([x]).segments]

    assert kinds(both_ways, 1) == kinds(both_ways, 3) == ["inner", "outer"]
    assert kinds(with_a_weights_gradient, 3) == ["inner_outer"]


def block(x):
    h = F.gelu(x) * 1.7 + x
    return F.layer_norm(h, h.shape[1:]), h.float().log_softmax(1)


@pytest.mark.parametrize("trace", [lenient, mf.jit, None], ids=["backend", "jit", "mf.nn"])
def test_results_and_gradients_of_pytorch_code(trace):
    def with_gradient(x):
        x = x.detach().requires_grad_()
        results = compiled(x)
        return *results, *torch.autograd.grad(results, x, [y.detach().sin() for y in results])

    width = 1023 if ON_GPU else 40
    x = values(300 if ON_GPU else 3, width, dtype=torch.bfloat16)
    mf.configure(**INVARIANT)
    try:
        norm = mf.nn.LayerNorm(width, device=DEVICE, dtype=x.dtype)
        compiled = trace(block) if trace else lambda x: [norm(x)]
        whole = with_gradient(x)
        for rows in [slice(1, 2), *[slice(3, 10)] * ON_GPU]:
            assert all(map(torch.equal, with_gradient(x[rows]), [y[rows] for y in whole]))
    finally:
        mf.configure(batch_invariant=False)
