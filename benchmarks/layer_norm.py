"""Checks a layer norm against NumPy in fp64, and times its forward and backward.

    python -m benchmarks.layer_norm --nbatch 65536 --dtype bfloat16

Wall time is a Python loop over one input. Device time is from a CUDA graph over rotating inputs, where the
backward is a whole step less the forward. With no GPU it checks in the emulator, and times nothing.
"""

import argparse
import sys
import time

import numpy as np
import torch
import torch._functorch.config

import minifuser as mf
from benchmarks.timing import Timer, rotation

TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 1e-4, "float64": 1e-4}
WALL_ROUNDS = 15


class BareLayerNorm(torch.nn.LayerNorm):
    """`ln_fwd` and `ln_bwd`, wrapped as their users wrap them."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gamma, beta, epsilon):
            y, mu, rsigma = mf.nn.functional.ln_fwd(x, gamma, beta, epsilon)
            ctx.save_for_backward(x, mu, rsigma, gamma)
            return y

        @staticmethod
        def backward(ctx, dy):
            return *mf.nn.functional.ln_bwd(dy, *ctx.saved_tensors), None

    def forward(self, x):
        return self.Function.apply(x, self.weight, self.bias, self.eps)


def compiled(backend):
    def make(*arguments):
        torch._functorch.config.donated_buffer = False  # the backward is timed many times over
        module = torch.nn.LayerNorm(*arguments)
        module.forward = torch.compile(module.forward, backend=backend, dynamic=False)
        return module

    return make


IMPLEMENTATIONS = {
    "torch": torch.nn.LayerNorm,
    "minifuser": mf.nn.LayerNorm,
    "ln_fwd": BareLayerNorm,
    "backend": compiled(mf.backend),
    "inductor": compiled("inductor"),
}


def numpy_step(x, dy, weight, bias, eps):
    centered = x - x.mean(1, keepdims=True)
    rstd = 1 / np.sqrt((centered**2).mean(1, keepdims=True) + eps)
    normalized, grad = centered * rstd, dy * weight
    dx = rstd * (grad - grad.mean(1, keepdims=True) - normalized * (grad * normalized).mean(1, keepdims=True))
    return {
        "y": normalized * weight + bias,
        "dx": dx,
        "dweight": (dy * normalized).sum(0),
        "dbias": dy.sum(0),
    }


def to_numpy(tensor):
    return tensor.detach().double().cpu().numpy()


def step(module, x, dy):
    y = module(x)
    return y.detach(), *torch.autograd.grad(y, (x, module.weight, module.bias), dy)


def errors(results, expected):
    """Absolute for the output, and relative for a gradient, whose magnitude grows with the rows."""
    return {
        name: np.abs(to_numpy(actual) - reference).max()
        / (1 if name == "y" else max(1, np.abs(reference).max()))
        for actual, (name, reference) in zip(results, expected.items(), strict=True)
    }


def wall_microseconds(call, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / repeats


def passes(module, x, dy):
    y, leaves = module(x), (x, module.weight, module.bias)
    return lambda: module(x), lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)


def wall_times(modules, x, dy, repeats):
    """Forward and backward, by name. They take turns, so that a slow spell of the host falls on all alike."""
    calls = [call for module in modules.values() for call in passes(module, x, dy)]
    rounds = [[wall_microseconds(call, repeats) for call in calls] for _ in range(WALL_ROUNDS)]
    return dict(zip(modules, np.median(rounds, 0).reshape(-1, 2), strict=True))


def device_times(timer, module, input_sets):
    forward = timer.microseconds(lambda x, dy: module(x).detach(), input_sets)
    return forward, timer.microseconds(lambda x, dy: step(module, x, dy), input_sets) - forward


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive int, got {text}")
    return int(text)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nbatch", type=positive, default=4096, help="rows")
    parser.add_argument("--nchannel", type=positive, default=1024, help="the normalised width")
    parser.add_argument("--eps", type=float, default=1e-5)
    parser.add_argument("--nrepeat", type=positive, default=200, help="calls in each round of wall timing")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float16")
    parser.add_argument(
        "--implementation", choices=IMPLEMENTATIONS, nargs="+", default=["torch", "minifuser"]
    )
    parser.add_argument("--cpp-node", action="store_true", help="run mf.nn's steps in the C++ node")
    options = parser.parse_args(arguments)
    if not options.eps >= 0:
        parser.error(f"--eps: expected a number of at least 0, got {options.eps}")
    return options


def main(arguments=None):
    options = parse(arguments)
    if options.cpp_node:
        mf.configure(cpp_node=True)
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)

    def make_inputs():
        x, dy = (torch.randn(options.nbatch, options.nchannel, dtype=dtype, device=device) for _ in range(2))
        return x.requires_grad_(), dy

    torch.manual_seed(0)
    x, dy = make_inputs()
    state = {name: torch.rand(options.nchannel, dtype=dtype) for name in ("weight", "bias")}
    expected = numpy_step(*map(to_numpy, (x, dy, *state.values())), options.eps)
    place = torch.cuda.get_device_name() if device == "cuda" else "no GPU, so no times"
    print(f"{options.nbatch} x {options.nchannel} {options.dtype}, torch {torch.__version__}, {place}")
    modules = {}
    for name in options.implementation:
        module = IMPLEMENTATIONS[name](options.nchannel, options.eps).to(device, dtype)
        module.load_state_dict(state)
        with mf.emulate():
            found = errors(step(module, x, dy), expected)
        if all(error <= TOLERANCES[options.dtype] for error in found.values()):
            modules[name] = module
        listed = ", ".join(f"{key} {error:.1e}" for key, error in found.items())
        print(f"{name:<10} {'ok' if name in modules else 'WRONG'}, errors: {listed}")
    if device == "cuda":
        timer, input_sets = Timer(), rotation(make_inputs, 2 * x.nbytes)
        clocks = {
            "device": {name: device_times(timer, module, input_sets) for name, module in modules.items()},
            "wall": wall_times(modules, x, dy, options.nrepeat),
        }
        for clock, times in clocks.items():
            for name, (forward, backward) in times.items():
                print(f"{name:<10} {clock:<6} forward {forward:8.1f} us, backward {backward:8.1f} us")
    return 0 if modules.keys() == set(options.implementation) else 1


if __name__ == "__main__":
    sys.exit(main())
