"""Random PyTorch programs, through the backend and `jit`, against eager.

MINIFUSER_PROGRAMS sets how many run, and MINIFUSER_FUZZ_SEED the first seed. A failure prints a script to run
from the repository's root; MINIFUSER_SHRINK=1 shortens it first.
"""

import os
import random
import re
from dataclasses import replace

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException

from tests.support import IS_THOROUGH
from tests.support.fuzz.comparison import check, runs_in_eager
from tests.support.fuzz.programs import draw_program, shrink

PROGRAMS = int(os.environ.get("MINIFUSER_PROGRAMS", "40" if IS_THOROUGH else "20"))
SEED = int(os.environ.get("MINIFUSER_FUZZ_SEED", "0"))
SHRINK = os.environ.get("MINIFUSER_SHRINK", "0") != "0"

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def failure_of(program, **changes):
    try:
        check(program.load(), replace(program.settings, **changes))
    except Exception as error:
        return error
    return None


def kind(error):
    """Its message, without what differs between two programs or two backends."""
    cause = getattr(error, "inner_exception", error)
    return type(cause), re.sub(r"[\d.]+(e[-+]\d+)?|'", "", str(cause).partition("\n")[0])[:60]


def judge(seed):
    """The seed's program, its failure if it has one, and then aot_eager's. A program that eager or
    PyTorch's own tracing refuses is drawn again."""
    chooser = random.Random(seed)
    while True:
        program = draw_program(chooser)
        if not runs_in_eager(program.load(), program.settings):
            continue
        if (error := failure_of(program)) is None:
            return program, None, None
        inherited = failure_of(program, front_end="aot_eager")
        is_refused = isinstance(inherited, TorchDynamoException)  # while tracing
        if not (is_refused and kind(inherited) == kind(error)):
            return program, error, inherited


def shrunk(program, error):
    def fails_alike(smaller):
        found = runs_in_eager(smaller.load(), smaller.settings) and failure_of(smaller)
        return found and kind(found) == kind(error)

    return shrink(program, fails_alike)


@pytest.fixture(scope="module", autouse=True)
def forgotten_afterwards():
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("seed", range(SEED, SEED + PROGRAMS))
def test_random_program(seed):
    program, error, inherited = judge(seed)
    if error:
        verdict = f"fails too: {kind(inherited)[1]}" if inherited else "passes"
        script = (shrunk(program, error) if SHRINK else program).script()
        error.add_note(f"\n# Seed {seed}; aot_eager {verdict}\n{script}")
        raise error
