"""Updates in place that AOTAutograd gets wrong by itself."""

import pytest
import torch
from torch.testing import assert_close

import minifuser as mf
from tests.support.tracing import lenient, values

tracers = pytest.mark.parametrize("trace", [lenient, mf.jit], ids=["backend", "jit"])


def outcome(function, make_inputs, grad):
    """The results, where each lies in the inputs' memory, that memory, and its gradient."""
    leaf = values(10, 8, grad=grad)
    both = leaf.clone()
    results = function(*make_inputs(both))
    is_view = [x.untyped_storage().data_ptr() == both.data_ptr() for x in results]
    places = [
        (x.stride(), view and x.storage_offset(), view) for x, view in zip(results, is_view, strict=True)
    ]
    gradient = torch.autograd.grad(sum(x.square().sum() for x in results), leaf) if grad else ()
    return results, places, both, gradient


def returns_a_view(x, y):
    row = y[1]
    x[1:].mul_(0.5)
    return row, y.sin()


def list_update(x, y):
    torch._foreach_add_([x], [y.clone()])
    return x, y.relu()


def returns_a_piece(x, y):
    x.add_(y.sin())
    return (x.chunk(2, -1)[0][1:],)


def saves_the_other_half(x, y):
    x.diagonal().fill_(0.5)
    return (x * y,)


def list_update_of_a_view(x, y):
    row = (x * y)[1]
    torch._foreach_mul_([y.detach().clone(), row], 0.5)
    return (row,)


def permuted_target(x, y):
    target = x.t().contiguous().t()
    return (target.index_add_(0, torch.arange(2, device=x.device), y[:2].cos()),)


def overlapping(both):
    return both[2:], both[1:-1]


def halves(both):
    return both[:5], both[5:]


@tracers
@pytest.mark.parametrize(
    ("function", "make_inputs", "grad"),
    [
        (returns_a_view, overlapping, False),
        (list_update, overlapping, True),
        (returns_a_piece, lambda both: (both, both * 2), True),
        (saves_the_other_half, halves, True),
        (list_update_of_a_view, halves, True),
        (permuted_target, halves, False),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_as_in_eager(trace, function, make_inputs, grad):
    assert_close(outcome(trace(function), make_inputs, grad), outcome(function, make_inputs, grad))
