"""What the tests of the chunked losses share."""

import types

import pytest
import torch
from torch.utils._pytree import tree_leaves

import minifuser as mf
from tests.support import DEVICE, assert_within_contract
from tests.support.tracing import check_compiled, lenient, results_and_gradients, values, widened

TOKENS, FEATURES, CLASSES = 11, 8, 13
CHUNK = 4  # so the last one is short
OPTIONS = types.SimpleNamespace(batch_chunk_size=CHUNK)  # torch 2.11 has no LinearCrossEntropyOptions


def with_inductor(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, **options)


# Inductor takes many seconds to compile for a CPU.
compilers = pytest.mark.parametrize(
    "compiler",
    [lenient, mf.jit, pytest.param(with_inductor, marks=pytest.mark.gpu)],
    ids=["backend", "jit", "inductor"],
)


@pytest.fixture
def no_emulator(monkeypatch):
    """With no GPU, PyTorch's ops then take the place of kernels, which are slow to compile."""
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)


def projection(tokens=TOKENS, classes=(CLASSES,), dtype=torch.float32, seed=0):
    shapes = (tokens, FEATURES), (*classes, FEATURES), classes
    return [values(*shape, dtype=dtype, seed=seed + n, grad=True) for n, shape in enumerate(shapes)]


def labels(*shape, classes=CLASSES):
    return torch.randint(classes, shape or (TOKENS,), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def check(ours, plain, inputs):
    return check_compiled(ours, plain, inputs, largest_term=64)


def check_under_autocast(ours, plain, inputs, dtype):
    def under_autocast(function):
        return torch.autocast(DEVICE, dtype)(function)

    actual, eager = (results_and_gradients(under_autocast(each), inputs) for each in (ours, plain))
    exact = results_and_gradients(plain, [*map(widened, inputs)], [x.dtype for x in eager])
    for results in zip(actual, exact, eager, strict=True):
        assert_within_contract(*results, largest_term=64)


def peak_bytes(function, *inputs):
    """Of both passes, beside the inputs."""

    def step():
        loss = sum(y.sum() for y in tree_leaves(function(*inputs)))
        torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])

    step()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    changes = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.nbytes())
    return torch.tensor([size for _, size in changes]).cumsum(0).max().item()


class Products(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts matrix products."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return op(*args, **(kwargs or {}))
