"""Decompositions that leave a matrix product or a convolution to PyTorch, but move work around it into the
neighbouring fusions. Each returns `NotImplemented` where it has nothing to gain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minifuser.tracing.aten.nodes import aten, example, static

# cuBLAS's fast half kernels need rows that start at multiples of 16 bytes. Few vocabularies give that.
ALIGNMENT = 8
MIN_PRODUCTS = 1 << 30  # below this, an extra launch costs about what padding saves
MIN_PRODUCTS_AN_ELEMENT = 160  # with fewer, copying the operands and the result does


def _padded_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
    rows, _, columns = sizes = (*a.shape, b.shape[1])
    m, k, n = (example(size) or 0 for size in sizes)
    if a.dtype not in (torch.float16, torch.bfloat16):
        return NotImplemented
    if m * k * n < max(MIN_PRODUCTS, MIN_PRODUCTS_AN_ELEMENT * (m * k + k * n + m * n)):
        return NotImplemented
    more_rows, more_depth, more_columns = (-(static(size) or 0) % ALIGNMENT for size in sizes)
    more_rows *= _is_transposed(a)  # otherwise no stride depends on the rows
    if not (more_rows or more_depth or more_columns):
        return NotImplemented
    a, b = _pad(a, more_rows, more_depth), _pad(b, more_depth, more_columns)
    if bias is None:
        product = aten.mm.default(a, b)
    else:
        product = aten.addmm.default(aten.constant_pad_nd.default(bias, [0, more_columns]), a, b)
    return product[:rows, :columns].contiguous()


def _is_transposed(x: Tensor) -> bool:
    return static(x.stride(0)) == 1 and static(x.stride(1)) != 1


def _pad(x: Tensor, rows: int, columns: int) -> Any:
    """In the layout that `x` has, so that the products of a layer share their padded operands."""
    if not (rows or columns):
        return x
    if _is_transposed(x):
        return aten.constant_pad_nd.default(x.t(), [0, rows, 0, columns]).t()
    return aten.constant_pad_nd.default(x, [0, columns, 0, rows])


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_linear_layer = beta == alpha == 1 and bias.ndim == 1 and static(bias.shape[0]) != 1
    return _padded_product(a, b, bias) if is_linear_layer else NotImplemented


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """PyTorch adds the bias in a pass of its own."""
    if bias is None:
        return NotImplemented
    output = aten.convolution.default(x, weight, None, *settings)
    return output + bias.view(-1, *[1] * (output.ndim - 2))


def _convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *settings: Any) -> Any:
    *geometry, (needs_x, needs_weight, needs_bias) = settings
    if not needs_bias:
        return NotImplemented
    bias_gradient = dy.sum([0, *range(2, dy.ndim)])
    gradients = aten.convolution_backward.default(
        dy, x, weight, None, *geometry, [needs_x, needs_weight, False]
    )
    return *gradients[:2], bias_gradient


LIBRARY_CALLS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _addmm,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.mm.default: _padded_product,
}
