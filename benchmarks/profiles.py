"""The kernels that a function launches, from torch's profiler."""

import collections
import math
import re

import torch


class Profile:
    """Of one call of `function`. On the CPU, ATen ops stand in for kernels."""

    def __init__(self, function, device="cuda"):
        kind = device.upper()
        activities = [getattr(torch.profiler.ProfilerActivity, kind)]
        with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
            function()
            torch.get_device_module(device).synchronize()
        self.kernels = [
            x for x in profiler.events() if x.device_type.name == kind and not x.is_user_annotation
        ]

    def microseconds(self, left_out="(?!)"):
        """The sum of kernel times. A kernel that is launched early overlaps the last, which counts once.
        `left_out` is a pattern for names."""
        total, busy_until = 0.0, -math.inf
        for start, end, name in sorted((x.time_range.start, x.time_range.end, x.name) for x in self.kernels):
            total += 0.0 if re.search(left_out, name) else max(0.0, end - max(start, busy_until))
            busy_until = max(busy_until, end)
        return total

    def slowest(self, count=8):
        times = collections.defaultdict(list)
        for kernel in self.kernels:
            times[kernel.name].append(kernel.time_range.elapsed_us())
        ranked = sorted(times.items(), key=lambda item: -sum(item[1]))[:count]
        return [f"{sum(each):9.0f} us {len(each):4} x {_short(name)}" for name, each in ranked]


def _short(name):
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "c10::"):
        name = name.replace(noise, "")
    return name[:130]
