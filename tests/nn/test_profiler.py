"""benchmarks/layer_norm.py checks what it times."""

import torch

from benchmarks import layer_norm

SMALL = ["--nbatch", "10", "--nchannel", "1024", "--nrepeat", "1", "--implementation"]


def test_right_implementations_pass(capsys):
    assert layer_norm.main([*SMALL, "minifuser", "ln_fwd"]) == 0
    assert capsys.readouterr().out.count(" ok, errors: y ") == 2


def test_a_wrong_implementation_fails(monkeypatch, capsys):
    monkeypatch.setitem(
        layer_norm.IMPLEMENTATIONS, "wrong", lambda width, eps: torch.nn.LayerNorm(width, 0.1)
    )
    assert layer_norm.main([*SMALL, "wrong"]) == 1
    assert "WRONG" in capsys.readouterr().out
