"""`mf.nn.convert`."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

import minifuser as mf
from tests.support import DEVICE
from tests.support.nn import TorchLayerNorm2d, check_step, fused, randomize, sample, step

bf16, fp32 = torch.bfloat16, torch.float32


def test_torch_norms_are_swapped_and_keep_their_parameters_and_hooks():
    shared = nn.LayerNorm(8)
    model = nn.Sequential(shared, nn.Sequential(nn.RMSNorm(8), nn.GroupNorm(3, 6)), nn.BatchNorm2d(6), shared)
    original, x = copy.deepcopy(randomize(model).to(DEVICE).double()), sample().double()
    state, calls = model.state_dict(keep_vars=True), []
    handle = shared.register_forward_hook(lambda module, *_: calls.append(module))

    report = mf.nn.convert(model)

    assert (report.converted, report.skipped) == (("0", "1.0", "1.1", "2"), {})
    assert model[0] is model[3] is shared
    assert type(shared) is mf.nn.LayerNorm
    assert all(tensor is state[name] for name, tensor in model.state_dict(keep_vars=True).items())
    with fused():
        torch.testing.assert_close(step(model, x), step(original, x))
    handle.remove()
    model(x)
    assert calls == [shared] * 2
    assert str(mf.nn.convert(model)) == "converted 0, skipped 0"


@pytest.mark.parametrize(
    "name", ["BatchNorm1d", "BatchNorm3d", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]
)
def test_the_model_itself_may_be_a_norm(name):
    module = getattr(nn, name)(4).eval()
    assert mf.nn.convert(module).converted == ("",)
    assert type(module) is getattr(mf.nn, name)
    assert not module.training


class ScaleNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, None, 0.25)


def test_what_is_skipped_is_reported():
    patched = nn.LayerNorm(8)
    patched.forward = lambda x: x
    model = nn.Sequential(
        TorchLayerNorm2d(6), nn.LocalResponseNorm(2), ScaleNorm(8), patched, nn.Linear(8, 8)
    )
    kinds = list(map(type, model))
    report = mf.nn.convert(model)
    assert list(map(type, model)) == kinds
    assert str(report).splitlines() == [
        "converted 0, skipped 4",
        "  0: TorchLayerNorm2d is a subclass of LayerNorm, and may mean something else",
        "  1: LocalResponseNorm is not a norm that minifuser knows",
        "  2: ScaleNorm is not a norm that minifuser knows",
        "  3: this LayerNorm has had its forward replaced",
    ]


def test_a_mapping_from_the_user():
    original = randomize(ScaleNorm(8)).to(DEVICE)
    module = copy.deepcopy(original)
    weight = module.weight
    mf.nn.convert(module, {ScaleNorm: lambda old: mf.nn.LayerNorm(len(old.weight), eps=0.25, bias=False)})
    assert module.weight is weight
    check_step(module, original, sample())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda old: mf.nn.LayerNorm(8), r"mapping\[ScaleNorm\].*'weight': \[8\]}, got .*'bias'"),
        (lambda old: mf.nn.RMSNorm(9), r"got {'weight': \[9\]}"),
        (lambda old: None, "expected it to return a module, got NoneType"),
    ],
)
def test_a_bad_mapping_changes_nothing(make, message):
    model = nn.Sequential(nn.LayerNorm(8), ScaleNorm(8))
    with pytest.raises(mf.InputError, match=message):
        mf.nn.convert(model, {ScaleNorm: make})
    assert list(map(type, model)) == [nn.LayerNorm, ScaleNorm]


def test_the_model_must_be_a_module():
    with pytest.raises(mf.InputError, match=r"expected a torch\.nn\.Module, got list"):
        mf.nn.convert([nn.LayerNorm(8)])


def from_transformers(model, name):
    pytest.importorskip("transformers")
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def converted(original):
    module = copy.deepcopy(randomize(original).to(DEVICE))
    state = torch.get_rng_state()
    assert mf.nn.convert(module).converted == ("",)
    assert torch.equal(torch.get_rng_state(), state)
    assert list(module.state_dict()) == list(original.state_dict())
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize(
    ("model", "name"),
    [("llama", "LlamaRMSNorm"), ("gemma", "GemmaRMSNorm"), ("t5", "T5LayerNorm"), ("olmo2", "Olmo2RMSNorm")],
)
def test_the_rms_norms_of_transformers(model, name):
    original = from_transformers(model, name)(8, eps=1e-4)
    module = converted(original)
    check_step(module, original, sample() * 0.01)
    for x_dtype, weight_dtype in [(bf16, fp32), (fp32, bf16), (bf16, bf16)]:
        x = sample(dtype=x_dtype)
        with torch.no_grad(), fused():
            actual, eager = module.to(weight_dtype)(x), original.to(weight_dtype)(x)
        assert actual.dtype == eager.dtype
        # Some of them round to bf16 before the weight, and we do not.
        torch.testing.assert_close(actual, eager, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "name", "width", "options"),
    [
        ("convnext", "ConvNextLayerNorm", 6, {"data_format": "channels_first"}),
        ("convnext", "ConvNextLayerNorm", 8, {"data_format": "channels_last"}),
        ("eomt", "EomtLayerNorm2d", 6, {}),
        ("vitdet", "VitDetLayerNorm", 6, {}),
    ],
)
def test_the_layer_norms_of_transformers(model, name, width, options):
    original = from_transformers(model, name)(width, **options)
    actual, eager = check_step(converted(original), original, sample())
    assert actual["output"].stride() == eager["output"].stride()


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("cohere", "CohereLayerNorm"),
        ("qwen3_next", "Qwen3NextRMSNormGated"),
        ("nemotron", "NemotronLayerNorm1P"),
    ],
)
def test_other_formulas_in_transformers_are_skipped(model, name):
    assert list(mf.nn.convert(from_transformers(model, name)(8)).skipped) == [""]


def test_a_llama_trains_as_before():
    config = from_transformers("llama", "LlamaConfig")(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    original = from_transformers("llama", "LlamaForCausalLM")(config).to(DEVICE)
    model, tokens = copy.deepcopy(original), torch.randint(32, (2, 6), device=DEVICE)
    assert str(mf.nn.convert(model)) == "converted 3, skipped 0"

    def loss_and_gradients(model):
        loss = model(tokens, labels=tokens).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    with fused(launches=9):
        torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(original))
