"""The matrix products of a projection, on one chunk of tokens after another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minifuser.ir.dtypes import compute_dtype

ALIGNMENT = 8  # cuBLAS's fast half kernels need rows that start at multiples of 16 bytes


def product_dtype(x: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return x.dtype if autocast is None or x.dtype == torch.float64 else autocast


class Projection:
    """One buffer holds a chunk's logits, and then their gradient. The gradients of the input, the weight and
    the bias are kept in fp32 at least, or are None until a chunk adds to them."""

    def __init__(
        self, tensors: Sequence[Tensor], wanted: Sequence[bool], rows: int, autocast: torch.dtype | None
    ) -> None:
        dtype = product_dtype(tensors[0], autocast)
        self._x, self._weight, *self._bias = (each.to(dtype) for each in tensors)
        classes = self._weight.shape[0]
        self._buffer = self._x.new_empty(rows, classes + -classes % ALIGNMENT)[:, :classes]
        self._wanted = wanted
        self.gradients: list[Tensor | None] = [None] * len(tensors)

    def logits(self, tokens: slice) -> Tensor:
        x = self._x[tokens]
        if self._bias:
            return torch.addmm(self._bias[0], x, self._weight.t(), out=self._buffer[: x.shape[0]])
        return torch.mm(x, self._weight.t(), out=self._buffer[: x.shape[0]])

    def backpropagate(self, tokens: slice) -> None:
        """Once the logits of these tokens are overwritten with their gradient."""
        x, wide = self._x[tokens], compute_dtype(self._x.dtype)
        dlogits, (dx, dweight, *dbias) = self._buffer[: x.shape[0]], self.gradients
        if self._wanted[0]:
            dx = self._x.new_zeros(self._x.shape, dtype=wide) if dx is None else dx
            _multiply(dlogits, self._weight, dx[tokens], adds=False)
        if self._wanted[1]:
            adds = dweight is not None
            dweight = self._weight.new_empty(self._weight.shape, dtype=wide) if dweight is None else dweight
            _multiply(dlogits.t(), x, dweight, adds)
        if dbias and self._wanted[2]:
            dbias = [accumulate(dbias[0], dlogits.sum(0, dtype=wide))]
        self.gradients = [dx, dweight, *dbias]


def accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    return term.to(compute_dtype(term.dtype), copy=True) if total is None else total.add_(term)


def _multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool) -> None:
    if a.is_cuda and a.dtype != out.dtype and a.numel():  # only cuBLAS widens a product itself
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(adds), out=out)
    else:
        torch.addmm(out, a.to(out.dtype), b.to(out.dtype), beta=int(adds), out=out)
