"""A stand-alone script for one call, and the error that points to it when the compiler fails."""

import torch

from minifuser.devices import disk_cache
from minifuser.errors import CompileError, GraphError, InputError, SetupError
from minifuser.ir import dtypes
from minifuser.ir.fusion import Fusion
from minifuser.scheduler.device import DeviceModel
from minifuser.scheduler.schedule import round_up
from minifuser.specialize.signature import VECTOR_BYTES, Signature, TensorEntry, element_reach

_NOT_OURS = (InputError, GraphError, SetupError, MemoryError, torch.OutOfMemoryError, Warning)
_ANY_NUMBER = {"f": 1.0, "i": 1, "b": True}


def is_compiler_fault(error: Exception) -> bool:
    # CuPy reports a full device as a plain driver error.
    return not isinstance(error, _NOT_OURS) and "OUT_OF_MEMORY" not in str(error)


def with_script(error: Exception, script: str) -> CompileError:
    cause = str(error) if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
    where = disk_cache.save_script(script) or f"\n{script}"
    return CompileError(f"{cause}\nThis is a fault in minifuser. Please report it with this script: {where}")


def script_for(fusion: Fusion, signature: Signature, model: DeviceModel) -> str:
    """Its inputs have the call's layouts, but none of its data."""
    device = signature[1].device.type
    lines = [
        f"# Made with torch {torch.__version__}.",
        str(fusion),
        "from minifuser.scheduler.device import DeviceModel",
        "",
        'device = "cuda" if torch.cuda.is_available() else "cpu"'
        if device == "cuda"
        else f'device = "{device}"',
        *_inputs(fusion, signature),
        f"executor = mf.FusionExecutorCache(fusion, device_model={model!r})",
        "print(executor.explain(inputs))",
    ]
    if device != "meta":
        lines += [
            "with mf.emulate():  # it affects only CPU tensors",
            "    executor.runFusionWithInputs(inputs)",
        ]
    return "\n".join(lines) + "\n"


def _inputs(fusion: Fusion, signature: Signature) -> list[str]:
    entries, context = signature
    tensors = {n: TensorEntry(*entries[n]) for n, value in enumerate(fusion.inputs) if value.op == "input"}
    sharing, lines = set(context.overlapping), []
    if sharing:  # the signature does not say with what they overlap, and any input that is only read will do
        written = {update.position for update in fusion.updates}
        others = [n for n, x in tensors.items() if x.device == context.device and 0 not in x.shape]
        sharing.update([n for n in others if n not in written][:1])
        size = round_up(max(_elements(tensors[n]) * tensors[n].dtype.itemsize for n in sharing), VECTOR_BYTES)
        lines.append(f"shared = torch.zeros({size}, dtype=torch.uint8, device=device)")
    lines.append("inputs = [")
    for position, value in enumerate(fusion.inputs):
        if (x := tensors.get(position)) is None:
            number = entries[position][1]
            lines.append(f"    {_ANY_NUMBER[dtypes.kind(value.dtype)] if number is None else int(number)},")
            continue
        place = ", device=device" * (x.device == context.device)
        memory = f"torch.zeros({_elements(x)}, dtype={x.dtype}{place})"
        memory = f"shared.view({x.dtype})" if position in sharing else memory
        view = f"{memory}.as_strided({list(x.shape)}, {list(x.strides)}, {_offset(x)})"
        lines.append(f"    torch._neg_view({view})," if x.negated else f"    {view},")
    return [*lines, "]"]


def _offset(x: TensorEntry) -> int:
    return x.misalignment % VECTOR_BYTES // x.dtype.itemsize


def _elements(x: TensorEntry) -> int:
    return _offset(x) + (0 if 0 in x.shape else element_reach(x.shape, x.strides))
