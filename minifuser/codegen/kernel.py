"""Assembles the source of one kernel."""

import re
from dataclasses import dataclass

import jinja2
import torch

from minifuser.codegen.expressions import Expressions
from minifuser.codegen.helpers import helpers_for, identifiers
from minifuser.codegen.parameters import Parameters
from minifuser.codegen.statements import Statements, edge_code
from minifuser.ir.elementwise import ELEMENTWISE
from minifuser.lowering.arrange import Arrangement
from minifuser.lowering.body import Body
from minifuser.lowering.online import make_online
from minifuser.scheduler.geometry import FINISH_THREADS
from minifuser.scheduler.problem import Traits
from minifuser.scheduler.schedule import BARRIER_BYTES, Schedule, round_up, shared_layout

_TEMPLATE = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__ or ""), undefined=jinja2.StrictUndefined, trim_blocks=True
).get_template("kernel.cu.j2")

_OPS_IN_NAME = 4
_SUMS = ("Mean", "PairSum", "ScaledSum")
_E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan().item()


@dataclass(frozen=True)
class Kernel:
    name: str  # a kernel with column sums has a second entry point, `name` + "_finish"
    source: str
    parameters: Parameters
    shared_bytes: int
    letter_bytes: int  # of scratch memory, for each block and each exchange of a spread team


def generate(arrangement: Arrangement, traits: Traits, schedule: Schedule) -> Kernel:
    body = make_online(arrangement.body) if schedule.online else arrangement.body
    letter_bytes = round_up(schedule.slots * traits.row_state_bytes, 8) * schedule.spread
    parameters = Parameters(body, arrangement.wide_index, bool(letter_bytes or body.column_reductions))
    expressions = Expressions(body, parameters, schedule.row_vector)
    statements = Statements(arrangement, schedule, expressions)
    memory = statements.memory
    name = "_".join(["minifuser", kind_of(traits), *_main_ops(body)])
    if body.column_reductions:
        statements.state("ColumnSums", body.column_reductions)
    pieces = {
        "group_axes": expressions.split_axes("group", body.grouped),
        "row_axes": expressions.split_axes("row", body.kept),
        "column_axes": expressions.split_axes("col", body.reduced),
        "phase": [parameters.size(size) for size in arrangement.phase or () if schedule.shifted],
        "staged": memory.staged_loads(),
        "span_stores": memory.span_stores(),
        "hoisted": memory.item_loads(memory.hoisted),
        "held": memory.item_loads(memory.held_from_start),
        "row_loads": memory.row_loads(),
        "take_row_loads": memory.take_row_loads(),
        "edge": edge_code(arrangement, statements),
        "passes": [statements.pass_code(number) for number in range(len(statements.passes))],
        "row_stores": statements.row_stores(),
        "finish": statements.finish(all_groups=False),
        "finish_all": statements.finish(all_groups=True),
    }
    code = _TEMPLATE.render(
        pieces,
        s=schedule,
        name=name,
        states=statements.states,
        parameters=parameters.declarations(),
        grouped=bool(body.grouped),
        has_rows=bool(body.kept),
        exchanges=traits.exchanges,
        exchange=_exchange(schedule),
        letter_bytes=letter_bytes,
        finish_threads=FINISH_THREADS,
        column_sums=bool(body.column_reductions),
    )
    layout = shared_layout(traits, schedule)
    code = helpers_for(code) + "\n" + _indent(code)
    derived = ("threads", "lanes_in_warp", "warps", "slots", "edges")
    constants = {
        **{field.upper(): getattr(schedule, field) for field in (*schedule._fields, *derived)},
        "MAILBOX_OFFSET": BARRIER_BYTES,
        "MAILBOX_BYTES": layout.mailbox_bytes,
        "SCRATCH_OFFSET": layout.scratch_offset,
        "COLUMN_PITCH": layout.column_pitch,
        "ONLY_TRANSPOSES": kind_of(traits) == "transpose",
        "E4M3_SATURATES": _E4M3_SATURATES,
    }
    used = identifiers(code)
    header = [f"// {schedule}", f"using index_t = {'long long' if arrangement.wide_index else 'int'};"]
    header += [
        f"constexpr {type(v).__name__} {key} = {str(v).lower()};"
        for key, v in constants.items()
        if key in used
    ]
    return Kernel(name, "\n".join(header) + "\n\n" + code, parameters, layout.total_bytes, letter_bytes)


def _exchange(schedule: Schedule) -> str:
    """The helper of team.cuh that combines a team's accumulators."""
    scope = "grid_" if schedule.spread else "cluster_" if schedule.cluster > 1 else ""
    if schedule.has_owners:
        return f"owners_{scope}reduce"
    return {"grid_": "grid_reduce", "cluster_": "team_reduce<InCluster>", "": "team_reduce<InBlock>"}[scope]


def kind_of(traits: Traits) -> str:
    if traits.column_state_bytes:
        return "inner_outer"
    if traits.exchanges:
        return "inner" if traits.columns_contiguous else "outer"
    return "transpose" if traits.transposed else "pointwise"


def _main_ops(body: Body) -> list[str]:
    """For the kernel's name: its reductions, then its costly ops, or else its cheap ones."""
    ops = sorted({x.op for x in body.scalars if x.op in ELEMENTWISE})
    main = sorted({"sum" if x.detail in _SUMS else str(x.detail).lower() for x in body.having("reduce")})
    main += ["random"] * bool(body.having("random")) + [op for op in ops if ELEMENTWISE[op].costly]
    return (main or ops or ["copy"])[:_OPS_IN_NAME]


def _indent(code: str) -> str:
    """Indents by braces. The template marks the blank lines that it wants with `//-`."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, code.splitlines())):
        depth -= line.startswith("}")
        lines.append("" if line == "//-" else "  " * depth + line)
        depth += line.endswith("{")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"
