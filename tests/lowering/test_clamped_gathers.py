"""A gather whose index is clamped to its source has no check, and the layout of its source."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import build, check, randn, run


def segment_of(function, x, concrete=False):
    (segment,) = mf.FusionExecutorCache(build(function, [x], concrete)).explain([x]).segments
    return segment


@pytest.mark.parametrize("concrete", [False, True])
@pytest.mark.parametrize(("low", "past", "is_checked"), [(0, 0, False), (-1, 0, True), (0, 1, True)])
def test_only_a_clamp_to_the_source_spares_the_check(low, past, is_checked, concrete):
    def function(x):
        return mf.index_select(x, 0, mf.clamp(mf.iota(12) - 2, low, x.shape[0] - 1 + past))

    assert ("checked_index(" in segment_of(function, randn(8), concrete).source) == is_checked


def resize(ops, x):
    return ops.interpolate(x, (9, 14), mode="bilinear")


def test_the_channels_of_a_pixel_share_its_indices():
    x = randn(3, 7, 5, 6)
    segment = segment_of(lambda x: resize(mf, x), x)
    assert (segment.rows, segment.width) == (9 * 14, 3 * 7)
    check(lambda x: resize(mf, x), lambda x: resize(F, x), [x])


def test_channels_stay_last():
    x = randn(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    (y,) = run(lambda x: resize(mf, x), [x])
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y.cpu(), resize(F, x))
