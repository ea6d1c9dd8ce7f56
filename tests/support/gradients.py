"""Gradients of a fusion against torch's, and an executor that needs no kernels for that."""

from functools import partial

import torch
from torch.testing import assert_close

import minifuser as mf
from minifuser.ir.reference import evaluate
from minifuser.runtime.bridge import Bridge
from minifuser.runtime.inputs import InputRules
from minifuser.runtime.shortcut import refuse
from minifuser.specialize.concretize import concretize
from tests.support import flatten, randn


class Evaluator:
    """In the place of an `Executor`. With `checks_sizes`, it makes the compiler's checks of sizes too."""

    def __init__(self, fusion, checks_sizes):
        self.fusion, self.rules, self.checks_sizes = fusion, InputRules.of(fusion), checks_sizes

    def run(self, inputs):
        signature = self.rules.signature(inputs)
        if self.checks_sizes:
            concretize(self.fusion, signature)
        with torch.no_grad():
            return evaluate(self.fusion, inputs)

    def call_for(self, _):
        return partial(self.run), refuse  # a plan serves one signature


def evaluated(fusion, checks_sizes=False):
    """As calling `mf.FusionExecutorCache(fusion)`, on the CPU."""
    bridge = Bridge(fusion, partial(Evaluator, checks_sizes=checks_sizes))
    return lambda *inputs: bridge.call(inputs)


def _pulled_back(results, leaves, seed):
    """The gradients for seeded upstream ones, which join `leaves`, so that the next order covers them."""
    upstream = [randn(*x.shape, dtype=x.dtype, seed=seed + n).to(x.device) for n, x in enumerate(results)]
    pairs = [(x, g.requires_grad_()) for x, g in zip(results, upstream, strict=True) if x.requires_grad]
    found = [None] * len(leaves)
    if pairs:
        outputs, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, leaves, weights, create_graph=True, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)], upstream


def derivatives(function, inputs, orders=2):
    """The float outputs, and a list of gradients for each order."""
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    found = [[x for x in flatten(function(*inputs)) if x.is_floating_point()]]
    for order in range(orders):
        gradients, upstream = _pulled_back(found[-1], leaves, 100 * order + 100)
        leaves = leaves + [g.requires_grad_() for g in upstream]
        found.append(gradients)
    return found


def check_derivatives(ours, theirs, inputs, orders=2, **tolerances):
    found, expected = (derivatives(function, inputs, orders) for function in (ours, theirs))
    for order, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, equal_nan=True, msg=f"order {order}: {{}}".format, **tolerances)


def leaf(*shape, seed=0, dtype=torch.float64):
    return randn(*shape, dtype=dtype, seed=seed).requires_grad_()


def layer_norm(x, weight, bias):
    centred = x - mf.mean(x, -1, True)
    return centred * mf.rsqrt(mf.mean(centred * centred, -1, True) + 1e-5) * weight + bias


def torch_layer_norm(x, weight, bias):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)
