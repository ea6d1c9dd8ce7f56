"""The overloads of `define_tensor` and `define_scalar`."""

from collections.abc import Sequence
from typing import Any

import torch

from minifuser.errors import GraphError
from minifuser.ir import primitives
from minifuser.ir.fusion import MAX_RANK
from minifuser.nvfuser import layouts
from minifuser.nvfuser.arguments import check_flag, check_int, check_operand, check_type, each
from minifuser.nvfuser.datatypes import DataType, torch_type
from minifuser.nvfuser.leaves import scalar_leaf, tensor_leaf
from minifuser.nvfuser.record import Fusion, Statement, TensorView, Val

_check_ints = each(check_int)


def define_tensor(fusion: Fusion, /, *args: Any, **kwargs: Any) -> TensorView:
    """A second argument that holds ints, not flags, is a list of strides."""
    second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
    has_strides = "strides" in kwargs or any(x is not None and not isinstance(x, bool) for x in second)
    return (_by_strides if has_strides else _by_contiguity)(fusion, *args, **kwargs)


def _by_strides(
    fusion: Fusion,
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> TensorView:
    sizes = _check_ints(fusion, sizes, "define_tensor: sizes")
    strides = _check_ints(fusion, strides, "define_tensor: strides")
    if any(size < 0 for size in sizes):
        raise GraphError(f"define_tensor: sizes: expected sizes of at least 0, got {sizes}")
    contiguity, stride_order = layouts.compute_tensor_descriptor(sizes, strides)
    shape = [size if static_sizes or size == 1 else -1 for size in sizes]
    return _by_contiguity(fusion, shape, contiguity, dtype, is_cpu, stride_order)


def _by_contiguity(
    fusion: Fusion,
    shape: Sequence[int],
    contiguity: bool | Sequence[bool | None] = False,
    dtype: DataType = DataType.Float,
    is_cpu: bool = False,
    stride_order: Sequence[int] = (),
) -> TensorView:
    shape = _check_ints(fusion, shape, "define_tensor: shape")
    if len(shape) > MAX_RANK or any(size < -1 for size in shape):
        raise GraphError(
            f"define_tensor: shape: expected at most {MAX_RANK} sizes of at least -1, got {shape}"
        )
    if is_cpu and shape:
        raise GraphError(f"define_tensor: only a 0-d tensor can have is_cpu, got shape {shape}")
    order = layouts.dim_order(_check_ints(fusion, stride_order, "define_tensor: stride_order"), len(shape))
    if not isinstance(contiguity, list | tuple):
        contiguity = [None if shape[dim] == 1 else contiguity for dim in order]  # type: ignore[misc]
    if len(contiguity) != len(shape):
        raise GraphError(f"define_tensor: contiguity: expected {len(shape)} entries, got {len(contiguity)}")
    keywords = {
        "shape": shape,
        "contiguity": [
            x if x is None else check_flag(fusion, x, "define_tensor: contiguity") for x in contiguity
        ],
        "dtype": check_type(fusion, dtype, "define_tensor: dtype"),
        "is_cpu": bool(is_cpu),
    }
    if list(order) != sorted(order):
        keywords["stride_order"] = layouts.stride_order_of(order)
    leaf = tensor_leaf(shape, torch_type(dtype))
    tensor: TensorView = fusion.record(Statement("define_tensor", [], keywords), [leaf])[0]
    fusion.declared.append(tensor)
    return tensor


def define_scalar(fusion: Fusion, value: Any, dtype: DataType | None) -> Val:
    if isinstance(value, DataType) and dtype is None:
        value, dtype = None, value
    if dtype is DataType.Null:
        dtype = None
    wanted = None if dtype is None else torch_type(check_type(fusion, dtype, "define_scalar: dtype"))
    if value is None:
        statement = Statement("define_scalar", [None], {"dtype": dtype or DataType.Double})
        fusion.declared += fusion.record(statement, [scalar_leaf(wanted or torch.float64)])
        return fusion.declared[-1]
    if isinstance(value, Val):
        raise TypeError("define_scalar: value: expected a number or None, got a value of a definition")
    number = check_operand(fusion, value, "define_scalar: value")
    if wanted is None or wanted == number.value.dtype:
        return number
    typed = primitives.as_number(primitives.convert(number.value, wanted))
    scalar: Val = fusion.record(Statement("define_scalar", [number], {"dtype": dtype}), [typed])[0]
    return scalar
