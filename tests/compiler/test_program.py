"""A compiled program is plain data."""

import pickle

import torch
from torch.testing import assert_close

import minifuser as mf
from minifuser.runtime.executor import Executor, open_device
from minifuser.runtime.launch import LoadedProgram
from tests.support import build, randn, to_device


def formula(ops, x, scale):
    centred = x - ops.mean(x, 0, keepdim=True)
    return ops.softmax(centred * scale, 1), ops.sum(centred * centred, 0)


def test_a_pickled_program_runs_without_its_fusion():
    examples = [to_device(randn(24, 40)), 0.5]
    executor = Executor(build(lambda *x: formula(mf, *x), examples), mf.Options())
    saved = pickle.dumps(executor.call_for(examples).runtime.loaded.program)
    assert b"minifuser.ir" not in saved and b"minifuser.lowering.body" not in saved

    program = pickle.loads(saved)
    bind, inputs = program.guards.compile(), [to_device(randn(20, 40, seed=1)), 2.0]
    plan = LoadedProgram(program, open_device(inputs[0].device)).plan(bind(executor.signature(inputs)))
    assert_close(plan(inputs), list(formula(torch, *inputs)))
    assert bind(executor.signature([to_device(randn(40, 24).t()), 2.0])) is None
