"""A fusion as Python that rebuilds it."""

import math
from collections.abc import Iterable

from minifuser.ir import sizes
from minifuser.ir.sizes import Atom, Call, Expr
from minifuser.ir.value import Value

_HEADER = """\
import torch

import minifuser as mf
from minifuser.ir import primitives, sizes

fusion = mf.Fusion()
with mf.FusionGuard(fusion):
"""


def to_python(
    values: Iterable[Value],
    inputs: Iterable[Value],
    outputs: Iterable[tuple[Value, tuple[int, ...] | None]],
    updates: Iterable[tuple[Value, int]],
) -> str:
    lines: list[str] = []
    names: dict[Value, str] = {}
    atom_names: dict[Atom, str] = {}

    def atom_name(atom: Atom) -> str:
        if atom not in atom_names and isinstance(atom, Call):
            arguments = ", ".join(map(literal, (atom.function, *atom.args)))
            atom_names[atom] = f"s{len(atom_names)}"
            lines.append(f"{atom_names[atom]} = sizes.call({arguments})")
        return atom_names.get(atom, "unbound_size")

    def literal(attr: object) -> str:
        if isinstance(attr, Expr):
            return sizes.render(attr, atom_name)
        if isinstance(attr, tuple):
            return f"({', '.join(map(literal, attr))}{',' * (len(attr) == 1)})"
        return f"float('{attr}')" if isinstance(attr, float) and not math.isfinite(attr) else repr(attr)

    for value in values:
        name = names[value] = f"t{len(names)}"
        if value.op == "input":
            shape = [size if isinstance(size, int) else -1 for size in value.shape]
            lines.append(f"{name} = mf.makeConcreteTensor({shape}, {value.dtype})")
            for dim, size in enumerate(value.shape):
                atom_names.update(dict.fromkeys(sizes.atoms(size), f"{name}.shape[{dim}]"))
        elif value.op == "scalar":
            lines.append(f"{name} = mf.makeScalar({value.dtype})")
            atom_names.update(dict.fromkeys(sizes.atoms(value.attrs["size"]), f"primitives.as_size({name})"))
        else:
            arguments = [names[operand] for operand in value.operands]
            arguments += [f"{key}={literal(attr)}" for key, attr in value.attrs.items()]
            lines.append(f"{name} = primitives.{value.op}({', '.join(arguments)})")
    lines += [f"fusion.addInput({names[value]})" for value in inputs]
    lines += [f"fusion.addOutput({names[x]}{'' if order is None else f', {order}'})" for x, order in outputs]
    lines += [f"fusion.aliasOutputToInput({names[x]}, t{position})" for x, position in updates]
    return _HEADER + "".join(f"    {line}\n" for line in lines or ["pass"])
