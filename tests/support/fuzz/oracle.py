"""The fuzzer's oracle: torch in fp64, with a bound on the error that a correct kernel may have.

A random graph may cancel, or compare two values that are nearly equal, so no fixed tolerance is both safe
and tight. Here each element carries its own bound through every op. The bound is 0 while arithmetic is exact,
and NaN where nothing can be said, as after an overflow. The functions mirror those of `mf`.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

LIBM_ULPS = 4  # of a transcendental function, apart from what its argument's size adds
LONGEST_CHAIN = 64  # additions whose rounding errors all point the same way; longer runs average out


@dataclass(frozen=True, eq=False)
class Bounded:
    eager: torch.Tensor  # torch's own result: it gives the dtype, and refuses what torch refuses
    exact: torch.Tensor  # fp64, for integers and bools too
    error: torch.Tensor

    shape = property(lambda self: self.eager.shape)
    dtype = property(lambda self: self.eager.dtype)
    ndim = property(lambda self: self.eager.ndim)

    def to(self, dtype):
        if dtype == self.dtype:
            return self
        rounding = (lambda x: x.to(dtype).double()) if dtype.is_floating_point else torch.trunc
        return _in_range(self.eager.to(dtype), *_monotonic(rounding, self))

    def view(self, dtype):
        """Of the same size. The sign of a zero is not known."""
        exact = self.exact.to(self.dtype).view(dtype).double()
        return _in_range(self.eager.view(dtype), exact, _unknown_if((self.error != 0) | (self.exact == 0)))

    def __getitem__(self, key):
        return _moved(lambda x: x[key], self)

    def __neg__(self):
        return Bounded(-self.eager, -self.exact, self.error)

    def __add__(self, other):
        return _binary(torch.add, self, other, lambda a, b: a.error + b.error)

    def __sub__(self, other):
        return _binary(torch.sub, self, other, lambda a, b: a.error + b.error)

    def __mul__(self, other):
        return _binary(torch.mul, self, other, lambda a, b: a.error * _reach(b) + a.exact.abs() * b.error)

    def __truediv__(self, other):
        product = self * reciprocal(other)
        return _rounded(self.eager / other.eager, product.exact, product.error)

    def __mod__(self, other):
        return _binary(torch.remainder, self, other, lambda a, b: _unknown_if(a.error + b.error != 0))

    def __gt__(self, other):
        a, b = map(_stored, _promoted(self, other))
        slack = a.error + b.error
        may_flip = ((a.exact - b.exact).abs() <= slack) & (slack > 0)
        return Bounded(a.eager > b.eager, (a.exact > b.exact).double(), may_flip + 0 * slack)


def exactly(tensor):
    return Bounded(tensor, tensor.double(), torch.zeros(tensor.shape, dtype=torch.float64))


def assert_within_bound(actual, expected, name):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    actual = actual.cpu().double()
    wrong = expected.error.isfinite() & ~((actual - expected.exact).abs() <= expected.error)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(wrong.sum())} of {wrong.numel()} differ; at {at} expected "
            f"{expected.exact[at].item()} within {expected.error[at].item():.3g}, got {actual[at].item()}"
        )


def _reach(x):
    return x.exact.abs() + x.error


def _unknown_if(condition):
    return torch.where(condition, math.nan, 0.0).double()


def _compute_eps(dtype):
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps if dtype.is_floating_point else 0.0


def _in_range(eager, exact, error):
    if eager.dtype == torch.bool:
        return Bounded(eager, exact, error)
    limit = (
        torch.finfo(eager.dtype).max
        if eager.is_floating_point()
        else min(torch.iinfo(eager.dtype).max, 2**52)
    )
    return Bounded(eager, exact, error + _unknown_if(~(exact.abs() + error <= limit)))


def _rounded(eager, exact, error):
    """Adds one rounding to the dtype, which a half value gets if it is stored or placed in a tensor."""
    if eager.is_floating_point():
        limits = torch.finfo(eager.dtype)
        is_exact = (error == 0) & (exact.float().to(eager.dtype) == exact)
        error = error + ~is_exact * limits.eps * (exact.abs() + error + limits.tiny)
    return _in_range(eager, exact, error)


def _converted(x, dtype):
    x = x if isinstance(x, Bounded) else exactly(torch.tensor(x, dtype=torch.float64))
    return x if x.dtype == dtype else _rounded(x.eager.to(dtype), x.exact, x.error)


def _stored(x):
    """An operand of a comparison, which rounds half values."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return x
    return _in_range(x.eager, *_monotonic(lambda value: value.to(x.dtype).double(), x))


def _promoted(a, b):
    dtype = torch.result_type(*(x.eager if isinstance(x, Bounded) else x for x in (a, b)))
    return _converted(a, dtype), _converted(b, dtype)


def _binary(fn, a, b, error):
    a, b = _promoted(a, b)
    return _rounded(fn(a.eager, b.eager), fn(a.exact, b.exact), error(a, b))


def _monotonic(fn, x):
    exact = fn(x.exact)
    return exact, torch.maximum((fn(x.exact + x.error) - exact).abs(), (fn(x.exact - x.error) - exact).abs())


def _libm(fn, needs_positive=False):
    def op(x):
        eager = fn(x.eager)
        x = _converted(x, eager.dtype)
        exact, error = _monotonic(fn, x)
        ulps = LIBM_ULPS + (0 if needs_positive else x.exact.abs().clamp(max=100))
        scale = exact.abs() + error + (fn is not torch.exp)  # the others may lose digits near their zeros
        error = error + ulps * _compute_eps(eager.dtype) * scale + torch.finfo(torch.float32).tiny
        return _rounded(eager, exact, error + _unknown_if((x.exact <= x.error) & needs_positive))

    return op


