"""What the tests of `mf.nn` share: each norm beside torch's, and a check of one training step."""

import contextlib
import copy

import torch

import minifuser as mf
from tests.support import DEVICE, assert_within_contract, randn, to_device


class TorchLayerNorm2d(torch.nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


SHAPE = (4, 6, 4, 8)
# The arguments that fit SHAPE.
NORMS = {
    "LayerNorm": [8],
    "RMSNorm": [8],
    "GroupNorm": [3, 6],
    "BatchNorm2d": [6],
    "LayerNorm2d": [6],
    "InstanceNorm2d": [6],
}
# So that each has parameters.
DEFAULTS = {"InstanceNorm2d": {"affine": True}}


def randomize(module):
    with torch.no_grad():
        for seed, (name, tensor) in enumerate(module.state_dict().items()):
            if tensor.is_floating_point():
                values = randn(*tensor.shape, seed=100 + seed)
                tensor.copy_(values.abs() if name.endswith("running_var") else values)
    return module


def pair(name, *arguments, **options):
    """Our module and torch's, with equal random state."""
    theirs = TorchLayerNorm2d if name == "LayerNorm2d" else getattr(torch.nn, name)
    kinds = getattr(mf.nn, name), theirs
    options = DEFAULTS.get(name, {}) | options
    return [randomize(kind(*(arguments or NORMS[name]), **options)).to(DEVICE) for kind in kinds]


def sample(*shape, dtype=torch.float32, seed=0):
    return to_device(randn(*(shape or SHAPE), dtype=dtype, seed=seed))


@contextlib.contextmanager
def fused(launches=None):
    """The block must run our kernels, at most `launches` of them, and leave nothing to PyTorch."""
    before = mf.stats()
    yield
    after = mf.stats()
    assert after.fallbacks == before.fallbacks, "a norm ran in PyTorch"
    assert 0 < after.launches - before.launches <= (launches or 1000)


def step(module, x, dy=None, input_grad=True, autocast=None):
    """The output, all gradients and all buffers, by name."""
    x = x.detach().requires_grad_(input_grad)
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        results = {"output": module(x)}
    leaves = {name: leaf for name, leaf in [("x", x), *module.named_parameters()] if leaf.requires_grad}
    if output_grad := results["output"].requires_grad:
        output = results["output"]
        dy = sample(*output.shape, dtype=torch.bfloat16, seed=1) if dy is None else dy
        gradients = torch.autograd.grad(output, list(leaves.values()), dy.to(output.dtype))
        results |= {f"gradient of {name}": each for name, each in zip(leaves, gradients, strict=True)}
    assert output_grad == (bool(leaves) and torch.is_grad_enabled())
    return results | dict(module.named_buffers())


def assert_steps_agree(actual, reference, eager, largest_term=8):
    assert actual.keys() == eager.keys()
    for name in eager:
        assert_within_contract(actual[name], reference[name], eager[name], largest_term, name)


def check_step(ours, theirs, x, launches=None, autocast=None, **options):
    """One fused step of `ours` must match one of `theirs`. Returns both sets of results."""
    reference = step(copy.deepcopy(theirs).double(), x.double(), **options)
    eager = step(theirs, x, autocast=autocast, **options)
    with fused(launches):
        actual = step(ours, x, autocast=autocast, **options)
    assert_steps_agree(actual, reference, eager)
    return actual, eager
