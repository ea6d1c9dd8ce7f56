"""Training steps a second of a channels-first layer norm that is spelled out in PyTorch ops.

python -m benchmarks.channels_first
"""

import argparse
import copy
import itertools
import time
import warnings

import torch
from torch import nn
from torch.nn import functional

import minifuser as mf

SHAPES = [(2, 3, 4, 4), (64, 96, 56, 56)]
WARM_UP_STEPS = 10  # TorchScript profiles some calls before it fuses
ROUNDS = 5


class ChannelsFirstNorm(nn.Module):
    def __init__(self, channels, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.25 * torch.randn(channels))
        self.bias = nn.Parameter(0.25 * torch.randn(channels))
        self.eps = eps

    def forward(self, x):
        u = x.mean(1, keepdim=True)
        s = (x - u).pow(2).mean(1, keepdim=True)
        x = (x - u) / torch.sqrt(s + self.eps)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


def native(model):
    """It is given the same values with the channels last."""
    return lambda x: functional.layer_norm(x, model.weight.shape, model.weight, model.bias, model.eps)


def script(model):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return torch.jit.script(model)


IMPLEMENTATIONS = {
    "eager": lambda model: model,
    "torch.jit.script": script,
    "mf.jit": mf.jit,
    "mf.jit, C++ node": mf.jit(options={"cpp_node": True}),
    "compile, minifuser": lambda model: torch.compile(model, backend=mf.backend, dynamic=False),
    "compile, inductor": lambda model: torch.compile(model, dynamic=False),
    "native, channels last": native,
}


def make_step(function, model, x, upstream):
    leaves = [*model.parameters(), *[x] * x.requires_grad]

    def step():
        output = function(x)
        return output, *torch.autograd.grad(output, leaves, upstream)

    return step


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def steps_per_second(step, seconds):
    synchronize()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        step()
        count += 1
    synchronize()
    return count / (time.perf_counter() - start)


def compare(shape, input_grad, device, seconds):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = ChannelsFirstNorm(shape[1]).to(device)
    x, upstream = (torch.randn(shape, device=device) for _ in range(2))
    wide = copy.deepcopy(model).double()
    exact = make_step(wide, wide, x.double().requires_grad_(input_grad), upstream.double())()
    steps, errors = {}, {}
    for name, wrap in IMPLEMENTATIONS.items():

        def arranged(tensor, name=name):
            moves = tensor.ndim == 4 and IMPLEMENTATIONS[name] is native
            return tensor.permute(0, 2, 3, 1).contiguous() if moves else tensor

        step = make_step(
            wrap(model), model, arranged(x).detach().requires_grad_(input_grad), arranged(upstream)
        )
        for _ in range(WARM_UP_STEPS):
            results = step()
        pairs = zip(results, map(arranged, exact), strict=True)
        steps[name], errors[name] = step, max(((a - b).abs().max() / b.abs().max()).item() for a, b in pairs)
    # In turns, so that a slow spell of the host falls on all alike.
    rounds = [{name: steps_per_second(step, seconds) for name, step in steps.items()} for _ in range(ROUNDS)]
    rates = {name: sorted(each[name] for each in rounds)[ROUNDS // 2] for name in steps}
    print(f"\n{'x'.join(map(str, shape))}, {'with' if input_grad else 'without'} a gradient for x")
    print(f"{'':<24}{'largest error':>14}{'steps/s':>10}{'/ eager':>9}")
    for name, rate in rates.items():
        print(f"{name:<24}{errors[name]:>14.1e}{rate:>10.0f}{rate / rates['eager']:>9.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each timed round")
    parser.add_argument("--device", default="cuda", help="cpu needs MINIFUSER_EMULATE=1, and --small")
    parser.add_argument("--small", action="store_true", help="only the small shape")
    options = parser.parse_args()
    print("Errors are against fp64, relative to the largest magnitude of each output or gradient.")
    for shape, input_grad in itertools.product(SHAPES[:1] if options.small else SHAPES, (True, False)):
        compare(shape, input_grad, options.device, options.seconds)


if __name__ == "__main__":
    main()
