"""A masked load stands for a padding of zeros, where that is the same."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import check, randn, run


def image(layout, dtype=torch.bfloat16):
    return randn(2, 16, 6, 8, dtype=dtype).contiguous(memory_format=layout)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_only_padding_along_a_vector_takes_a_choice(layout):
    x = image(layout)
    executor = check(lambda x: mf.avg_pool2d(x, 3, 1, 1), lambda x: F.avg_pool2d(x, 3, 1, 1), [x])
    (segment,) = executor.explain([x]).segments
    assert ("choose(inside" in segment.source) == (layout == torch.contiguous_format)


def test_other_paddings_and_values_keep_their_choice():
    def padded(ops, x, powers):
        widths = (0, 0, 1, 2)
        pads = [ops.pad(x, widths, value=-0.0), ops.pad(x + 1, widths), ops.pad(-x, widths)]
        return [*pads, ops.pad(x + ops.pad(x, (0, 0, 1, -1), value=3.0), widths), ops.pad(powers, widths)]

    x = image(torch.channels_last, torch.float32)
    powers = x.abs().to(torch.float8_e8m0fnu)  # its zero bits are not a zero
    found = run(lambda x, powers: padded(mf, x, powers.to(torch.float32)), [x, powers])
    for ours, eager in zip(found, padded(F, x, powers.float()), strict=True):
        assert torch.equal(ours.cpu().view(torch.int32), eager.view(torch.int32))
