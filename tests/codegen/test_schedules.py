"""Any legal schedule gives the right answer."""

from itertools import islice

import pytest
import torch

import minifuser as mf
from tests.support import IS_THOROUGH, check_run, randn, to_device
from tests.support.schedules import CASES, covering_executors

# A quick run takes every schedule of these cases and the first few of the rest, which reaches each feature.
RUN_IN_FULL = {"forward", "backward_odd", "scans_across_rows", "softmax_long", "pointwise_odd"}


@pytest.mark.parametrize("name", CASES)
def test_legal_schedules_agree_with_torch(name, any_size):
    fused, formula, inputs = CASES[name]
    count = None if IS_THOROUGH or name in RUN_IN_FULL else 3
    for schedule, executor in islice(covering_executors(fused, inputs, name), count):
        try:
            check_run(executor, formula, inputs, largest_term=16)
        except (AssertionError, mf.FusionError) as error:
            raise AssertionError(f"with {schedule}") from error


def test_every_schedule_drops_the_same_elements():
    def fused(x):
        dropped, mask = mf.dropout(x, 0.5)
        return dropped - mf.amax(dropped, 1, keepdim=True), mask

    x, masks = to_device(randn(19, 43)), []
    for schedule, executor in covering_executors(fused, [x], "dropout"):
        torch.manual_seed(0)
        output, mask = executor.runFusionWithInputs([x])
        masks.append(mask)
        assert torch.equal(mask, masks[0]), str(schedule)
        assert torch.equal(output, x * mask * 2 - (x * mask * 2).amax(1, keepdim=True)), str(schedule)
