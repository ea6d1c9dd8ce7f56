"""`mf.jit` on inputs that overlap, start inside their storage, or are lazily negated."""

import pytest
import torch
from torch.testing import assert_close

import minifuser as mf
from tests.support import DEVICE
from tests.support.tracing import counted, values

pytestmark = pytest.mark.filterwarnings("error:jit ")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mul_(2).chunk(2),
        lambda x: x.add_(1)[1:],
        lambda x: (x[1:], x.chunk(2), x * 2),
        lambda x: x.as_strided((2,), (1,), 1) * 2,
        lambda x: x.as_strided((2,), (2,)).mul_(2) + 1,
    ],
)
def test_storage_offsets(function):
    fused = mf.jit(function)
    for part in (slice(4, 8), slice(0, 4), slice(2, 8), slice(0, 8, 2)):
        ours, theirs = torch.arange(8.0, device=DEVICE), torch.arange(8.0, device=DEVICE)
        assert_close([fused(ours[part]), ours], [function(theirs[part]), theirs])


def test_an_offset_read_in_python():
    fused, data = mf.jit(lambda x: x + x.storage_offset()), values(8)
    with pytest.warns(UserWarning, match="in pieces"):
        assert_close([fused(data[n : n + 4]) for n in range(4)], [data[n : n + 4] + n for n in range(4)])


def test_slices_of_a_data_set_share_traces():
    fused, data = mf.jit(lambda x: x * 2), values(32, 4)
    for start, rows in [(0, 2), (2, 2), (4, 3), (7, 5), (12, 2), (20, 7)]:
        assert_close(fused(data[start : start + rows]), data[start : start + rows] * 2)
    assert len(fused._traces) <= 2


@pytest.mark.parametrize("is_static", [False, True])
def test_an_update_is_seen_through_an_overlap(is_static):
    def function(x, y):
        if is_static:
            assert x.shape == y.shape == (4,)
        return x.add_(10) + y

    fused = mf.jit(function)
    for first, second, is_fused in [(0, 1, False), (0, 4, True), (4, 2, False), (4, 0, True), (4, 0, True)]:
        ours, theirs = values(8), values(8)
        with counted() as growth:
            found = fused(ours[first : first + 4], ours[second : second + 4])
        assert_close(
            [found, ours], [function(theirs[first : first + 4], theirs[second : second + 4]), theirs]
        )
        assert bool(growth.launches) == is_fused


@pytest.mark.parametrize(
    ("function", "prepare"),
    [
        (lambda z: z.conj().imag * 2, lambda z: z),
        (lambda z: z.conj().imag, lambda z: z),
        (lambda x: x * 2 + 1, lambda z: z.conj().imag),
        (lambda z: z.imag * 2, lambda z: z.conj()),
    ],
)
def test_lazy_negation(function, prepare):
    fused, z = mf.jit(function), torch.complex(values(4), values(4, seed=1)).requires_grad_()
    for x in (prepare(z), prepare(z.conj()).detach()):
        found, expected = fused(x), function(x)
        assert_close(found, expected)
        if x.requires_grad:
            assert_close(*[torch.autograd.grad(y.sum(), z, retain_graph=True) for y in (found, expected)])
