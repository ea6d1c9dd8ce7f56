"""`mf.nn` under DDP, FSDP2 and DTensor: two processes, gloo on loopback, and the emulator."""

import copy
import datetime
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import minifuser as mf
from tests.support import ROOT, randn

WORLD = 2


def models():
    torch.manual_seed(0)
    theirs = nn.Sequential(
        nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.RMSNorm(8)
    )
    ours = copy.deepcopy(theirs)
    assert len(mf.nn.convert(ours).converted) == 3
    return ours, theirs


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        x, target = randn(2, 16, 8, seed=WORLD * step + dist.get_rank())
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    return model.state_dict()


def train_fused(model):
    before = mf.stats()
    state = train(model)
    assert mf.stats().launches >= before.launches + 3 * 3 * 2
    assert mf.stats().fallbacks == before.fallbacks
    return state


def ddp(mesh):
    ours, theirs = map(nn.parallel.DistributedDataParallel, models())
    assert_close(train_fused(ours), train(theirs))


def fsdp2(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    def whole(state):
        return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in state.items()}

    ours, theirs = models()
    for model in (ours, theirs):
        for module in (model[1], model[3], model[5], model):
            fully_shard(module, mesh=mesh)
    assert_close(whole(train_fused(ours)), whole(train(theirs)))


def dtensor(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

    def step(module, x, dy):
        output = module(x.requires_grad_())
        return output, *torch.autograd.grad(output, [x, *module.parameters()], dy)

    rows = [Shard(0), Shard(1), Replicate()]
    for name, placements in [
        ("LayerNorm", [*rows, Shard(2)]),
        ("RMSNorm", rows),
    ]:  # all that torch's own take
        tensors = randn(4, 6, 8), randn(4, 6, 8, seed=1)
        expected = step(getattr(nn, name)(8), *(x.clone() for x in tensors))
        for placement in placements:
            ours, theirs = (
                step(
                    distribute_module(getattr(namespace, name)(8), mesh),
                    *(distribute_tensor(x, mesh, [placement]) for x in tensors),
                )
                for namespace in (mf.nn, nn)
            )
            assert [x.placements for x in ours] == [x.placements for x in theirs]
            assert_close([x.full_tensor() for x in ours], expected)


SCENARIOS = [ddp, fsdp2, dtensor]


def work(rank, directory):
    """One process. It records the traceback of each scenario, or an empty string."""
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, WORLD, rank)
    mesh, outcomes = dist.init_device_mesh("cpu", (WORLD,)), {}
    for scenario in SCENARIOS:
        try:
            with mf.emulate():
                scenario(mesh)
            outcomes[scenario.__name__] = ""
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
    Path(directory, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_fsdp2_and_dtensor_match_eager(tmp_path):
    """All in one test, since starting the processes takes most of the time."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.nn.test_distributed", str(rank), tmp_path],
            cwd=ROOT,
            env=environment,
        )
        for rank in range(WORLD)
    ]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * WORLD
    finally:
        for process in processes:
            process.kill()
    for rank in range(WORLD):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == [scenario.__name__ for scenario in SCENARIOS]
        if failures := "".join(outcomes.values()):
            pytest.fail(f"rank {rank}:\n{failures}")


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
