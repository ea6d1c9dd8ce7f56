"""What release 18b7600 saved still loads and runs. Every parameter in its file is 2."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import minifuser as mf
from tests.support import DEVICE, ROOT
from tests.support.tracing import values


@pytest.fixture(scope="module")
def saved():
    return torch.load(ROOT / "tests/support/saved_by_18b7600.pt", DEVICE, weights_only=False)


def test_modules(saved):
    x = values(4, 8)
    normalised = F.layer_norm(x, [8]) * 2 + 2
    assert_close(saved["jit_module"](x), normalised)
    assert_close(saved["norms"](x), F.batch_norm(normalised, None, None, training=True) * 2 + 2)


def test_functions(saved):
    assert_close(saved["jit_function"](values(3)), values(3).sin())
    assert saved["backend"] is mf.backend


def test_a_fusion(saved):
    x = values(4, 8)
    expected = [x.square().sum(1), x * 2]
    assert_close([*mf.FusionExecutorCache(saved["fusion"]).runFusionWithInputs([x]), x], expected)
