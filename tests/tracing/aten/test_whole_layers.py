"""Training steps of the layers around a norm: right, and in few launches."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.tracing import check_compiled, counted, results_and_gradients, strict, values


def response_norm(x, gamma, beta):
    x = F.gelu(x)
    size = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return gamma * (x * (size / (size.mean(-1, keepdim=True) + 1e-6))) + beta + x


def spelled_out_group_norm(x, w, b):
    grouped = x.unflatten(1, (4, -1)).flatten(2)
    centered = grouped - grouped.mean(-1, keepdim=True)
    normalized = centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return normalized.view_as(x) * w[:, None, None] + b[:, None, None]


def pooled_batch_norm(x, w, b):
    y = F.silu(F.batch_norm(x, None, None, w, b, True))
    return y, y.mean((2, 3), keepdim=True)


def shifted_windows(x, w, b):
    rolled = torch.roll(F.layer_norm(x, [16], w, b), (-1, -2), (1, 2))
    return rolled.view(2, 2, 3, 2, 3, 16).transpose(2, 3).reshape(-1, 9, 16)


def packed_gates(x, w):
    gate, value = F.rms_norm(x, [32], w).chunk(2, -1)
    return F.silu(gate) * value


def normed_halves(x, y):
    return torch.cat([x.softmax(-1), F.normalize(y, dim=-1)], -1)


def divergence(student, teacher):
    logs = [F.log_softmax(x / 2, -1) for x in (student, teacher.detach())]
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


IMAGE = [(3, 12, 6, 8), (12,), (12,)]
LAYERS = {  # the function, its inputs' shapes, and the most launches of a step
    "group_norm": (lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), IMAGE, 3),
    "spelled_out_group_norm": (spelled_out_group_norm, IMAGE, 3),
    "response_norm": (response_norm, [(3, 5, 6, 16), (16,), (16,)], 3),
    "pooled_batch_norm": (pooled_batch_norm, IMAGE, 3),
    "shifted_windows": (shifted_windows, [(2, 6, 6, 16), (16,), (16,)], 3),
    "packed_gates": (packed_gates, [(10, 32), (32,)], 5),
    "normed_halves": (normed_halves, [(10, 16), (10, 16)], 3),
    "divergence": (divergence, [(6, 40), (6, 40)], 3),
    "triplet_loss": (F.triplet_margin_loss, [(6, 40)] * 3, 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_step(name):
    function, shapes, most = LAYERS[name]
    inputs = [values(*shape, seed=seed, grad=True) for seed, shape in enumerate(shapes)]
    compiled = strict(function)
    check_compiled(compiled, function, inputs, largest_term=16)
    with counted() as growth:
        results_and_gradients(compiled, inputs)
    assert growth.launches <= most
