"""Comparing bit for bit."""

import torch

from minifuser.ir.dtypes import bits_dtype
from tests.support import flatten


def patterns(dtype):
    """Every pattern of a small type. For a large one, every top 16 bits, and random bits below them."""
    top = min(16, 8 * dtype.itemsize)
    rest = 8 * dtype.itemsize - top
    noise = torch.randint(1 << rest, (1 << top,), generator=torch.Generator().manual_seed(0))
    return (torch.arange(1 << top) << rest | noise).to(bits_dtype(dtype)).view(dtype)


def assert_same_bits(actual, expected):
    for position, pair in enumerate(zip(flatten(actual), flatten(expected), strict=True)):
        assert pair[0].dtype == pair[1].dtype, f"result {position}"
        ours, theirs = (x.view(bits_dtype(x.dtype)).cpu() for x in pair)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=f"result {position}: {{}}".format)
