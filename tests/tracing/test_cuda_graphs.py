"""`mode="reduce-overhead"` and `Options.cuda_graphs`."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from tests.support.tracing import values

gpu = pytest.mark.gpu
STEPS = 6


def backend(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="minifuser", mode="reduce-overhead", **options)


def jit(function):
    return mf.jit(function, options={"cuda_graphs": True})


graphed = pytest.mark.parametrize("trace", [backend, jit])


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "minifuser runs a graph without")
        yield


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: found.append(id(self)) or replay(self))
    return found


def network():
    layers = [torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.GELU(), torch.nn.Linear(32, 8)]
    return torch.nn.Sequential(*layers, torch.nn.LayerNorm(8)).cuda()


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@graphed
def test_a_graph_on_the_cpu_runs_without_and_says_so_once(trace):
    compiled, x = trace(lambda x: x.T @ x), torch.ones(2, 2)
    with pytest.warns(UserWarning, match="without CUDA graphs: it has no CUDA tensor") as seen:
        for _ in range(3):
            assert_close(compiled(x), x.T @ x)
    assert len(seen) == 1


@gpu
@graphed
def test_results_that_are_kept_stay_right(trace, replays):
    def function(x, w):
        y = F.softmax(x @ w, -1)
        return y, y.T, y[1:], y.sum(), x[2:], x.int()

    compiled, w = trace(function), values(16, 8)
    inputs = [values(4, 16, seed=seed) for seed in range(STEPS)]
    kept = [compiled(x, w) for x in inputs]
    assert len(replays) >= STEPS - 2 and len(set(replays)) == 1
    for x, results in zip(inputs, kept, strict=True):
        assert_near(results, function(x, w))
        assert results[1].data_ptr() == results[0].data_ptr() and results[4].data_ptr() == x[2:].data_ptr()


@gpu
@graphed
@pytest.mark.parametrize("accumulated", [1, 3])
def test_training_with_accumulated_gradients(trace, accumulated, replays):
    def train(model, step):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for seed in range(STEPS * accumulated):
            losses.append((step(values(12, 16, seed=seed)) - values(12, 8)).square().mean())
            losses[-1].backward()
            if (seed + 1) % accumulated == 0:
                optimizer.step()
                optimizer.zero_grad()
        return losses, model.state_dict()

    ours = network()
    theirs = copy.deepcopy(ours)
    assert_near(train(ours, trace(ours)), train(theirs, theirs))
    assert len(replays) >= 2 * (STEPS * accumulated - 2) and len(set(replays)) <= 4


@gpu
@graphed
def test_several_forward_passes_before_their_backward(trace, replays):
    ours = network()
    theirs, compiled = copy.deepcopy(ours), trace(ours)
    for step in range(STEPS):
        inputs = [values(12, 16, seed=3 * step + n) for n in range(3)]
        found = []
        for run, model in ((compiled, ours), (theirs, theirs)):
            loss = (run(inputs[0]) * run(inputs[1]).exp() * run(inputs[2])).sum()
            found.append(torch.autograd.grad(loss, list(model.parameters())[2:]))
        assert_close(*found, rtol=1e-3, atol=1e-3)
    assert len(replays) >= 6 * (STEPS - 2)


@gpu
@graphed
def test_a_retained_graph_survives_later_steps(trace):
    def function(x):
        return (x @ x).tanh() @ x

    compiled, inputs = trace(function), [values(8, 8, seed=seed, grad=True) for seed in range(STEPS)]
    losses = [compiled(x).sum() for x in inputs]
    for _ in range(2):
        for x, loss in zip(inputs, losses, strict=True):
            expected = torch.autograd.grad(function(x).sum(), x)
            assert_near(torch.autograd.grad(loss, x, retain_graph=True), expected)


@gpu
@graphed
def test_parameters_and_caches_are_not_copied(trace, replays):
    weight, cache = torch.nn.Parameter(values(2048, 2048)), torch.zeros(STEPS, 2048, device="cuda")
    compiled = trace(lambda x, at: cache.index_copy_(0, at, x @ weight).sum(0))
    with torch.no_grad():
        inputs = [(values(1, 2048, seed=n), torch.tensor([n], device="cuda")) for n in range(STEPS)]
        compiled(*inputs[0])
        gc.collect()
        before = torch.cuda.memory_allocated()
        for x, at in inputs[1:]:
            weight += 1
            assert_close(compiled(x, at), cache.sum(0), rtol=1e-4, atol=1e-2)
            assert_close(cache[at], x @ weight, rtol=1e-4, atol=1e-2)
        assert len(replays) >= STEPS - 2 and cache._version >= STEPS
        assert torch.cuda.memory_allocated() - before < weight.nbytes + (32 << 20)  # cuBLAS's workspace


@gpu
@graphed
def test_a_replaced_parameter_is_seen(trace):
    model = torch.nn.Linear(8, 8).cuda()
    compiled, x, old = trace(model), values(4, 8), []
    for seed in range(12):
        if seed % 3 == 0:
            old.append(model.weight.data)
            model.weight.data = values(8, 8, seed=seed)
        assert_near(compiled(x), model(x))


@gpu
@graphed
def test_sizes_strides_and_written_inputs_that_vary(trace, replays):
    def function(x, total, scale):
        total += x.sum()
        return (x * scale).cumsum(0)

    compiled, kept = trace(function), []
    for seed in range(4):
        for x in (values(5, 4, seed=seed), values(9, 4, seed=seed), values(1, 4, seed=seed).expand(7, 4)):
            kept.append((x, total := torch.zeros((), device="cuda")))
            scale = torch.tensor(seed // 2 + 0.5)
            assert_near([compiled(x, total, scale), total], [(x * scale).cumsum(0), x.sum()])
    assert replays


@gpu
@graphed
def test_random_numbers_are_fresh_and_follow_the_seed(trace):
    compiled, x = trace(lambda x: F.dropout(x, 0.5)), torch.ones(256, device="cuda", requires_grad=True)
    drawn = []
    for seed in (0, 1, 2, 3, 2):
        torch.manual_seed(seed)
        drawn.append(y := compiled(x))
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(drawn[2], drawn[4]) and not torch.equal(drawn[2], drawn[3])


@gpu
@graphed
def test_attention_with_dropout_in_and_out_of_graphs(trace):
    compiled = trace(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))
    q, v = values(2, 2, 16, 8), values(2, 2, 16, 8, seed=1, grad=True)
    for y in [compiled(q, v) for _ in range(3)][::-1] + [compiled(q, v) for _ in range(3)]:
        assert_near((torch.autograd.grad(y.sum(), v)[0] * v).sum(), y.sum())  # it is linear in v


@gpu
@graphed
def test_a_checkpoint_whose_second_run_is_the_first_replay(trace, replays):
    compiled = trace(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))
    q, v = values(2, 2, 16, 8), values(2, 2, 16, 8, seed=1, grad=True)
    for _ in range(3):
        y = checkpoint(compiled, q, v, use_reentrant=False)
        assert_near((torch.autograd.grad(y.sum(), v)[0] * v).sum(), y.sum())
    assert replays


@torch.library.custom_op("graph_tests::waits", mutates_args=())
def waits(x: torch.Tensor) -> torch.Tensor:
    return x * x.max().item()


@torch.library.custom_op("graph_tests::waits_unseen", mutates_args=())
def waits_unseen(x: torch.Tensor) -> torch.Tensor:
    torch.cuda.synchronize()
    return x * 2


waits.register_fake(torch.empty_like)
waits_unseen.register_fake(torch.empty_like)


@gpu
@graphed
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: waits(x + 1), "it waits for the GPU"),
        (lambda x: (x.cpu() + 1).cuda(), "works on the CPU"),
        (lambda x: waits_unseen(x + 1), "its capture failed|it waits"),
    ],
)
def test_what_cannot_be_captured_runs_without(trace, function, reason):
    compiled = trace(function)
    with pytest.warns(UserWarning, match=reason) as seen:
        for seed in range(4):
            assert_near(compiled(values(8, seed=seed)), function(values(8, seed=seed)))
    assert len([x for x in seen if "CUDA graphs" in str(x.message)]) == 1
    assert torch.rand(4, device="cuda").isfinite().all()


@gpu
def test_inside_a_users_capture_and_on_another_stream():
    compiled, x = backend(lambda x: (x @ x).relu()), values(8, 8)
    for _ in range(3):
        compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    x += 1
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        others = [compiled(x) for _ in range(3)]
    torch.cuda.synchronize()
    assert_near([y, *others], [(x @ x).relu()] * 4)


@gpu
def test_generate_with_a_static_cache(replays):
    from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, eos_token_id=None, **sizes)).cuda().eval()
    settings = {
        "max_new_tokens": 12,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    for seed in range(2):
        prompt = torch.arange(seed, seed + 5, device="cuda")[None]
        expected = model.generate(prompt, **settings)
        ours = CompileConfig(backend="minifuser")
        actual = model.generate(prompt, cache_implementation="static", compile_config=ours, **settings)
        assert_near(actual.logits, expected.logits)
    assert len(replays) >= 18
