"""The modules and functions of `mf.nn`, against torch's."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minifuser as mf
from tests.support import DEVICE, assert_within_contract
from tests.support.nn import NORMS, SHAPE, check_step, fused, pair, sample, step

each_norm = pytest.mark.parametrize("name", NORMS)

# Forward and backward. Group and instance norm sum per channel, then per group and per parameter.
LAUNCHES = dict.fromkeys(NORMS, 3) | {"GroupNorm": 6, "InstanceNorm2d": 6}


@each_norm
def test_a_training_step(name):
    ours, theirs = pair(name)
    assert isinstance(ours, getattr(torch.nn, name, torch.nn.LayerNorm))
    for x in (sample(), sample(seed=2) * 0.01, sample(6, *SHAPE[1:])):
        check_step(ours, theirs, x, launches=LAUNCHES[name])


@each_norm
def test_each_call_uses_its_own_mode_and_eps(name):
    ours, theirs = pair(name)
    for training, grad, eps in [
        (True, False, 1e-5),
        (True, True, 0.5),
        (False, True, 1e-3),
        (False, False, 1),
    ]:
        for module in (ours, theirs):
            module.train(training).eps = eps
        with torch.set_grad_enabled(grad):
            check_step(ours, theirs, sample(), launches=LAUNCHES[name] if grad else 1)


@each_norm
def test_inference_mode(name):
    ours, theirs = pair(name)
    with torch.inference_mode(), fused(launches=1):
        torch.testing.assert_close(ours(sample()), theirs(sample()))
    check_step(ours, theirs, sample())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("LayerNorm", torch.float16),
        ("LayerNorm", torch.float64),
        ("RMSNorm", torch.bfloat16),
        ("RMSNorm", torch.float64),
        ("GroupNorm", torch.bfloat16),
        ("BatchNorm2d", torch.float16),
        ("InstanceNorm2d", torch.float16),
    ],
)
def test_other_dtypes(name, dtype):
    check_step(*pair(name, dtype=dtype), sample(dtype=dtype) * 0.01)


@each_norm
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_stays_fused_and_gives_the_dtypes_of_torch(name):
    check_step(*pair(name), sample(dtype=torch.bfloat16), launches=LAUNCHES[name], autocast=torch.bfloat16)


def test_half_activations_with_fp32_parameters_and_no_autocast():
    ours, theirs = pair("LayerNorm")
    x = sample(dtype=torch.bfloat16)
    with fused():
        actual = step(ours, x)
    eager, reference = step(theirs, x.float()), step(theirs.double(), x.double())
    for name in actual:
        dtype = torch.bfloat16 if name in ("output", "gradient of x") else torch.float32
        assert_within_contract(actual[name], reference[name], eager[name].to(dtype), 8, name)


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("LayerNorm", [(4, 8)], SHAPE),
        ("LayerNorm", [67], (67,)),
        ("RMSNorm", [(4, 8)], SHAPE),
        ("GroupNorm", [2, 12], (5, 12)),
        ("BatchNorm1d", [8], (12, 8)),
        ("BatchNorm1d", [6], (4, 6, 32)),
        ("BatchNorm3d", [6], (4, 6, 2, 2, 8)),
        ("InstanceNorm1d", [6], (6, 32)),
        ("InstanceNorm2d", [6], SHAPE[1:]),
        ("InstanceNorm3d", [6], (4, 6, 2, 2, 8)),
    ],
)
def test_other_ranks(name, arguments, shape):
    check_step(*pair(name, *arguments), sample(*shape))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {"elementwise_affine": False}),
        ("GroupNorm", {"affine": False}),
        ("BatchNorm2d", {"affine": False}),
        ("InstanceNorm2d", {"affine": False}),
    ],
)
def test_absent_parameters(name, options):
    check_step(*pair(name, **options), sample())


def test_a_bias_with_no_weight():
    ours, theirs = pair("LayerNorm")
    ours.weight = theirs.weight = None
    check_step(ours, theirs, sample())


@pytest.mark.parametrize("frozen", ["weight", "bias", "weight bias", "x", "x weight", "x weight bias"])
def test_frozen_operands(frozen):
    modules = pair("LayerNorm")
    for module in modules:
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
    check_step(*modules, sample(), input_grad="x" not in frozen)


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm2d"])
def test_gradients_of_any_layout_are_read_and_not_written(name):
    broadcast, transposed = sample(1, seed=3)[0].expand(SHAPE), sample(4, 6, 8, 4, seed=3).transpose(2, 3)
    for dy in (broadcast, transposed):
        before = dy.clone()
        check_step(*pair(name), sample(), dy=dy)
        assert torch.equal(dy, before)


@each_norm
def test_memory_formats(name):
    ours, theirs = pair(name)
    x = sample().to(memory_format=torch.channels_last)
    actual, eager = check_step(ours, theirs, x, launches=LAUNCHES[name], dy=x.flip(0))
    assert actual["output"].stride() == (x if name == "GroupNorm" else eager["output"]).stride()
    with torch.no_grad():
        transposed = sample(4, 6, 8, 4).transpose(2, 3)
        actual, _ = check_step(ours, theirs, transposed, launches=1)
    assert actual["output"].view(-1).numel() == transposed.numel()


@each_norm
def test_an_empty_batch_gives_zero_gradients(name):
    ours, _ = pair(name, affine=False) if name == "InstanceNorm2d" else pair(name)  # as torch needs
    state, before = copy.deepcopy(ours.state_dict()), mf.stats()
    results = step(ours, sample(0, *SHAPE[1:]))
    assert mf.stats().fallbacks == before.fallbacks
    assert results["output"].shape == results["gradient of x"].shape == (0, *SHAPE[1:])
    for key, parameter in ours.named_parameters():
        assert torch.equal(results[f"gradient of {key}"], torch.zeros_like(parameter))
    for key, buffer in ours.named_buffers():
        assert torch.equal(buffer, state[key] + (key == "num_batches_tracked"))


@pytest.mark.parametrize(
    "options", [{"momentum": 0.1}, {"momentum": None}, {"track_running_stats": False}], ids=str
)
def test_batch_norm_state_over_three_steps(options):
    ours, theirs = pair("BatchNorm2d", **options)
    for seed in range(3):
        check_step(ours, theirs, sample(seed=seed) + seed, launches=3 if ours.momentum is None else 2)
    check_step(ours.eval(), theirs.eval(), sample())


@pytest.mark.parametrize("momentum", [0.3, None])
def test_instance_norm_state_over_three_steps(momentum):
    ours, theirs = pair("InstanceNorm2d", momentum=momentum, track_running_stats=True)
    mf.configure(strict=True)
    try:
        for seed in range(3):
            check_step(ours, theirs, sample(seed=seed) + seed)
        actual, _ = check_step(ours.eval(), theirs.eval(), sample().to(memory_format=torch.channels_last))
    finally:
        mf.configure(strict=False)
    assert actual["output"].is_contiguous()


def test_instance_norm_warns_of_a_channel_count_that_it_does_not_use():
    ours, _ = pair("InstanceNorm2d", 5, affine=False)
    with pytest.warns(UserWarning, match="does not match num_features"), fused():
        actual = ours(sample())
    torch.testing.assert_close(actual, F.instance_norm(sample()))


@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d"])
def test_buffers_that_are_no_longer_tracked(name):
    ours, theirs = pair(name, track_running_stats=True)
    ours.track_running_stats = theirs.track_running_stats = False
    check_step(ours, theirs, sample())
    check_step(ours.eval(), theirs.eval(), sample())


def test_batch_norm_twice_before_one_backward():
    def twice(module):
        return torch.nn.Sequential(module, module)

    check_step(*map(twice, pair("BatchNorm2d")), sample())


def test_batch_norm_in_eval_keeps_the_statistics_of_its_forward():
    ours, _ = pair("BatchNorm2d")
    expected, x = step(ours.eval(), sample(), dy=sample(seed=1)), sample().requires_grad_()
    output = ours(x)
    ours.train()(sample(seed=2) * 5)
    output.backward(sample(seed=1))
    assert torch.equal(x.grad, expected["gradient of x"])
    assert torch.equal(ours.weight.grad, expected["gradient of weight"])


def test_the_output_may_change_in_place():
    check_step(
        *(torch.nn.Sequential(module, torch.nn.ReLU(inplace=True)) for module in pair("GroupNorm")), sample()
    )


def test_an_input_that_changed_since_the_forward_is_an_error():
    x = sample()
    output = pair("LayerNorm")[0](x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    ours, _ = pair("LayerNorm")
    expected, x = step(ours, sample(), dy=sample(seed=1)), sample().requires_grad_()
    with fused(launches=4):
        checkpoint(ours, x, use_reentrant=reentrant).backward(sample(seed=1))
    assert torch.equal(x.grad, expected["gradient of x"])
    assert torch.equal(ours.weight.grad, expected["gradient of weight"])


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_norm
def test_saving_after_a_call(name):
    ours, theirs = pair(name)
    check_step(ours, theirs, sample())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), through_torch_save(ours)]
    with torch.no_grad():
        ours.weight.zero_()
    for each in copies:
        check_step(each, copy.deepcopy(theirs), sample())
    ours.load_state_dict(theirs.state_dict())
    check_step(ours, theirs, sample())


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm"])
def test_functions_have_the_arguments_of_torch(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (mf.nn.functional, F))
    assert [(each.name, each.default) for each in ours.values()] == [
        (each.name, each.default) for each in theirs.values()
    ]


def test_functional_batch_norm():
    def wrap(function):
        def forward(self, x):
            return function(
                x, self.running_mean, self.running_var, self.weight, self.bias, self.training, 0.3
            )

        return type("Functional", (torch.nn.BatchNorm2d,), {"forward": forward})(6).to(DEVICE)

    ours, theirs = wrap(mf.nn.functional.batch_norm), wrap(F.batch_norm)
    check_step(ours, theirs, sample())
    check_step(ours.eval(), theirs.eval(), sample())


BAD_CALLS = {
    "width": lambda nn, x: nn.functional.layer_norm(x, [7]),
    "two axes": lambda nn, x: nn.functional.rms_norm(x, [3, 8]),
    "too many axes": lambda nn, x: nn.functional.layer_norm(x[0, 0, 0], [4, 8]),
    "no axes": lambda nn, x: nn.functional.layer_norm(x, []),
    "weight size": lambda nn, x: nn.functional.layer_norm(x, [8], x.new_ones(1)),
    "weight rank": lambda nn, x: nn.functional.layer_norm(x, [8], x.new_ones(1, 8)),
    "integers": lambda nn, x: nn.functional.layer_norm(x.long(), [8]),
    "integer weight": lambda nn, x: nn.functional.layer_norm(x, [8], x.new_ones(8).long()),
    "groups": lambda nn, x: nn.functional.group_norm(x, 4),
    "one value a group": lambda nn, x: nn.functional.group_norm(x[:1, :, 0, 0], 6),
    "channels": lambda nn, x: nn.BatchNorm2d(5).to(DEVICE)(x),
    "rank": lambda nn, x: nn.BatchNorm1d(6).to(DEVICE)(x),
    "one value a channel": lambda nn, x: nn.BatchNorm2d(6).to(DEVICE)(x[:1, :, :1, :1]),
    "no statistics": lambda nn, x: nn.functional.batch_norm(x, None, None),
    "tracked statistics": lambda nn, x: nn.functional.batch_norm(
        x, x.new_ones(6).requires_grad_(), x.new_ones(6)
    ),
    "one value an instance": lambda nn, x: nn.InstanceNorm2d(6)(x[:, :, :1, :1]),
    "instance rank": lambda nn, x: nn.InstanceNorm1d(6)(x),
    "instance channels": lambda nn, x: nn.InstanceNorm2d(5, affine=True).to(DEVICE)(x),
    "no instances": lambda nn, x: nn.InstanceNorm2d(6, affine=True).to(DEVICE)(x[:0]),
    "no instance statistics": lambda nn, x: nn.functional.instance_norm(x, use_input_stats=False),
    "no momentum": lambda nn, x: nn.functional.instance_norm(x, momentum=None),
    "eps": lambda nn, x: nn.functional.layer_norm(x, [8], eps="small"),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_bad_arguments_raise_the_errors_of_torch(fault):
    with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)) as expected:
        BAD_CALLS[fault](torch.nn, sample())
    with pytest.raises(expected.type) as actual:
        BAD_CALLS[fault](mf.nn, sample())
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("shape", [(4, 6, 8), (4, 5, 4, 6)], ids=str)
def test_layer_norm_2d_names_a_wrong_shape(shape):
    with pytest.raises(mf.InputError, match=r"N x C x H x W with \[C\] = \[6\], got shape \[4, "):
        pair("LayerNorm2d")[0](sample(*shape))


@pytest.mark.gpu
@each_norm
def test_a_training_step_in_a_cuda_graph(name):
    ours, _ = pair(name)
    twin, x, dy = copy.deepcopy(ours), sample(), sample(seed=1)
    step(copy.deepcopy(ours), x, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(ours, x, dy)
    for seed in (2, 3):
        x.copy_(sample(seed=seed))
        graph.replay()
        expected = step(twin, x, dy)
        assert all(torch.equal(results[key], expected[key]) for key in expected)
