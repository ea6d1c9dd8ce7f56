"""Each op of `fd.ops` beside torch. Most run without a kernel, and all are printed and defined again."""

import math

import pytest
import torch
from torch.nn import functional

from minifuser.nvfuser import DataType, FusionDefinition
from minifuser.nvfuser.operators.creation import stream_seed
from tests.support import DEVICE, randn, to_device
from tests.support.nvfuser import assert_close, define, evaluated, executed

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 1e-45, 3e38, math.inf, -math.inf, math.nan]
X, Y = randn(3, 4, 5), randn(3, 4, 5, seed=1)
INTS = torch.tensor([-9, -4, -1, 1, 2, 7, 12])

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac
    isfinite isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not neg real
    reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc"""
ON_FLOATS = """add atan2 div eq fmod ge gt le logical_and logical_or lt maximum minimum mul ne nextafter pow
    remainder sub"""
ON_INTEGERS = "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor fmod gcd remainder"


def test_unary_ops():
    x, names = torch.tensor(SPECIAL), UNARY.split()
    outputs = evaluated(lambda fd, x: [getattr(fd.ops, name)(x) for name in names], x)
    for name, output in zip(names, outputs, strict=True):
        assert_close([output], getattr(torch, name)(to_device(x)).cpu(), msg=name)


@pytest.mark.parametrize(("names", "x"), [(ON_FLOATS, torch.tensor(SPECIAL)), (ON_INTEGERS, INTS)])
def test_binary_ops(names, x):
    outputs = evaluated(lambda fd, a, b: [getattr(fd.ops, n)(a, b) for n in names.split()], x[:, None], x)
    for name, output in zip(names.split(), outputs, strict=True):
        assert_close([output], getattr(torch, name)(to_device(x)[:, None], to_device(x)).cpu(), msg=name)


def test_composed_ops_in_one_kernel():
    x, y = (each.flatten() for each in torch.meshgrid(*[torch.tensor(SPECIAL)] * 2, indexing="ij"))
    tails = torch.cat([torch.logspace(-37, 0, 100), torch.linspace(1, 2, 18), torch.tensor([0, -1, 3])])
    words = torch.randint(-(2**31), 2**31, (121,), dtype=torch.int32)
    counts = torch.arange(121, dtype=torch.int32) % 35

    def fn(fd, x, y, tails, words, counts):
        wide = fd.ops.cast(tails, DataType.Double)
        inverses = fd.ops.erfcinv(tails), fd.ops.erfcinv(wide)
        return fd.ops.nextafter(x, y), fd.ops.logical_right_shift(words, counts), inverses

    after, shifted, single, double = executed(fn, x, y, tails, words, counts)
    assert_close([after], torch.nextafter(x, y), rtol=0, atol=0)
    assert_close([shifted], ((words.long() & 0xFFFFFFFF) >> counts).int())
    inverse = torch.special.ndtri(tails.double() / 2) / -math.sqrt(2)
    assert_close([single], inverse.float(), rtol=1e-6, atol=1e-7)
    assert_close([double], inverse, rtol=1e-14, atol=1e-15)


CASES = {
    "integer division": (
        lambda fd, a, b: (fd.ops.div(a, b), fd.ops.mod(a, b), fd.ops.truediv(a, b)),
        lambda a, b: (torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b), a / b),
        [INTS[:, None], INTS],
    ),
    "ternary": (
        lambda fd, x, y: (
            fd.ops.where(fd.ops.gt(x, 0), x, 2),
            fd.ops.lerp(x, y, 0.3),
            fd.ops.addcmul(x, y, y, 0.1),
            fd.ops.clamp(x, -0.5, 0.25),
            fd.ops.clamp(x, None, 0.25),
            fd.ops.threshold(x, 0.1, 7.0),
            fd.ops.silu(x),
        ),
        lambda x, y: (
            torch.where(x > 0, x, 2),
            torch.lerp(x, y, 0.3),
            torch.addcmul(x, y, y, value=0.1),
            x.clamp(-0.5, 0.25),
            x.clamp(max=0.25),
            functional.threshold(x, 0.1, 7.0),
            functional.silu(x),
        ),
        [X, Y],
    ),
    "overloads of reductions": (
        lambda fd, x: (
            fd.ops.sum(x),
            fd.ops.sum(x, DataType.Double),
            fd.ops.prod(x, 1, True),
            fd.ops.max(x, dim=-1),
            fd.ops.min(x, dims=(0, -1), keepdim=True, dtype=DataType.Null),
            fd.ops.sum(fd.ops.gt(x, 0), [1]),
        ),
        lambda x: (
            x.sum(),
            x.double().sum(),
            x.prod(1, True),
            x.amax(-1),
            x.amin((0, 2), True),
            (x > 0).sum(1),
        ),
        [X],
    ),
    "moments": (
        lambda fd, x: (fd.ops.var(x, [1]), fd.ops.var_mean(x, [0, -1], 0, True), fd.ops.welford(x, [2])),
        lambda x: (
            x.var(1),
            torch.var_mean(x, [0, 2], correction=0, keepdim=True),
            (x.mean(2), x.var(2) * 4, torch.full((3, 4), 5)),
        ),
        [X],
    ),
    "scans": (
        lambda fd, x: (
            (fd.ops.cumsum(x, 1), fd.ops.cumprod(x, -1), fd.ops.cummax(x, 0), fd.ops.cummin(x, 2)),
            fd.ops.cumsum(x, 0, init=2.0),
        ),
        lambda x: (x.cumsum(1), x.cumprod(-1), x.cummax(0).values, x.cummin(2).values, x.cumsum(0) + 2),
        [X],
    ),
    "orders": (
        lambda fd, x, k: (
            fd.ops.topk(x, k, 1, False, True),
            fd.ops.topk(fd.ops.reshape(x, [12, 5]), 2),
            fd.ops.argsort(x, -1, descending=True),
        ),
        lambda x, k: (tuple(x.topk(k, 1, False)), tuple(x.view(12, 5).topk(2)), x.argsort(-1, True)),
        [X, 3],
    ),
    "broadcasts": (
        lambda fd, x, v: (
            fd.ops.broadcast(v, [True, False, True]),
            fd.ops.add(x, fd.ops.broadcast_in_dim(v, x.shape(), [1])),
            fd.ops.expand(fd.ops.broadcast(v, [True, False]), (2, -1)),
            fd.ops.squeeze(fd.ops.broadcast_in_dim(v, [1, 4, 6], [1]), [0, -1], squeeze_expanded=True),
        ),
        lambda x, v: (v[None, :, None], x + v[:, None], v.expand(2, -1), v),
        [X, randn(4)],
    ),
    "slices": (
        lambda fd, x, n: (
            fd.ops.slice(x, [0, 1, 2], [2, 4, 9]),
            fd.ops.slice(fd.ops.neg(x), (0, 0, n), fd.ops.shape(x), (1, 1, 1), manual_normalization=0),
            fd.ops.slice(x, [6, 0, 0], [8, 1, 1]),
            fd.ops.select(fd.ops.permute(x, [-1, 0, 1]), n, 0),
        ),
        lambda x, n: (x[:2, 1:, 2:], -x[..., n:], x[6:8, :1, :1], x[..., n]),
        [X, -2],
    ),
    "joins": (
        lambda fd, x, y: (
            fd.ops.pad(x, [1, -2, 0, 3], 2.5),
            fd.ops.cat([x, y], dim=-1),
            fd.ops.cat([fd.ops.pad(x, [0, 5]), fd.ops.pad(y, [5, 0])], 2, manual_padding=True),
            fd.ops.triu(x, -1),
        ),
        lambda x, y: (functional.pad(x, [1, -2, 0, 3], value=2.5), [torch.cat([x, y], 2)] * 2, x.triu(-1)),
        [X, Y],
    ),
    "indices": (
        lambda fd, x, rows, one, index: (
            fd.ops.index_select(x, rows, 1),
            fd.ops.index_select(x, one, 0),
            fd.ops.select(x, one, -1),
            fd.ops.gather(x, index, 2),
            fd.ops.take_along_axis(x, index, 2),
            fd.ops.scatter(x, index, fd.ops.neg(x), 2),
            fd.ops.scatter(x, index, 1.5, -1),
        ),
        lambda x, rows, one, index: (
            x[:, rows],
            x[2:],
            x[..., 2],
            x.gather(2, index),
            x.take_along_dim(index, 2),
            x.scatter(2, index, -x),
            x.scatter(2, index, 1.5),
        ),
        [X, torch.tensor([3, 0, 3], dtype=torch.int32), torch.tensor(2), Y[:, :1].argsort()[..., :2]],
    ),
    "embeddings": (
        lambda fd, index, a, b, limit: (
            fd.ops.embedding_fwd(index, a, padding_idx=0),
            fd.ops.embedding_fwd(index, b, None, limit, 1.0),
        ),
        lambda index, a, b, limit: (a[index], functional.embedding(index, b.clone(), None, limit, 1.0)),
        [torch.tensor([[1, 0], [3, 1]]), X[0], Y[0].clone(), 0.5],
    ),
    "creation": (
        lambda fd, n, fill: (
            fd.ops.iota(n),
            fd.ops.iota(3, 0.5, fill, DataType.Half),
            fd.ops.full([n, 2], fill, DataType.Int32),
        ),
        lambda n, fill: (torch.arange(n), torch.tensor([0.5, 3, 5.5]).half(), torch.full((n, 2), 2).int()),
        [4, 2.5],
    ),
    "products": (
        lambda fd, x, w, v: (
            (fd.ops.matmul(x, v), fd.ops.matmul(v, v), fd.ops.matmul(w, fd.ops.permute(x, [0, 2, 1]))),
            (fd.ops.linear(x, w, v), fd.ops.linear(v, w), fd.ops.linear(x, v)),
        ),
        lambda x, w, v: (x @ v, v @ v, w @ x.mT, x @ w.T + v, v @ w.T, x @ v),
        [X, randn(5, 5), randn(5)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_ops_beside_torch(name):
    ours, theirs, inputs = CASES[name]
    expected = theirs(*inputs)
    assert_close(evaluated(ours, *inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_ops_in_kernels(name):
    ours, theirs, inputs = CASES[name]
    expected = theirs(*inputs)
    assert_close(executed(ours, *inputs), expected)


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("add", ["Half", "Half"], "Float"),
        ("neg", ["BFloat16"], "Float"),
        ("mul", ["Float8_e4m3fn", "BFloat16"], "Float"),
        ("abs", ["Half"], "Half"),
        ("relu", ["BFloat16"], "BFloat16"),
        ("exp", ["Int"], "Float"),
        ("atan2", ["Int", "Int32"], "Float"),
        ("div", ["Int32", 2], "Int32"),
        ("mul", ["Int32", 0.5], "Double"),
        ("mul", ["Half", 0.5], "Float"),
        ("add", ["Bool", 1], "Int"),
        ("add", ["Float", "0-d Double"], "Float"),
        ("add", ["Int", "0-d Half"], "Float"),
        ("mul", ["0-d Float", 0.5], "Float"),
        ("where", ["Bool", "Half", 0.5], "Half"),
        ("where", ["Bool", "Half", "BFloat16"], "Float"),
        ("where", ["Bool", 1.0, 0.5], "Double"),
        ("clamp", ["Int32", 0.5, 2.5], "Int32"),
        ("lt", ["Half", 0.5], "Bool"),
        ("sum", ["Half"], "Half"),
        ("sum", ["Int32"], "Int"),
        ("max", ["Bool"], "Bool"),
        ("cumsum", ["Int32", 0], "Int32"),
        ("var", ["Half", [0]], "Float"),
        ("var", ["Int", [0]], "Double"),
    ],
)
def test_types_are_those_of_nvfuser(op, operands, expected):
    with FusionDefinition() as fd:
        handles = [
            fd.define_tensor([] if " " in x else [-1], dtype=DataType[x.split()[-1]])
            if isinstance(x, str)
            else x
            for x in operands
        ]
        assert getattr(fd.ops, op)(*handles).dtype() is DataType[expected]


def test_labels_that_pass_beside_a_half_scalar_still_index():
    def fn(fd, scores, labels):
        known = fd.ops.where(fd.ops.ge(labels, 0), labels, fd.define_scalar(0, DataType.BFloat16))
        column = fd.ops.broadcast_in_dim(known, [3, 1], [-2])
        picked = [op(scores, column, 1) for op in (fd.ops.take_along_axis, fd.ops.gather)]
        return known, picked, fd.ops.index_select(scores, known, 1), fd.ops.scatter(scores, column, 9.0, 1)

    scores, index = randn(3, 1000, dtype=torch.bfloat16), torch.tensor([999, 0, 257])  # bf16 has no 257
    picked, placed = scores.gather(1, index[:, None]), scores.scatter(1, index[:, None], 9.0)
    outputs = evaluated(fn, scores, torch.tensor([999, -100, 257]))
    assert_close(outputs, [index.float(), picked, picked, scores[:, index], placed], rtol=0, atol=0)


@pytest.mark.parametrize(("dim", "shape"), [(0, (2, 1, 1)), (-2, (1, 2, 1)), (2, (1, 1, 1))])
def test_index_select_takes_its_index_as_nvfuser_prints_it(dim, shape):
    index = torch.tensor([2, 0])[: math.prod(shape)]
    outputs = evaluated(lambda fd, x, index: fd.ops.index_select(x, index, dim), X, index.view(shape))
    assert_close(outputs, X.index_select(dim, index))


def test_a_half_value_is_rounded_wherever_it_has_that_type():
    x = randn(4, 64, dtype=torch.bfloat16)

    def fn(fd, x):
        product = fd.ops.mul(x, x)
        halves = (
            fd.ops.cast(product, DataType.BFloat16),
            fd.ops.silu(x),
            fd.ops.where(fd.ops.lt(x, 0), x, 0.1),
        )
        return product, [fd.ops.mul(half, 1.0) for half in halves], fd.ops.neg(fd.ops.sum(x, [1]))

    product, *others = executed(fn, x)
    assert_close([product], x.float() * x.float(), rtol=0, atol=0)
    assert all(torch.equal(output, output.bfloat16().float()) for output in others)
    expected = (x * x, functional.silu(x), torch.where(x < 0, x, 0.1), -x.sum(1))
    assert_close([output.bfloat16() for output in others], expected)


def test_sizes_come_from_any_arithmetic_on_scalars():
    def fn(fd, x, rows):
        columns = fd.ops.mul(fd.ops.mul(x.size(0), 20), fd.ops.reciprocal(rows))  # a Float
        width = fd.ops.cast(fd.ops.mul(fd.define_scalar(2.5, DataType.Float), 3), DataType.Int)
        reshaped = fd.ops.reshape(fd.ops.neg(x), [rows, columns])
        return reshaped, fd.ops.pad(x, [width, fd.ops.div(fd.ops.gcd(rows, 12), -3)])

    for rows in (2, 4):
        expected = -X.view(rows, -1), functional.pad(X, [7, -(rows // 3)])
        assert_close(evaluated(fn, X, rows), expected)


@pytest.mark.parametrize("shape", [(-1, 2, 6), (5, 2, -1), (5, 2, 6)])
def test_a_size_of_minus_one_may_come_with_the_call(shape):
    outputs = evaluated(lambda fd, x, a, c: fd.ops.reshape(fd.ops.neg(x), [a, 2, c]), X, shape[0], shape[2])
    assert_close(outputs, -X.view(shape))


def draws(fd, seed=None, offset=None):
    stream = {"shape": [4096], "rng_seed": seed, "rng_offset": offset}
    return fd.ops.uniform(2.0, 2.25, **stream, dtype=DataType.BFloat16), fd.ops.normal(3.0, 0.5, **stream)


def test_seeded_draws_repeat_and_have_their_distributions():
    fd = define(draws, [0, 0])
    uniform, normal = fd.execute([7, 1])
    assert uniform.unique().tolist() == [2 + n / 64 for n in range(16)]
    assert abs(normal.mean() - 3) < 0.03 and abs(normal.std() - 0.5) < 0.03
    assert torch.equal(fd.execute([7, 1])[1], normal)
    assert not any(torch.equal(fd.execute(other)[1], normal) for other in ([7, 2], [8, 1]))


def test_a_stream_seed_is_a_block_of_philox():
    assert stream_seed(0, 0) + 2**63 == 0x6627E8D5_E169C58D  # the first words of Random123's test vector


@pytest.mark.gpu
def test_a_seed_and_an_offset_replay_the_generator():
    free, seeded = define(lambda fd: draws(fd)[1], []), define(lambda *given: draws(*given)[1], [0, 0])
    torch.manual_seed(2**40 + 5)
    for offset in range(3):
        assert torch.equal(free.execute([])[0], seeded.execute([2**40 + 5, offset])[0])


def attention(query, key, value, bias=0, scale=None):
    scores = query.double() @ key.double().mT * (scale or query.shape[-1] ** -0.5) + bias
    return scores.softmax(-1) @ value.double(), scores.logsumexp(-1)


def heads(*shape):
    return [to_device(randn(*shape, dtype=torch.float16, seed=n).transpose(-2, -3)) for n in range(4)]


@pytest.mark.parametrize("shape", [(2, 6, 3, 8), (2, 1, 6, 3, 5)])
def test_attention_and_its_gradients(shape):
    def fn(fd, query, key, value, grad, scale):
        output, sums, seed, offset = fd.ops.sdpfa_fwd(query, key, value, is_causal=True, scale=scale)
        saved = output, sums, None, True, seed, offset, scale
        return output, sums, fd.ops.sdpfa_bwd(grad, query, key, value, *saved)

    *inputs, grad = heads(*shape)
    outputs = executed(fn, *inputs, grad, 0.3)
    wide = [x.cpu().double().requires_grad_() for x in inputs]
    output, sums = attention(*wide, torch.full((6, 6), -math.inf).triu(1), 0.3)
    expected = output, sums, torch.autograd.grad(output, wide, grad.cpu().double())
    assert_close(outputs, expected, check_dtype=False, rtol=0, atol=1e-2)
    assert [x.dtype for x in outputs[:3]] == [torch.float16, torch.float32, torch.float16]


def test_attention_takes_its_scalars_where_thunder_puts_them():
    *inputs, _ = heads(2, 6, 3, 8)
    by_place = define(lambda fd, *x: fd.ops.sdpfa_fwd(*x, 0.1, True, 0.3), inputs)
    by_name = define(lambda fd, *x: fd.ops.sdpfa_fwd(*x, dropout_p=0.1, is_causal=True, scale=0.3), inputs)
    assert repr(by_place) == repr(by_name)


def test_attention_with_a_bias_and_a_mask_keeps_the_layout_of_the_query():
    *inputs, _ = heads(2, 6, 3, 2)
    bias, mask = (
        randn(2, 3, 6, 6, dtype=torch.float16),
        torch.tensor([True, False, True] * 2).expand(2, 1, 1, 6),
    )
    outputs = evaluated(lambda fd, *given: fd.ops.sdpfa_fwd(*given)[:2], *inputs, bias, mask)
    expected = attention(*(x.cpu() for x in inputs), torch.where(mask, bias, -math.inf))
    assert_close(outputs, expected, check_dtype=False, rtol=0, atol=1e-2)
    assert outputs[0].stride() == inputs[0].stride()


def test_grouped_and_scaled_products():
    a, b = randn(32, 16, dtype=torch.bfloat16), randn(2, 16, 16, dtype=torch.bfloat16)
    ends = torch.tensor([16, 32], dtype=torch.int32)
    assert_close(
        executed(lambda fd, *given: fd.ops.grouped_mm(*given), a, b, ends),
        (a.view(2, 16, 16) @ b).view(32, 16),
    )
    a, b, scale = a.to(torch.float8_e4m3fn), b[0].to(torch.float8_e4m3fn), torch.full((1, 1), 0.5)
    outputs = executed(lambda fd, *given: fd.ops.scaled_mm(*given), a, b, scale, scale)
    assert_close(outputs, (a.float() @ b.float() / 4).bfloat16(), rtol=2e-2, atol=2e-2)


@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.get_device_capability()[0] != 9, reason="needs sm_90")
def test_a_scaled_grouped_product():
    a, b = (randn(*shape).to(torch.float8_e4m3fn) for shape in [(32, 32), (2, 32, 16)])
    rows, columns = torch.rand(32, 1), torch.rand(2, 1, 16)
    ends = torch.tensor([16, 32], dtype=torch.int32)
    outputs = executed(lambda fd, *given: fd.ops.grouped_mm(*given), a, b, ends, rows, columns)
    expected = (a.float() * rows).view(2, 16, 32) @ (b.float() * columns)
    assert_close(outputs, expected.view(32, 16).bfloat16(), rtol=2e-2, atol=2e-2)
