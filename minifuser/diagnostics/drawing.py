"""A program's segments in Graphviz's language: ops inside their kernels, and memory between kernels."""

import shutil
import subprocess
from collections.abc import Sequence

from minifuser.compiler.pipeline import Program
from minifuser.errors import SetupError
from minifuser.ir.graph import Node, topological
from minifuser.specialize.facts import Bindings
from minifuser.specialize.signature import Buffer

INSTALL_ADVICE = "Install Graphviz, for example with `apt install graphviz`."


def to_dot(program: Program, bindings: Bindings, titles: Sequence[str]) -> str:
    buffers: dict[Buffer, str] = {}
    lines, edges = [], []

    def memory(buffer: Buffer) -> str:
        return buffers.setdefault(buffer, f"memory{len(buffers)}")

    for number, (each, title) in enumerate(zip(program.segments, titles, strict=True)):
        stored = {store.buffer for store in each.body.stores}
        targets = {node: buffer for node, buffer in each.targets.items() if buffer in stored}
        lines.append(f"subgraph cluster{number} {{ label={_quote(title)}; style=rounded; labeljust=l;")
        names: dict[Node, str] = {}
        for node in topological(targets, each.sources.__contains__):
            if node in each.sources or node.op == "input":
                names[node] = memory(each.sources.get(node) or node.attrs["buffer"])
            elif node.op != "constant":
                name = names[node] = f"op{number}_{len(names)}"
                lines.append(f"  {name} [label={_quote(_label(node))}];")
                edges += [f"{names[operand]} -> {name};" for operand in node.operands if operand in names]
        edges += [f"{names[node]} -> {memory(buffer)};" for node, buffer in targets.items() if node in names]
        lines.append("}")
    shapes = program.graph.facts.compile_sizes([buffer.shape for buffer in buffers])(*bindings)
    for (buffer, name), shape in zip(buffers.items(), shapes, strict=True):
        role = f"{buffer.role} {buffer.position}" if buffer.role in ("input", "output") else buffer.role
        label = _quote(f"{role}\n{str(buffer.dtype).removeprefix('torch.')} {list(shape)}")
        lines.append(f"{name} [label={label}, shape=box, style=filled];")
    return "digraph fusion {\n" + "".join(f"  {line}\n" for line in lines + edges) + "}\n"


def _label(node: Node) -> str:
    if node.op == "reduce":
        return f"{node.label} over {list(node.attrs['dims'])}"
    return {"output": "store", "scalar": f"input {node.attrs.get('position')}"}.get(node.op, node.label)


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def render(dot: str, file_format: str) -> bytes:
    if (program := shutil.which("dot")) is None:
        raise SetupError(f"a picture needs the program `dot`. {INSTALL_ADVICE}")
    result = subprocess.run(
        [program, f"-T{file_format}"], input=dot.encode(), capture_output=True, check=False
    )
    if result.returncode:
        raise SetupError(f"`dot` made no {file_format!r} picture: {result.stderr.decode().strip()}")
    return result.stdout
