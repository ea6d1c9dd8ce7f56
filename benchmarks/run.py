"""Checks and times minifuser beside a copy and its peers. Figures are multiples of copy time."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import sys
from pathlib import Path

import torch
import torch._inductor.config

import minifuser as mf
from benchmarks import peers
from benchmarks.timing import Timer, rotation, total_bytes
from benchmarks.workloads import add_selection_arguments, as_list, selected


def graph_api(workload, **options):
    executor = mf.FusionExecutorCache(workload.fusion(), options=options)
    return lambda *inputs: executor.runFusionWithInputs(inputs)


def compiled(**options):
    def build(workload):
        torch.compiler.reset()
        return torch.compile(workload.program.pytorch, dynamic=False, fullgraph=True, **options)

    return build


IMPLEMENTATIONS = {
    "minifuser": graph_api,
    "backend": compiled(backend=mf.backend, options={"strict": True}),
    "invariant": functools.partial(graph_api, batch_invariant=True),
    "tuned": functools.partial(graph_api, autotune=True),
    "eager": lambda workload: workload.program.pytorch,
    "inductor": compiled(),
    "max-autotune": compiled(mode="max-autotune-no-cudagraphs"),
    **peers.INSTALLED,
}
OURS = ("minifuser", "backend", "invariant", "tuned")


def largest_error(output, reference):
    return (output.double() - reference).abs().max().item()


def check(outputs, references, eager):
    """A guard against timing a wrong kernel. The tests hold results to the numerics contract."""
    for position, (output, reference, theirs) in enumerate(zip(outputs, references, eager, strict=True)):
        rounding = 16 * torch.finfo(torch.float32).eps + torch.finfo(output.dtype).eps
        bound = 2 * largest_error(theirs, reference) + rounding * reference.abs().max().item()
        if not (error := largest_error(output, reference)) <= bound:
            raise ArithmeticError(f"output {position} is off by {error:.3g}, more than {bound:.3g}")


def measure(workload, names, timer):
    inputs, formula = workload.inputs(), workload.program.pytorch
    eager = as_list(formula(*inputs))
    references = as_list(formula(*(x.double() if x.is_floating_point() else x for x in inputs)))
    call_bytes = total_bytes(inputs + eager)
    input_sets = rotation(workload.inputs, call_bytes)
    row = {"workload": str(workload), "copy_us": timer.copy_microseconds(call_bytes)}
    row |= dict.fromkeys(names)
    for name in (name for name in names if peers.covers(name, workload)):
        try:
            function = IMPLEMENTATIONS[name](workload)
            check(as_list(function(*inputs)), references, eager)
            row[name] = timer.microseconds(function, input_sets) / row["copy_us"]
        except Exception as error:  # one failure should not lose a long run
            print(f"{workload}, {name}: {type(error).__name__}: {str(error)[:300]}", file=sys.stderr)
    return row


def warm_up(job):
    """Fills the compilers' disk caches."""
    workload, name = job
    if name in ("minifuser", "invariant"):
        options = {"batch_invariant": name == "invariant"}
        mf.FusionExecutorCache(workload.fusion(), options=options).explain(workload.inputs("meta"))
    elif name not in (*OURS, "eager") and peers.covers(name, workload):
        with contextlib.suppress(Exception):  # `measure` reports it
            IMPLEMENTATIONS[name](workload)(*workload.inputs())
        torch.cuda.empty_cache()


def table(rows, names):
    def cell(figure):
        return "" if figure is None else f"{figure:.2f}"

    lines = [["workload", "copy, us", *names], ["---"] * (len(names) + 2)]
    lines += [[row["workload"], f"{row['copy_us']:.1f}", *(cell(row[n]) for n in names)] for row in rows]
    for title, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        figures = ([row[name] for row in rows] for name in names)
        lines.append([f"**{title}**", "", *(cell(summary(each) if all(each) else None) for each in figures)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows, names, title, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return print("Install matplotlib to get a chart.", file=sys.stderr)
    figure = Figure(figsize=(9, 1.5 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name in names:
        times = [row[name] or float("nan") for row in rows]
        axes.plot(times, [row["workload"] for row in rows], "o" if name in OURS else "x", label=name)
    axes.set(xscale="log", xlabel="multiples of copy time", title=title)
    axes.set_xticks([1, 1.5, 2, 3, 5, 10], ["1", "1.5", "2", "3", "5", "10"])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    return figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection_arguments(parser)
    parser.add_argument(
        "--with", dest="names", nargs="+", choices=IMPLEMENTATIONS, default=list(IMPLEMENTATIONS)
    )
    parser.add_argument("--out", type=Path, help="a directory for <suite>.json, .md and .png")
    arguments = parser.parse_args()
    workloads, names = selected(arguments), arguments.names
    if not workloads:
        parser.error("no workload matches the filter")
    # Inductor must tune again when it has the GPU to itself.
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count(), 14)) as pool:  # before CUDA starts
        pool.map(warm_up, [(workload, name) for name in names for workload in workloads], chunksize=1)
    if not torch.cuda.is_available():
        parser.error("timing needs a GPU")
    title, timer, rows = f"{torch.cuda.get_device_name()}, torch {torch.__version__}", Timer(), []
    for number, workload in enumerate(workloads, 1):
        rows.append(measure(workload, names, timer))
        figures = ", ".join(f"{name} {rows[-1][name]:.2f}" for name in names if rows[-1][name])
        print(f"[{number}/{len(workloads)}] {workload}: {figures}", file=sys.stderr)
    print(f"{title}\n\n{table(rows, names)}")
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        stem = arguments.out / arguments.suite
        stem.with_suffix(".json").write_text(json.dumps({"hardware": title, "rows": rows}, indent=1))
        stem.with_suffix(".md").write_text(table(rows, names))
        chart(rows, names, title, stem.with_suffix(".png"))
    sys.exit(any(row[name] is None for row in rows for name in names if name in OURS))


if __name__ == "__main__":
    main()
