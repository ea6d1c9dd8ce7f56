"""`Options.autotune`."""

import pytest
import torch
import torch.nn.functional as F

import minifuser as mf
from minifuser.runtime import executor as executors
from minifuser.runtime import tuning
from tests.support import build
from tests.support.tracing import check_compiled, counted, values

TUNED = {"autotune": True}


def test_the_winner_is_used_and_stored(monkeypatch, tmp_path, capsys):
    rounds = []

    def first_rival_wins(plans, *_):
        rounds.append(len(plans))
        return [10.0, 5.0 if len(rounds) == 1 else 9.9, *[20.0] * (len(plans) - 2)]

    monkeypatch.setenv("MINIFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 1)
    monkeypatch.setattr(tuning, "can_time", lambda _: True)
    monkeypatch.setattr(tuning, "time_plans", first_rival_wins)
    x = values(8, 512)
    fusion, found = build(lambda x: mf.sum(x, 1), [x]), []
    for options in (None, TUNED, TUNED):
        executor = executors.Executor(fusion, mf.Options(**options or {}))
        torch.testing.assert_close(executor.run([x])[0], x.sum(1))
        found.append(executor.recent.runtime.schedules)
    assert found[0] != found[1] == found[2] and rounds == [2, 2]
    assert capsys.readouterr().err.count("minifuser: tuning minifuser_inner_sum, 8 x 512") == 2


@pytest.mark.gpu
def test_tuning_disturbs_no_tensor_and_no_random_state(capsys):
    def fused(x, total):
        kept = mf.dropout(x, 0.5).output
        fusion.aliasOutputToInput(total + mf.sum(kept, 1), total)
        return kept

    with mf.FusionGuard(mf.Fusion()) as fusion:
        for rank in (2, 1):
            fusion.addInput(mf.makeSymbolicTensor(rank))
        fusion.addOutput(fused(*fusion.inputs))
    x, found = values(512, 1030)[:, 1:], []
    for options in (None, TUNED):
        torch.manual_seed(0)
        total = torch.ones(512, device="cuda")
        with counted() as growth:
            (kept,) = mf.FusionExecutorCache(fusion, options=options).runFusionWithInputs([x, total])
        found.append(
            (kept, total, torch.rand(3, device="cuda"), torch.rand(3), total._version, growth.launches)
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert "minifuser: tuning" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:minifuser runs a graph without")
@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_the_modes(mode):
    def function(x, weight):
        return F.layer_norm(x, [768], weight)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="minifuser", mode=mode)
    for seed in range(3):
        check_compiled(compiled, function, [values(2048, 768, seed=seed, grad=True), values(768, grad=True)])
