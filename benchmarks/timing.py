"""Device time, from a CUDA graph that calls a function on rotating inputs."""

import itertools
import math
import statistics

import torch

ROTATED_BYTES = 300e6  # several times the L2 cache, so that every call reads from memory
MAX_CALLS = 64


def total_bytes(tensors):
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def rotation(make_inputs, call_bytes):
    return [make_inputs() for _ in range(min(MAX_CALLS, max(2, math.ceil(ROTATED_BYTES / call_bytes))))]


class Timer:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.pool = torch.cuda.graph_pool_handle()
        self.latest = None  # keeps the pool alive

    def release_memory(self):
        self.pool, self.latest = torch.cuda.graph_pool_handle(), None
        torch.cuda.empty_cache()

    def microseconds(self, function, input_sets, replays=15):
        """The median replay over the number of calls. `function` must have run before."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool)
            try:
                outputs = [function(*inputs) for inputs in input_sets]  # kept, so that they rotate too
            finally:
                graph.capture_end()
            self.latest = graph
            events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
            graph.replay()
            graph.replay()
            for event in events:
                graph.replay()
                event.record()
        self.stream.synchronize()
        del outputs
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return statistics.median(times) * 1e3 / len(input_sets)

    def copy_microseconds(self, call_bytes):
        """Of a plain one-in, one-out kernel that moves `call_bytes` in all."""
        input_sets = rotation(lambda: [torch.randn(call_bytes // 32 * 4, device="cuda")], call_bytes)
        torch.neg(*input_sets[0])
        return self.microseconds(torch.neg, input_sets)
