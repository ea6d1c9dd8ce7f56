"""A graph as JSON text: flat lists of its sizes' atoms and of its primitives, each after all that it uses.

Pickles and exported programs store this text, so what a released version wrote must keep its meaning.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from minifuser.errors import GraphError
from minifuser.ir import dtypes, primitives, sizes
from minifuser.ir.graph import topological
from minifuser.ir.sizes import Atom, Call, Expr, Size, Symbol
from minifuser.ir.value import Value, number

VERSION = 1

_DTYPES = {dtypes.short_name(dtype): dtype for dtype in dtypes.SUPPORTED}


class Graph(NamedTuple):
    inputs: list[Value]
    outputs: list[tuple[Value, tuple[int, ...] | None]]  # each with its dim order
    updates: list[tuple[Value, int]]  # each with the position of the input that it is written to


def encode(graph: Graph) -> str:
    values = topological([*graph.inputs, *(value for value, _ in (*graph.outputs, *graph.updates))])
    places = {value: place for place, value in enumerate(values)}
    atoms = {atom: place for place, atom in enumerate(_atoms(values))}

    def plain(attr: Any) -> Any:
        if isinstance(attr, Expr):
            return {"size": [[scale, *map(atoms.get, monomial)] for monomial, scale in attr.terms.items()]}
        if isinstance(attr, torch.dtype):
            return {"dtype": dtypes.short_name(attr)}
        return list(map(plain, attr)) if isinstance(attr, tuple) else attr

    data = {
        "version": VERSION,
        "atoms": [[x.function, *plain(x.args)] if isinstance(x, Call) else repr(x) for x in atoms],
        "values": [
            [x.op, [places[y] for y in x.operands], {key: plain(attr) for key, attr in _attrs(x).items()}]
            for x in values
        ],
        "inputs": len(graph.inputs),
        "outputs": [[places[value], order] for value, order in graph.outputs],
        "updates": [[places[value], position] for value, position in graph.updates],
    }
    return json.dumps(data, separators=(",", ":"), default=int)  # NumPy has ints of its own


def _attrs(value: Value) -> dict[str, Any]:
    if value.op == "input":
        return {"dtype": value.dtype, "shape": value.shape}
    return {"dtype": value.dtype, "size": value.attrs["size"]} if value.op == "scalar" else value.attrs


def _atoms(values: Iterable[Value]) -> list[Atom]:
    """In the order of their making, in which a call follows its arguments."""
    pending = [attr for value in values for attr in _attrs(value).values()]
    found: set[Atom] = set()
    while pending:
        if isinstance(attr := pending.pop(), tuple):
            pending += attr
        elif isinstance(attr, Expr):
            new = set(sizes.atoms(attr)) - found
            found |= new
            pending += [atom.args for atom in new if isinstance(atom, Call)]
    return sorted(found, key=lambda atom: atom.serial)


def decode(text: str, owner: object) -> Graph:
    """A new graph, whose inputs belong to the fusion `owner`."""
    return _read(text, lambda data: _build(data, {}, [], owner))


def decode_onto(text: str, arguments: Sequence[Value]) -> Graph:
    """The graph with `arguments` in the place of its inputs, whose ranks and dtypes they have."""

    def build(data: dict[str, Any]) -> Graph:
        known: dict[int, Size] = {}
        for (op, _, attrs), given in zip(data["values"], arguments, strict=False):
            if op == "input":
                pairs = zip(attrs["shape"], given.shape, strict=True)
                known |= {ours["size"][0][1]: size for ours, size in pairs if not isinstance(ours, int)}
            elif dtypes.kind(given.dtype) == "i":
                known[attrs["size"]["size"][0][1]] = primitives.as_size(given)
        return _build(data, known, arguments, None)

    return _read(text, build)


def _read(text: str, build: Callable[[dict[str, Any]], Graph]) -> Graph:
    try:
        data = json.loads(text)
        if data["version"] > VERSION:
            raise GraphError(
                f"this fusion was saved in format {data['version']}, and this version of minifuser reads "
                f"formats up to {VERSION}: upgrade minifuser"
            )
        return build(data)
    except GraphError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise GraphError(f"this is not the text of a saved fusion ({error!r})") from error


def _build(data: dict[str, Any], known: dict[int, Size], arguments: Sequence[Value], owner: object) -> Graph:
    atoms: list[Size] = []

    def attribute(plain: Any) -> Any:
        if not isinstance(plain, dict):
            return tuple(map(attribute, plain)) if isinstance(plain, list) else plain
        if "dtype" in plain:
            return _DTYPES[plain["dtype"]]
        return sizes.total(
            sizes.product(atoms[n] for n in places) * scale for scale, *places in plain["size"]
        )

    for place, atom in enumerate(data["atoms"]):
        if isinstance(atom, str):
            atoms.append(known[place] if place in known else Symbol(atom).expr)
        else:
            atoms.append(sizes.call(*attribute(atom)))
    values = list(arguments)
    for op, operands, plain in data["values"][len(values) :]:
        attrs = {key: attribute(each) for key, each in plain.items()}
        if op == "input":
            values.append(Value(op, (), attrs["shape"], attrs["dtype"], {"fusion": owner}))
        elif op == "scalar":
            values.append(number(op, attrs["dtype"], fusion=owner, size=attrs["size"]))
        elif op in primitives.__all__:
            values.append(getattr(primitives, op)(*(values[n] for n in operands), **attrs))
        else:
            raise GraphError(f"this saved fusion uses the unknown primitive {op!r}: upgrade minifuser")
    return Graph(
        values[: data["inputs"]],
        [(values[place], attribute(order)) for place, order in data["outputs"]],
        [(values[place], position) for place, position in data["updates"]],
    )
