"""Runs a program compiled and in eager, and compares all that a caller can see.

A script defines `program`, a function or a module's class that returns a dict of tensors, and `call_0`,
`call_1`, ..., which make its inputs. A result named d1, d2, ... is a random draw, and eager is given the
same one. A result named o1, o2, ... must have eager's strides.
"""

import contextlib
import functools
import inspect
import itertools
import math
from dataclasses import dataclass
from unittest import mock

import torch
from torch._functorch import config
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from minifuser.ir.reference import evaluate
from tests.support import DEVICE, FEW_ULPS, randn, ulp

MIN_DRAW = 40  # elements: two such draws are equal less than once in a billion
SIGMAS = 7
JITTERED_RUNS = 24

# The mean, deviation and range of each draw, as the programs call it. Dropout's is that of its mask.
_UNIFORM, _NORMAL, _COIN = (0.5, 12**-0.5, 0, 1), (0, 1, -7, 7), (0.5, 0.5, 0, 1)
_DISTRIBUTIONS = {
    "rand_like": _UNIFORM,
    "uniform_": _UNIFORM,
    "randn": _NORMAL,
    "randn_like": _NORMAL,
    "bernoulli": _COIN,
    "bernoulli_": _COIN,
    "exponential_": (1, 1, 0, 40),
    "randint_like": (1, (2 / 3) ** 0.5, 0, 2),
}


@dataclass(frozen=True)
class Settings:
    front_end: str = "backend"  # or "jit"; or another backend's name, to see whose fault it is
    dtype: torch.dtype = torch.float64
    training: bool = False
    forwards: int = 1  # on the same inputs, before one backward
    checkpoint: str | None = None  # around the compiled function: "reentrant" or "non-reentrant"
    memory_budget: float = 1.0
    reuse: bool = False  # of buffers, however small; and batches, however few their pieces
    dynamic: bool | None = None
    linear: bool = False  # in x and y, with draws that are not returned
    emulated: bool = False  # without a GPU: real kernels, not the reference evaluator


@torch.library.custom_op("minifuser_fuzz::halve_and_add_", mutates_args=["target"])
def halve_and_add_(target: torch.Tensor, other: torch.Tensor) -> None:
    target.mul_(0.5).add_(other)


class Inputs:
    """Makes seeded tensors of `dtype`, with values that `rounded_to` can hold."""

    def __init__(self, rounded_to, dtype, device=DEVICE):
        self.rounded_to, self.dtype, self.device = rounded_to, dtype, device
        self.made = []

    def __call__(self, *shape, scale=1, mean=0, grad=False):
        values = randn(*shape, dtype=torch.float64, seed=len(self.made)) * scale + mean
        self.made.append(values.to(self.rounded_to).to(self.device, self.dtype).requires_grad_(grad))
        return self.made[-1]

    def indices(self, *values):
        return torch.tensor(values, device=self.device)


@dataclass
class Outcome:
    inputs: dict
    results: dict
    upstream: dict
    gradients: dict

    def values(self):
        memory = {f"the memory of {name}": _whole_storage(x) for name, x in self.inputs.items()}
        upstream = {f"the gradient passed for {name}": x for name, x in self.upstream.items()}
        return {name: x.detach() for name, x in (self.results | memory | upstream | self.gradients).items()}

    def aliases(self):
        """For each result, the first input or result in the same memory."""
        owners = {}
        tensors = self.inputs | self.results
        return {name: owners.setdefault(x.untyped_storage().data_ptr(), name) for name, x in tensors.items()}

    def draws(self):
        return [x.detach() for name, x in self.results.items() if name.startswith("result d")]


def _whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _instantiate(namespace):
    return namespace["program"]() if inspect.isclass(namespace["program"]) else namespace["program"]


def _calls(namespace):
    return [call for name, call in namespace.items() if name.startswith("call_")]


