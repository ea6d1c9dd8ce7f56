"""Assembles the source of one kernel from its statements."""

from dataclasses import dataclass

import torch

from minifuser.codegen.draft import Draft
from minifuser.codegen.parameters import C_TYPES, Parameters
from minifuser.codegen.source import Function, State, print_kernel
from minifuser.codegen.tree import Block
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.lowering.body import Body, Scalar
from minifuser.scheduler.geometry import FINISH_THREADS
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.resources import BARRIER_BYTES, shared_layout
from minifuser.scheduler.schedule import Schedule, Shifted, Tabled

_OPS_IN_NAME = 4
_E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan().item()
_COUNTS = (
    "lanes teams items vector row_vector across_rows cluster stages threads lanes_in_warp warps slots edges"
)


@dataclass(frozen=True)
class Kernel:
    name: str  # a kernel with trailing sums has a second entry point, `name` + "_finish"
    source: str
    traits: Traits
    schedule: Schedule
    parameters: Parameters
    shared_bytes: int
    table_calls: int  # 0 if its one argument is the parameters themselves


def assemble(draft: Draft, main: Block, finish: Block) -> Kernel:
    s, traits = draft.schedule, draft.traits
    name = "_".join(["minifuser", kind_of(traits), *_main_ops(draft.body)])
    bounds = (
        f"__launch_bounds__(THREADS, {s.blocks_per_sm})" if s.blocks_per_sm else "__launch_bounds__(THREADS)"
    )
    functions = [Function(name, bounds + " __cluster_dims__(CLUSTER, 1, 1)" * (s.cluster > 1), main)]
    functions += [Function(f"{name}_finish", f"__launch_bounds__({FINISH_THREADS})", finish)] * bool(finish)
    reductions = {"ColumnSums": draft.body.trailing}
    reductions |= {f"Lap{number}": draft.totals(lap) for number, lap in enumerate(draft.vectors.laps)}
    reductions |= {f"Bundle{number}": lap.shared for number, lap in enumerate(draft.vectors.laps)}
    states = [_state(draft, *each) for each in reductions.items() if each[1]]
    layout = shared_layout(traits, s)
    constants = {word.upper(): getattr(s, word) for word in _COUNTS.split()} | {
        "BUNDLE": traits.bundle,
        "TILE_ROWS": s.tile_rows(traits),
        "SHIFTED": isinstance(s.mover, Shifted),
        "MAILBOX_OFFSET": BARRIER_BYTES,
        "MAILBOX_BYTES": layout.mailbox_bytes,
        "BUNDLES_OFFSET": layout.bundles_offset,
        "BUNDLES_BYTES": s.slots * traits.row_state_bytes,
        "SCRATCH_OFFSET": layout.scratch_offset,
        "COLUMN_PITCH": layout.column_pitch,
        "ONLY_TRANSPOSES": kind_of(traits) == "transpose",
        "E4M3_SATURATES": _E4M3_SATURATES,
    }
    header = [f"// {s}", f"using index_t = {'long long' if draft.parameters.wide_index else 'int'};"]
    table_calls = draft.parameters.table_calls() if isinstance(s.walk, Tabled) else 0
    source = print_kernel(header, constants, states, draft.parameters.declarations(), table_calls, functions)
    return Kernel(name, source, traits, s, draft.parameters, layout.total_bytes, table_calls)


def _state(draft: Draft, name: str, reductions: list[Scalar]) -> State:
    members = [(f"{x.detail}<{C_TYPES[x.dtype]}>", draft.names[x]) for x in reductions]
    return State(name, members, all(x.combiner.commutes for x in reductions))


def kind_of(traits: Traits) -> str:
    if traits.scan_bytes:
        return "scan"
    if traits.column_state_bytes:
        return "inner_outer"
    if traits.exchanges:
        return "inner" if traits.columns_contiguous else "outer"
    return "transpose" if traits.transposed else "pointwise"


def _main_ops(body: Body) -> list[str]:
    """For the kernel's name: its reductions, then its costly ops, or else its cheap ones."""
    ops = sorted({x.op for x in body.scalars if x.op in ELEMENTWISE})
    main = sorted({x.combiner.label for x in body.having("reduce", "scan")})
    main += ["random"] * bool(body.having("random")) + [op for op in ops if ELEMENTWISE[op].costly]
    return (main or ops or ["copy"])[:_OPS_IN_NAME]
