"""The statements that move a thread's elements between memory, shared memory and registers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minifuser.codegen.expressions import Expressions
from minifuser.codegen.parameters import C_TYPES
from minifuser.lowering.arrange import Arrangement
from minifuser.lowering.body import Scalar
from minifuser.lowering.indexing import linear_form
from minifuser.lowering.passes import Pass
from minifuser.scheduler.problem import is_stageable, is_streamed, revisited
from minifuser.scheduler.schedule import Schedule, Tile, tile_of


class Moves(NamedTuple):
    declare: str = ""
    fill: str = ""  # for one item, or for a whole span


def lines(*parts: str | Iterable[str]) -> str:
    return "\n".join(line for part in parts for line in ([part] if isinstance(part, str) else part) if line)


def loop(counter: str, count: int, body: str, step: int = 1) -> str:
    if count <= step or not body:
        return body
    advance = f"++{counter}" if step == 1 else f"{counter} += {step}"
    return f"#pragma unroll\nfor (int {counter} = 0; {counter} < {count}; {advance}) {{\n{body}\n}}"


def _guarded(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


def _position(tile: Tile, loops: str) -> str:
    """Where the current element lies in a tile's array. Runs are contiguous in it."""
    scales = {"k": 1, "j": tile.rows} if tile.along_rows else {"k": tile.columns, "j": 1}
    counters = [c for c, count in (("k", tile.rows), ("j", tile.columns)) if c in loops and count > 1]
    return " + ".join(c if scales[c] == 1 else f"{c} * {scales[c]}" for c in counters) or "0"


