"""Matrix products, which go to torch."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from minifuser.errors import GraphError
from minifuser.ir.value import Value
from minifuser.nvfuser.arguments import Flag, Int, Tensor, Type
from minifuser.nvfuser.leaves import in_torch
from minifuser.nvfuser.missing import FP4, refuse

Scaled: TypeAlias = tuple[Value, None, None]  # the others would be the scales of a quantised result


def _check_factors(name: str, a: Value, b: Value) -> None:
    if not (a.ndim and b.ndim) or a.dtype != b.dtype:
        raise GraphError(f"{name}: expected tensors of one dtype with at least 1 dim, got {a!r} and {b!r}")


def matmul(arg1: Tensor, arg2: Tensor) -> Value:
    _check_factors("matmul", arg1, arg2)
    ndim = max(arg1.ndim, arg2.ndim) - (1 in (arg1.ndim, arg2.ndim))
    return in_torch(torch.matmul, [arg1, arg2], (ndim, arg1.dtype))[0]


def linear(arg1: Tensor, arg2: Tensor, bias: Tensor | None = None) -> Value:
    _check_factors("linear", arg1, arg2)
    if arg2.ndim > 2:
        raise GraphError(f"linear: arg2: expected at most 2 dims, got {arg2.ndim}")
    return in_torch(torch.nn.functional.linear, [arg1, arg2, bias], (arg1.ndim + arg2.ndim - 2, arg1.dtype))[
        0
    ]


def _column_major(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-2) == 1 else x.mT.contiguous().mT


def _refuse_epilogue(name: str, is_quantised: bool, **terms: Value | None) -> None:
    if is_quantised:
        refuse(f"{name}: output_block_scale_size", FP4)
    for key, term in terms.items():
        if term is not None:
            refuse(f"{name}: {key}", "this term of a scaled product (apply it with fd.ops)")


def scaled_mm(
    mat1: Tensor,
    mat2: Tensor,
    scale1: Tensor,
    scale2: Tensor,
    alpha: Tensor | None = None,
    bias: Tensor | None = None,
    beta: Tensor | None = None,
    dtype: Type = torch.bfloat16,
    output_block_scale_size: Int = 0,
    output_block_scale_dtype: Type = torch.bfloat16,
    output_gamma: Flag = False,
) -> Scaled:
    _refuse_epilogue("scaled_mm", bool(output_block_scale_size or output_gamma), alpha=alpha, beta=beta)

    def product(a: torch.Tensor, b: torch.Tensor, *scales_and_bias: Any) -> torch.Tensor:
        return torch._scaled_mm(a.contiguous(), _column_major(b), *scales_and_bias, out_dtype=dtype)  # type: ignore[misc]

    return in_torch(product, [mat1, mat2, scale1, scale2, bias], (2, dtype))[0], None, None


def grouped_mm(
    mat1: Tensor,
    mat2: Tensor,
    offsets: Tensor,
    scale1: Tensor | None = None,
    scale2: Tensor | None = None,
    alpha: Tensor | None = None,
    bias: Tensor | None = None,
    beta: Tensor | None = None,
    dtype: Type = torch.bfloat16,
    output_block_scale_size: Int = 0,
    output_block_scale_dtype: Type = torch.bfloat16,
    output_gamma: Flag = False,
) -> Value | Scaled:
    """`offsets` has the end of each group: along the sum if both matrices are 2-d, else in the 2-d one."""
    is_quantised = bool(output_block_scale_size or output_gamma)
    _refuse_epilogue("grouped_mm", is_quantised, alpha=alpha, bias=bias, beta=beta)
    if sorted((mat1.ndim, mat2.ndim)) not in ([2, 2], [2, 3]) or (scale1 is None) != (scale2 is None):
        raise GraphError("grouped_mm: expected a 2-d matrix, a 2-d or 3-d one, and both scales or neither")
    ndim = 3 if mat1.ndim == mat2.ndim else 2
    if scale1 is None:
        return in_torch(torch._grouped_mm, [mat1, mat2, offsets], (ndim, mat1.dtype))[0]

    def product(*given: torch.Tensor) -> torch.Tensor:
        a, b, ends, rows, columns = given
        # Torch takes the scales without the summed dim, and flat if each group has its own sum.
        rows, columns = (
            (rows.flatten(), columns.flatten()) if ndim == 3 else (rows.squeeze(-1), columns.squeeze(-2))
        )
        return torch._scaled_grouped_mm(
            a.contiguous(), _column_major(b), rows, columns, ends, out_dtype=dtype
        )

    return in_torch(product, [mat1, mat2, offsets, scale1, scale2], (ndim, dtype))[0], None, None


OPS: dict[str, Callable[..., Any]] = {op.__name__: op for op in (matmul, linear, scaled_mm, grouped_mm)}
