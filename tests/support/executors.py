"""A layer norm in both directions, and ways to run it, for the tests of the runtime and its tools."""

import torch
import torch.nn.functional as F

import minifuser as mf
from tests.support import build, randn, to_device


def norm(x, weight=None, bias=None):
    return mf.layer_norm(x, [0], weight, bias).output


def torch_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def backward(dy, x, weight):
    _, mean, rstd = mf.layer_norm(x, [0])
    return mf.layer_norm_backward(dy, x, [0], mean, rstd, weight, weight)


def torch_backward(dy, x, weight):
    leaves = [leaf.detach().requires_grad_() for leaf in (x, weight, weight)]
    return torch.autograd.grad(torch_norm(*leaves), leaves, dy)


def backward_inputs(rows, width, seed=0):
    shapes = [(rows, width), (rows, width), (width,)]
    return [to_device(randn(*shape, seed=3 * seed + n)) for n, shape in enumerate(shapes)]


def executor_for(fn, inputs, **options):
    return mf.FusionExecutorCache(build(fn, inputs), **options)


def write(value, target):
    target.attrs["fusion"].aliasOutputToInput(value, target)


def capture(executor, inputs):
    executor.runFusionWithInputs(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = executor.runFusionWithInputs(inputs)
    return graph, outputs
