"""Kinds of fault that users of similar tools have met in the runtime, each with an input that shows it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.scheduler.device import H100, TINY
from tests.support import DEVICE, assert_within_contract, build, check, check_run, randn, to_device
from tests.support.executors import (
    backward,
    backward_inputs,
    capture,
    executor_for,
    norm,
    torch_backward,
    torch_norm,
    write,
)

bf16 = torch.bfloat16


def test_one_shape_in_many_layouts():
    x = randn(2, 4, 8, 8)
    layouts = [
        x,
        x[:1, :, :1].expand(2, 4, 8, 8),
        x.transpose(2, 3),
        randn(2, 4, 8, 16)[..., ::2],
        x.to(memory_format=torch.channels_last),
    ]
    executor = executor_for(norm, [x])
    for layout in layouts * 2:
        check_run(executor, torch_norm, [layout], launches=1)


def test_each_operand_misaligned_in_turn():
    def shifted(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    aligned = [randn(8, 1024, dtype=bf16), randn(1024, dtype=bf16, seed=1), randn(1024, dtype=bf16, seed=2)]
    executor = check(norm, torch_norm, aligned)
    for position in range(3):
        check_run(executor, torch_norm, [shifted(x) if n == position else x for n, x in enumerate(aligned)])
    check_run(executor, torch_norm, [randn(8, 1025, dtype=bf16)[:, :1024], *aligned[1:]])


def test_a_negated_view_after_a_plain_one():
    x = to_device(randn(6, 64))
    executor = check(norm, torch_norm, [x])
    (output,) = executor.runFusionWithInputs([torch._neg_view(x)])
    assert_within_contract(output, torch_norm(-x.double()), torch_norm(-x))


def test_a_size_1_axis_then_a_larger_one():
    executor = executor_for(lambda x, y: x * y, [randn(4, 8), randn(4, 8)])
    for shape in [(1, 8), (4, 8), (4, 1), (1, 8)]:
        check_run(executor, torch.mul, [randn(4, 8), randn(*shape, seed=1)])


def test_no_rows_launch_nothing_forward_and_give_zero_gradients():
    empty, weight = randn(3, 0, 512), randn(512)
    check(norm, torch_norm, [empty, weight], launches=0)
    inputs = [to_device(x) for x in (empty, empty, weight)]
    dx, dw, db = executor_for(backward, inputs).runFusionWithInputs(inputs)
    assert dx.shape == empty.shape
    assert dw.tolist() == db.tolist() == [0] * 512


def test_a_small_view_with_offsets_beyond_32_bits():
    small = to_device(randn(3, 8, dtype=torch.float16))
    executor = check(norm, torch_norm, [to_device(randn(3, 16, dtype=torch.float16))[:, :8]])
    far = torch.empty_strided((3, 8), (2**30, 1), dtype=small.dtype, device=DEVICE).copy_(small)
    check_run(executor, torch_norm, [far])


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements_after_a_small_call():
    executor = check(norm, torch_norm, [randn(4, 4096, dtype=torch.float16)])
    x = torch.randn(2**20 + 1, 4096, dtype=torch.float16, device="cuda")
    (output,) = executor.runFusionWithInputs([x])
    rows = [0, 2**19 - 1, 2**19, 2**19 + 1, 2**20 - 1, 2**20]
    assert_within_contract(output[rows], torch_norm(x[rows].double()), torch_norm(x[rows]))
    del x, output
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rows", [65535, 65536, 65537])
def test_row_counts_around_the_grid_limit(rows):
    check(norm, torch_norm, [randn(rows, 32)], launches=1)


@pytest.mark.gpu
def test_many_rows_of_two_axes():
    check(
        lambda x: mf.layer_norm(x, [4, 33]).output, lambda x: F.layer_norm(x, [4, 33]), [randn(70000, 4, 33)]
    )


@pytest.mark.parametrize(
    ("width", "model"), [(2**17, TINY), pytest.param(2**24, H100, marks=pytest.mark.gpu)]
)
def test_one_very_long_row(width, model):
    x = randn(1, width)
    check_run(executor_for(norm, [x], device_model=model), torch_norm, [x])


def test_each_call_uses_its_own_scalar():
    x = to_device(torch.ones(4))
    executor = executor_for(lambda x, scale: 1 / (x * scale), [x, 1.0])
    for scale in (0.0, -0.0, 1, 1.0, True, 0.5, False, -4):
        assert torch.equal(executor.runFusionWithInputs([x, scale])[0], 1 / (x * scale))


def test_a_scalar_that_is_a_size_is_part_of_the_signature():
    executor = executor_for(lambda x, n: mf.sum(mf.reshape(x, [n, -1]), 1), [randn(48), 2])
    for rows in (2, 3, 2):
        check_run(executor, lambda x, n: x.view(n, -1).sum(1), [randn(48), rows], largest_term=4)


def test_a_0d_cpu_tensor_is_read_at_each_call():
    x, scale = to_device(randn(8)), torch.tensor(2.0)
    executor = executor_for(lambda x, scale: x * scale, [x, scale])
    for value in (2.0, 3.0):
        scale.fill_(value)
        assert torch.equal(executor.runFusionWithInputs([x, scale])[0], x * value)


@pytest.mark.parametrize("model", [H100, TINY], ids=lambda model: model.name)
def test_an_input_that_is_read_broadcast_and_updated(model):
    def fused(x, offset):
        write(offset + 1, offset)
        return mf.softmax(x + offset, 0) * mf.sum(x * offset, 1, keepdim=True)

    def formula(x, offset):
        result = (x + offset).softmax(0) * (x * offset).sum(1, keepdim=True)
        offset.add_(1)
        return result

    inputs = [randn(200, 40), randn(40, seed=1)]
    check_run(executor_for(fused, inputs, device_model=model), formula, inputs)


def test_one_tensor_passed_twice():
    x, y = to_device(randn(48, 48)), to_device(randn(48, 48, seed=1))
    executor = executor_for(lambda x, y: write(x + mf.flip(y, [0]), x), [x, y])
    for other in (y, x, x.t(), y):
        expected = x + other.flip(0)
        executor.runFusionWithInputs([x, other])
        assert torch.equal(x, expected)


def test_autograd_sees_an_update():
    weight, x = to_device(randn(8)).requires_grad_(), to_device(randn(8))
    executor = executor_for(lambda x: write(x + 1, x), [x])
    loss = (weight * x).sum()
    executor.runFusionWithInputs([x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(mf.InputError, match="requires grad and is written in place"):
        executor.runFusionWithInputs([weight])
    with pytest.raises(mf.InputError, match="input 0"):
        executor.runFusionWithInputs([x[:1].expand(8)])


def test_outputs_keep_the_order_of_the_input():
    x = randn(2, 4, 8, 8)
    executor = executor_for(norm, [x])
    for layout in (x.to(memory_format=torch.channels_last), x.transpose(2, 3), x):
        (output,) = check_run(executor, torch_norm, [layout], launches=1)
        assert output.stride() == layout.stride()


def test_eight_threads_on_a_cold_cache(tmp_path, monkeypatch):
    check(norm, torch_norm, [randn(6, 64)])
    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path))
    inputs = [to_device((randn(64, seed=n) * 8).round()) for n in range(8)]
    executor, start = executor_for(lambda x, n: x * 0.6875 + n, [inputs[0], 0]), threading.Barrier(8)

    def work(n):
        start.wait()
        return [executor.runFusionWithInputs([inputs[n], n])[0] for _ in range(20)]

    before = mf.stats().compiles
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    assert mf.stats().compiles == before + 1
    assert all(torch.equal(y, inputs[n] * 0.6875 + n) for n in range(8) for y in results[n])


def test_a_first_launch_on_the_thread_of_autograd():
    x = to_device(randn(16)).requires_grad_()
    executor = executor_for(lambda grad: grad * 0.5625, [x])
    x.register_hook(lambda grad: executor.runFusionWithInputs([grad])[0])
    x.backward(torch.ones_like(x))
    assert x.grad.tolist() == [0.5625] * 16


@pytest.mark.parametrize("model", [H100, TINY], ids=lambda model: model.name)
def test_the_same_inputs_give_the_same_bits(model):
    inputs = backward_inputs(150, 136)
    executor = executor_for(backward, inputs, device_model=model)
    first = check_run(executor, torch_backward, inputs, largest_term=16)
    assert all(map(torch.equal, first, executor.runFusionWithInputs(inputs)))


@pytest.mark.gpu
def test_a_side_stream():
    x, late = torch.zeros(64, 256, device="cuda"), to_device(randn(64, 256))
    executor, side = check(norm, torch_norm, [late]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would read the zeros
        x.copy_(late)
        (output,) = executor.runFusionWithInputs([x])
    torch.cuda.synchronize()
    assert torch.equal(output, executor.runFusionWithInputs([late])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
@pytest.mark.parametrize("rows", [2, 8192])
def test_a_kernel_that_starts_early_sees_all_the_work_before_it(rows, captured):
    source = torch.zeros(rows, 1024, device="cuda")
    executor, side = (
        mf.FusionExecutorCache(build(lambda x: mf.flip(x, [0]) + 1, [source])),
        torch.cuda.Stream(),
    )

    def step(x):
        return executor.runFusionWithInputs([x])[0]

    def chain():
        x = step(step(step(source * 2)).clone())  # after torch's kernel, our own, and a copy
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000)
            x.mul_(3)
        torch.cuda.current_stream().wait_stream(side)
        return step(x)

    output, graph = chain(), torch.cuda.CUDAGraph()
    if captured:
        with torch.cuda.graph(graph):
            output = chain()
    for value in range(1, 20):
        source.fill_(value)
        if captured:
            graph.replay()
        assert ((output if captured else chain()) == (2 * value + 3) * 3 + 1).all()


@pytest.mark.gpu
def test_two_streams_share_no_scratch():
    calls = [backward_inputs(2048, 1024, seed) for seed in range(2)]
    executor = executor_for(backward, calls[0])
    expected = [executor.runFusionWithInputs(inputs) for inputs in calls]
    streams, results = [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues are full when they start
    for n in [0, 1] * 10:
        with torch.cuda.stream(streams[n]):
            results.append((n, executor.runFusionWithInputs(calls[n])))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, outputs, expected[n])) for n, outputs in results)


@pytest.mark.gpu
def test_a_cpu_tensor_among_gpu_tensors():
    x, weight = to_device(randn(6, 64)), randn(64)
    with pytest.raises(mf.InputError, match=r"input 1: expected a tensor on cuda:0.*got cpu"):
        executor_for(norm, [x, weight]).runFusionWithInputs([x, weight])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    x, weight = randn(6, 64).to("cuda:1"), randn(64).to("cuda:1")
    executor = executor_for(norm, [x, weight])
    (output,) = check_run(executor, torch_norm, [x, weight])
    assert output.device == x.device
    assert torch.cuda.current_device() == 0
    with pytest.raises(mf.InputError, match=r"input 1: expected a tensor on cuda:1.*got cuda:0"):
        executor.runFusionWithInputs([x, weight.to("cuda:0")])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 256), (4096, 1024), (64, 65536), (2, 2**20)], ids=str)
def test_a_cuda_graph_reads_its_inputs_at_each_replay(shape):
    inputs = backward_inputs(*shape)
    executor = executor_for(backward, inputs)
    graph, outputs = capture(executor, inputs)
    for _ in range(2):
        for x in inputs:
            x.normal_()
        expected = executor.runFusionWithInputs(inputs)
        graph.replay()
        assert all(map(torch.equal, outputs, expected))


@pytest.mark.gpu
def test_a_cuda_graph_draws_a_new_mask_at_each_replay():
    x = torch.ones(64, 256, device="cuda")
    graph, (output, mask) = capture(executor_for(lambda x: mf.dropout(x, 0.5), [x]), [x])

    def replayed():
        graph.replay()
        assert torch.equal(output, mask * 2.0)
        return mask.clone()

    torch.manual_seed(1)
    first, second = replayed(), replayed()
    assert 0.4 < (first == second).float().mean() < 0.6
    torch.manual_seed(1)
    assert torch.equal(replayed(), first)


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_gpu():
    inputs = backward_inputs(64, 256)
    executor = executor_for(backward, inputs)
    executor.runFusionWithInputs(inputs)
    torch.cuda._sleep(1_000_000_000)
    executor.runFusionWithInputs(inputs)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
