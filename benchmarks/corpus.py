"""Records the kernels of every workload, and compares two records. It needs NVRTC, but no GPU.

    git stash && python -m benchmarks.corpus record /tmp/before && git stash pop
    python -m benchmarks.corpus record /tmp/after
    python -m benchmarks.corpus compare /tmp/before /tmp/after

A record has each kernel's source, registers, spills and a hash of its machine code. Besides the heuristic's
picks for the three suites, it has a seeded sample of the legal schedules of each case of
tests/support/schedules.py.
"""

import argparse
import hashlib
import json
import random
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import minifuser as mf
from benchmarks.workloads import SMALL, STANDARD, random_workloads
from minifuser.devices import nvrtc
from tests.support import build
from tests.support.schedules import CASES, executor_with, schedules_of

ARCHITECTURE = 90
INDEX = "kernels.json"


def calls(pattern, samples):
    """Names, each with an executor and its inputs."""
    for workload in (*STANDARD, *SMALL, *random_workloads(0)):
        if pattern.search(str(workload)):
            yield str(workload), mf.FusionExecutorCache(workload.fusion()), workload.inputs("meta")
    with mock.patch("minifuser.lowering.short_runs.MIN_ELEMENTS", 0):  # so that small inputs fold too
        for name in filter(pattern.search, CASES):
            fused, _, inputs = CASES[name]
            schedules = schedules_of(fusion := build(fused, inputs), inputs)
            for number in random.Random(name).sample(range(len(schedules)), min(samples, len(schedules))):
                yield f"{name} schedule {number}", executor_with(fusion, schedules[number]), inputs


def record(options):
    options.folder.mkdir(parents=True, exist_ok=True)
    kernels = {}
    for name, executor, inputs in calls(re.compile("|".join(options.filters)), options.samples):
        for number, segment in enumerate(executor.explain(inputs).segments):
            key = f"{name} segment {number}".replace(" ", "_")
            (options.folder / f"{key}.cu").write_text(segment.source)
            kernels[key] = {
                "schedule": str(segment.schedule),
                "registers": segment.registers,
                "spilled bytes": segment.spilled_bytes,
                "shared bytes": segment.shared_bytes,
                "machine code": digest(nvrtc.compile_cubin(segment.source, ARCHITECTURE).image),
                "source": digest(segment.source.encode()),
            }
    (options.folder / INDEX).write_text(json.dumps(kernels, indent=1))
    print(f"recorded {len(kernels)} kernels in {options.folder}")


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def compare(options):
    """Fails if any machine code differs."""
    before, after = (json.loads((folder / INDEX).read_text()) for folder in (options.before, options.after))
    verdicts = Counter()
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name), after.get(name)
        if old is None or new is None:
            verdict = "added" if new else "removed"
            print(f"{name}: {verdict}")
        elif old["machine code"] == new["machine code"]:
            verdict = "the same" if old["source"] == new["source"] else "the same machine code"
        else:
            verdict = "changed"
            print(
                f"{name}:",
                ", ".join(f"{key} {old[key]} -> {new[key]}" for key in old if old[key] != new[key]),
            )
        verdicts[verdict] += 1
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    return any(not verdict.startswith("the same") for verdict in verdicts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record")
    recording.add_argument("folder", type=Path)
    recording.add_argument("filters", nargs="*", help="regular expressions; a name must match one")
    recording.add_argument("--samples", type=int, default=20, help="schedules of each test case")
    recording.set_defaults(command=record)
    comparing = commands.add_parser("compare")
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.set_defaults(command=compare)
    options = parser.parse_args(arguments)
    return options.command(options)


if __name__ == "__main__":
    raise SystemExit(main())
