"""Random graphs, inputs and schedules, against torch in fp64.

MINIFUSER_FUZZ_GRAPHS=1000 is the long mode: add `-n auto` to spread its shards over the cores.
MINIFUSER_FUZZ_SEED picks other graphs. Gradients run on kernels in the long mode and on a GPU, and else in
the reference evaluator.
"""

import os
import random
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st

import minifuser as mf
from minifuser.lowering import padding, short_runs
from minifuser.scheduler.device import TINY
from minifuser.scheduler.schedule import Lagged
from minifuser.scheduler.space import legal_schedules
from minifuser.specialize import scatters
from tests.support import DEVICE, IS_THOROUGH, build
from tests.support.fuzz import oracle
from tests.support.fuzz.cases import draw_case
from tests.support.fuzz.gradients import check_gradients, in_fp64
from tests.support.gradients import evaluated

GRAPHS = int(os.environ.get("MINIFUSER_FUZZ_GRAPHS", "25" if IS_THOROUGH else "12"))
SEED = int(os.environ.get("MINIFUSER_FUZZ_SEED", "0"))
GRAPHS_PER_SHARD = 25
IS_LONG = "MINIFUSER_FUZZ_GRAPHS" in os.environ
GRADIENT_GRAPHS = GRAPHS if IS_LONG else 6


def fusion_of(case):
    values = {}

    def program(scale, *inputs):
        values.update(case.values(mf, inputs, scale))
        return [values[name] for name in case.outputs]

    run = case.runs[0]
    fusion = build(program, [run.scale, *run.inputs(run.storages(case.dtypes))])
    for position, name in case.updates.items():
        fusion.aliasOutputToInput(values[name], values[f"v{position}"])
    return fusion


def draw_options(choose):
    """The executor's device model, and either its own heuristic or one that picks any legal schedule."""
    options = {"device_model": choose([TINY, TINY, None])}
    if choose([True, True, False]):
        pick = choose(range(1000))

        def heuristic(problem, device_model):
            draw, kinds = random.Random(pick), defaultdict(list)
            for schedule in legal_schedules(problem, device_model):  # so that rare kinds get their turn
                kinds[schedule.mover, schedule.walk == Lagged()].append(schedule)
            return draw.choice(draw.choice(list(kinds.values())))

        options["heuristic"] = heuristic
    return options


def check_case(case, options):
    executor = mf.FusionExecutorCache(fusion_of(case), **options)
    for run in case.runs:
        expected, originals = case.expected(run), run.storages(case.dtypes)
        storages = [storage.to(DEVICE, copy=True) for storage in originals]
        inputs = run.inputs(storages)
        outputs = executor.runFusionWithInputs([run.scale, *inputs])
        for name, output in zip(case.outputs, outputs, strict=True):
            oracle.assert_within_bound(output, expected[name], f"run {run.seed}, {name}")
        for position, name in case.updates.items():
            target = inputs[position]
            written = oracle.expand(expected[name].to(target.dtype), target.shape)
            oracle.assert_within_bound(target, written, f"run {run.seed}, the update of v{position}")
            run.inputs(originals)[position].copy_(target)
        for position, (storage, original) in enumerate(zip(storages, originals, strict=True)):
            message = f"run {run.seed} wrote to the storage of v{position}"
            torch.testing.assert_close(storage.cpu(), original, rtol=0, atol=0, equal_nan=True, msg=message)


def smallest_failure(case, options):
    """The case cut down to the first value that fails as the only output, if one does."""
    for length in range(1, len(case.steps) + 1):
        output = f"v{len(case.dtypes) + length - 1}"
        smaller = replace(case, steps=case.steps[:length], outputs=[output], updates={})
        try:
            check_case(smaller, options)
        except (AssertionError, mf.FusionError):
            return smaller
    return case


@pytest.mark.parametrize("first", range(0, GRAPHS, GRAPHS_PER_SHARD))
def test_random_graphs(first):
    # Hypothesis draws one number a case. Given each choice, it would spend most kernels on near copies.
    @seed(SEED * 1_000_000 + first)
    @settings(
        max_examples=min(GRAPHS_PER_SHARD, GRAPHS - first),
        deadline=None,
        database=None,
        phases=[Phase.generate],
    )
    @given(st.integers(0, 2**32 - 1))
    def fuzz(number):
        choose = random.Random(first << 32 | number).choice
        case, options = draw_case(choose), draw_options(choose)
        # Some rewrites are for large tensors only.
        with (
            mock.patch.multiple(short_runs, MIN_ELEMENTS=choose([0, 0, 1 << 30]), MIN_COLUMNS=2),
            mock.patch.multiple(padding, MIN_VECTORS=1, LONG_ROW_BYTES=choose([64, 1 << 30])),
            mock.patch.multiple(scatters, MAX_PAIRS=choose([1 << 22, 0]), MAX_PAIRS_EACH=0),
        ):
            try:
                check_case(case, options)
            except (AssertionError, mf.FusionError):
                note(str(smallest_failure(case, options)))
                raise

    fuzz()


@pytest.fixture
def fp64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("first", range(0, GRADIENT_GRAPHS, GRAPHS_PER_SHARD))
def test_the_gradients_of_random_graphs(first, fp64_by_default):
    counts = []
    for number in range(first, min(first + GRAPHS_PER_SHARD, GRADIENT_GRAPHS)):
        choose = random.Random(SEED << 32 | number).choice
        case, options = in_fp64(draw_case(choose)), draw_options(choose)
        if IS_LONG or DEVICE == "cuda":
            function = mf.FusionExecutorCache(fusion_of(case), **options)
        else:
            function = evaluated(fusion_of(case), checks_sizes=True)
        wanted = [True, *(choose([True, True, False]) for _ in case.dtypes[1:])]
        counts += [check_gradients(function, case, run, wanted, DEVICE) for run in case.runs]
    checked, tight = map(sum, zip(*counts, strict=True))
    assert tight >= 0.7 * checked


def test_the_bounds_hold_for_eager():
    for number in range(40):
        case = draw_case(random.Random(number).choice)
        for name, value in case.expected(case.runs[0]).items():
            if name != "scale":
                oracle.assert_within_bound(value.eager, value, f"{name} of\n{case}")


def test_the_bounds_are_tight_enough_to_show_a_small_fault():
    """Nearly every fp32 output of a random graph must fail the check once it is off by 0.1%."""
    caught = total = 0
    for number in range(40):
        case = draw_case(random.Random(number).choice)
        if {torch.float16, torch.bfloat16}.isdisjoint(case.dtypes) and "float16" not in str(case.steps):
            expected = case.expected(case.runs[0])
            for output in (expected[name] for name in case.outputs):
                is_zero = not (output.exact.abs() > 1e-12).any()  # some formulas cancel to nothing
                if output.dtype == torch.float32 and not is_zero:
                    total += 1
                    caught += bool((output.exact.abs() * 1e-3 > output.error).any())
    assert total > 20 and caught >= 0.9 * total
