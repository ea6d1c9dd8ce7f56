"""Training steps of real models in strict mode."""

import copy

import pytest
import torch

from benchmarks import networks
from tests.support import DEVICE, IS_THOROUGH
from tests.support.tracing import counted, strict


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def step(model, inputs, autocast=False):
    """The loss, and all the gradients as one vector for each parameter."""
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = model(**inputs)["loss"]
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", networks.NAMES if IS_THOROUGH else ["llama", "resnet", "unet"])
def test_training_step(name):
    model, inputs = networks.build(name, DEVICE, tiny=True, layers=1, dropout=0.0)
    twin = copy.deepcopy(model)
    with counted() as growth:
        loss, gradients = step(strict(model), inputs)
    expected_loss, expected_gradients = step(twin, inputs)
    assert growth.launches > 0
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.parametrize("name", networks.NAMES if IS_THOROUGH else ["dit"])
def test_training_step_under_autocast(name):
    """Both runs round to bf16, at different places, so each is measured against fp32."""
    model, inputs = networks.build(name, DEVICE, tiny=True, layers=1, dropout=0.0)
    if name == "segformer":  # if one of its ReLU's 512 inputs rounds across 0, either error grows tenfold
        model.decode_head.activation = torch.nn.SiLU()
    exact_loss, exact = step(model, inputs)

    def error(gradients):
        return torch.cat([(a - b).flatten() for a, b in zip(gradients, exact, strict=True)]).norm()

    eager_loss, eager = step(model, inputs, autocast=True)
    loss, gradients = step(strict(model), inputs, autocast=True)
    assert loss.dtype == eager_loss.dtype
    torch.testing.assert_close(loss.float(), exact_loss, rtol=2**-7, atol=0)
    assert error(gradients) <= 2 * error(eager)
