"""`validate`: the outputs of a definition beside those of its primitives, run one by one in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, sizes
from minifuser.ir import fusion as graphs
from minifuser.ir.reference import MEANINGS
from minifuser.ir.sizes import Atom
from minifuser.ir.value import Value
from minifuser.nvfuser.cutting import concrete, dependencies
from minifuser.nvfuser.program import Program, device_for, flattened
from minifuser.nvfuser.record import Fusion

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}  # room for a long sum in another order


def _in_torch(fusion: graphs.Fusion) -> Callable[[list[Any]], list[torch.Tensor]]:
    """Unlike `ir.reference.evaluate`, it suits a model's tensors: it stays on their device, and frees what
    it is done with. It keeps the declared types too, since a script's formulas may be ill-conditioned."""
    computed = fusion.values()[len(fusion.inputs) :]
    if any(value.op in ("random", "seeded_random") for value in computed):
        raise GraphError("validate: a definition with random numbers needs reference_outputs")
    last_use: dict[Value, Value | None] = {x: value for value in computed for x in value.operands}
    last_use.update({result.value: None for result in fusion.outputs})
    last_use.update({result.value: None for result in fusion.updates})

    def run(inputs: list[Any]) -> list[torch.Tensor]:
        known: dict[Atom, int] = {}
        found, device = {}, device_for(inputs)
        for value, given in zip(fusion.inputs, inputs, strict=True):
            found[value] = torch.as_tensor(given, dtype=dtypes.compute_dtype(value.dtype), device=device)
            declared, actual = (
                ([value.attrs["size"]], [given]) if value.is_number else (value.shape, given.shape)
            )
            known.update({atom: actual[n] for n, size in enumerate(declared) for atom in sizes.atoms(size)})
        for value in computed:
            operands = [found[x] for x in value.operands]
            attrs = {key: concrete(attr, known) for key, attr in value.attrs.items()}
            with device:
                result = operands[0] if value.op == "convert" else MEANINGS[value.op](*operands, **attrs)
            found[value] = result.to(dtypes.compute_dtype(value.dtype))
            for x in {x for x in value.operands if last_use[x] is value}:
                del found[x]
        results = [found[x.value].to(x.value.dtype, copy=True) for x in fusion.outputs]
        for position, new in [(x.position, found[x.value].clone()) for x in fusion.updates]:
            inputs[position].copy_(new)
        return results

    return run


def expected_outputs(fusion: Fusion, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """It leaves `inputs` as they are."""
    written = {position for position, x in enumerate(fusion.inputs()) if x in fusion.updates}
    copies = [
        x.clone() if position in written and isinstance(x, torch.Tensor) else x
        for position, x in enumerate(flattened(inputs))
    ]
    with torch.no_grad():
        outputs: list[torch.Tensor] = Program(fusion, _in_torch).run(copies)
    return outputs


def _tolerance(output: Value) -> float:
    """That of the coarsest type to which anything is rounded on the way."""
    types = {x.dtype for x, needed in dependencies([output]).items() if needed or x is output}
    return max(_TOLERANCES.get(x) or 2 * torch.finfo(x).eps for x in types if x.is_floating_point)


def compare(fusion: Fusion, outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """A float may be off by its tolerance times the largest of its tensor. Other values must be equal."""
    if len(expected) != len(outputs):
        raise AssertionError(f"expected {len(outputs)} reference outputs, got {len(expected)}")
    for position, (declared, ours, theirs) in enumerate(
        zip(fusion.outputs(), outputs, expected, strict=True)
    ):
        theirs, allowed = theirs.detach().to(ours.device), 0.0
        if ours.is_floating_point():
            ours, theirs = (x.to(dtypes.compute_dtype(declared.value.dtype)) for x in (ours, theirs))
            largest = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
            allowed = _tolerance(declared.value) * largest
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=0,
            atol=allowed,
            equal_nan=True,
            check_dtype=False,
            msg=f"output {position}: {{}}".format,
        )
