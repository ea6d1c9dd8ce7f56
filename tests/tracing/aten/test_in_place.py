"""An update touches only what it writes, unless something still needs the old values."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import minifuser as mf
from minifuser.tracing.aten import in_place
from tests.support import DEVICE
from tests.support.tracing import check_with_inputs, counted, lenient, strict, tracers, values


@torch.library.custom_op("minifuser_tests::store", mutates_args=["cache"])
def store(cache: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    cache[..., positions, :] = rows
    return rows.sum()


store.register_fake(lambda cache, positions, rows: rows.sum())


def assign(tensor, key, value):
    tensor[key] = value


WRITES = {
    "index_copy_": lambda cache, at, new: cache.index_copy_(2, at, new),
    "index_put_": lambda cache, at, new: assign(cache, (..., at, slice(None)), new),
    "scatter_": lambda cache, at, new: cache.scatter_(2, at[:, None].expand_as(new), new),
    "one in each row": lambda cache, at, new: cache.scatter_(2, at[:1].expand(2, 3, 1, 4), new[:, :, :1]),
    "index_add_": lambda cache, at, new: cache.index_add_(2, at, new),
    "slice": lambda cache, at, new: assign(cache, (..., slice(5, 7), slice(None)), new * 2),
    "update of a slice": lambda cache, at, new: cache[:, :, 5:7].mul_(new),
    "layer": lambda cache, at, new: assign(cache[1], (slice(None), at), new[0]),
    "slice of a layer": lambda cache, at, new: cache[1, :, 5:7].copy_(new[0]),
    "transposed": lambda cache, at, new: cache[0].transpose(0, 1).index_copy_(0, at, new[0].transpose(0, 1)),
    "each layer": lambda cache, at, new: [
        cache[n].index_copy_(1, at, new[n] + cache[0, :, :2]) for n in (0, 1)
    ],
    "diagonal": lambda cache, at, new: cache[1, 1].fill_diagonal_(3),
    "custom op": lambda cache, at, new: store(cache, at, new),
    "custom op on a layer": lambda cache, at, new: new + store(cache[1], at, new[0]),
}


def decoding_inputs():
    return values(2, 3, 64, 4), torch.tensor([9, 2], device=DEVICE), values(2, 3, 2, 4, seed=1)


class LargestResult(TorchDispatchMode):
    """Of the ops that make a tensor."""

    elements = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not any(each.alias_info for each in op._schema.returns):
            self.elements = max(
                [self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))]
            )
        return result


def written_bytes(function, *inputs):
    segments = [x for group in mf.explain(function, *inputs).groups for x in group.kernels().segments]
    return sum(x.bytes_written for x in segments)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_cache_is_not_copied(write):
    def function(cache, at, new):
        write(cache, at, new)
        return cache[0, 0, 2:10] @ new[0, 0].t(), cache[1, :, :10]

    compiled, inputs = lenient(function), decoding_inputs()
    check_with_inputs(compiled, function, inputs)
    with LargestResult() as largest:
        compiled(*inputs)
    assert largest.elements < inputs[0].numel() // 8
    assert written_bytes(function, *inputs) < inputs[0].nbytes // 4


@tracers
def test_a_cache_that_is_part_of_a_larger_tensor(trace):
    def function(cache, at, new):
        return cache.index_copy_(1, at, new).reshape(-1, 4) @ new[0].t()

    ours, theirs = decoding_inputs(), decoding_inputs()
    found, expected = (
        f(x[1, :, 8:], at, new[0]) for f, (x, at, new) in [(trace(function), ours), (function, theirs)]
    )
    torch.testing.assert_close([found, ours], [expected, theirs])


def test_one_trace_serves_each_layer_of_a_cache():
    def function(layer, at, new):
        store(layer[1], at, new)
        return layer.sum()

    compiled, ours, theirs = lenient(function), decoding_inputs(), decoding_inputs()
    for layer in (1, 0):
        found, expected = (
            f(x[layer], at, new[0, 0]) for f, (x, at, new) in [(compiled, ours), (function, theirs)]
        )
        torch.testing.assert_close([found, ours], [expected, theirs])


@pytest.mark.parametrize("trace", [lenient, mf.jit])
@pytest.mark.parametrize("part", [lambda x: x[1], lambda x: x[:, 1]], ids=["row", "column"])
def test_a_custom_op_writes_inside_its_layer_at_any_size(trace, part):
    def function(layer, at):
        store(part(layer), at, torch.ones(1, device=DEVICE))

    compiled, at = trace(function), torch.tensor([1], device=DEVICE)
    for layer, size in [(0, 3), (0, 4), (1, 4), (2, 5), (1, 3)]:
        ours, theirs = torch.zeros(2, 3, 2, size, 6, device=DEVICE)
        compiled(ours[layer], at), function(theirs[layer], at)
        torch.testing.assert_close(ours, theirs)


def a_conjugate_is_read_before_the_write(z):
    products = (z[1:].conj() * z[:-1]).real
    z[1:] = 3j
    return products


@pytest.mark.parametrize(
    "function",
    [
        lambda z: assign(z, 0, z[0].conj() * 2),
        lambda z: (assign(z, 0, 1j), assign(z, 0, z[0].conj())),
        lambda z: (assign(z, 0, 1j), z.copy_(z.conj())),
        lambda z: assign(z.imag, 0, z.conj().imag[0] * 2),
        a_conjugate_is_read_before_the_write,
    ],
)
def test_a_conjugate_is_not_the_tensor_that_it_views(function):
    check_with_inputs(lenient(function), function, [torch.complex(values(3, 2), values(3, 2, seed=1))])


def test_a_gradient_conjugates_a_number():
    def function(x):
        return (x * 2j).imag.sum()

    x = values(3, grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (lenient(function), function)))


def test_ops_that_do_not_fuse_update_in_place_too():
    def function(x, z):
        z[:, 1:3].mul_(2j)
        z[:, 0] = z[:, 3] * 2
        return x.i0_()

    inputs = [values(4, 8), values(4, 8, dtype=torch.complex64)]
    with counted() as growth:
        check_with_inputs(lenient(function), function, inputs)
    assert (growth.launches, growth.fallbacks) == (0, 4)


def old_values_are_read_later(cache, at, new):
    old = cache * 2
    cache.index_copy_(2, at, new)
    return (cache @ new.mT).sum() + old


def a_copy_is_returned(cache, at, new):
    updated = cache.index_copy(2, at, new)
    cache.copy_(updated)
    return updated


def a_copy_is_overwritten(cache, at, new):
    updated = cache.index_copy(2, at, new)
    cache.copy_(updated * 2)
    return updated


def both_versions_are_used(cache, at, new):
    product = cache @ new[0, 0].t().repeat(1, 2)
    return product.index_add(2, at, new) + product, cache.index_copy(2, at, new)


def the_source_overlaps(cache, at, new):
    cache[:, :, 1:] = cache[:, :, :-1] * 0.5
    cache.index_copy_(2, at, cache[:, :, 8:10].clone())


@pytest.mark.parametrize(
    "function",
    [
        old_values_are_read_later,
        a_copy_is_returned,
        a_copy_is_overwritten,
        both_versions_are_used,
        the_source_overlaps,
    ],
)
def test_old_values_survive_while_they_are_needed(function):
    compiled, inputs = strict(function), decoding_inputs()
    check_with_inputs(compiled, function, inputs)
    memories = [x.untyped_storage().data_ptr() for x in tree_leaves(compiled(*inputs)) if x is not None]
    assert inputs[0].data_ptr() not in memories


def test_a_saved_cache_is_a_copy():
    def function(x, cache, at):
        cache.index_copy_(0, at, x.detach()[:1])
        return x @ cache.clone()

    def two_steps(function):
        x, cache = values(4, 4, grad=True), values(4, 4, seed=1)
        total = sum(function(x, cache, torch.tensor([n], device=DEVICE)) for n in (1, 2))
        return cache, torch.autograd.grad(total.sum(), x)

    torch.testing.assert_close(two_steps(strict(function)), two_steps(function))


@tracers
def test_a_long_run_of_updates_shares_one_kernel(trace):
    def function(x):
        y = x.clone()
        for column in range(40):
            y[:, column + 1] = y[:, column] * 0.5
        return y

    with counted() as growth:
        check_with_inputs(trace(function), function, [values(3, 41)])
    assert growth.compiles + growth.disk_hits <= 4


def test_a_small_update_of_a_large_product(monkeypatch):
    def function(x, weight):
        product = x @ weight
        product[:, 0] = -1
        return product @ weight

    monkeypatch.setattr(in_place, "LAUNCH_BYTES", 0)
    inputs = [values(8, 16), values(16, 16, seed=1)]
    check_with_inputs(strict(function), function, inputs)
    assert written_bytes(function, *inputs) == 8 * 4


def test_list_ops_update_their_inputs_with_no_kernel_of_ours():
    def function(weights, momenta, gradients):
        torch._foreach_mul_(momenta, 0.9)
        torch._foreach_add_(momenta, gradients)
        torch._foreach_add_(weights, momenta, alpha=-0.1)

    inputs = [[values(n + 1, 3, seed=3 * seed + n) for n in range(3)] for seed in range(3)]
    with counted() as growth:
        check_with_inputs(strict(function), function, inputs)
    assert (growth.launches, growth.fallbacks) == (0, 3)


def test_a_moving_average_is_one_list_op():
    def function(averages, weights):
        torch._foreach_lerp_(averages, weights, 0.01)

    inputs = [[values(n + 1, 3, seed=3 * seed + n) for n in range(3)] for seed in range(2)]
    with counted() as growth:
        check_with_inputs(strict(function), function, inputs)
    assert (growth.launches, growth.fallbacks) == (0, 1)


@pytest.mark.parametrize("start", [[1, 2], [float("inf"), 2.0]])
def test_list_arithmetic_that_resembles_a_moving_average_stays(start):
    def function(a, b):
        return torch._foreach_add([a], torch._foreach_mul(torch._foreach_sub([b], [a]), 0.9))

    a = torch.tensor(start, device=DEVICE)
    b = torch.full_like(a, 5)
    torch.testing.assert_close(lenient(function)(a, b), function(a, b), equal_nan=True)


@tracers
@pytest.mark.parametrize(
    ("function", "grad"),
    [
        (lambda x: torch.stack([x, x * 2]), False),
        (lambda x: x.prod(0), True),
        (lambda x: x.roll(1), False),
        (lambda x: functional.group_norm(x, 1), True),
    ],
)
def test_a_result_that_is_no_view_in_eager_can_be_updated(trace, function, grad):
    x, weight = values(3, 2, grad=grad), values(2, seed=1, grad=True)
    result = trace(function)(x)
    assert not result._is_view()
    result += weight
    torch.testing.assert_close(result, function(x) + weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.pad(x, (1, 2, 2, 1), "circular"),
        lambda x: (x * 2).scatter(2, x.argmax(2, True), 1),
    ],
    ids=["circular padding", "one in each row"],
)
def test_a_large_result_is_finished_in_place(function, monkeypatch):
    monkeypatch.setattr(in_place, "LAUNCH_BYTES", 0)
    x = values(2, 5, 6)
    check_with_inputs(strict(function), function, [x])
    assert not any("scatter" in op for group in mf.explain(function, x).groups for op in group.ops)


@pytest.mark.parametrize(
    ("kind", "options", "launches"),
    [
        (torch.optim.AdamW, {}, 1),
        (torch.optim.Adam, {"amsgrad": True}, 1),
        (torch.optim.SGD, {"momentum": 0.9}, 1),
    ],
)
def test_optimizer_steps(kind, options, launches):
    def train(wrap):
        weights = [values(4, 8, seed=n, grad=True) for n in range(7)]
        step = wrap(kind(weights, 0.1, foreach=True, **options).step)
        for seed in range(3):
            for n, weight in enumerate(weights):
                weight.grad = values(4, 8, seed=10 * seed + n + 7)
            with counted() as growth:
                step()
        return tree_map_only(torch.Tensor, torch.detach, weights), growth

    torch._dynamo.reset()
    found, growth = train(lambda step: torch.compile(step, backend="minifuser"))
    torch.testing.assert_close(found, train(lambda step: step)[0])
    assert growth.launches == launches
