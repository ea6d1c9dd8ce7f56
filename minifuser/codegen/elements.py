"""The statements that compute: a row's values, and those of each element in a lap."""

from collections.abc import Sequence

from minifuser.codegen.accesses import Transfer, transfers
from minifuser.codegen.draft import Draft, Part
from minifuser.codegen.parameters import C_TYPES
from minifuser.codegen.tree import Array, Assign, Barrier, Block, Call, Let, Statement, block, unrolled
from minifuser.codegen.work import EachItem, EachStep, Load, Store
from minifuser.ir.graph import topological
from minifuser.lowering.body import Scalar
from minifuser.lowering.gathers import is_clamped
from minifuser.lowering.laps import split_phases


def define(draft: Draft, scalar: Scalar, expression: str) -> Let:
    return Let(f"const {draft.code.type_of(scalar)}", draft.names[scalar], expression, scalar.op == "checked")


def is_packable(draft: Draft, scalar: Scalar) -> bool:
    """Whether it is a load whose addresses are known before the work on an item begins."""
    known = all(
        draft.body.per_row(x) and (is_clamped(x) or not draft.code.varies_with_k(x)) for x in scalar.operands
    )
    return scalar.op in ("load", "random") and known


def row_loads(draft: Draft) -> tuple[Scalar, ...]:
    return tuple(x for lap in draft.vectors.laps for x in lap.row_values if x.op == "load" and not x.operands)


def _element(transfer: Transfer, loops: str) -> str:
    if transfer.access.moves_bits:
        return f"{transfer.pack}.bits<{C_TYPES[transfer.access.dtype]}>({transfer.position(loops)})"
    return f"{transfer.pack}[{transfer.position(loops)}]"


def row_values(draft: Draft, values: Sequence[Scalar]) -> Block:
    code, names, fetched = draft.code, draft.names, row_loads(draft)

    def expression(scalar: Scalar, loops: str) -> str:
        if scalar in fetched:
            return _element(Transfer(draft, draft.vectors, scalar), loops)
        if scalar.op == "field":
            total = scalar.operands[0]
            state = "bundle" if draft.body.runs_over_bundle(total) else "lap"
            return f"{state}{draft.body.depths[total] - 1}[{loops or 0}].{names[total]}.{scalar.detail}"
        return code.compute(scalar, loops, ["row_live"])

    values = [x for x in values if x.op != "constant"]
    varying = [x for x in values if code.varies_with_k(x)]
    each_row = block(Assign(f"{names[x]}[k]", expression(x, "k")) for x in varying)
    return block(
        (define(draft, x, expression(x, "")) for x in values if x not in varying),
        (Array(code.type_of(x), names[x], "[ROW_VECTOR]") for x in varying),
        unrolled("k", draft.schedule.row_vector, each_row),
    )


def _storing(draft: Draft, part: Part, stores: Sequence[Scalar], loops: str) -> tuple[Block, Block, Block]:
    """What declares an item's results, what collects one element of each, and what writes them."""
    moved = transfers(draft, part, stores)
    counts = {x: part.patches[x].rows * part.patches[x].columns for x in stores}
    stored = {x: draft.code.stored(x, loops) for x in stores}
    return (
        block(Array(stored[x][0], draft.names[x], f"[{counts[x]}]") for x in stores),
        block(Assign(f"{x.name}[{x.position(loops)}]", stored[x.access][1]) for x in moved),
        block(Store(part, x) for x in stores),
    )


def row_stores(draft: Draft) -> Block:
    stores = [x for x in draft.body.stores if draft.body.per_row(x) and x not in draft.body.deferred]
    declare, collect, write = _storing(draft, draft.vectors, stores, draft.k.strip("0"))
    return block(declare, unrolled("k", draft.schedule.row_vector, collect), write)


def lap_work(draft: Draft, part: Part, number: int) -> Block:
    lap = part.laps[number]
    carried_in = {x for earlier in part.laps[:number] for x in earlier.carried}
    extents = f"[{part.items}][ROW_VECTOR][{part.vector}]"
    before = block(Array(draft.code.type_of(x), _kept(draft, part, x), extents) for x in lap.carried)
    step: Block = ()
    reverse = None
    for values, scans in split_phases(lap, carried_in):
        states = {
            scan: (f"{scan.detail}<{C_TYPES[scan.dtype]}>", f"{draft.names[scan]}_{number}") for scan in scans
        }
        for state, name in states.values():
            before += accumulators(state, f"{name}_carry", "[ROW_VECTOR]")
            step += accumulators(state, name, "[ROW_VECTOR][ITEMS * VECTOR]")
        step += (EachItem(part, _item(draft, part, number, values, scans or lap.sinks, carried_in)),)
        for scan, (_, name) in states.items():
            reverse = scan.reverse
            step += (Barrier(f"team_scan<{str(reverse).lower()}>({name}, {name}_carry, team, lane, turn)"),)
    return block(before, EachStep(part, step, reverse))


