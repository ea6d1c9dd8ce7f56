"""`python -m minifuser demo`."""

import subprocess
import sys

import pytest

from minifuser import demo
from minifuser.__main__ import main
from tests.support import DEVICE, ROOT


def test_the_demo_runs_and_says_where(monkeypatch):
    monkeypatch.delenv("MINIFUSER_EMULATE", raising=False)
    command = [sys.executable, "-m", "minifuser", "demo", "--shape", "2", "3", "5", "67"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("host emulator" in result.stdout) == (DEVICE == "cpu")
    for phrase in ("compiled with NVRTC", "schedule", "registers", "heuristic lookup"):
        assert result.stdout.count(phrase) == 2
    assert result.stdout.count(" ok\n") == 6


def test_a_wrong_result_fails_the_demo(monkeypatch, capsys):
    monkeypatch.setattr(demo, "TOLERANCE", 0)
    assert main(["demo", "--shape", "2", "3", "5", "67"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("arguments", "message"), [([], "required"), (["demo", "--shape", "0"], "positive")])
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
