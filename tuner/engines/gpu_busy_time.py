"""How long a worker's GPU is busy. Where the host limits a step, only this shows what faster kernels save."""

import math
from collections.abc import Iterable

from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_running: list[profile] = []


def start_profile(_: object = None) -> None:
    """Start recording the GPU's activity in this process."""
    _running.append(profile(activities=[ProfilerActivity.CUDA]))
    _running[-1].start()


def end_profile(_: object = None) -> float:
    """Return the seconds since `start_profile` in which a kernel or a copy ran, or 0 if profiling is not allowed."""
    profiler = _running.pop()
    profiler.stop()
    on_gpu = (event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA)
    return covered((each.start, each.end) for each in on_gpu) / 1e6


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the time that some spans cover. Dependent launches and side streams overlap, and count once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