def accumulators(state: str, name: str, extents: str) -> Block:
    return Array(state, name, extents), Call(f"reset({name})")


def _kept(draft: Draft, part: Part, scalar: Scalar) -> str:
    return f"{part.prefix}kept_{draft.names[scalar]}"


def _store_one(draft: Draft, store: Scalar, loops: str) -> Block:
    (element, value), name = draft.code.stored(store, loops), draft.names[store]
    write = Call(f"store<1>({draft.code.address(store, loops)}, {name})")
    return block(Array(element, name, "[1]"), Assign(f"{name}[0]", value), write)


def _placed_ahead(
    draft: Draft, part: Part, values: list[Scalar], stores: list[Scalar]
) -> tuple[list[Scalar], list[Scalar]]:
    """The accesses at a gathered place that is computed once for each item, and the values for that."""
    body, known = draft.body, set[Scalar]()

    def is_known(scalar: Scalar) -> bool:
        return scalar in known or (body.per_row(scalar) and not draft.code.varies_with_k(scalar))

    for x in values:
        varies = draft.code.varies_with_k(x) or (part.vector > 1 and body.columns[-1] in x.axes)
        if not varies and x.op != "field" and all(map(is_known, x.operands)):
            known.add(x)
    loads = (x for x in values if x.op == "load" and not is_packable(draft, x) and part.patches[x].run > 1)
    places = {x: x.operands[x.op == "store" :] for x in (*loads, *stores)}
    placed = [x for x, checked in places.items() if checked and all(map(is_known, checked))]
    needed = set(topological((y for x in placed for y in places[x]), body.per_row))
    return placed, [x for x in values if x in needed]


def _item(
    draft: Draft, part: Part, number: int, values: list[Scalar], sinks: list[Scalar], carried_in: set[Scalar]
) -> Block:
    loops, names, j = draft.loops(part), draft.names, "j" if part.vector > 1 else "0"
    loads = [x for x in values if is_packable(draft, x) and x not in carried_in]

    def running(scan: Scalar) -> str:
        return f"{names[scan]}_{number}[{draft.k}][i * VECTOR + {j}]"

    stores = [x for x in sinks if x.op == "store"]
    placed, shared = _placed_ahead(draft, part, [x for x in values if x not in carried_in], stores)
    gathered = [x for x in placed if x.op == "load"]
    singly = [x for x in stores if x.operands[1:] and x not in placed]
    ahead: list[Statement] = []
    for value in shared:
        packed = is_packable(draft, value)
        expression = (
            _element(Transfer(draft, part, value), "") if packed else draft.code.compute(value, "", [])
        )
        ahead.append(define(draft, value, expression))
    for each in transfers(draft, part, gathered):
        ahead += block(each.declare_pack(), each.fill(each.pack))

    element: list[Statement] = []
    for value in values:
        kept = f"{_kept(draft, part, value)}[i][{draft.k}][{j}]"
        if value in carried_in:
            expression = kept
        elif value.op == "field":
            expression = f"{running(value.operands[0])}.{value.detail}"
        elif is_packable(draft, value) or value in gathered:
            expression = _element(Transfer(draft, part, value), loops)
        else:
            expression = draft.code.compute(value, loops, [])
        element += [define(draft, value, expression)] * (value not in shared)
        if value in part.laps[number].carried:
            element.append(Assign(kept, names[value]))
    declare, collect, write = _storing(draft, part, [x for x in stores if x not in singly], loops)
    element += block(collect, *(_store_one(draft, x, loops) for x in singly))
    before: list[Statement] = []
    after: list[Statement] = []
    for sink in (x for x in sinks if x.op != "store"):
        name, terms = names[sink], [draft.code.value(x, loops) for x in sink.operands]
        if sink.op == "scan":
            element.append(Assign(running(sink), f"{{{terms[0]}}}"))
            continue
        if sink in draft.body.trailing:
            element.append(Call(f"{part.prefix}column_sums[i][{j}].{name}.merge({{{', '.join(terms)}}})"))
            continue
        arrays = [name.replace("reduce", word) for word in ("terms", "indices")[: len(terms)]]
        for operand, array, term in zip(sink.operands, arrays, terms, strict=True):
            before.append(Array(C_TYPES[operand.dtype], array, f"[{part.vector}]"))
            element.append(Assign(f"{array}[{j}]", term))
        total, given = f"lap{number}[{draft.k}].{name}", ", ".join(arrays)
        after.append(
            Call(f"add_some({total}, {given}, real)" if draft.body.padding else f"{total}.add({given})")
        )
    row = block(before, unrolled("j", part.vector, block(element)), after)
    return block(
        (Load(part, x) for x in loads), ahead, declare, unrolled("k", draft.schedule.row_vector, row), write
    )
