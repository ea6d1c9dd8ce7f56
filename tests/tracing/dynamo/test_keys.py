"""What the key of a stored graph tells apart, and which graphs get none."""

import contextlib
import time
from functools import partial, wraps
from unittest import mock

import pytest
import torch
from torch._functorch import config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import minifuser as mf
from minifuser.tracing.dynamo import keys
from tests.support import DEVICE
from tests.support.tracing import values


@pytest.fixture(autouse=True)
def storing():
    with config.patch(enable_autograd_cache=True):
        yield


def product(x, y):
    return x * y


def key_of(function=product, x=None, y=None, options=None, on_cpu=True, **settings):
    found = []

    def backend(module, inputs):
        found.append(keys.graph_key(module, inputs, options or mf.Options(), on_cpu))
        return module

    torch._dynamo.reset()
    inputs = (values(4, 4) if given is None else given for given in (x, y))
    torch.compile(function, backend=backend, fullgraph=True, **settings)(*inputs)
    (key,) = found
    return key


@contextlib.contextmanager
def switched(switch, on, off):
    switch(on)
    try:
        yield
    finally:
        switch(off)


def test_all_that_tracing_reads_changes_the_key():
    both, other = values(2, 4, 4), values(2, 4, 4)
    found = [
        key_of(),
        key_of(options=mf.Options(strict=True)),
        key_of(on_cpu=False),
        key_of(lambda x, y: x * y * 0.0),
        key_of(lambda x, y: x * y * -0.0),
        key_of(lambda x, y: x * y * 0),
        key_of(lambda x, y: checkpoint(product, x, y, use_reentrant=False)),
        key_of(lambda x, y: checkpoint(lambda x, y: x / y, x, y, use_reentrant=False)),
        key_of(x=values(1, 4)),
        key_of(x=values(4, 4).t()),
        key_of(x=values(4, 4, dtype=torch.float16)),
        key_of(x=values(4, 4, grad=True)),
        key_of(x=values(4, 4, grad=True) * 1),
        key_of(x=torch.nn.Parameter(values(4, 4))),
        key_of(x=both[0], y=both[1]),
        key_of(x=both[1], y=both[0]),
        key_of(x=both[0], y=other[1]),
        key_of(dynamic=True),
        key_of(x=values(5, 5), y=values(5, 5), dynamic=True),
    ]
    for context in [
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, DEVICE, torch.bfloat16),
        partial(torch.autocast, DEVICE, torch.float16),
        partial(switched, torch.use_deterministic_algorithms, True, False),
        partial(switched, torch.set_default_dtype, torch.float64, torch.float32),
        partial(sdpa_kernel, SDPBackend.MATH),
        partial(config.patch, activation_memory_budget=0.5),
        partial(mock.patch.object, keys, "build_key", lambda: "another"),
        partial(mock.patch.object, keys, "describe_devices", lambda _: "another"),
    ]:
        with context():
            found.append(key_of())
    assert None not in found
    assert [n for n, key in enumerate(found) if found.count(key) > 1] == []
    assert key_of(x=values(4, 4, seed=1)) == found[0]


def test_the_source_and_torchs_version_change_the_key(tmp_path, monkeypatch):
    template = tmp_path / "kernel.cuh"
    monkeypatch.setattr(keys, "_PACKAGE", tmp_path)
    monkeypatch.setattr(keys, "_sources", keys._sources.__wrapped__)
    found = set()
    for text, version in [("a", "2"), ("b", "2"), ("b", "3")]:
        template.write_text(text)
        with mock.patch.object(torch, "__version__", version):
            found.add(keys.build_key.__wrapped__())
    assert len(found) == 3


def test_a_process_whose_source_has_changed_stores_nothing(monkeypatch):
    monkeypatch.setattr(keys, "IMPORTED_AT", time.time())
    assert key_of() is not None
    monkeypatch.setattr(keys, "IMPORTED_AT", 0)
    assert key_of() is None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


@torch.compiler.allow_in_graph
@wraps(torch.nn.functional.softsign)
def disguised(x):
    return x * 2


@torch.library.custom_op("keys::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)
saving_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

UNKEYED = {
    "autograd function": lambda x, y: Reversed.apply(x),
    "allowed in graph": lambda x, y: opaque(x),
    "named as torch's": lambda x, y: disguised(x),
    "custom op": lambda x, y: double(y),
    "inside a checkpoint": lambda x, y: checkpoint(lambda x: opaque(x), x, use_reentrant=False),
    "policy": lambda x, y: checkpoint(product, x, y, use_reentrant=False, context_fn=saving_products),
}


@pytest.mark.parametrize("function", UNKEYED.values(), ids=UNKEYED)
def test_a_graph_that_calls_a_users_python_has_no_key(function):
    assert key_of(function, x=values(4, 4, grad=True)) is None


def test_a_function_of_torchs_that_calls_a_replaced_one_has_no_key(monkeypatch):
    def norm(x, y):
        return torch.nn.functional.layer_norm(x, [4])

    assert key_of(norm)
    monkeypatch.setattr(torch, "layer_norm", lambda x, *_: x * 2)
    assert key_of(norm) is None and key_of()


def test_a_subclass_has_no_key():
    assert key_of(x=TwoTensor(values(4, 4), values(4, 4))) is None


@pytest.mark.parametrize(
    "context",
    [
        partial(config.patch, enable_autograd_cache=False),
        partial(torch.compiler.config.patch, force_disable_caches=True),
        partial(config.patch, joint_custom_pass=lambda graph, inputs: graph),
        partial(mock.patch.dict, "os.environ", MINIFUSER_DUMP="dump"),
    ],
)
@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_settings_that_leave_no_key(context):
    with context():
        assert key_of() is None
