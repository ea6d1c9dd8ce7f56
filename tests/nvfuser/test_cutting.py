"""Definitions with calls to torch between their fusions."""

import random
import weakref

import pytest
import torch

import minifuser as mf
from minifuser.nvfuser import DataType, FusionDefinition
from minifuser.nvfuser.program import Program
from minifuser.nvfuser.validation import expected_outputs
from tests.support import DEVICE, randn, to_device
from tests.support.nvfuser import assert_close, define

X, W = to_device(randn(4, 4)), to_device(randn(4, 4, seed=1))


def fusions_of(fd):
    found = []
    Program(fd.fusion, found.append)
    return found


def labels(fusion):
    return [value.label for value in fusion.values()]


def block(fd, x, weight):
    hidden = fd.ops.tanh(x)
    projected = fd.ops.matmul(fd.ops.mul(hidden, 2.0), fd.ops.permute(weight, [1, 0]))
    return fd.ops.div(fd.ops.add(hidden, projected), x.size(0))


def test_a_product_lies_between_two_kernels():
    fd, before = define(block, [X, W]), mf.stats()
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = fd.execute([X, W])
    assert (mf.stats().launches - before.launches, mf.stats().fallbacks - before.fallbacks) == (2, 1)
    assert_close(outputs, (X.tanh() + 2 * X.tanh() @ W.T) / 4)


def test_later_fusions_read_what_earlier_ones_computed():
    def fn(fd, x, weight):
        for _ in range(5):
            x = block(fd, x, weight)
        return x

    fusions = fusions_of(define(fn, [X, W]))
    assert [labels(fusion).count("tanh") for fusion in fusions] == [1, 1, 1, 1, 1, 0]
    assert max(sum(x.ndim > 0 for x in fusion.inputs) for fusion in fusions) == 2


def test_a_random_value_is_drawn_once():
    def fn(fd, x):
        noise = fd.ops.rand_like(x)
        return fd.ops.sub(fd.ops.segment_set(fd.ops.neg(noise)), noise)

    assert [labels(fusion).count("random") for fusion in fusions_of(define(fn, [X]))] == [1, 0]


def test_calls_that_need_no_kernel_make_no_cut():
    def fn(fd, x, weight, seed):
        noise = fd.ops.uniform(0, 1, [fd.ops.div(seed, 2)], rng_seed=seed, rng_offset=0)
        return fd.ops.neg(x), fd.ops.add(fd.ops.linear(fd.ops.linear(x, weight), weight), noise)

    assert len(fusions_of(define(fn, [X, W, 8]))) == 1


def test_an_input_is_written_after_torch_has_read_it():
    with FusionDefinition() as fd:
        x, weight = fd.from_pytorch(X), fd.from_pytorch(W)
        fd.add_output(fd.ops.neg(weight), weight)
        fd.add_output(fd.ops.matmul(fd.ops.segment_set(x), weight))
    weight = W.clone()
    assert_close([*fd.execute([X, weight]), weight], (X @ W, -W))


def test_a_result_is_freed_after_its_last_reader(monkeypatch):
    results, alive = [], []

    def product(a, b):
        alive.append(sum(result() is not None for result in results))
        results.append(weakref.ref(result := a @ b))
        return result

    def fn(fd, x, weight):
        first = x = fd.ops.matmul(x, weight)
        for _ in range(3):
            x = fd.ops.matmul(x, weight)
        return fd.ops.reshape(x, [first.size(0), 2, 2])

    monkeypatch.setattr(torch, "matmul", product)
    assert_close(expected_outputs(define(fn, [X, W]).fusion, [X, W]), (X @ W @ W @ W @ W).view(4, 2, 2))
    assert alive == [0, 1, 1, 1]


# Each keeps a shape of 4 x 4.
STEPS = [
    (lambda o, a, b: o.add(a, b), lambda a, b: a + b),
    (lambda o, a, b: o.tanh(o.mul(a, b.size(0))), lambda a, b: (a * 4).tanh()),
    (lambda o, a, b: o.matmul(a, b), lambda a, b: a @ b),
    (lambda o, a, b: o.permute(a, [1, 0]), lambda a, b: a.T),
    (lambda o, a, b: o.reshape(o.reshape(a, [-1]), b.shape()), lambda a, b: a),
    (lambda o, a, b: o.segment_set(a), lambda a, b: a),
    (lambda o, a, b: o.stride_order(a, [0, 1]), lambda a, b: a),
    (lambda o, a, b: o.broadcast_in_dim(o.sum(a, [0]), b.shape(), [1]), lambda a, b: a.sum(0).expand(4, 4)),
    (lambda o, a, b: o.expand(o.slice(a, [1, 0], [2, 4]), b.shape()), lambda a, b: a[1].expand(4, 4)),
    (lambda o, a, b: o.cast(o.cast(a, DataType.Float), DataType.Double), lambda a, b: a.float().double()),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_definitions(seed):
    for draw in map(random.Random, range(25 * seed, 25 * seed + 25)):
        inputs = values = [X.double() / 4, W.double() / 4]
        with FusionDefinition() as fd:
            handles = [fd.from_pytorch(x) for x in inputs]
            for _ in range(10):
                (ours, theirs), (a, b) = draw.choice(STEPS), draw.choices(range(len(values)), k=2)
                handles.append(ours(fd.ops, handles[a], handles[b]))
                values = [*values, theirs(values[a], values[b])]
            *picked, new = draw.choices(range(1, len(values)), k=4)
            for position in picked:
                fd.add_output(handles[position])
            if draw.random() < 0.5:
                fd.add_output(handles[new], handles[0])
        assert_close(expected_outputs(fd.fusion, inputs), [values[n] for n in picked], rtol=1e-5, atol=1e-5)
        for fusion in fusions_of(fd):
            mf.FusionExecutorCache(fusion)  # it verifies the graph


def test_an_expanded_output_is_stored_once_but_a_full_one_is_dense():
    def fn(fd, x):
        return fd.ops.broadcast_in_dim(fd.ops.sum(x, [1]), [4, 9], [0]), fd.ops.full([2, 3], 1, DataType.Int)

    expanded, full = expected_outputs(define(fn, [X]).fusion, [X])
    assert expanded.stride() == (1, 0) and full.is_contiguous()
    assert_close([expanded], X.sum(1, True).expand(4, 9))
