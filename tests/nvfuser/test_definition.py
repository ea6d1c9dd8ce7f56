"""Inputs, outputs, printing, caches and errors of a `FusionDefinition`."""

import math
import warnings

import pytest
import torch

import minifuser as mf
from minifuser import nvfuser
from minifuser.nvfuser import DataType, FusionDefinition, Unsupported
from minifuser.nvfuser.nvfuser_direct_version import Version
from minifuser.nvfuser.pytorch_utils import retry_on_oom_or_skip_test
from tests.support import DEVICE, randn, to_device
from tests.support.nvfuser import assert_close, define, evaluated, printed

X = to_device(randn(4, 6))


def scaled(fd, x, factor):
    return fd.ops.mul(x, factor)


def test_a_layer_norm_as_thunder_spells_it_is_one_kernel():
    shape = [2, 8, 64]

    def fn(fd, x, weight):
        wide = fd.ops.cast(x, dtype=DataType.Float)
        variance, mean = fd.ops.var_mean(wide, dims=[2], correction=0, keepdim=False)
        variance, mean = (fd.ops.broadcast_in_dim(y, [2, 8, 1], [0, 1]) for y in (variance, mean))
        rstd = fd.ops.rsqrt(fd.ops.add(variance, fd.define_scalar(1e-5, dtype=DataType.Double)))
        centred = fd.ops.sub(wide, fd.ops.broadcast_in_dim(mean, shape, [0, 1, 2]))
        normal = fd.ops.mul(centred, fd.ops.broadcast_in_dim(rstd, shape, [0, 1, 2]))
        weight = fd.ops.cast(fd.ops.broadcast_in_dim(weight, shape, [2]), DataType.Float)
        result = fd.ops.cast(fd.ops.mul(normal, weight), DataType.BFloat16)
        return result, mean, rstd, fd.ops.reshape(result, [16, 64])

    inputs = [to_device(randn(*size, dtype=torch.bfloat16)) for size in (shape, [64])]
    before = mf.stats()
    result, mean, rstd, flat = define(fn, inputs).validate(inputs)
    assert (mf.stats().launches - before.launches, mf.stats().fallbacks - before.fallbacks) == (1, 0)
    wide = torch.native_layer_norm(inputs[0].float(), [64], inputs[1].float(), None, 1e-5)
    assert_close([result, mean, rstd], (wide[0].bfloat16(), *wide[1:]))
    assert flat.data_ptr() == result.data_ptr()


def test_contiguity_is_only_a_hint():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], [None, True], stride_order=[0, 1])
        fd.add_output(scaled(fd, x, fd.define_scalar()))
    for x in (X, X[:1].expand(4, 6), X[:0]):
        assert_close(fd.execute((x, 2)), x * 2)


def test_no_gradient_is_recorded_and_nothing_warns():
    x = X.clone().requires_grad_()
    with warnings.catch_warnings(action="error"):
        outputs = define(scaled, [x, 2.0]).execute([x, 2.0])
        outputs += define(lambda fd, x: [fd.ops.matmul(x, t := fd.ops.permute(x, [1, 0])), t], [x]).execute(
            [x]
        )
        outputs += define(lambda fd, x: [x, fd.ops.cast(x, DataType.Float)], [x]).execute([x])
    assert not any(output.requires_grad for output in outputs) and torch.is_grad_enabled()


def test_a_list_among_the_inputs_stands_for_a_vector():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.reshape(fd.from_pytorch(X), fd.define_vector(3)))
    for inputs in ([X, [2, 3, 4]], [X, torch.Size([2, 3, 4])], [X, 2, (3,), -1]):
        assert_close(printed(fd).execute(inputs), X.view(2, 3, 4))