class Accesses:
    """`prefix` keeps the arrays of a shifted row's edges apart from those of its vectors."""

    def __init__(
        self,
        arrangement: Arrangement,
        schedule: Schedule,
        expressions: Expressions,
        passes: list[Pass],
        prefix: str,
    ) -> None:
        self.body = body = expressions.body
        self.schedule = schedule
        self.code = expressions
        self.names = expressions.names
        self.prefix = prefix
        self.items = "EDGES" if prefix else "ITEMS"
        accesses = {x: arrangement.accesses[x.place] for x in body.having("load", "random", "store")}
        self.tiles = {x: tile_of(access, schedule) for x, access in accesses.items()}

        packable = list(dict.fromkeys(x for each in passes for x in each.values if self.is_packable(x)))
        self.hoisted = [x for x in packable if schedule.hoist and body.per_column(x) and not x.operands]
        self.held = [x for x in packable if schedule.hold == "registers" and is_streamed(body, x)]
        self.held_from_start = [x for x in self.held if not x.operands]  # the others wait for a row value
        stageable = revisited(body, passes) if schedule.hold == "reread" else packable
        self.staged = [
            x
            for x in stageable
            if schedule.stages
            and is_stageable(body, x)
            and (accesses[x].in_phase if schedule.spans else self.tiles[x].copies_asynchronously)
        ]
        self.staged.sort(key=lambda x: -self.tiles[x].run * x.itemsize)  # so that each starts aligned
        self.spanned_stores = [x for x in body.stores if schedule.spans and accesses[x].in_phase]
        self.row_packs = [x for each in passes for x in each.row_values if x.op == "load" and not x.operands]

    def is_packable(self, scalar: Scalar) -> bool:
        """Whether its addresses are known before the work on an item begins."""
        known = all(self.body.per_row(x) and not self.code.varies_with_k(x) for x in scalar.operands)
        return scalar.op in ("load", "random") and known

    def element(self, load: Scalar, loops: str, of_item: bool = False) -> str:
        return f"{self._pack(load)}{'[i]' * of_item}[{_position(self.tiles[load], loops)}]"

    def _pack(self, load: Scalar) -> str:
        return self.prefix + self.names[load].replace(load.op, "pack")

    def _pack_type(self, load: Scalar) -> str:
        tile = self.tiles[load]
        element = C_TYPES[load.dtype if load.op == "random" else load.buffer.dtype]
        return f"Pack<{element}, {tile.rows * tile.columns}, {tile.run}>"

    def _declare_pack(self, load: Scalar, extent: str = "", prefix: str = "") -> str:
        partly_filled = bool(load.mask or prefix)
        return f"{self._pack_type(load)} {prefix}{self._pack(load)}{extent}{' = {}' * partly_filled};"

    def _each_run(self, access: Scalar, statement: str) -> str:
        tile = self.tiles[access]
        row_step, column_step = (tile.run, 1) if tile.along_rows else (1, tile.run)
        return loop("k", tile.rows, loop("j", tile.columns, statement, column_step), row_step)

    def _run_loops(self, access: Scalar) -> str:
        tile = self.tiles[access]
        row_step, column_step = (tile.run, 1) if tile.along_rows else (1, tile.run)
        return "k" * (tile.rows > row_step) + "j" * (tile.columns > column_step)

    def _fill(self, load: Scalar, pack: str) -> str:
        tile, loops = self.tiles[load], self._run_loops(load)
        live, conditions = [], []
        # An aligned run is read whole if any of it is inside the mask. The rest of it is never used.
        axes = self.body.kept if tile.along_rows else self.body.reduced
        for entry in load.mask:
            slope = linear_form(entry).get(axes[-1], 0) if tile.run > 1 else 0
            if tile.unaligned and slope:
                live.append(f"not_negative<{slope}>({self.code.index(entry, loops)})")
            else:
                conditions.append(f"{self.code.index(entry + (tile.run - 1) * (slope == 1), loops)} >= 0")
        at = _position(tile, loops)
        if load.op == "random":
            seed, counter = self.code.value(load.operands[0], loops), self.code.index(load.index, loops)
            call = f"draw({pack}, {at}, {seed}, {counter});"
        elif tile.unaligned:
            arguments = f"{pack}, {at}, {self.code.address(load, loops)}"
            call = f"load_unaligned({arguments});"
            call = f"load_unaligned_part({arguments}, {' & '.join(live)});" if live else call
        elif load in self.staged and self.schedule.hold == "shared":
            call = f"{pack}.prefetch({at}, {self.code.address(load, loops)});"
        else:
            call = f"{pack}.load({at}, {self.code.address(load, loops)});"
        return self._each_run(load, _guarded(conditions, call))

    def item_loads(
        self, loads: Sequence[Scalar], partly_staged: Sequence[Scalar] = (), prefix: str = ""
    ) -> Moves:
        fills = []
        for load in loads:
            pack = f"{prefix}{self._pack(load)}[i]"
            fills.append(self._fill(load, pack))
            if load in partly_staged:
                fills[-1] = (
                    f"if (step < STAGES) {{\n{pack} = {self._slot(load)}.take();\n}} else {{\n{fills[-1]}\n}}"
                )
        declare = (self._declare_pack(load, f"[{self.items}]", prefix) for load in loads)
        return Moves(lines(declare), lines(fills))

    def take_item_loads(self, loads: Sequence[Scalar]) -> str:
        """For those that ran one row ahead."""
        copies = lines(f"{self._pack(load)}[i] = next_{self._pack(load)}[i];" for load in loads)
        each = f"#pragma unroll\nfor (int i = 0; i < {self.items}; ++i) {{\n{copies}\n}}"
        return copies and lines(self.item_loads(loads).declare, each)

    def late_load(self, load: Scalar) -> str:
        if load not in self.staged:
            return lines(self._declare_pack(load), self._fill(load, self._pack(load)))
        if self.schedule.spans:
            where = f"{self._staged(load)} + slot + in_span + col"
            return f"const auto {self._pack(load)} = take_from_span({where});"
        return f"const auto {self._pack(load)} = {self._slot(load)}.take();"

    def warm(self, load: Scalar) -> str:
        return self._each_run(load, f"warm_cache({self.code.address(load, self._run_loops(load))});")

    def keep_in_slot(self, load: Scalar) -> str:
        return f"if (step < STAGES) {self._slot(load)}.keep({self._pack(load)}[i]);"

    def _staged(self, access: Scalar) -> str:
        return f"staged_{self.names[access]}"

    def _slot(self, load: Scalar) -> str:
        return f"{self._staged(load)}[slot + i * THREADS]"

    def _declare_staged(self, accesses: Sequence[Scalar]) -> str:
        """Shared memory holds all the stages of each load in turn, and then one span for each store."""
        offset, declare = 0, []
        for x in (*self.staged, *self.spanned_stores):
            element = C_TYPES[x.buffer.dtype] if self.schedule.spans else f"Slot<{self._pack_type(x)}>"
            if x in accesses:
                where = f"shared_memory() + SCRATCH_OFFSET + {offset} * ITEMS * THREADS"
                declare.append(f"auto* const {self._staged(x)} = reinterpret_cast<{element}*>({where});")
            stages = 1 if x.op == "store" else self.schedule.stages
            offset += stages * (x.itemsize if self.schedule.spans else self.tiles[x].bytes)
        return lines(declare)

    def staged_loads(self) -> Moves:
        """Without spans, each thread copies to slots of its own, so it waits only for its own copies."""
        fills = (
            f"fetch_span({self._staged(x)} + slot, {self._span(x)});"
            if self.schedule.spans
            else self._fill(x, self._slot(x))
            for x in self.staged
        )
        return Moves(self._declare_staged(self.staged), lines(fills))

    def span_stores(self) -> Moves:
        flushes = (f"flush_span({self._staged(x)}, {self._span(x)});" for x in self.spanned_stores)
        return Moves(self._declare_staged(self.spanned_stores), lines(flushes))

    def _span(self, access: Scalar) -> str:
        return f"{self.code.parameters.pointer(access.buffer)} + span_start, span_count"

    def row_loads(self) -> Moves:
        """With prefetch they run one row ahead: else each row would wait a whole trip to memory for them."""
        prefix = "next_" * self.schedule.prefetches
        fills = lines(self._fill(load, prefix + self._pack(load)) for load in self.row_packs)
        return Moves(
            lines(f"{self._pack_type(load)} {prefix}{self._pack(load)} = {{}};" for load in self.row_packs),
            fills and lines("if (row_live) {", fills, "}"),
        )

    def take_row_loads(self) -> str:
        return lines(f"const auto {self._pack(load)} = next_{self._pack(load)};" for load in self.row_packs)

    def declare_store(self, store: Scalar) -> str:
        tile = self.tiles[store]
        return f"{C_TYPES[store.dtype]} {self.names[store]}[{tile.rows * tile.columns}];"

    def collect(self, store: Scalar, loops: str) -> str:
        value = self.code.value(store.operands[0], loops)
        return f"{self.names[store]}[{_position(self.tiles[store], loops)}] = {value};"

    def write(self, store: Scalar) -> str:
        if store in self.spanned_stores:
            return f"put_in_span({self._staged(store)} + in_span + col, {self.names[store]});"
        tile, loops, body = self.tiles[store], self._run_loops(store), self.body
        values = f"{self.names[store]} + {_position(tile, loops)}".removesuffix(" + 0")
        axes = body.grouped + body.kept if body.per_row(store) else body.axes
        conditions = self.code.is_first(axes, store) + self.code.conditions(store, loops)
        call = f"store<{tile.run}>({self.code.address(store, loops)}, {values});"
        return self._each_run(store, _guarded(conditions, call))
