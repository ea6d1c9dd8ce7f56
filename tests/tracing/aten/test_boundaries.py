"""Where fused work meets PyTorch's ops, other libraries and the caller: layouts, checks, effects and
streams."""

import pytest
import torch
from torch.nn import functional

import minifuser as mf
from tests.support import DEVICE, IS_THOROUGH
from tests.support.tracing import check_compiled, counted, lenient, strict, tracers, values


@tracers
@pytest.mark.parametrize("split", [lambda x: x.chunk(2, -1), lambda x: (x * 2).split_with_sizes([4, 4], 1)])
def test_one_piece_of_a_split_goes_to_pytorch(trace, split):
    def function(x):
        a, b = split(x)
        return a.sort(-1).values * b.exp()

    check_compiled(trace(function), function, [values(3, 8, grad=True)], largest_term=64)


@pytest.mark.skipif(not IS_THOROUGH, reason="slow: set MINIFUSER_THOROUGH")
def test_a_long_chain_of_views():
    def function(x):
        x = x + 1
        for _ in range(1001):
            x = x.transpose(0, 1)
        return x

    torch.testing.assert_close(mf.jit(function)(values(2, 3)), function(values(2, 3)), check_stride=True)


@tracers
def test_a_result_keeps_its_gaps(trace):
    def function(x):
        result = torch.empty_strided((4, 2), (4, 1), device=DEVICE)
        result.copy_(x * 2)
        result[0] = 1
        return result

    torch.testing.assert_close(trace(function)(values(4, 2)), function(values(4, 2)), check_stride=True)


@torch.library.custom_op(
    "minifuser_tests::flat", mutates_args=["out"], tags=[torch.Tag.needs_contiguous_strides]
)
def flat_copy(x: torch.Tensor, out: torch.Tensor) -> None:
    out.view(-1).copy_(x.view(-1))


def test_a_custom_op_gets_the_layout_that_its_tag_asks_for():
    def function(x, out):
        flat_copy((x * 2).t(), out.t())
        return out + 1

    x, out = values(3, 4), values(3, 4, seed=1)
    torch.testing.assert_close([lenient(function)(x, out), out], [x * 2 + 1, x * 2])


@pytest.mark.xfail(torch.__version__ < "2.13", reason="AOTAutograd drops the check", strict=True)
def test_a_check_on_a_size_that_depends_on_data():
    def function(x):
        found = x.nonzero()
        torch._check(found.size(0) == 4)
        return found + 3

    compiled, x = lenient(function), torch.ones(6, device=DEVICE)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiled(x.cumsum(0) > 2), function(x.cumsum(0) > 2))
        with pytest.raises(RuntimeError, match="assertion failed"):
            compiled(x > 0)


