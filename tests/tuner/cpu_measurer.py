"""Whole sweeps on the CPU."""

from contextlib import nullcontext

from dispatch.backends import Call
from tests.dispatch import stand_in
from tests.tuner.cpu_racer import compare_in_torch
from tests.tuner.synthetic import ENVIRONMENT
from tuner.measure import Measurer
from tuner.sweep import hardware

KERNEL_US, TORCH_US = 2.0, 10.0


class CpuMeasurer(Measurer):
    """Races with the real cases and checks. Every GEMM of ours takes KERNEL_US, and the baseline takes TORCH_US."""

    environment = ENVIRONMENT

    def __init__(self, racer):
        self.racer, racer.timer.time_us = racer, self.time_us
        racer.timer.l2_bytes = 1  # for the fewest copies

    def time_us(self, graph):
        stand_in.launched.clear()
        graph.gemm(graph.steps[0])
        return KERNEL_US if any(isinstance(each, Call) for each in stand_in.launched) else TORCH_US

    def race(self, problem, configs, rounds):
        return self.racer.race(problem, configs, rounds)


def measure_on_cpu(racer, monkeypatch):
    """Make `tuner sweep` use a `CpuMeasurer`."""
    compare_in_torch(monkeypatch)
    gpu = hardware.Hardware([CpuMeasurer(racer)])
    monkeypatch.setattr(hardware, "open_hardware", lambda *_, **__: nullcontext(gpu))
