"""The statements that fill the kernel's skeleton: the work of each pass, and what follows the last."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minifuser.codegen.accesses import Accesses, Moves, lines, loop
from minifuser.codegen.expressions import Expressions
from minifuser.codegen.parameters import C_TYPES
from minifuser.ir.graph import topological
from minifuser.lowering.arrange import Arrangement
from minifuser.lowering.body import Scalar
from minifuser.lowering.passes import Pass, split_passes
from minifuser.scheduler.problem import is_stageable
from minifuser.scheduler.schedule import Schedule


class State(NamedTuple):
    """A struct of accumulators that are combined together."""

    name: str
    members: list[tuple[str, str]]
    commutes: bool


@dataclass
class PassCode:
    row_values: str = ""
    held: Moves = field(default_factory=Moves)  # loads that need a row value, and then stay for all passes
    loads: Moves = field(default_factory=Moves)  # of each step along a row that is read again
    warm: str = ""  # asks the cache for those of them that no earlier pass has read
    declare: str = ""
    statements: str = ""
    state: str = ""
    has_effects: bool = False  # beyond the totals of its row: it writes, or may fail on an index


class EdgeCode(NamedTuple):
    """For the single elements at both ends of a shifted row. They always wait in registers."""

    passes: list[PassCode]
    held: Moves = Moves()
    hoisted: Moves = Moves()
    take: str = ""


def edge_code(arrangement: Arrangement, vectors: "Statements") -> EdgeCode:
    schedule = vectors.schedule
    if not schedule.shifted:
        return EdgeCode([PassCode()] * len(vectors.passes))
    singles = Schedule(schedule.lanes, schedule.teams, schedule.edges, hoist=True)
    statements = Statements(arrangement, singles, vectors.code, "edge_")
    memory = statements.memory
    return EdgeCode(
        [statements.column_code(number) for number in range(len(statements.passes))],
        memory.item_loads(memory.held_from_start, prefix="next_" * schedule.prefetches),
        memory.item_loads(memory.hoisted),
        memory.take_item_loads(memory.held_from_start),
    )


class Statements:
    def __init__(
        self, arrangement: Arrangement, schedule: Schedule, expressions: Expressions, prefix: str = ""
    ) -> None:
        self.body = expressions.body
        self.schedule = schedule
        self.code = expressions
        self.names = expressions.names
        self.prefix = prefix
        self.loops = "k" * (schedule.row_vector > 1) + "j" * (schedule.vector > 1)
        self.k = "k" if schedule.row_vector > 1 else "0"
        self.j = "j" if schedule.vector > 1 else "0"
        self.passes = split_passes(self.body, schedule.hold == "registers" or schedule.spans, schedule.spans)
        self.memory = Accesses(arrangement, schedule, expressions, self.passes, prefix)
        self.states: list[State] = []

    def _define(self, scalar: Scalar, expression: str) -> str:
        return f"const {self.code.type_of(scalar)} {self.names[scalar]} = {expression};"

    def _row_values(self, values: Sequence[Scalar]) -> str:
        def expression(scalar: Scalar, loops: str) -> str:
            if scalar in self.memory.row_packs:
                return self.memory.element(scalar, loops)
            if scalar.op == "field":
                reduction = scalar.operands[0]
                return (
                    f"pass{self.body.depths[reduction] - 1}[{self.k}].{self.names[reduction]}.{scalar.detail}"
                )
            return self.code.compute(scalar, loops, ["row_live"])

        values = [x for x in values if x.op != "constant"]
        varying = [x for x in values if self.code.varies_with_k(x)]
        return lines(
            (self._define(x, expression(x, "")) for x in values if x not in varying),
            (f"{self.code.type_of(x)} {self.names[x]}[ROW_VECTOR];" for x in varying),
            loop(
                "k",
                self.schedule.row_vector,
                lines(f"{self.names[x]}[k] = {expression(x, 'k')};" for x in varying),
            ),
        )

    def row_stores(self) -> str:
        stores = [x for x in self.body.stores if self.body.per_row(x) and x not in self.body.deferred]
        collect = lines(self.memory.collect(store, self.loops.replace("j", "")) for store in stores)
        return lines(
            map(self.memory.declare_store, stores),
            loop("k", self.schedule.row_vector, collect),
            map(self.memory.write, stores),
        )

    def state(self, name: str, reductions: Sequence[Scalar]) -> None:
        members = [(f"{x.detail}<{C_TYPES[x.dtype]}>", self.names[x]) for x in reductions]
        self.states.append(State(name, members, all(x.detail != "Moments" for x in reductions)))

    def pass_code(self, number: int) -> PassCode:
        each, result = self.passes[number], self.column_code(number)
        result.row_values = self._row_values(each.row_values)
        writes = any(x not in self.body.row_reductions for x in each.sinks)
        result.has_effects = writes or any(x.op == "checked" for x in each.values)
        if reductions := [x for x in each.sinks if x in self.body.row_reductions]:
            self.state(f"Pass{number}", reductions)
            result.state = f"pass{number}"
            result.declare = lines(
                result.declare, f"Pass{number} pass{number}[ROW_VECTOR];", f"reset(pass{number});"
            )
        return result

    def column_code(self, number: int) -> PassCode:
        each, memory = self.passes[number], self.memory
        held = [x for x in memory.held if x.operands and self._first_pass(x) == number]
        result = PassCode(held=memory.item_loads(held))
        if not each.sinks:
            return result
        ready, keep = {*memory.hoisted, *memory.held}, []
        known = ready | self._carried_in(number)
        loads = [x for x in each.values if memory.is_packable(x) and x not in known]
        if self.schedule.hold == "reread":
            back = [x for x in loads if x in memory.staged and self._first_pass(x) < number]
            keep = [memory.keep_in_slot(x) for x in loads if x in memory.staged and x not in back]
            result.loads = memory.item_loads(loads, back)
            fresh = (x for x in loads if is_stageable(self.body, x) and self._first_pass(x) == number)
            result.warm = lines(map(memory.warm, fresh))
            ready, loads = ready.union(loads), []
        result.declare = lines(
            f"{self.code.type_of(x)} {self._kept(x)}[{memory.items}][ROW_VECTOR][{self.schedule.vector}];"
            for x in each.carried
        )
        result.statements = lines(map(memory.late_load, loads), keep, self._item_work(each, number, ready))
        return result

    def _first_pass(self, scalar: Scalar) -> int:
        return next(number for number, each in enumerate(self.passes) if scalar in each.values)

    def _carried_in(self, number: int) -> set[Scalar]:
        return {x for earlier in self.passes[:number] for x in earlier.carried}

    def _kept(self, scalar: Scalar) -> str:
        return f"{self.prefix}kept_{self.names[scalar]}"

    def _item_work(self, each: Pass, number: int, in_arrays: set[Scalar]) -> str:
        schedule, loops, memory = self.schedule, self.loops, self.memory
        carried_in = self._carried_in(number)
        element = []
        for value in each.values:
            kept = f"{self._kept(value)}[i][{self.k}][{self.j}]"
            if value in carried_in:
                expression = kept
            elif memory.is_packable(value):
                expression = memory.element(value, loops, of_item=value in in_arrays)
            else:
                expression = self.code.compute(value, loops, [])
            element += [
                self._define(value, expression),
                f"{kept} = {self.names[value]};" * (value in each.carried),
            ]

        stores = [sink for sink in each.sinks if sink.op == "store"]
        element += [memory.collect(store, loops) for store in stores]
        before, after = [], []
        for sink in (sink for sink in each.sinks if sink.op == "reduce"):
            name, terms = self.names[sink], [self.code.value(x, loops) for x in sink.operands]
            if sink in self.body.column_reductions:
                element.append(f"{self.prefix}column_sums[i][{self.j}].{name}.merge({{{', '.join(terms)}}});")
                continue
            arrays = [name.replace("reduce", part) for part in ("terms", "indices")[: len(terms)]]
            before += [
                f"{C_TYPES[x.dtype]} {array}[{schedule.vector}];"
                for x, array in zip(sink.operands, arrays, strict=True)
            ]
            element += [f"{array}[{self.j}] = {term};" for array, term in zip(arrays, terms, strict=True)]
            after.append(f"pass{number}[{self.k}].{name}.add({', '.join(arrays)});")
        row = lines(before, loop("j", schedule.vector, lines(element)), after)
        return lines(
            map(memory.declare_store, stores), loop("k", schedule.row_vector, row), map(memory.write, stores)
        )

    def finish(self, all_groups: bool) -> str:
        """What one thread does with the finished sums of one column: those of a group, or those of all."""
        body, code = self.body, self.code
        late = (store for store in body.stores if store in body.deferred)
        stores = [x for x in late if (bool(body.grouped) and x.axes.isdisjoint(body.grouped)) == all_groups]
        result = []
        for x in topological(stores, lambda x: x.op == "reduce"):
            if x.op == "field":
                result.append(self._define(x, f"total.{self.names[x.operands[0]]}.{x.detail}"))
            elif x.op == "store":
                result.append(self._define(x, code.value(x.operands[0], "")))
            elif x.op not in ("constant", "reduce"):
                result.append(self._define(x, code.compute(x, "", [])))
        # All loads come first, since a store may be to an input.
        return lines(result, (f"store<1>({code.address(x, '')}, &{self.names[x]});" for x in stores))
