"""The rows of `fd.ops`. Each is a function over `Value`s, with the parameters that nvFuser gives the op."""

from collections.abc import Callable
from typing import Any

from minifuser.nvfuser.operators import attention, creation, indexing, pointwise, products, reductions, views
from minifuser.nvfuser.operators.reductions import REDUCTIONS

__all__ = ["OPS", "REDUCTIONS"]

OPS: dict[str, Callable[..., Any]] = {
    name: op
    for module in (pointwise, reductions, views, indexing, creation, products, attention)
    for name, op in module.OPS.items()
}
