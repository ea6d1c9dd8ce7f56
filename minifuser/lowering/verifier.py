"""Checks a body for what laps and code generation rely on, where a fault would be a silent wrong answer."""

from collections.abc import Callable, Iterator

import torch

from minifuser.errors import CompileError
from minifuser.ir import dtypes
from minifuser.ir.elementwise import ELEMENTWISE, Rule
from minifuser.ir.table import Table
from minifuser.lowering.body import Body, Scalar
from minifuser.lowering.indexing import Axis, variables

Types = list[torch.dtype]


def verify_body(body: Body) -> None:
    axes = [axis for level in body.levels for axis in level.axes]
    if len(body.levels) < 2 or body.levels[0].folded or body.levels[-1].folded or len(set(axes)) < len(axes):
        raise CompileError("a body needs rows and columns, and each axis in one level")
    if set(body.stores) != set(body.having("store")) or len({(x.buffer, x.index) for x in body.stores}) < len(
        body.stores
    ):
        raise CompileError("a body must end in its stores, one for each place")
    own = frozenset(body.axes)
    for scalar in body.scalars:
        for fault in _faults(body, own, scalar):
            raise CompileError(f"the {scalar.op} at {body.scalars.index(scalar)} of a body {fault}")


def _faults(body: Body, own: frozenset[Axis], x: Scalar) -> Iterator[str]:
    if not x.axes <= own:
        yield "varies along an axis that the body does not walk"
    used = variables(x.index, *x.mask) if x.index != 0 or x.mask else frozenset()
    count = len(x.operands) - len(gathered := used - own)
    if gathered and gathered != {y.detail for y in x.operands[max(count, 0) :]}:
        yield "uses a gathered index before it is checked"
    if x.dtype in dtypes.NARROW_FLOATS or not TYPINGS[x.op](x, [y.dtype for y in x.operands[:count]]):
        yield f"cannot give {x.dtype} from {[y.dtype for y in x.operands]}"
    for operand in x.operands:
        if operand.op == "store" or (operand.op in ("reduce", "scan")) != (x.op == "field"):
            yield f"cannot read a {operand.op}"
        if operand in body.deferred and (x.op == "reduce" or not x.axes <= operand.axes):
            yield "needs a trailing sum in a lap, before it is complete"
    if x.op == "field" and x.detail not in x.operands[0].combiner.fields:
        yield f"reads {x.detail}, which {x.operands[0].detail} does not offer"
    if x.op == "reduce":
        columns, bundle = {*body.columns}, {*body.folded}
        if not (x.over and x.over in (columns, bundle, columns | bundle, {*body.rows}, own - columns)):
            yield "does not run over whole levels"
        if x.over == bundle and not all(map(body.per_row, x.operands)):
            yield "takes one term from each row, but they vary along it"
    if x.op == "scan" and (len(body.levels) > 2 or x.over != {*body.columns} or x.axes != own):
        yield "does not run along the columns of each row"
    if x.op == "store" and not x.axes <= used.union(*(y.axes for y in x.operands[1:])):
        yield "writes values that differ to one address"


def _elementwise(x: Scalar, given: Types) -> bool:
    row = ELEMENTWISE[x.op]
    if len(given) != row.arity:
        return False
    common, condition = given[-1], [torch.bool] * (row.rule is Rule.SELECT)
    result = torch.bool if row.rule is Rule.COMPARE else dtypes.compute_dtype(row.gives or common)
    return x.dtype == result and given == condition + [common] * (row.arity - len(condition))


def _suits_buffer(x: Scalar) -> bool:
    return x.moves_bits or x.dtype == dtypes.compute_dtype(x.buffer.dtype)


# Whether a scalar's dtype follows from its operands', less the checked values that its index uses.
TYPINGS: Table[Callable[[Scalar, Types], bool]] = Table(
    "TYPINGS",
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("constant", "argument"), lambda _, given: not given),
    index=lambda x, given: not given and x.dtype == torch.int64,
    inside=lambda x, given: not given and x.dtype == torch.bool,
    checked=lambda x, given: list(map(dtypes.kind, given)) == ["i"] and x.dtype == torch.int64,
    after=lambda x, given: given == [x.dtype, torch.int64],
    load=lambda x, given: not given and _suits_buffer(x),
    store=lambda x, given: given == [x.dtype] and _suits_buffer(x),
    random=lambda x, given: given == [torch.int64] and x.dtype == torch.float32,
    convert=lambda _, given: len(given) == 1,
    narrow=lambda x, given: given == [x.dtype] == [torch.float32] and x.detail in dtypes.NARROW_FLOATS,
    reduce=lambda x, given: given == [x.dtype] + [torch.int64] * x.combiner.indexed,
    scan=lambda x, given: given == [x.dtype],
    field=lambda x, given: len(given) == 1 and x.dtype == (torch.int64 if x.detail == "index" else given[0]),
)
