"""Elementwise ops and activations: values, dtypes and errors."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.ops import activations
from tests.support import build, check, check_graph, check_run, randn, run

INF, NAN = math.inf, math.nan
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

# The contract scales with an output's largest value, so each range of magnitudes gets a run of its own.
RANGES = {
    "unit": [-1.0, -0.75, -0.5, -0.3, 0.1, 0.5, 0.9, 1.0],
    "ordinary": [-7.0, -2.5, -1.5, 1.25, 2.0, 2.5, 3.0, 6.5],
    "small": [-3e-3, -1e-3, -2e-4, 1e-4, 5e-4, 1e-3, 2e-3, 4e-3],
    "subnormal": [-1e-38, -1e-40, -1e-44, 1e-45, 1e-42, 1e-40, 1e-39, 1e-38],
    "large": [-200.0, -60.0, -21.0, 19.0, 21.0, 60.0, 100.0, 200.0],
    "special": [-INF, -1.0, -0.0, 0.0, 1.0, 2.0, INF, NAN],
}

UNARY = [
    *("neg", "abs", "reciprocal", "square", "sqrt", "rsqrt", "sigmoid", "relu", "erf", "erfc"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("floor", "ceil", "trunc", "round", "frac", "sign", "signbit", "logical_not", "bitwise_not"),
    *("isnan", "isinf", "isposinf", "isneginf", "isfinite", "nan_to_num"),
]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
LOGIC = ["logical_and", "logical_or", "logical_xor"]
BITS = ["bitwise_and", "bitwise_or", "bitwise_xor"]
SHIFTS = ["bitwise_left_shift", "bitwise_right_shift"]
DIVISIONS = ["div", "floor_divide", "remainder", "fmod"]
ARITHMETIC = ["add", "sub", "mul", "maximum", "minimum"]
BINARY = [*ARITHMETIC, *DIVISIONS, "pow", "copysign", "atan2", *COMPARISONS, *LOGIC]


def each(module, names):
    return lambda *operands: [getattr(module, name)(*operands) for name in names]


def values(name, dtype):
    return torch.tensor(RANGES[name], dtype=torch.float64).to(dtype)


def grid(*axes):
    return [axis.contiguous() for axis in torch.meshgrid(*axes, indexing="ij")]


def check_all(fn, torch_fn, input_sets, **options):
    executor = mf.FusionExecutorCache(build(fn, input_sets[0]))
    for inputs in input_sets:
        check_run(executor, torch_fn, inputs, **options)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unary_on_floats(dtype):
    names = [name for name in UNARY if name not in ("bitwise_not", "nan_to_num")]
    check_all(each(mf, names), each(torch, names), [[values(name, dtype)] for name in RANGES], names=names)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_binary_on_floats(dtype):
    pairs = [(name, name) for name in RANGES] + [("ordinary", "special"), ("special", "ordinary")]
    input_sets = [grid(values(left, dtype), values(right, dtype)) for left, right in pairs]
    check_all(each(mf, BINARY), each(torch, BINARY), input_sets, names=BINARY)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integers(dtype):
    limits = torch.iinfo(dtype)
    left = torch.tensor([limits.min + 1, -7, -6, -1, 0, 1, 7, limits.max]).to(dtype)
    right = torch.tensor([-100, -3, -2, -1, 1, 2, 3, 100]).to(dtype)
    unary = ["neg", "abs", "square", "sign", "relu", "floor", "round", "bitwise_not", "isfinite", "sqrt"]
    binary = [*ARITHMETIC, *DIVISIONS, *COMPARISONS, *LOGIC, *BITS]

    def program(ops):
        return lambda x, y, count: (
            each(ops, unary)(x),
            each(ops, binary)(x, y),
            each(ops, [*SHIFTS, "pow"])(x, count),
            ops.div(x, y, rounding_mode="trunc"),
        )

    x, y = grid(left, right)
    count = torch.arange(8).to(dtype).expand(8, 8)
    check(program(mf), program(torch), [x, y, count], names=[*unary, *binary, *SHIFTS, "pow", "trunc"])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_integer_divisions_that_overflow_or_are_by_zero_do_not_fault(dtype):
    """Eager may kill the process on these, so the values are Python's, wrapped."""
    least = torch.iinfo(dtype).min
    x, y = torch.tensor([least, least, -7, 7], dtype=dtype), torch.tensor([-1, 2, -1, 0], dtype=dtype)
    quotient, remainder = run(lambda x, y: (x // y, x % y), [x, y])
    assert quotient[:3].tolist() == [least, least // 2, 7] and remainder[:3].tolist() == [0, 0, 0]


def test_bools():
    names = ["add", "mul", "maximum", "minimum", "div", *COMPARISONS, *LOGIC, *BITS]

    def program(ops):
        return lambda x, y: (each(ops, names)(x, y), ~x, ops.logical_not(x), ops.sign(x), x + 1, x * 0.5)

    check(program(mf), program(torch), grid(*[torch.tensor([False, True])] * 2))


def test_operators():
    def program(x, i):
        floats = (x + 2, 2 + x, x - 2, 2 - x, x * 3, 3 * x, x / 3, 3 / x, x // 2, 9 // x, x % 2, 9 % x)
        integers = (i & 6, 6 & i, i | 6, 6 | i, i ^ 6, 6 ^ i, i << 2, 2 << i, i >> 1, 64 >> i, ~i)
        return floats, integers, (-x, abs(x), 2**x, x < 2, x <= 2, x > 2, x >= 2, x == 2, x != 2, x * i)

    check(program, program, [values("ordinary", torch.float32), torch.arange(8)])


def test_constant_exponents():
    def program(x):
        return [x**exponent for exponent in (2, 3, 0.5, -0.5, -1, -2, 1, 0, 1.5, 4)]

    input_sets = [[values(name, torch.float32)] for name in ("unit", "ordinary", "large")]
    check_all(program, program, [*input_sets, [torch.tensor([0.0, 1, -1, 2, -2, 4, INF, NAN])]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ops_with_options(dtype):
    def program(ops):
        return lambda x, y, z: (
            ops.add(x, y, alpha=2),
            ops.sub(x, y, alpha=0.5),
            ops.div(x, y, rounding_mode="trunc"),
            ops.div(x, y, rounding_mode="floor"),
            ops.addcmul(x, y, z, value=0.5),
            ops.addcdiv(x, y, z, value=-2),
            ops.clamp(x, -0.5, 2),
            ops.clamp(x, min=y),
            ops.clamp(x, max=0.25),
            ops.clamp(x, y, z),
            ops.where(x > y, x, z),
            ops.masked_fill(x, y > z, -INF),
            ops.nan_to_num(x, 1.0, 2.0, -3.0),
        )

    input_sets = [grid(*[values(name, dtype)] * 3) for name in ("unit", "ordinary", "special")]
    check_all(program(mf), program(torch), input_sets)


def test_lerp_is_exact_at_both_ends():
    start, end = randn(64) * 1e4, randn(64, seed=1)
    executor = check(mf.lerp, torch.lerp, [start, end, randn(64, seed=2)])
    for weight, expected in ((0.0, start), (1.0, end)):
        (result,) = check_run(executor, torch.lerp, [start, end, torch.full((64,), weight)])
        assert torch.equal(result.cpu(), expected)


@pytest.mark.parametrize("decimals", [-1, 1, 2])
def test_round_to_decimals(decimals):
    check_graph(
        lambda x: mf.round(x, decimals=decimals),
        lambda x: torch.round(x, decimals=decimals),
        [randn(50, dtype=torch.float64) * 30],
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_to_num_defaults_to_the_limits_of_the_dtype(dtype):
    check_graph(mf.nan_to_num, lambda x: torch.nan_to_num(x.to(dtype)), [values("special", dtype)])


def test_subnormals_survive():
    halved, logarithm = run(lambda x: (x * 0.5, mf.log(x)), [torch.tensor([2.0**-126, 1e-40])])
    assert halved[0].item() == 2.0**-127
    assert logarithm[1].item() == pytest.approx(-92.1034, abs=1e-3)


def test_explicit_casts_round_and_fused_ops_do_not():
    def program(x, h):
        return x.to(torch.float16).to(torch.float32), (h * h) / h

    cast, fused = run(program, [torch.tensor([70000.0, 1.0001]), torch.full((2,), 300.0).half()])
    assert cast.tolist() == [INF, 1.0]
    assert fused.tolist() == [300.0, 300.0]


@pytest.mark.parametrize("source", [torch.float64, torch.bfloat16, torch.int32, torch.bool], ids=str)
def test_casts(source):
    def program(x):
        return [x.to(source).to(dtype) for dtype in (*DTYPES, torch.float8_e4m3fn, torch.float8_e5m2)]

    check(program, program, [torch.tensor([0.0, 0.4, 0.5, 1.0, 2.7, 17.0, 99.9, 127.0]).to(source)])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_fp8_value_and_the_ties_between_them(dtype):
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    ties = (codes.float() + codes.float().roll(1)) / 2
    decoded, encoded = run(lambda x, y: (x.to(torch.float32), y.to(dtype)), [codes, ties])
    for actual, expected in ((decoded, codes), (encoded, ties.to(dtype))):
        torch.testing.assert_close(actual.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


ACTIVATIONS = {
    "relu": ("relu", {}),
    "leaky_relu": ("leaky_relu", {"negative_slope": 0.25}),
    "gelu": ("gelu", {}),
    "gelu, tanh": ("gelu", {"approximate": "tanh"}),
    "silu": ("silu", {}),
    "softplus": ("softplus", {}),
    "softplus, sharp": ("softplus", {"beta": 2.0, "threshold": 5.0}),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_and_their_gradients(dtype):
    def program(x, dy):
        results = [
            (getattr(mf, op)(x, **options), getattr(activations, f"{op}_backward")(dy, x, **options))
            for op, options in ACTIVATIONS.values()
        ]
        return (
            results,
            activations.sigmoid_backward(dy, mf.sigmoid(x)),
            activations.tanh_backward(dy, mf.tanh(x)),
        )

    def oracle(x, dy):
        def with_gradient(fn, **options):
            leaf = x.detach().requires_grad_()
            output = fn(leaf, **options)
            return output, torch.autograd.grad(output, leaf, dy)[0]

        results = [with_gradient(getattr(F, op), **options) for op, options in ACTIVATIONS.values()]
        return results, with_gradient(torch.sigmoid)[1], with_gradient(torch.tanh)[1]

    names = [f"{name}{suffix}" for name in ACTIVATIONS for suffix in ("", " backward")] + ["sigmoid", "tanh"]
    input_sets = [
        [values(name, dtype), randn(8, dtype=dtype)] for name in ("unit", "ordinary", "small", "large")
    ]
    check_all(program, oracle, input_sets, names=names)


def test_activations_keep_nan():
    outputs = run(
        lambda x: [getattr(mf, op)(x, **options) for op, options in ACTIVATIONS.values()],
        [torch.tensor([NAN, 1e30, -1e30])],
    )
    for name, output in zip(ACTIVATIONS, outputs, strict=True):
        assert output.isnan().tolist() == [True, False, False], name
        assert output[1].item() == pytest.approx(1e30), name


OPERANDS = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((2,), ())] + [True, 2, 2.0]


def torch_dtype(op, operands):
    """The dtype of torch's result, or `None` if it refuses the operands."""
    try:
        return op(*operands).dtype
    except (RuntimeError, TypeError):
        return None


def assert_same_dtypes(op, torch_op, arity):
    compared = 0
    for operands in itertools.product(OPERANDS, repeat=arity):
        if any(isinstance(x, torch.Tensor) for x in operands) and (dtype := torch_dtype(torch_op, operands)):
            if op is mf.pow and dtype == torch.bool:
                with pytest.raises(mf.GraphError, match="pow does not take"):  # torch takes `x ** True`
                    build(op, operands)
            else:
                assert build(op, operands).outputs[0].value.dtype == dtype, operands
            compared += 1
    assert compared


@pytest.mark.parametrize("name", UNARY)
def test_unary_dtypes(name):
    assert_same_dtypes(getattr(mf, name), getattr(torch, name), 1)


@pytest.mark.parametrize("name", BINARY + BITS + SHIFTS)
def test_binary_dtypes(name):
    assert_same_dtypes(getattr(mf, name), getattr(torch, name), 2)


def test_dtypes_of_where_and_clamp():
    assert_same_dtypes(lambda x, y: mf.where(x == y, x, y), lambda x, y: torch.where(x == y, x, y), 2)
    assert_same_dtypes(mf.clamp, torch.clamp, 2)
    for pair in itertools.product([True, 2, 2.0], repeat=2):
        mask = torch.tensor([True, False])
        check_graph(
            lambda m, pair=pair: mf.where(m, *pair), lambda m, pair=pair: torch.where(m, *pair), [mask]
        )


def test_mixed_dtypes_broadcast_and_scalars():
    def program(half, integers, zero_dim, number, flag):
        return half * integers, half + zero_dim, integers * number, integers / 2, half * flag, zero_dim * 2

    inputs = [randn(3, 1, dtype=torch.float16), torch.arange(4), randn(dtype=torch.float64), 0.1, True]
    check(program, program, inputs)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, i: x & x, "bitwise_and does not take torch.float32"),
        (lambda x, i: -(i > 0), "neg does not take torch.bool"),
        (lambda x, i: mf.where(x, x, x), "expected a bool condition, got torch.float32"),
        (lambda x, i: mf.clamp(x), "at least one of min and max"),
        (lambda x, i: mf.div(x, x, rounding_mode="up"), "rounding_mode: expected one of .* got 'up'"),
        (lambda x, i: mf.add(i, i, alpha=0.5), "alpha: expected an integer"),
        (lambda x, i: mf.add(x, x, alpha=x), "alpha: expected a number or a 0-d value"),
        (lambda x, i: mf.addcdiv(i, i, i), "expected a floating-point tensor, got torch.int64"),
        (lambda x, i: mf.gelu(i), "gelu: x: expected a floating-point tensor"),
        (lambda x, i: mf.gelu(x, "fast"), "approximate: expected one of 'none', 'tanh'; got 'fast'"),
        (lambda x, i: mf.exp("x"), "expected a symbolic value or a number, got str"),
        (lambda x, i: mf.mul(x, torch.ones(2)), "declare it with makeSymbolicTensor"),
        (lambda x, i: x.to(torch.complex64), "dtype: expected one of"),
    ],
)
def test_errors(program, message):
    with pytest.raises(mf.GraphError, match=message):
        build(program, [torch.ones(2), torch.arange(2)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_each_sigmoid_is_right_to_its_last_places(dtype):
    """Also the tiny ones, which a bound on the largest error does not see."""
    x = torch.cat(
        [torch.linspace(-88, 20, 4001), torch.tensor([-torch.inf, torch.inf, torch.nan, -1e4, 1e4])]
    )
    (output,) = run(lambda x: mf.sigmoid(x) * 3, [x := x.to(dtype)])
    limits = torch.finfo(dtype)
    steps = 4 if dtype == torch.float32 else 1
    tolerances = {"rtol": steps * limits.eps, "atol": 3 * steps * limits.eps * limits.tiny}
    torch.testing.assert_close(output.cpu().double(), x.double().sigmoid() * 3, equal_nan=True, **tolerances)


def test_a_sigmoid_whose_error_could_grow_keeps_its_precision():
    def fused(x, near):
        return ((mf.sigmoid(x) - near) * 2.0**80).to(torch.bfloat16)

    x = torch.linspace(-50, -40, 512)
    near = x.double().sigmoid().float()
    (output,) = run(fused, [x, near])
    assert (output.cpu().abs() <= near * 2.0**80 * 2**-21).all()
