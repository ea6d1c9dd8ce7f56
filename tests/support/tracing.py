"""What the tests of the backend and of `jit` share."""

import contextlib
import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import minifuser as mf
from tests.support import DEVICE, assert_within_contract, randn, to_device


def strict(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="minifuser", options={"strict": True}, fullgraph=True, **options)


TRACERS = {"backend": strict, "jit": mf.jit}
tracers = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


def lenient(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="minifuser", fullgraph=True, **options)


def values(*shape, dtype=torch.float32, seed=0, grad=False):
    return randn(*shape, dtype=dtype, seed=seed).to(DEVICE).requires_grad_(grad)


@contextlib.contextmanager
def counted():
    """Yields the growth of `mf.stats()`, filled in at the end of the block."""
    growth = mf.stats()
    yield growth
    for name, count in vars(mf.stats()).items():
        setattr(growth, name, count - getattr(growth, name))


def saved_bytes(function, *inputs):
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs)
    return sum(saved.values())


def widened(x):
    if isinstance(x, torch.nn.Module):
        return copy.deepcopy(x).double()
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.detach().to(torch.float64, copy=True).requires_grad_(x.requires_grad)
    return x


def results_and_gradients(function, inputs, dtypes=None):
    """The outputs, then the gradients of the inputs and parameters for a seeded upstream gradient, which is
    rounded to `dtypes`."""
    outputs = [x for x in tree_leaves(function(*inputs)) if isinstance(x, torch.Tensor)]
    parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
    leaves = [x for x in (*tree_leaves(inputs), *parameters) if getattr(x, "requires_grad", False)]
    dtypes = dtypes or [x.dtype for x in outputs]
    tracked = [(x, dtype) for x, dtype in zip(outputs, dtypes, strict=False) if x.requires_grad]
    if not tracked:
        return outputs
    upstream = [to_device(randn(*x.shape, dtype=dtype, seed=99)).to(x) for x, dtype in tracked]
    gradients = torch.autograd.grad([x for x, _ in tracked], leaves, upstream, materialize_grads=True)
    return [*outputs, *gradients]


def check_compiled(compiled, function, inputs, largest_term=None):
    """Outputs and gradients against eager and fp64, by the numerics contract. `function` changes no state."""
    eager = results_and_gradients(function, inputs)
    exact = results_and_gradients(widened(function), [widened(x) for x in inputs], [x.dtype for x in eager])
    actual = results_and_gradients(compiled, inputs)
    assert len(actual) == len(eager)
    for position, results in enumerate(zip(actual, exact, eager, strict=True)):
        assert_within_contract(*results, largest_term, f"result {position}")
    return actual, eager


class NormBlock(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm
        with torch.no_grad():
            for seed, parameter in enumerate(norm.parameters()):
                parameter.add_(0.25 * randn(*parameter.shape, seed=10 + seed))

    def forward(self, x, y):
        return y + torch.relu(self.norm(x))


def check_with_inputs(compiled, function, inputs):
    ours, theirs = (copy.deepcopy(inputs) for _ in range(2))
    torch.testing.assert_close([compiled(*ours), ours], [function(*theirs), theirs])