def test_a_cpu_scalar_tensor_goes_with_any_device():
    half = torch.tensor(0.5)
    fd = define(lambda fd, x: fd.ops.mul(fd.ops.iota(3, dtype=DataType.Float), x), [half])
    assert "is_cpu=True" in repr(fd)
    assert define(lambda fd, x: fd.ops.broadcast(x, [True]), [half]).execute([half])[0].device.type == DEVICE
    assert_close(fd.execute([half], device=DEVICE), torch.arange(3, device=DEVICE) / 2)
    with pytest.raises(mf.InputError, match="device: expected that of the inputs"):
        define(scaled, [X, 2.0]).execute([X, 2.0], device="meta")


def test_an_aliased_output_is_written_and_hidden():
    with FusionDefinition() as fd:
        x = fd.from_pytorch(X)
        doubled = fd.ops.add(x, x)
        fd.add_output(doubled)
        fd.add_output(doubled, alias_input=x)
        fd.add_output(fd.ops.permute(x, [1, 0]))
        fd.add_output(x)
        fd.add_output(fd.ops.cast(x, DataType.Float))
    x = X.clone()
    new, turned, same, old = printed(fd).validate([x])
    assert new is x and same is x
    assert_close([x, turned, old], (2 * X, X.T, X))


def test_views_of_inputs_take_no_kernel():
    def fn(fd, x):
        flat = fd.ops.reshape(x, [-1])
        return flat, flat, fd.ops.broadcast_in_dim(fd.ops.slice(x, [1, 0], [3, x.size(1)]), [5, 2, 6], [1, 2])

    before = mf.stats().launches
    flat, again, wide = define(fn, [X]).execute([X])
    assert mf.stats().launches == before and flat.data_ptr() == again.data_ptr() == X.data_ptr()
    assert_close([flat, wide], (X.flatten(), X[1:3].expand(5, 2, 6)))


def test_stride_order_lays_out_a_copy():
    def fn(fd, x):
        return fd.ops.stride_order(fd.ops.broadcast(x, [False, True, False]), [0, 1, 2]), fd.ops.set(x)

    ordered, copied = define(fn, [X]).execute([X])
    assert ordered.stride() == (1, 4, 4) and copied.data_ptr() != X.data_ptr()
    assert_close([ordered, copied], (X[:, None], X))


def test_the_printed_form():
    with FusionDefinition() as fd:
        x = fd.from_pytorch(X.T)
        y = fd.define_tensor([1], True, DataType.Half)
        fd.ops.neg(x)
        total = fd.ops.sum(fd.ops.mul(fd.ops.add(x, y), fd.define_scalar(3.0)), -1, False)
        fd.add_output(fd.ops.clamp(total, -math.inf, fd.define_scalar(1 / 3, DataType.Float)))
    assert repr(fd).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, -1], contiguity=[True, True], dtype=DataType.Float, "
        "is_cpu=False, stride_order=[0, 1])",
        "    tv1 = fd.define_tensor(shape=[1], contiguity=[None], dtype=DataType.Half, is_cpu=False)",
        "    tv3 = fd.ops.add(tv0, tv1)",
        "    tv4 = fd.ops.mul(tv3, 3.00000)",
        "    tv5 = fd.ops.sum(tv4, dims=[1], dtype=DataType.Float)",
        "    c0 = fd.define_scalar(0.3333333333333333, dtype=DataType.Float)",
        '    tv6 = fd.ops.clamp(tv5, float("-inf"), c0)',
        "    fd.add_output(tv6)",
    ]


