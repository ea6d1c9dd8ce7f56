"""What a fusion means, by running each primitive in torch. Floats are held in fp64; explicit casts round."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from minifuser.errors import InputError
from minifuser.ir import sizes, views
from minifuser.ir.combiners import REDUCTIONS
from minifuser.ir.dtypes import Number
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.ir.fusion import Fusion
from minifuser.ir.sizes import Atom, Expr
from minifuser.ir.table import Table
from minifuser.ir.verifier import verify


def evaluate(fusion: Fusion, inputs: Sequence[torch.Tensor | Number]) -> list[torch.Tensor]:
    """The outputs, on the CPU and in their own dtypes. Aliased inputs are written."""
    verify(fusion)
    known: dict[Atom, int] = {}
    results = {}
    for value, given in zip(fusion.inputs, inputs, strict=True):
        results[value] = _widen(torch.as_tensor(given, dtype=value.dtype).detach().cpu().clone())
        bound = zip(value.shape, results[value].shape, strict=True)
        if value.op == "scalar" and isinstance(given, int):
            known.update(dict.fromkeys(sizes.atoms(value.attrs["size"]), given))
        known.update({atom: actual for size, actual in bound for atom in sizes.atoms(size)})

    def concrete(attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(concrete, attr))
        return sizes.evaluate(attr, known) if isinstance(attr, Expr) else attr

    for value in fusion.values()[len(fusion.inputs) :]:
        attrs = {key: concrete(attr) for key, attr in value.attrs.items()}
        results[value] = _widen(MEANINGS[value.op](*(results[x] for x in value.operands), **attrs))
    for update in fusion.updates:
        target = inputs[update.position]
        assert isinstance(target, torch.Tensor)
        target.copy_(results[update.value])
    return [results[output.value].to(output.value.dtype, copy=True) for output in fusion.outputs]


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _reduce(x: torch.Tensor, function: str, dims: tuple[int, ...]) -> torch.Tensor:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    rows = x.movedim(dims, tuple(range(x.ndim - len(dims), x.ndim))).unsqueeze(-1).flatten(x.ndim - len(dims))
    dtype = torch.int64 if REDUCTIONS[function].gives_index else x.dtype
    if not rows.shape[-1]:
        return torch.full(shape, REDUCTIONS[function].identity(dtype), dtype=dtype)
    result: torch.Tensor = getattr(torch, function)(rows, -1).reshape(shape)
    if function == "mean":
        first = rows[..., :1]
        result = torch.where((rows == first).all(-1).reshape(shape), first.reshape(shape), result)
    return result.to(dtype)


def _scan(x: torch.Tensor, function: str, dim: int) -> torch.Tensor:
    result: torch.Tensor | tuple[torch.Tensor, ...] = getattr(torch, function)(x, dim)
    return result[0] if isinstance(result, tuple) else result.to(x.dtype)


def _scatter(x: torch.Tensor, index: torch.Tensor, src: torch.Tensor, dim: int, accumulate: bool) -> Any:
    """On the CPU, torch writes in order."""
    return (x.scatter_add if accumulate else x.scatter)(dim, index.long(), src)


def _require(x: torch.Tensor, left: int, relation: str, right: int, message: str) -> torch.Tensor:
    if not views.holds(left, relation, right):
        raise InputError(views.unmet(message, left, relation, right))
    return x


MEANINGS: Table[Callable[..., torch.Tensor]] = Table(
    "MEANINGS",
    constant=lambda value: torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None),
    size_value=lambda size: torch.tensor(size),
    as_number=lambda x: x,
    iota=lambda length: torch.arange(length),
    random=lambda shape: torch.rand(shape),
    seeded_random=lambda seed, shape: torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))),
    cast=lambda x, dtype: x.to(dtype),
    convert=lambda x, dtype: x.to(torch.float64 if dtype.is_floating_point else dtype),
    elementwise=lambda *operands, function: ELEMENTWISE[function].reference(*operands),
    reduce=_reduce,
    scan=_scan,
    expand=lambda x, shape: x.expand(shape),
    permute=lambda x, dims: x.permute(dims),
    reshape=lambda x, shape: x.reshape(shape),
    take_slice=lambda x, dim, start, length, step: x.index_select(dim, start + step * torch.arange(length)),
    cat=lambda *pieces, dim: torch.cat(pieces, dim),
    gather=lambda x, index, dim: x.gather(dim, index.long()),
    scatter=_scatter,
    argsort=lambda keys: keys.argsort(stable=True).to(keys.dtype),
    require=_require,
)
