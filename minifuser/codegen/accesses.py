"""The statements that move one item between memory and registers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from minifuser.codegen.draft import Draft, Part
from minifuser.codegen.parameters import C_TYPES
from minifuser.codegen.tree import Array, Block, Call, CopyAsync, Let, Statement, block, guarded, unrolled
from minifuser.codegen.work import EachItem, Fetch
from minifuser.lowering.body import Scalar
from minifuser.lowering.indexing import linear_form


@dataclass(frozen=True)
class Transfer:
    """Of one load or store, for one part."""

    draft: Draft
    part: Part
    access: Scalar

    @property
    def name(self) -> str:
        return self.draft.names[self.access]

    @property
    def pack(self) -> str:
        """The registers of one item."""
        return self.part.prefix + self.name.replace(self.access.op, "pack")

    @property
    def packs(self) -> str:
        """Those of all the items. A value of the row has one only."""
        return self.pack if self.is_of_row else self.pack.replace("pack", "packs")

    @property
    def staged(self) -> str:
        return f"staged_{self.name}"

    @property
    def is_of_row(self) -> bool:
        return self.draft.body.per_row(self.access)

    @property
    def pack_type(self) -> str:
        load, patch = self.access, self.part.patches[self.access]
        element = C_TYPES[load.dtype if load.op == "random" else load.buffer.dtype]
        return f"Pack<{element}, {patch.rows * patch.columns}, {patch.run}>"

    def position(self, loops: str) -> str:
        """Where the current element lies in the item's array. Runs are contiguous in it."""
        patch = self.part.patches[self.access]
        scales = {"k": 1, "j": patch.rows} if patch.along_rows else {"k": patch.columns, "j": 1}
        counters = [c for c, count in (("k", patch.rows), ("j", patch.columns)) if c in loops and count > 1]
        return " + ".join(c if scales[c] == 1 else f"{c} * {scales[c]}" for c in counters) or "0"

    def declare_pack(self) -> Array:
        return Array(self.pack_type, self.pack, zeroed=bool(self.access.mask))

    def declare_packs(self, prefix: str = "") -> Array:
        is_partly_filled = bool(self.access.mask or prefix or self.is_of_row)
        return Array(
            self.pack_type,
            prefix + self.packs,
            f"[{self.part.items}]" * (not self.is_of_row),
            is_partly_filled,
        )

    def own_pack(self, prefix: str = "") -> str:
        """The current item's, among `packs`."""
        return prefix + self.packs + "[i]" * (not self.is_of_row)

    def take_own_pack(self) -> Let:
        return Let("const auto&", self.pack, self.own_pack())

    def each_run(self, statements: Callable[[str], Block]) -> Block:
        """`statements` gets the loops that are open."""
        patch = self.part.patches[self.access]
        row_step, column_step = (patch.run, 1) if patch.along_rows else (1, patch.run)
        body = statements("k" * (patch.rows > row_step) + "j" * (patch.columns > column_step))
        return unrolled("k", patch.rows, unrolled("j", patch.columns, body, column_step), row_step)

    def address(self, loops: str) -> str:
        return self.draft.code.address(self.access, loops)

    def fill(self, pack: str) -> Block:
        return self.each_run(lambda loops: self._fill_run(pack, loops))

    def _fill_run(self, pack: str, loops: str) -> Block:
        load, patch, code = self.access, self.part.patches[self.access], self.draft.code
        live, conditions = [], []
        # An aligned run is read whole if any of it is inside the mask. The rest of it is never used.
        axes = self.draft.body.rows if patch.along_rows else self.draft.body.columns
        for entry in load.mask:
            slope = linear_form(entry).get(axes[-1], 0) if patch.run > 1 else 0
            if patch.unaligned and slope:
                live.append(f"not_negative<{slope}>({code.index(entry, loops)})")
            else:
                conditions.append(f"{code.index(entry + (patch.run - 1) * (slope == 1), loops)} >= 0")
        at = self.position(loops)
        if load.op == "random":
            call = (
                f"draw({pack}, {at}, {code.value(load.operands[0], loops)}, {code.index(load.index, loops)})"
            )
        elif live:
            call = f"load_unaligned_part({pack}, {at}, {self.address(loops)}, {' & '.join(live)})"
        elif patch.unaligned:
            call = f"load_unaligned({pack}, {at}, {self.address(loops)})"
        else:
            call = f"{pack}.load({at}, {self.address(loops)})"
        return guarded(conditions, (Call(call),))

    def copy_to(self, slot: str) -> Block:
        return self.each_run(
            lambda loops: (CopyAsync(f"{slot}.prefetch({self.position(loops)}, {self.address(loops)})"),)
        )

    def write(self) -> Block:
        store, body, code = self.access, self.draft.body, self.draft.code
        axes = body.groups + body.rows if self.is_of_row else body.axes

        def write_run(loops: str) -> Block:
            values = f"{self.name} + {self.position(loops)}".removesuffix(" + 0")
            arguments = f"<{self.part.patches[store].run}>({self.address(loops)}, {values}"
            if body.padding and body.columns[-1] in store.axes:
                call = Call(f"store_some{arguments}, real{' >> j' * ('j' in loops)})")
            else:
                call = Call(f"store{arguments})")
            return guarded(code.is_first(axes, store) + code.conditions(store, loops), (call,))

        return self.each_run(write_run)


def transfers(draft: Draft, part: Part, accesses: Iterable[Scalar]) -> list[Transfer]:
    return [Transfer(draft, part, access) for access in accesses]


def declare_fetched(draft: Draft, fetch: Fetch, prefix: str = "") -> Block:
    return block(each.declare_packs(prefix) for each in transfers(draft, fetch.part, fetch.loads))


def fill_fetched(draft: Draft, fetch: Fetch, prefix: str = "") -> Block:
    loads = transfers(draft, fetch.part, fetch.loads)
    fills = block(*(each.fill(each.own_pack(prefix)) for each in loads))
    return (
        guarded(["row_live"], fills) if loads[0].is_of_row else (EachItem(fetch.part, fills, fetch.masked),)
    )


def stage_pointers(draft: Draft, staged: dict[Transfer, tuple[str, int]]) -> list[Statement]:
    """Shared memory holds each access in turn. `staged` has its type there, and its bytes for one item."""
    offset, pointers = 0, list[Statement]()
    for transfer, (element, size) in staged.items():
        where = f"shared_memory() + SCRATCH_OFFSET + {offset} * ITEMS * THREADS"
        pointers.append(Let("auto* const", transfer.staged, f"reinterpret_cast<{element}*>({where})"))
        offset += size * (1 if transfer.access.op == "store" else draft.schedule.stages)
    return pointers