def test_a_repro_script_runs_on_like_inputs():
    inputs = [X[:1].expand(4, 6), math.nan]
    fd = define(scaled, inputs)
    with pytest.raises(AssertionError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for(inputs)
    exec(fd.last_repro_script(), names := {})
    assert names["inputs"][0].stride() == (0, 1) and math.isnan(names["inputs"][1])
    with pytest.raises(mf.InputError, match="expected tensors and numbers"):
        fd.repro_script_for([X, "print()"])


def test_equal_definitions_share_an_executor():
    cache = nvfuser.LRUCache(max_fusions=2)

    def executor(factor):
        fd = define(lambda fd, x: scaled(fd, x, factor), [X])
        fd.fec = cache.cache_compile(fd.fusion)
        del fd._fusion
        assert "mul" in repr(fd)
        return fd.fec

    first = executor(0.1)
    assert executor(0.1) is first and executor(math.nextafter(0.1, 1)) is not first
    assert executor(0.0) is not executor(-0.0) and executor(0.1) is not first and cache.num_fusions() == 2
    decorated = nvfuser.LruFusionCache()(define)
    assert decorated(scaled, [X, 1.0]).fec is decorated(scaled, [X, 2.0]).fec and decorated.num_fusions() == 1


def test_a_dim_is_one_definition_from_either_end():
    from_left, from_right = (define(lambda fd, x, dim=dim: fd.ops.cumsum(x, dim), [X]) for dim in (1, -1))
    assert repr(from_left) == repr(from_right)


def test_validate_notices_a_wrong_output():
    fd = define(scaled, [X, 2.0])
    fd.validate([X, 2.0], [X * 2])
    for wrong in ([X * 2.01], [X[:2] * 2], []):
        with pytest.raises(AssertionError):
            fd.validate([X, 2.0], wrong)
    with pytest.raises(mf.GraphError, match="needs reference_outputs"):
        evaluated(lambda fd, x: fd.ops.rand_like(x), X)


def test_tensor_descriptors():
    assert nvfuser.compute_tensor_descriptor([5, 3, 2, 1], [1, 0, 10, 5]) == (
        [False, None, None, True],
        [0, 2, 3, 1],
    )
    assert nvfuser.compute_contiguity([2, 1, 3, 4], [12, 7, 4, 0]) == [True, None, False, None]


def test_small_helpers():
    assert Version("0.2.9") < nvfuser.version() < "0.10.0"
    failures = [torch.OutOfMemoryError()]

    def once_out_of_memory():
        if failures:
            raise failures.pop()
        return 7

    assert retry_on_oom_or_skip_test(once_out_of_memory)() == 7


BAD_CALLS = [
    (TypeError, "an int that fits", lambda fd, x: fd.define_tensor([10.0], [True])),
    (TypeError, "an int that fits", lambda fd, x: fd.define_tensor([2**63], [True])),
    (TypeError, "permute: dims", lambda fd, x: fd.ops.permute(x, [0.0, 1.0])),
    (TypeError, "a list", lambda fd, x: fd.ops.var_mean(x, 1.0)),
    (TypeError, "got Tensor", lambda fd, x: fd.ops.add(x, X)),
    (TypeError, "a DataType", lambda fd, x: fd.ops.cast(x, torch.half)),
    (TypeError, "got str", lambda fd, x: fd.ops.reshape(x, ["24"])),
    (TypeError, "triu: .*offset", lambda fd, x: fd.ops.triu(x, offset=1)),
    (mf.GraphError, "expected 2 entries", lambda fd, x: fd.define_tensor([-1, -1], [True])),
    (mf.GraphError, "at least -1", lambda fd, x: fd.define_tensor([-2])),
    (mf.GraphError, "at least -1", lambda fd, x: fd.define_vector(values=[-2])),
    (mf.GraphError, "each rank", lambda fd, x: fd.ops.stride_order(x, [1, 1])),
    (mf.GraphError, "False for each", lambda fd, x: fd.ops.broadcast(x, [True, False])),
    (mf.GraphError, "rising dims", lambda fd, x: fd.ops.broadcast_in_dim(x, [6, 4], [1, 0])),
    (mf.GraphError, "rising dims", lambda fd, x: fd.ops.broadcast_in_dim(x, [4, 6], [0, 2])),
    (mf.GraphError, "start <= end", lambda fd, x: fd.ops.slice(x, [3, 0], [1, 2])),
    (mf.GraphError, "only 1", lambda fd, x: fd.ops.slice(x, [0, 0], [2, 2], [2, 1])),
    (mf.GraphError, "expected 2 start", lambda fd, x: fd.ops.slice(x, [0], [2])),
    (mf.GraphError, "size of dim 0", lambda fd, x: fd.ops.squeeze(fd.define_tensor([3]), [0])),
    (mf.GraphError, "at least one dim", lambda fd, x: fd.ops.sum(x, [])),
    (mf.GraphError, "result of pad", lambda fd, x: fd.ops.cat([x, x], 0, True)),
    (mf.GraphError, "can hold", lambda fd, x: fd.ops.pad(fd.ops.cast(x, DataType.Int), [1, 1], 0.5)),
    (mf.GraphError, "any number but 0", lambda fd, x: fd.ops.iota(3, 1, 0)),
    (mf.GraphError, "floating-point", lambda fd, x: fd.ops.normal(0, 1, [2], dtype=DataType.Int)),
    (mf.GraphError, "both rng_seed", lambda fd, x: fd.ops.uniform(0, 1, [2], rng_seed=1)),
    (mf.GraphError, "bool condition", lambda fd, x: fd.ops.where(x, x, x)),
    (mf.GraphError, "does not take", lambda fd, x: fd.ops.logical_right_shift(x, 1)),
    (mf.GraphError, "got a scalar", lambda fd, x: fd.add_output(x.size(0))),
    (mf.GraphError, "expected an input", lambda fd, x: fd.add_output(x, fd.ops.neg(x))),
    (mf.GraphError, "another definition", lambda fd, x: define(lambda other: other.ops.neg(x), [])),
    (mf.GraphError, "is complete", lambda fd, x: define(lambda _: None, []).define_scalar()),
    (mf.GraphError, "on meta", lambda fd, x: fd.from_pytorch(X.to("meta"))),
    (Unsupported, "complex types", lambda fd, x: fd.ops.mul(x, 1j)),
    (Unsupported, "complex types", lambda fd, x: fd.from_pytorch(X.to(torch.complex64))),
    (Unsupported, "complex types", lambda fd, x: fd.ops.imag(x)),
    (Unsupported, "fp4", lambda fd, x: fd.ops.cast(x, DataType.Float4_e2m1fn)),
    (Unsupported, "fp4", lambda fd, x: fd.ops.nv_block_quantize(x)),
    (Unsupported, "manual schedules", lambda fd, x: x.split(0, 2)),
    (Unsupported, "manual schedules", lambda fd, x: fd.sched.inline_most()),
    (Unsupported, "manual schedules", lambda fd, x: fd.manual_execute([X])),
    (Unsupported, "multi-device", lambda fd, x: nvfuser.multidevice.DeviceMesh([0])),
    (Unsupported, "IR", lambda fd, x: nvfuser.translate_fusion(fd.fusion)),
    (Unsupported, "profiler", lambda fd, x: nvfuser.PythonProfiler()),
    (NotImplementedError, "is empty", lambda fd, x: fd.execute([X])),
    (NotImplementedError, "not built yet", lambda fd, x: FusionDefinition().execute([X])),
    (AttributeError, "no attribute", lambda fd, x: fd.ops.no_such_op),
]


@pytest.mark.parametrize(("error", "message", "fn"), BAD_CALLS, ids=lambda x: x if isinstance(x, str) else "")
def test_a_bad_call_names_its_cause(error, message, fn):
    with pytest.raises(error, match=message):
        define(fn, [X])


@pytest.mark.parametrize("op", ["add", "linear"])
def test_inputs_are_checked_whatever_reads_them(op):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, -1])
        fd.add_output(getattr(fd.ops, op)(x, x))
    for inputs in ([], [X[:3]], [X.double()], [X[0]], [2.0], X):
        with pytest.raises(mf.InputError):
            fd.execute(inputs)