def _run(function, call, settings, dtype=None, around=None, owner=None, mode=None):
    """`owner` is the module that `function` was compiled from. `mode` is entered once the inputs exist."""
    new = Inputs(settings.dtype, dtype or settings.dtype)
    inputs = call(new)
    leaves = {f"the gradient of input {n}": x for n, x in enumerate(new.made) if x.requires_grad}
    owner, passed = owner or function, list(inputs)
    if isinstance(owner, torch.nn.Module):
        passed = list(inspect.signature(owner.forward).parameters)
        for name in (name for name in inputs if name not in passed):
            if name == "w":
                parameter = owner.w = torch.nn.Parameter(inputs[name], inputs[name].requires_grad)
                leaves = {key: parameter if x is inputs[name] else x for key, x in leaves.items()}
            else:
                owner.register_buffer(name, inputs[name])
    names, results = [], {}

    def forward(*tensors):
        returned = function(*tensors)
        names[:] = returned
        # A reentrant checkpoint that returns a module's own tensor recomputes itself without end.
        # The eager run has no checkpoint, and clones too, so that the results' aliasing compares.
        held = settings.checkpoint == "reentrant" and [x for name, x in inputs.items() if name not in passed]
        return tuple(x.clone() if held and any(x is each for each in held) else x for x in returned.values())

    if around:
        forward = functools.partial(checkpoint, forward, use_reentrant=around == "reentrant")
    with torch.set_grad_enabled(settings.training), mode or contextlib.nullcontext():
        for repeat in range(settings.forwards):
            returned = forward(*(inputs[name] for name in passed))
            results |= {f"result {n}" + "'" * repeat: x for n, x in zip(names, returned, strict=True)}
    floats = {name: x for name, x in results.items() if settings.training and x.is_floating_point()}
    upstream = {name: new(*x.shape) for name, x in floats.items()}
    if tracked := [name for name, x in floats.items() if x.requires_grad]:
        with mode or contextlib.nullcontext():
            torch.autograd.backward([results[name] for name in tracked], [upstream[name] for name in tracked])
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()}
    return Outcome(inputs, results, upstream, gradients)


class _Replay(TorchFunctionMode):
    """Gives eager the draws of the compiled run, in the program's order, and checks their distributions."""

    def __init__(self, draws):
        super().__init__()
        self.draws, self.used = iter(draws), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "dropout":
            kept, mask = 1 - kwargs["p"], next(self.draws) != 0
            self._check(name, mask, kept, math.sqrt(kept * (1 - kept)), 0, 1)
            return args[0] * torch.empty_like(args[0]).copy_(mask) / kept
        result = function(*args, **kwargs)
        if name in _DISTRIBUTIONS:
            self._check(name, draw := next(self.draws), *_DISTRIBUTIONS[name])
            result.copy_(draw)
        return result

    def _check(self, name, draw, mean, deviation, low, high):
        values = draw.flatten().tolist()
        is_centred = abs(sum(values) / len(values) - mean) <= SIGMAS * deviation / math.sqrt(len(values))
        assert is_centred and low <= min(values) < max(values) <= high, f"not a draw of {name}: {values}"
        self.used.append(tuple(values))


class _Jitter(TorchDispatchMode):
    """Adds an error like that of rounding to each op's result. Their spread over many runs is what a
    program may differ by, wherever it is rounded, and on whichever side a near tie falls."""

    SELECTIONS = ("amax", "amin", "max", "min")  # their gradients look for the result among the operands

    def __init__(self, dtype, seed):
        super().__init__()
        self.size = torch.finfo(dtype).eps * (0.5 if dtype.itemsize == 2 else FEW_ULPS)
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        operands = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        for x in tree_leaves(args[0] if writes else result):
            is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
            is_computed = is_float and (writes or x.untyped_storage().data_ptr() not in operands)
            if is_computed and op.overloadpacket.__name__ not in self.SELECTIONS:
                noise = torch.randn(x.shape, generator=self.generator, dtype=torch.float64)
                x.data.mul_((1 + self.size * noise).to(x.device))
        return result


def _distance(first, second):
    return (first.double() - second.double()).abs().max().item()


