"""Fusions compiled as far as their bodies, for tests that need no kernel."""

import torch

import minifuser as mf
from minifuser.compiler.pipeline import build_program
from minifuser.ir import primitives
from minifuser.scheduler.device import TINY
from minifuser.scheduler.heuristics import pick_schedule
from minifuser.specialize.signature import Context, describe
from tests.support import build


def program_of(fused, inputs):
    signature = describe(inputs, ()), Context(inputs[0].device, frozenset())
    return build_program(build(fused, inputs), signature, TINY, pick_schedule, mf.Options())


def _every_primitive(x, picks, seed, scale):
    rows, width = x.shape
    noise = primitives.random(x.shape) + primitives.seeded_random(seed, x.shape)
    flat = primitives.reshape(primitives.permute(x, (1, 0)), (rows * width,))
    return (
        mf.sum((x * (scale * 2) + noise).to(torch.bfloat16) * primitives.iota(width), 1) / width,
        primitives.cat(x[1:], x * x, dim=0),
        primitives.gather(x, picks, 1),
        primitives.gather(primitives.expand(x[0, 0], x.shape), picks, 1),
        flat,
        primitives.scatter(x, picks, x[:, :3], 1, True),
        primitives.argsort(picks[:, 0]),
        mf.cumsum(x, 1),
    )


EVERY_PRIMITIVE = (
    _every_primitive,
    [torch.ones(5, 6), torch.zeros(5, 3, dtype=torch.int64), torch.tensor(1), 0.5],
)
