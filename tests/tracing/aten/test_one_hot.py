"""The gradient of a gather with few picks in each row fuses."""

import pytest
import torch

import minifuser as mf
from tests.support import DEVICE
from tests.support.tracing import check_compiled, counted, strict, tracers, values


def picks(*rows):
    return torch.tensor(rows, device=DEVICE)


@tracers
def test_picks_of_the_same_element_add_up(trace):
    def function(x, index):
        return x.log_softmax(1).take_along_dim(index, 1), x.gather(-2, index[:, :1])

    inputs = [values(2, 5, 2, grad=True), picks([[0, 4], [3, 4], [0, 4]], [[1, 2], [2, 0], [2, 1]])]
    with counted() as growth:
        check_compiled(trace(function), function, inputs, largest_term=8)
    assert growth.fallbacks == 0


def log_probabilities(x, tokens):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.log_softmax(-1).gather(-1, tokens[..., None])


def test_rows_of_any_number_and_width():
    compiled = strict(log_probabilities, dynamic=True)
    with counted() as growth:
        for rows, width in [(3, 7), (4, 6)]:
            inputs = [values(rows, width, dtype=torch.bfloat16, grad=True), picks(5, 0, 5, 2)[:rows].clone()]
            check_compiled(compiled, log_probabilities, inputs)
    assert growth.fallbacks == 0


def test_the_gradient_of_log_probabilities_sums_no_row():
    report = mf.explain(log_probabilities, values(2, 40, dtype=torch.bfloat16, grad=True), picks(5, 0))
    assert [segment.kind for segment in report.groups[-1].kernels().segments] == ["pointwise"]


@pytest.mark.parametrize("index", [[[1], [1]], [[1] * 9] * 3], ids=["some rows", "many picks"])
def test_other_gathers_have_a_scatter(index):
    def function(x, index):
        return x.gather(1, index)

    with counted() as growth:
        check_compiled(strict(function), function, [values(3, 4, grad=True), picks(*index)], largest_term=8)
    assert growth.fallbacks == 0
