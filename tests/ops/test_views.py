"""Views, joins, indexing and the ops that create tensors."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import assert_refused, build, check, check_graph, check_run, randn, run


def same(program):
    """A case that is spelled alike in both libraries."""
    return lambda *inputs: program(mf, *inputs), lambda *inputs: program(torch, *inputs)


# Each takes a 4 x 6 x 5 tensor.
VIEWS = {
    "reshape": same(lambda ops, x: ops.reshape(x, (3, -1, 4))),
    "reshape by sizes": same(lambda ops, x: ops.reshape(x, (x.shape[0], 2, x.shape[1] // 2, -1))),
    "flatten": same(lambda ops, x: ops.flatten(ops.transpose(x, 0, -1), 1)),
    "permute": same(lambda ops, x: ops.permute(x, (2, 0, -2))),
    "expand": (lambda x: mf.expand(x[:, :1], (2, -1, 3, 5)), lambda x: x[:, :1].expand(2, -1, 3, 5)),
    "squeeze": same(lambda ops, x: ops.squeeze(ops.unsqueeze(x[:1], -1), (0, 3))),
    "slice": (lambda x: mf.slice(x, 1, 1, -1, 2), lambda x: x[:, 1:-1:2]),
    "subscript": same(lambda ops, x: x[-1, None, ..., 1::3]),
    "select": same(lambda ops, x: ops.select(x, -1, -2)),
    "flip": same(lambda ops, x: ops.flip(x, (0, 2))),
    "roll": same(lambda ops, x: (ops.roll(x, (-7, 1, 2), (0, 1, 2)), ops.roll(x, 9), ops.roll(x[:0], 1, 0))),
    "split": same(lambda ops, x: ops.split(x, [2, 0, x.shape[1] - 2], 1)),
    "chunk": same(lambda ops, x: ops.chunk(x, 2, -1)),
    "cat": same(lambda ops, x: ops.cat([-x[..., 3:], x[..., :0], x > 0, x[..., :3]], -1)),
    "stack": same(lambda ops, x: ops.stack([x, x * 2], 1)),
    "pad": (lambda x: mf.pad(x, (2, -1, 0, 3), value=1.5), lambda x: F.pad(x, (2, -1, 0, 3), value=1.5)),
    "slice_scatter": same(lambda ops, x: ops.slice_scatter(x, -x[:, :2], 1, 1, 3)),
    "slice_scatter with a step": same(lambda ops, x: ops.slice_scatter(x, -x[..., :3], 2, step=2)),
    "select_scatter": same(lambda ops, x: ops.select_scatter(x, -x[:, 0], 1, -2)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    x = randn(5, 6, 4).permute(2, 1, 0)
    check_graph(*VIEWS[name], [x])
    check(*VIEWS[name], [x])


BOUNDS = [None, -9, -5, -2, 0, 1, 4, 5, 9]


@pytest.mark.parametrize("step", [1, 2, 3, 7])
@pytest.mark.parametrize("size", [0, 1, 5])
def test_slice_bounds(size, step):
    def program(ops, x):
        windows = [(x[start:end:step], start, end) for start, end in itertools.product(BOUNDS, repeat=2)]
        return [(part, ops.slice_scatter(x, -part, 0, start, end, step)) for part, start, end in windows]

    check_graph(*same(program), [randn(size)])


def test_pad_widths():
    widths = [pair for pair in itertools.product(range(-3, 3), repeat=2) if sum(min(w, 0) for w in pair) > -4]
    check_graph(
        lambda x: [mf.pad(x, w) for w in widths], lambda x: [F.pad(x, w) for w in widths], [randn(2, 4)]
    )


def test_sizes_from_scalars():
    def program(x, n):
        return mf.pad(x[:, n:], (n, 1 - n))

    def oracle(x, n):
        return F.pad(x[:, n:], (n, 1 - n))

    executor = check(program, oracle, [randn(3, 8), 2])
    check_run(executor, oracle, [randn(3, 8), 3])
    check_graph(program, oracle, [randn(3, 8), -3])


@pytest.mark.parametrize(("size", "pieces"), list(itertools.product([0, 1, 6, 7], [1, 2, 4, 9])))
def test_split_and_chunk_of_a_concrete_size(size, pieces):
    x = randn(size)
    fusion = build(lambda x: (mf.split(x, pieces), mf.chunk(x, pieces)), [x], concrete=True)
    expected = [piece.shape for piece in x.split(pieces) + x.chunk(pieces)]
    assert [output.value.shape for output in fusion.outputs] == expected


def test_squeeze_keeps_the_rank_fixed():
    with mf.FusionGuard(mf.Fusion()):
        x = mf.makeConcreteTensor([1, -1, 3])
    assert mf.squeeze(x).shape == x.shape[1:]
    assert mf.squeeze(x, 1).shape == (1, 3)
    assert mf.squeeze(x, 2).shape == x.shape


def indices(limit, *shape, dtype=torch.int64):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


INDEXING = {
    "gather": (*same(lambda ops, x, i: ops.gather(x, 1, i)), [randn(4, 6), indices(6, 4, 9)]),
    "gather, fewer rows": (*same(lambda ops, x, i: ops.gather(x * 2, 0, i)), [randn(4, 6), indices(4, 7, 3)]),
    "gather of a gather": (
        *same(lambda ops, x, i: ops.gather(x, 1, ops.gather(i, 1, i))),
        [randn(3, 5), indices(5, 3, 37)],
    ),
    "gather and integer division under the mask of a cat": (
        *same(lambda ops, x, i: ops.cat([ops.gather(x, 1, i - 1), 12 // i, x], 1)),
        [randn(3, 5), indices(5, 3, 7) + 1],
    ),
    "index_select": (
        *same(lambda ops, x, i: ops.index_select(x, 1, i)),
        [randn(3, 5, 4), indices(5, 7, dtype=torch.int32)],
    ),
    "embedding": (mf.embedding, F.embedding, [indices(9, 4, 3).T, randn(9, 16, dtype=torch.bfloat16)]),
    "scatter a number": (
        *same(lambda ops, x, i: ops.scatter(x, 1, i, -1.0)),
        [randn(4, 6), indices(6, 4, 1)],
    ),
    "scatter": (
        *same(lambda ops, x, i, src: ops.scatter(x, 0, i, src)),
        [randn(4, 6), indices(4, 1, 6), randn(1, 6, seed=1)],
    ),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indexing(name):
    check_graph(*INDEXING[name])
    check(*INDEXING[name], launches=1)


@pytest.mark.parametrize("index_shape", [(), (0,), (3,), (2, 3, 2)], ids=str)
def test_embedding_of_any_rank(index_shape):
    check_graph(mf.embedding, F.embedding, [indices(5, *index_shape), randn(5, 4)])


@pytest.mark.parametrize(("shape", "index_shape"), list(itertools.product([(), (1,)], repeat=2)), ids=str)
def test_indexing_with_zero_dims(shape, index_shape):
    program = same(lambda ops, x, i: (ops.gather(x, 0, i), ops.index_select(x, 0, i)))
    check_graph(*program, [randn(*shape), indices(1, *index_shape)])


def test_full_and_iota():
    def program(x):
        n = x.shape[0]
        filled = [mf.full([n], value) for value in (True, 3, 0.1)] + [mf.full([n], 70000.0, torch.bfloat16)]
        return filled, mf.iota(n), mf.iota(n, 5, -2, torch.int32), mf.iota(n, 0.5, 0.1, torch.float32) + x

    def oracle(x):
        filled = [torch.full([9], value) for value in (True, 3, 0.1)] + [torch.full([9], 70000.0).bfloat16()]
        steps = (torch.arange(9, dtype=torch.float64) * 0.1 + 0.5).to(x)
        return filled, torch.arange(9), torch.arange(5, -13, -2, dtype=torch.int32), steps + x

    check(program, oracle, [randn(9)])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, y: mf.cat([x, y], 0), "cat: tensor 1: the size of dim 1: expected 6, got 1"),
        (lambda x, y: mf.stack([x, y]), "stack: tensor 1: the size of dim 1: expected 6, got 1"),
        (lambda x, y: mf.split(x, [2, 3], 1), "the sum of the sections: expected 6, got 5"),
        (lambda x, y: x[4], "the index into dim 0: expected < 4, got 4"),
        (lambda x, y: mf.select_scatter(x, y[:, 0], 1, -7), "the index into dim 1: expected >= -6, got -7"),
        (lambda x, y: mf.slice_scatter(x, y, 1, 0, 2), "src: the size of dim 1: expected 2, got 1"),
        (lambda x, y: mf.pad(x, (-4, -3)), "cropped from dim 1: expected <= 6, got 7"),
        (lambda x, y: mf.reshape(x, (5, -1)), "reshape"),
        (lambda x, y: mf.reshape(x, (y.shape[1] - 1, -1)), "beside -1: expected > 0, got 0"),
        (lambda x, y: mf.expand(x, (4, 5)), "expand"),
        (lambda x, y: mf.gather(y, 0, x.to(torch.int64)), "index: the size of dim 1: expected <= 1, got 6"),
        (lambda x, y: mf.scatter(x, 1, x.to(torch.int64), y), "dim 1, beside src: expected <= 1, got 6"),
    ],
)
def test_sizes_that_do_not_fit(program, message):
    assert_refused(program, [randn(4, 6), randn(4, 1)], message)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: mf.squeeze(x, 0), "squeeze: the size of dim 0: expected 1, got 6"),
        (lambda x: mf.chunk(x, 4), "to give 4 pieces: expected >= 7, got 6"),
    ],
)
def test_the_number_of_dims_and_pieces_cannot_depend_on_the_call(program, message):
    with pytest.raises(mf.InputError, match=message):
        run(program, [randn(6)])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: mf.reshape(x, (-1, -1)), "at most one -1"),
        (lambda x: mf.reshape(x, 6), "shape: expected a list of sizes, got 6"),
        (lambda x: mf.reshape(x, (2.0, 3)), "shape: expected an int, a symbolic size or an integer scalar"),
        (lambda x: mf.permute(x, (0, 0)), "expected each of 2 dims once"),
        (lambda x: mf.flatten(x, 1, 0), "start_dim no later than end_dim"),
        (lambda x: mf.expand(x, (-1, -1, -1)), "expected sizes of at least 0"),
        (lambda x: mf.unsqueeze(x, 3), "dim: expected an int from -3 to 2, got 3"),
        (lambda x: x[::-1], "step: expected a positive int, got -1"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: mf.select(x[0, 0], 0, 0), "at least 1 dim"),
        (lambda x: mf.split(x, 2), "symbolic size: pass a list of sections"),
        (lambda x: mf.cat([]), "at least one tensor"),
        (lambda x: mf.cat([x, x[0]]), "tensor 1: expected 2 dims, got 1"),
        (lambda x: mf.pad(x, (1,)), "at most 2 pairs of widths"),
        (lambda x: mf.pad(x, (1, 1), "wrap"), "mode: expected one of 'constant', .*; got 'wrap'"),
        (lambda x: mf.gather(x, 0, x), "index: expected an integer tensor, got torch.float32"),
        (lambda x: mf.index_select(x, 0, x.to(torch.int64)), "index: expected at most 1 dim, got 2"),
        (lambda x: mf.embedding(mf.iota(2), x[0]), "weight: expected 2 dims, got 1"),
        (lambda x: mf.full([2], x), "fill_value: expected a number or a 0-d value"),
    ],
)
def test_errors(program, message):
    with pytest.raises(mf.GraphError, match=message):
        build(program, [randn(2, 3)])