def _compare(actual, namespace, call, settings):
    """Returns the draws."""

    def in_eager(dtype, mode=None):
        def program(*tensors):
            with replay:
                return subject(*tensors)

        subject, replay = _instantiate(namespace), _Replay(actual.draws())
        with mock.patch.dict(namespace, checkpoint=lambda block, *args, use_reentrant: block(*args)):
            return _run(program, call, settings, dtype, owner=subject, mode=mode), replay.used

    @functools.cache
    def jittered():
        modes = [_Jitter(settings.dtype, seed) for seed in range(JITTERED_RUNS)]
        return [in_eager(torch.float64, mode)[0].values() for mode in modes]

    eager, draws = in_eager(settings.dtype)
    assert list(actual.results) == list(eager.results), f"the results are {list(actual.results)}"
    found, expected = actual.values(), eager.values()
    exact = expected if settings.dtype == torch.float64 else in_eager(torch.float64)[0].values()
    for name, wanted in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name} is {got.dtype}, {got.shape}"
        if not wanted.is_floating_point():
            assert torch.equal(got, wanted), f"{name} differs:\n{got}\neager gives\n{wanted}"
            continue
        error = _distance(got, exact[name])
        bound = 2 * _distance(wanted, exact[name]) + ulp(exact[name].abs().max().item(), wanted.dtype)
        bound += 1e-12 * (wanted.dtype == torch.float64)  # sums may be taken in another order
        if error > bound:
            bound += 2 * max(_distance(run[name], exact[name]) for run in jittered())
        assert error <= bound, f"{name} differs by {error:.3g} > {bound:.3g}:\n{got}\neager gives\n{wanted}"

    owners = actual.aliases()
    for name, owner in eager.aliases().items():
        assert owners[name] == owner, f"{name} has the memory of {owners[name]}, and in eager of {owner}"
    for name, wanted in eager.results.items():
        if owners[name] in eager.inputs or name.startswith("result o"):
            got, wanted = _layout(actual.results[name]), _layout(wanted)
            assert got == wanted, f"{name} has the offset and strides {got}, and in eager {wanted}"
    return draws


def _layout(x):
    return x.storage_offset(), [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _check_linear(outcome):
    """If f is linear, then g . f(x) = x . (the gradient for g), provided that both saw the same noise."""
    forward = [x.detach() * outcome.upstream[name] for name, x in outcome.results.items()]
    backward = [x.detach() * x.grad for x in (outcome.inputs["x"], outcome.inputs["y"]) if x.grad is not None]
    error = abs(sum(x.sum().item() for x in forward) - sum(x.sum().item() for x in backward))
    bound = 1e-11 * sum(x.abs().sum().item() for x in forward + backward)
    assert error <= bound, f"the backward pass saw other noise than the forward: off by {error:.3g}"


def _evaluate_instead(executor, inputs):
    """Stands in for the kernels. Updates go through `copy_`, which rounds and counts a version."""
    executor.rules.check(inputs)
    with torch.no_grad():
        pairs = zip(evaluate(executor.fusion, inputs), executor.fusion.outputs, strict=True)
        return [torch.empty_permuted(x.shape, each.dim_order, dtype=x.dtype).copy_(x) for x, each in pairs]


@contextlib.contextmanager
def _configured(settings):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(config.patch(activation_memory_budget=settings.memory_budget))
        enter(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        if settings.reuse:
            enter(mock.patch("minifuser.tracing.aten.reuse.MIN_BYTES", 0))
            for module in ("batches", "foreach", "regions"):
                enter(mock.patch(f"minifuser.tracing.aten.{module}.MIN_ALIKE", 2))
        if DEVICE == "cpu":
            enter(mf.emulate())
        if DEVICE == "cpu" and not settings.emulated:
            enter(mock.patch("minifuser.runtime.executor.Executor.run", _evaluate_instead))
            enter(mock.patch("minifuser.tracing.aten.planning.compile_ahead", lambda calls: None))
        yield


def runs_in_eager(namespace, settings):
    try:
        for call in _calls(namespace):
            _run(_instantiate(namespace), call, settings, around=settings.checkpoint)
    except RuntimeError:
        return False
    return True


def check(namespace, settings):
    torch.manual_seed(0)
    subject, draws = _instantiate(namespace), []
    with _configured(settings):
        if settings.front_end == "jit":
            compiled = mf.jit(subject)
        else:
            backend = mf.backend if settings.front_end == "backend" else settings.front_end
            compiled = torch.compile(subject, backend=backend, fullgraph=True, dynamic=settings.dynamic)
        for call in _calls(namespace):
            actual = _run(compiled, call, settings, around=settings.checkpoint, owner=subject)
            try:
                if settings.linear:
                    _check_linear(actual)
                else:
                    draws += _compare(actual, namespace, call, settings)
                assert all(a != b for a, b in itertools.combinations(draws, 2)), "two draws are the same"
            except AssertionError as error:
                raise AssertionError(f"{call.__name__}: {error}") from None
