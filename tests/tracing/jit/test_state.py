"""`mf.jit` and Python's state: what a trace read is checked, and what it did is repeated."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import os
import random
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.nn import functional
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import minifuser as mf
from tests.support import DEVICE
from tests.support.tracing import counted, tracers, values

pytestmark = pytest.mark.filterwarnings("error:jit ")

DROPOUT = nn.Dropout(1.0)
GAIN = 2
CALLS = 0


@torch.library.custom_op("minifuser_tests::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@untraceable.register_torch_dispatch(FunctionalTensorMode)
def _(*_):
    raise RuntimeError("it fails once Dynamo has handed over its graph")


untraceable.register_fake(torch.empty_like)


class Batch(dict):
    pass


class Items(list):
    pass


@dataclasses.dataclass
class Fields:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", "x y")


def fused_call(function, *args, **kwargs):
    with counted() as growth:
        result = function(*args, **kwargs)
    assert growth.launches > 0
    return result


def one_warning(match):
    class Recorder(warnings.catch_warnings):
        def __enter__(self):
            self.seen = super().__enter__()
            warnings.simplefilter("always")

        def __exit__(self, kind, *rest):
            super().__exit__(kind, *rest)
            ours = [str(x.message) for x in self.seen if str(x.message).startswith("jit ")]
            assert kind or (len(ours) == 1 and match in ours[0]), ours

    return Recorder(record=True)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: Batch(x=x), lambda b: b["x"]),
        (lambda x: Items([x]), lambda b: b[0]),
        (lambda x: Pair(x, None), lambda b: b.x),
        (Fields, lambda b: b.x),
    ],
)
def test_reads_tensors_in_any_container(pack, unpack):
    fused = mf.jit(lambda b: unpack(b) * 2)
    for seed in range(3):
        assert_close(fused_call(fused, pack(x := values(4, seed=seed))), x * 2)
    assert len(fused._traces) == 1


def test_flattens_and_rebuilds_a_pytree():
    def function(x):
        leaves, spec = pytree.tree_flatten({"a": x, "b": [x.sin()]})
        return pytree.tree_unflatten([leaf + 1 for leaf in leaves], spec)

    assert_close(fused_call(mf.jit(function), x := values(4)), function(x))


def test_takes_sets_and_returns_objects():
    fused, x = mf.jit(lambda x, dims: Fields(x.sum(list(dims)))), values(4, 4)
    for dims in ({0}, {1}):
        assert_close(fused(x, dims).x, x.sum(list(dims)))


class Scale(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x * (self.by[0] if isinstance(self.by, tuple | list) else self.by)


@pytest.mark.parametrize(
    ("model", "name", "changes"),
    [
        (nn.ZeroPad1d((1, 0)), "padding", [(0, 1)]),
        (nn.LeakyReLU(np.float64(0.5)), "negative_slope", [np.float64(0.25), np.float32(2)]),
        (Scale(1), "by", [1.0, 0.0, -0.0]),
        (Scale((1,)), "by", [(1.0,), (0.0,), (-0.0,), [3]]),
    ],
)
def test_follows_attributes_of_any_type(model, name, changes):
    fused = mf.jit(model)
    x = torch.tensor([[-2, 3]], device=DEVICE, dtype=torch.float32 if name == "negative_slope" else None)
    for value in [getattr(model, name), *changes]:
        setattr(model, name, value)
        found, expected = fused_call(fused, x), model(x)
        assert_close([found, found.signbit()], [expected, expected.signbit()])


def test_follows_globals_cells_fields_defaults_and_code(monkeypatch):
    options, shift, table = types.SimpleNamespace(scale=2), 1, {}

    def helper(x, power=1):
        return x * power

    def function(x):
        return helper(x) * (GAIN * options.scale * table.get("gain", 1) + shift)

    fused, x = mf.jit(function), values(4)
    fused(x)
    shift = 5
    for change in [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3),
        lambda: setattr(options, "scale", 4),
        lambda: table.update(gain=7),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: setattr(helper, "__code__", (lambda x, power=1: x + power).__code__),
    ]:
        change()
        assert_close(fused_call(fused, x), function(x))


@pytest.mark.parametrize("name", ["nowhere", __name__])
def test_follows_globals_that_are_in_no_module(name):
    scope, x = {"__name__": name, "CALLS": 0}, values(4)
    exec("def function(x):\n global CALLS\n CALLS += 1\n return x * GAIN", scope)
    fused = mf.jit(scope["function"])
    for calls, scope["GAIN"] in enumerate([2, 3], 1):
        assert_close(fused_call(fused, x), x * scope["GAIN"])
        assert scope["CALLS"] == calls


def test_follows_methods_missing_keys_and_global_hooks(monkeypatch):
    class Model(nn.Module):
        def shift(self, x):
            return x + 1

        @property
        def gain(self):
            return 2

        def forward(self, x):
            try:
                return x * int(os.environ["MINIFUSER_TEST_GAIN"])
            except KeyError:
                return self.shift(x) * self.gain

    model, x = nn.Sequential(Model()), values(4)
    fused = mf.jit(lambda x: model(x))
    for change in [
        lambda: None,
        lambda: setattr(Model, "shift", lambda self, x: x - 1),
        lambda: setattr(Model, "gain", property(lambda self: 3)),
        lambda: monkeypatch.setenv("MINIFUSER_TEST_GAIN", "5"),
        lambda: setattr(Model, "forward", lambda self, x: x * x),
    ]:
        change()
        assert_close(fused_call(fused, x), model(x))
    with nn.modules.module.register_module_forward_hook(lambda _module, _inputs, y: y + 1):
        assert_close(fused_call(fused, x), x * x + 2)


def test_follows_whether_a_tensor_has_a_history():
    fused, x = mf.jit(lambda x: x * (2 if x.is_leaf else 3)), values(4, grad=True)
    assert_close([fused(x), fused(x * 1)], [x * 2, x * 3])


def test_follows_the_order_of_keys():
    fused, a, b = mf.jit(lambda **parts: torch.cat([*parts.values()])), values(4), values(4, seed=1)
    assert_close([fused(a=a, b=b), fused(b=b, a=a)], [torch.cat([a, b]), torch.cat([b, a])])


@pytest.mark.parametrize("make", [lambda: {0: 1}, lambda: [1]])
def test_a_write_shows_through_another_name(make):
    def function(x, written, read):
        written[0] = 2
        return x * read[0]

    fused, x, both = mf.jit(function), values(4), make()
    assert_close([fused(x, make(), make()), fused(x, both, both), fused(x, make(), make())], [x, x * 2, x])


def test_follows_settings_on_python_modules_and_functions(monkeypatch):
    class Shift(torch.autograd.Function):
        by = 1

        @staticmethod
        def forward(ctx, x):
            return x + Shift.by

    fused, x = mf.jit(lambda x: Shift.apply(x) * getattr(logging, "gain", 1)), values(4)
    assert_close(fused_call(fused, x), x + 1)
    Shift.by = 2
    assert_close(fused_call(fused, x), x + 2)
    monkeypatch.setattr(logging, "gain", 3, raising=False)
    assert_close(fused_call(fused, x), (x + 2) * 3)


def test_follows_the_values_in_a_numpy_array():
    slopes, x = np.array([0.5]), values(4)
    fused = mf.jit(lambda x: functional.leaky_relu(x, float(slopes[0])))
    with one_warning("NumPy array"):
        for slopes[0] in (0.5, 0.25):
            assert_close(fused(x), functional.leaky_relu(x, slopes[0]))


def test_numpy_numbers_stay_numbers():
    with counted() as growth:
        found = mf.jit(lambda x: x.view(np.prod(x.shape)) / np.sqrt(x.shape[1]))(x := values(2, 4))
    assert_close(found, x.view(8) / 2)
    assert (growth.launches, growth.fallbacks) == (1, 0)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if ~np.isnan(float("nan")) else x * 3,
        lambda x: x * ~np.True_,
        lambda x: x.long() * np.True_,
        lambda x: x * (np.True_ + np.True_),
        lambda x: x * ~(np.float64(2) > 1),
        lambda x: x * np.float64(-4) ** 0.5,
        lambda x: x * sum([np.float32(2**24), 1, -(2**24)]),
        lambda x: x * ~max(np.False_, np.True_),
        lambda x: x * (2 if isinstance(np.float32(1), float) else 3),
        lambda x: x * torch.tensor([np.log(2)], device=DEVICE),
        lambda x: x * np.sqrt(2 / np.pi),
    ],
)
def test_numpy_scalars_compute_as_in_numpy(function):
    assert_close(fused_call(mf.jit(function), x := values(4)), function(x), equal_nan=True)


def test_a_numpy_scalar_is_returned_as_one():
    assert mf.jit(lambda x: (x * 2, np.isnan(1.0)))(values(4))[1] is np.False_


def test_a_mode_set_inside_leaves_the_others_guarded():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.dropout = nn.Dropout(1.0), nn.Dropout(1.0)

        def forward(self, x):
            self.frozen.eval()
            return self.dropout(self.frozen(x)) + 1

    model, x = Model(), values(4)
    fused = mf.jit(model)
    for training in (True, False, True):
        model.train(training)
        assert_close(fused_call(fused, x), x * (not training) + 1)
        assert not model.frozen.training


def test_set_up_runs_once_and_a_counter_counts():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.ready, self.step = False, 0
            self.register_buffer("shift", torch.zeros(4, device=DEVICE))

        def forward(self, x):
            global CALLS
            if not self.ready:
                self.shift.copy_(x)
                self.ready = True
            self.step += 1
            CALLS += 1
            return (x - self.shift) * self.step

    model, calls = Model(), CALLS
    fused = mf.jit(model)
    for step in range(1, 9):
        x = values(4, seed=step)
        assert_close(fused_call(fused, x), (x - values(4, seed=1)) * step)
        assert (model.step, CALLS) == (step, calls + step)
    assert len(fused._traced._traces) <= 3


def test_a_log_grows_once_a_call_and_stays_fused():
    log = []

    def function(x):
        log.append(y := x * 2)
        return y + 1

    fused, inputs = mf.jit(function), [values(4, seed=seed) for seed in range(8)]
    for x in inputs:
        fused_call(fused, x)
    assert_close(log, [x * 2 for x in inputs])
    assert len(fused._traces) == 2


@pytest.mark.parametrize(
    "read",
    [
        lambda log, _: len(log),
        lambda _, alias: len(alias),
        lambda log, _: (1 if log else 0, not log, isinstance(log, list), hasattr(log, "pop"), log == []),
    ],
)
def test_state_that_outdates_every_trace_runs_unfused(read):
    def function(x, log, alias):
        log.append(x)
        return read(log, alias)

    fused, x, ours, theirs = mf.jit(function), values(4), [], []
    with one_warning("each call changes what it reads"):
        for _ in range(6):
            assert fused(x, ours, ours) == function(x, theirs, theirs)
    assert len(fused._traces) <= 4


def test_filling_a_new_container_outdates_nothing():
    fused = mf.jit(lambda name, out: out.update({name: 1}))
    for name in "abcdef":
        fused(name, out := {})
        assert out == {name: 1}


def test_a_deque_keeps_its_bound():
    def function(x, recent):
        recent.append(x)
        return sum(recent)

    fused, x, recent = mf.jit(function), values(4), collections.deque(maxlen=2)
    with one_warning("maxlen"):
        assert_close([fused(x, recent) for _ in range(3)], [x, x * 2, x * 2])


@pytest.mark.parametrize(
    "function",
    [lambda x: sum([DROPOUT(x) for _ in range(2)]) + 1, torch.no_grad()(lambda x: DROPOUT(x) * 2 + 1)],
)
def test_follows_modules_wherever_they_are_named(function):
    fused, x = mf.jit(function), values(4)
    for training in (True, False):
        DROPOUT.train(training)
        assert_close(fused_call(fused, x), function(x))


def test_a_captured_tensor_may_start_to_require_grad():
    w, x = values(4, seed=1), values(4)
    fused = mf.jit(lambda x: x * w)
    assert not fused(x).requires_grad
    w.requires_grad_()
    assert_close(torch.autograd.grad(fused(x).sum(), w)[0], x)


def test_reads_gradients():
    w = values(4, grad=True)
    clip, step = mf.jit(nn.utils.clip_grad_norm_), mf.jit(lambda w: w * 2 if w.grad is None else w - w.grad)
    assert_close(step(w), w * 2)
    for seed in (1, 2):
        w.grad = 10 * values(4, seed=seed)
        norm = w.grad.norm()
        assert_close([clip([w], 1.0), w.grad.norm().item()], [norm, 1.0])
        assert_close(step(w), w - w.grad)


def test_assigns_data():
    w = nn.Parameter(values(4))

    @mf.jit
    def decay():
        w.data = w.data * 0.5

    for step in (1, 2, 3):
        before = w.detach()
        decay()
        assert_close([w.detach(), before], [values(4) / 2**step, values(4) / 2 ** (step - 1)])


def test_assigns_to_containers_and_attributes():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4, device=DEVICE))

        def forward(self, x, cache):
            cache["sum"] = cache["sum"] + x
            self.total = self.total + x
            self.last = x

    model, x, cache = Total(), values(4), {"sum": torch.zeros(4, device=DEVICE)}
    fused = mf.jit(model)
    for step in (1, 2, 3):
        fused_call(fused, x, cache)
        assert_close([cache["sum"], model.state_dict()["total"]], [x * step] * 2)
        assert model.last is x


def test_seeding_inside_gives_equal_calls():
    def function(x):
        torch.manual_seed(3)
        return x + torch.rand_like(x)

    fused, x = mf.jit(function), values(4)
    with one_warning("in pieces"):
        first, *others = (fused_call(fused, x) for _ in range(3))
    assert all(torch.equal(first, each) for each in others)


@pytest.mark.parametrize("module", [random, np.random])
def test_python_draws_at_each_call(module):
    def function(x):
        return x * module.uniform(0, 1)

    results = []
    with one_warning("in pieces"):
        for f in (mf.jit(function), function):
            module.seed(0)
            results.append([f(values(4)) for _ in range(3)])
    assert_close(*results)


def test_tracing_does_not_show():
    def function(x):
        return x * {4: 2.0, 5: 3.0}[x.shape[0]], isinstance(x.shape[0], int), type(x) is torch.Tensor

    fused = mf.jit(function)
    for rows in (4, 5):
        assert_close(fused_call(fused, values(rows)), function(values(rows)))
    assert mf.jit(lambda x: str(x.shape[0]))(values(4)) == "4"


def test_an_lru_cache_is_filled_and_asked():
    @functools.lru_cache
    def noise(rows):
        return torch.rand(rows, device=DEVICE)

    fused = mf.jit(lambda x: x + noise(x.shape[0]))
    for rows, is_cleared in [(4, False), (4, False), (5, False), (4, True)]:
        if is_cleared:
            noise.cache_clear()
        assert_close(fused(x := values(rows)), x + noise(rows))
        assert_close(fused_call(fused, x), x + noise(rows))
        assert type(noise(rows)) is torch.Tensor


def test_an_lru_cache_misses_at_its_place():
    def run(wrap):
        weight, count = values(2, 2, grad=True), torch.zeros(2, device=DEVICE)
        table = functools.lru_cache(lambda scale: weight @ weight + count * scale)

        def function(x):
            count.add_(1)
            with torch.no_grad(), torch.autocast(DEVICE, enabled=False):
                found = table(scale=3)
            return x * found

        function, results = wrap(function), []
        for step in range(5):
            if step == 3:
                table.cache_clear()
            with torch.autocast(DEVICE):
                results.append(function(values(2)))
        return results, [x.requires_grad for x in results]

    assert_close(run(mf.jit), run(lambda function: function))


def test_an_lru_cache_that_always_misses():
    table = functools.lru_cache(1)(lambda rows: values(rows, 1))
    fused, x = mf.jit(lambda x: x * table(1) * table(2)), values(4)
    with one_warning("keeps missing"):
        for _ in range(3):
            assert_close(fused(x), x * values(1, 1) * values(2, 1))
    assert table.cache_info().misses == 6


@tracers
def test_inference_mode_inside(trace):
    model, x = nn.Linear(4, 4).to(DEVICE), values(2, 4)
    predict = torch.inference_mode()(lambda x: model(x).relu())
    assert_close(fused_call(trace(predict), x), predict(x))
    assert model(x).requires_grad


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast(DEVICE, torch.half)]
)
def test_a_failed_trace_leaves_the_modes_as_they_were(mode):
    def modes():
        torch.autocast_increment_nesting()
        autocast = torch.is_autocast_enabled(DEVICE), torch.get_autocast_dtype(DEVICE)
        return (
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            autocast,
            torch.autocast_decrement_nesting(),
        )

    def function(x):
        with mode():
            return torch.ops.minifuser_tests.untraceable(x) * 2

    before = modes()
    with one_warning("unfused"):
        assert_close(mf.jit(function)(x := values(4)), x * 2)
    assert modes() == before
    gc.collect()
    assert modes() == before


def test_messages_come_once_a_call(capsys, caplog):
    logger = logging.getLogger("tests.jit")

    def function(x):
        print("rows", x.shape[0], f"of {x.shape[1]}", end=";")
        logger.warning("scale %s", 2)
        warnings.warn("careful", stacklevel=1)
        return x * 2

    fused = mf.jit(function)
    for rows in (2, 3):
        with pytest.warns(UserWarning, match="careful") as seen:
            fused_call(fused, values(rows, 4))
        assert not any(str(x.message).startswith("jit ") for x in seen)
    assert capsys.readouterr().out == "rows 2 of 4;rows 3 of 4;"
    assert [x.getMessage() for x in caplog.records if x.name == logger.name] == ["scale 2"] * 2


def test_a_message_shows_a_tensor_as_it_was(capsys):
    def function(x):
        print(y := x + 1)
        return y.mul_(2)

    with one_warning("written later"):
        mf.jit(function)(x := values(4))
    assert capsys.readouterr().out == f"{x + 1}\n"


def test_what_is_around_a_graph_break_is_fused():
    seen = []

    @torch.compiler.disable
    def note(x):
        seen.append(x)

    def function(x):
        note(y := x * 2)
        return y + 1

    fused, x = mf.jit(function), values(4, grad=True)
    with one_warning("in pieces"), counted() as growth:
        assert_close([fused(x), fused(x)], [x * 2 + 1] * 2)
    assert (len(seen), growth.launches) == (2, 4)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [(3, ValueError, "odd"), (6, RuntimeError, "must match"), (2, AssertionError, "short")],
)
def test_errors_come_out_as_in_eager(bad, error, message):
    state, w = {"calls": 0}, values(4)

    def function(x):
        state["calls"] += 1
        if x.shape[0] % 2:
            raise ValueError("odd")
        if x.shape[0] < 4:
            raise AssertionError("short")
        return x * w

    fused = mf.jit(function)
    with pytest.raises(error, match=message) as caught:
        fused(values(bad))
    assert type(caught.value) is error
    assert_close(fused_call(fused, w), w * w)
    assert state["calls"] == 2


def test_warns_of_many_traces_and_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(sys.modules["minifuser.tracing.jit"], "MANY_TRACES", 3)
    monkeypatch.setattr(sys.modules["minifuser.tracing.jit"], "MAX_TRACES", 2)
    fused = mf.jit(lambda x, name: name * 2)
    with one_warning("3 times"):
        assert [fused(values(4), name) for name in "abcda"] == ["aa", "bb", "cc", "dd", "aa"]
    assert len(fused._traces) == 2


def test_traces_die_with_their_function():
    model = Scale(values(4))
    fused = mf.jit(model)
    fused(values(4, grad=True))
    (graph,) = (x for name, x in fused._traced._traces[0]._scope.items() if name.startswith("__compiled"))
    watched = [weakref.ref(x) for x in (model, model.by, graph)]
    del model, fused, graph
    gc.collect()
    assert [x() for x in watched] == [None] * 3


def test_leaves_dynamo_as_it_was():
    settings = torch._dynamo.config.get_config_copy()
    fused = mf.jit(lambda x: x * 2)
    fused(x := values(4))
    assert torch._dynamo.config.get_config_copy() == settings
    assert not vars(x)
    torch._dynamo.reset()
    assert_close(fused_call(fused, x), x * 2)


def test_a_module_may_be_reached_twice():
    norm, x = nn.LayerNorm(8).to(DEVICE), values(4, 8, grad=True)
    model = nn.Sequential(norm, norm)
    assert_close(*[(y := f(x), torch.autograd.grad(y, norm.weight, x)) for f in (mf.jit(model), model)])


def test_a_lazy_module_is_set_up():
    model, x = nn.Sequential(nn.LazyLinear(4, device=DEVICE), nn.ReLU()), values(2, 4)
    assert_close(fused_call(mf.jit(model), x), model(x))


def test_hooks_run_once_a_call():
    model, x, calls = nn.Sequential(Scale(2)), values(4), collections.Counter()
    fused = mf.jit(model)
    fused(x)
    outer = model.register_forward_hook(lambda *_: calls.update(["outer"]))
    inner = model[0].register_forward_hook(lambda _module, _inputs, y: y + 1)
    assert_close(fused_call(fused, x), x * 2 + 1)
    inner.remove()
    outer.remove()
    assert_close(fused_call(fused, x), x * 2)
    assert calls == {"outer": 1}


class Overriding(Scale):
    moves = 0

    def __call__(self, x):
        return super().__call__(x) + 1

    def get_extra_state(self):
        return self.by

    def set_extra_state(self, state):
        self.by = state

    def state_dict(self, *args, **kwargs):
        found = super().state_dict(*args, **kwargs)
        self.saved = True
        return found

    def _apply(self, *args):
        self.moves += 1
        return super()._apply(*args)

    def train(self, mode=True):
        return super().train(False)


def test_overridden_methods_count():
    model, x = Overriding(2), values(4)
    model.register_forward_hook(lambda _module, _inputs, y: y * 3)
    parent = nn.Sequential(fused := mf.jit(model))
    assert_close(fused_call(parent, x), x * 6 + 1)
    assert parent.state_dict() == {"0._extra_state": 2}
    parent.load_state_dict({"0._extra_state": 4})
    assert_close([fused_call(f, x) for f in (copy.deepcopy(fused), mf.jit(parent))], [x * 12 + 1] * 2)
    assert parent.float().train()[0] is fused.train() is fused.to(DEVICE)
    assert (model.saved, model.moves, model.training) == (True, 2, False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_see_pytorch_ops():
    fused, x = mf.jit(lambda x: functional.relu(x) * 2), values(4)
    fused(x)
    for traced in (torch.jit.trace(lambda x: fused(x), x), torch.fx.symbolic_trace(lambda x: fused(x))):
        assert_close(traced(-x), (-x).relu() * 2)