exp, tanh, sigmoid, erf = map(_libm, (torch.exp, torch.tanh, torch.sigmoid, torch.erf))
log, sqrt, rsqrt, reciprocal = (
    _libm(fn, True) for fn in (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal)
)


def abs(x):
    return Bounded(x.eager.abs(), x.exact.abs(), x.error)


def floor(x):
    return _rounded(x.eager.floor(), *_monotonic(torch.floor, x))


def maximum(a, b):
    return _binary(torch.maximum, a, b, lambda a, b: torch.maximum(a.error, b.error))


def minimum(a, b):
    return -maximum(-a, -b)


def where(condition, a, b):
    a, b = _promoted(a, b)
    chosen = condition.exact != 0
    if_flipped = condition.error * ((a.exact - b.exact).abs() + a.error + b.error)
    error = torch.where(chosen, a.error, b.error) + torch.where(condition.error == 0, 0, if_flipped)
    return Bounded(
        torch.where(condition.eager, a.eager, b.eager), torch.where(chosen, a.exact, b.exact), error
    )


def _summed(fn, x, dims, keepdim):
    eager = fn(x.eager, dims, keepdim)
    chain = min(math.prod(x.shape[dim] for dim in dims) + 1, LONGEST_CHAIN)
    error = fn(x.error + chain * _compute_eps(eager.dtype) * _reach(x), dims, keepdim)
    return _rounded(eager, fn(x.exact, dims, keepdim), error)


def sum(x, dims, keepdim):
    return _summed(torch.sum, x, dims, keepdim)


def mean(x, dims, keepdim):
    return _summed(torch.mean, x, dims, keepdim)


def cumsum(x, dim):
    eager = torch.cumsum(x.eager, dim)
    chain = min(x.shape[dim] + 1, LONGEST_CHAIN) * _compute_eps(eager.dtype)
    return _rounded(eager, x.exact.cumsum(dim), (x.error + chain * _reach(x)).cumsum(dim))


def amax(x, dims, keepdim):
    return _moved(lambda tensor: tensor.amax(dims, keepdim), x)


def amin(x, dims, keepdim):
    return -amax(-x, dims, keepdim)


def argmax(x, dim, keepdim):
    best = x.exact.argmax(dim, keepdim=True)
    rivals = x.exact + x.error >= (x.exact - x.error).gather(dim, best)
    worst_error = x.error.amax(dim, keepdim)
    error = _unknown_if((rivals.sum(dim, keepdim) > 1) & (worst_error > 0)) + 0 * worst_error
    return Bounded(x.eager.argmax(dim, keepdim), best.reshape(error.shape).double(), error)


def _moved(fn, *operands):
    return Bounded(*(fn(*(getattr(x, field) for x in operands)) for field in ("eager", "exact", "error")))


def _view(fn):
    return lambda x, *arguments: _moved(lambda tensor: fn(tensor, *arguments), x)


reshape, flatten, permute, transpose = map(
    _view, (torch.reshape, torch.flatten, torch.permute, torch.transpose)
)
unsqueeze, select, flip, roll = map(_view, (torch.unsqueeze, torch.select, torch.flip, torch.roll))
expand, pad = _view(torch.Tensor.expand), _view(F.pad)
slice = _view(torch.ops.aten.slice)


def cat(pieces, dim):
    if len({piece.ndim for piece in pieces}) > 1:
        raise RuntimeError("torch skips an empty 1-d piece of any rank; mf does not")
    dtype = torch.cat([piece.eager for piece in pieces], dim).dtype
    return _moved(lambda *tensors: torch.cat(tensors, dim), *(_converted(piece, dtype) for piece in pieces))


def slice_scatter(x, src, *arguments):
    return _moved(lambda a, b: torch.slice_scatter(a, b, *arguments), x, src.to(x.dtype))


def iota(length):
    return exactly(torch.arange(length))


def gather(x, dim, index):
    too_large = any(a > b for d, (a, b) in enumerate(zip(index.shape, x.shape, strict=False)) if d != dim)
    if index.ndim != x.ndim or too_large or not x.shape[dim]:
        raise RuntimeError("torch does not check an empty index")
    picks = index.exact.nan_to_num().long().clamp(0, x.shape[dim] - 1)
    result = _moved(lambda tensor: tensor.gather(dim, picks), x)
    return Bounded(result.eager, result.exact, result.error + _unknown_if(index.error != 0))


def index_select(x, dim, index):
    return _moved(lambda tensor: tensor.index_select(dim, index.eager), x)


def _scattered(fn, x, dim, index, src, adds=False):
    """A place that is not known may be any along the dim."""
    if not x.shape[dim] or not index.eager.numel() or src.ndim != x.ndim:
        raise RuntimeError("torch does not check an empty index")
    picks = index.exact.nan_to_num().long().clamp(0, x.shape[dim] - 1)
    result = _moved(lambda a, b: fn(a, dim, picks, b), x, src)
    error = result.error + _unknown_if((index.error != 0).any())
    if not adds:
        return Bounded(result.eager, result.exact, error)
    chain = min(src.shape[dim] + 1, LONGEST_CHAIN) * _compute_eps(x.dtype)
    return _rounded(result.eager, result.exact, error + chain * fn(_reach(x), dim, picks, _reach(src)))


scatter, index_copy = (partial(_scattered, fn) for fn in (torch.scatter, torch.index_copy))
scatter_add, index_add = (partial(_scattered, fn, adds=True) for fn in (torch.scatter_add, torch.index_add))
