"""What tests/tracing/dynamo/test_stored_graphs.py runs in its own process, and then in a fresh one."""

import sys
from pathlib import Path

import torch
from torch.testing import assert_close

import minifuser as mf
from tests.support.tracing import values


def layer(x, weight):
    """Its backward pass calls an op that minifuser defines."""
    return (x @ weight).tanh().cumprod(1)


def check_layer(compiled, trains):
    x, weight = values(4, 8, grad=trains), values(8, 8, seed=1, grad=trains)
    found, expected = compiled(x, weight), layer(x, weight)
    assert_close(found, expected)
    if trains:
        upstream = values(4, 8, seed=2)
        assert_close(*(torch.autograd.grad(y, [x, weight], upstream) for y in (found, expected)))


def settle_attention():
    """On Hopper, a process's first attention reorders torch's kernels for it, and a key covers that order."""
    x = values(1, 1, 8, 8)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)


def check_saved(path, trains):
    with path.open("rb") as file:
        check_layer(torch.compiler.load_compiled_function(file), trains)


if __name__ == "__main__":
    from minifuser.runtime import executor

    torch.set_num_threads(1)  # as in the suite; torch guards it
    del executor.build_program
    settle_attention()
    check_saved(Path(sys.argv[1]) / "inference", trains=False)
    check_saved(Path(sys.argv[1]) / "training", trains=True)
    check_layer(torch.compile(layer, backend="minifuser"), trains=True)
    print(mf.stats().graph_hits)