def test_no_work_crosses_an_effect():
    x = values(4)

    @torch.library.custom_op("minifuser_tests::receive", mutates_args=())
    def receive(size: int) -> None:
        x.data.fill_(size)

    receive.register_fake(lambda size: None)
    torch.fx.has_side_effect(torch.ops.minifuser_tests.receive.default)

    def function(x):
        before = x * 2
        receive(3)
        return before + x

    expected = x * 2 + 3
    torch.testing.assert_close(lenient(function)(x), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cubic_resize_and_its_gradient_run_whole(dynamic):
    def function(x):
        return functional.interpolate(x, scale_factor=1.7, mode="bicubic")

    x = values(2, 3, 5, 4, grad=True)
    check_compiled(strict(function, dynamic=dynamic), function, [x], largest_term=16)
    report = mf.explain(function, x)
    assert not report.groups
    assert [each.op.endswith("backward") for each in report.fallbacks] == [False, True]


@pytest.mark.parametrize(
    ("function", "left_to_pytorch"),
    [(lambda x: (x.prod(1), x[0].prod()), 0), (lambda x: x.cumprod(1), 1)],
    ids=["prod", "cumprod"],
)
def test_the_gradient_of_a_product_takes_no_more_scans_than_eagers(function, left_to_pytorch):
    x = values(4, 6)
    x[1, 2] = x[2, 0] = x[2, 4] = 0
    with counted() as growth:
        check_compiled(strict(function), function, [x.requires_grad_()], largest_term=8)
    assert growth.fallbacks == left_to_pytorch


@pytest.mark.gpu
def test_the_gradient_of_a_cumulative_product_can_be_captured():
    compiled, stream, graph = strict(lambda x: x.cumprod(1)), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x = values(4, 6, grad=True)
        expected = torch.autograd.grad(compiled(x).sum(), x)
    with torch.cuda.graph(graph, stream=stream):
        found = torch.autograd.grad(compiled(x).sum(), x)
    graph.replay()
    torch.testing.assert_close(found, expected)


def test_a_stack_has_eagers_strides_and_a_large_one_of_many_pieces_is_pytorchs(monkeypatch):
    def function(x):
        return torch.stack([x * n for n in range(7)])

    x = values(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    for launch_bytes, fallbacks in [(1 << 20, 0), (0, 1)]:
        monkeypatch.setattr("minifuser.tracing.aten.nodes.LAUNCH_BYTES", launch_bytes)
        with counted() as growth:
            torch.testing.assert_close(strict(function)(x), function(x), check_stride=True)
        assert growth.fallbacks == fallbacks


def test_the_gradient_of_indexing():
    def function(x, rows):
        return x[rows, rows.flip(0)]

    check_compiled(
        strict(function), function, [values(4, 4, grad=True), torch.tensor([1, -1, 1], device=DEVICE)]
    )


def test_equal_results_do_not_share_memory():
    a, b = strict(lambda x: (x.sort().values, x.sort().values))(values(4, grad=True))
    assert a.data_ptr() != b.data_ptr()


def test_inputs_that_come_to_overlap():
    compiled, x = strict(lambda x, y: x.add_(10) + y), torch.ones(3, device=DEVICE)
    assert compiled(x[:2].clone(), x[1:].clone()).tolist() == [12, 12]
    assert compiled(x[:2], x[1:]).tolist() == [22, 12]


def test_a_zero_of_the_other_sign_is_another_argument():
    compiled, x = strict(lambda x, scale: (x * scale).signbit()), torch.ones(1, device=DEVICE)
    assert [compiled(x, scale).item() for scale in (0.0, -0.0, 0.0)] == [False, True, False]


def test_the_chunks_of_an_updated_slice_whose_size_varies():
    def function(x):
        return x.mul_(2).chunk(2)

    compiled = strict(function)
    for size in (8, 12, 16):
        ours, theirs = values(size), values(size)
        torch.testing.assert_close([compiled(ours[4:]), ours], [function(theirs[4:]), theirs])


def test_flex_attention_is_not_silently_unfused():
    from torch.nn.attention.flex_attention import flex_attention

    x = values(1, 1, 16, 16)
    with pytest.raises(Exception, match="whole matrix of scores"):
        strict(flex_attention)(x, x, x)
    with pytest.warns(UserWarning, match="whole matrix of scores"):
        found = lenient(flex_attention)(x, x, x)
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(x, x, x))


def test_the_backend_takes_a_name():
    compiled = torch.compile(
        torch.neg, backend=lambda graph, inputs: mf.backend(graph, inputs, name="negate")
    )
    assert torch.equal(compiled(values(4)), -values(4))


@pytest.mark.gpu
def test_work_is_done_before_an_event_and_on_its_stream():
    event, side, x = torch.cuda.Event(), torch.cuda.Stream(), values(1 << 20)
    slow = torch.eye(4096, device=DEVICE)

    def records(x, out):
        out.copy_(x.sin())
        y = x.cos()
        event.record()
        return y, slow @ slow @ slow

    def switches(x, out):
        busy = slow @ slow @ slow
        with side:
            out.copy_(x.sin())
            return x.cos(), busy

    for function in (records, switches):
        compiled = lenient(function)
        for step in range(3):
            out, shifted = torch.zeros_like(x), x + step
            torch.cuda.synchronize()
            y, _ = compiled(shifted, out)
            side.wait_event(event)
            with torch.cuda.stream(side):
                seen = y + out
            torch.cuda.synchronize()
            torch.testing.assert_close(seen, shifted.sin() + shifted.cos())
