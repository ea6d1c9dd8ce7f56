"""Times launch plans on a GPU. It leaves the caller's tensors, random state and counts as they were."""

import statistics
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minifuser.counters import counts
from minifuser.devices.base import Device
from minifuser.devices.capture import capture
from minifuser.runtime.inputs import byte_reach
from minifuser.runtime.launch import Plan
from minifuser.specialize.signature import VECTOR_BYTES

MAX_CALLS = 16  # in one replay, each on inputs of its own
CACHE_FILLS = 4  # by those inputs, so that each call reads from memory
REPLAYS = 7


def can_time(device: Device) -> bool:
    return device.torch_device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def time_plans(
    plans: Sequence[Plan], inputs: Sequence[Any], written: Container[int], device: Device
) -> list[float]:
    """The median microseconds of each. They take turns, so that a change of clocks reaches all alike."""
    gpu, launches = device.torch_device, counts.launches
    with torch.no_grad(), torch.cuda.device(gpu), torch.random.fork_rng([gpu], device_type="cuda"):
        cache = torch.cuda.get_device_properties(gpu).L2_cache_size
        calls = [[_twin(x) if n in written else x for n, x in enumerate(inputs)]]
        size = sum(byte_reach(x) for x in (*inputs, *plans[0](calls[0])) if isinstance(x, Tensor))
        calls += [
            list(map(_twin, inputs)) for _ in range(min(MAX_CALLS - 1, CACHE_FILLS * cache // (size + 1)))
        ]
        pool = torch.cuda.graph_pool_handle()
        graphs = [capture(partial(_call_each, plan, calls), gpu, pool)[0] for plan in plans]
        turns = [[_replay(graph) for graph in graphs] for _ in range(1 + REPLAYS)][1:]
        turns[-1][-1][1].synchronize()
    counts.launches = launches
    medians = (
        statistics.median(start.elapsed_time(end) for start, end in each) for each in zip(*turns, strict=True)
    )
    return [milliseconds * 1e3 / len(calls) for milliseconds in medians]


def _call_each(plan: Plan, calls: list[list[Any]]) -> list[list[Tensor]]:
    """The results are kept, so that they take turns too."""
    return [plan(inputs) for inputs in calls]


def _replay(graph: Any) -> tuple[Any, Any]:
    """The first run keeps the GPU busy, so that the host's delays are not timed."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    return start, end


def _twin(x: Any) -> Any:
    """A copy with the same strides and alignment."""
    if not (isinstance(x, Tensor) and x.is_cuda and x.numel()):
        return x
    offset, length = x.data_ptr() % VECTOR_BYTES // x.itemsize, byte_reach(x) // x.itemsize
    memory = x.new_empty(offset + length)
    memory[offset:] = x.as_strided((length,), (1,))
    return memory.as_strided(x.shape, x.stride(), offset)
