"""Running the tuner's commands on a made-up H100, with any engine installed."""

from contextlib import nullcontext
from dataclasses import replace

from dispatch.cuda import driver
from tests.builders import H100
from tests.tuner.synthetic import ENVIRONMENT, SyntheticMeasurer
from tuner.sweep.hardware import Hardware
from tuning_tables.keys import ENGINES
from tuning_tables.rivals import OWN_KERNEL_OPS, raced_rivals


class EngineMeasurer(SyntheticMeasurer):
    """Each engine among its versions races, in the ops where it has kernels of its own."""

    def __init__(self, **versions):
        super().__init__(lambda _: 1e6)
        self.engine_us, self.missing = 1e5, set()
        self.install(**versions)

    def install(self, **versions):
        self.environment = replace(ENVIRONMENT, versions={**ENVIRONMENT.versions, **versions})

    def race(self, problem, configs, rounds, announce=None):
        engines = [each for each in ENGINES if each in self.environment.versions and problem.op in OWN_KERNEL_OPS]
        names = {name for each in engines for name in raced_rivals(each, problem.weight, problem.m)} - self.missing
        times = dict.fromkeys(sorted(names), self.engine_us)
        return [outcome._replace(rivals_us=times) for outcome in super().race(problem, configs, rounds)]


def plug_in(monkeypatch, measurer):
    monkeypatch.setattr("tuner.measure.gpus.usable_gpus", lambda: [driver.Gpu(0, "H100", "h100-sxm", H100, "")])
    monkeypatch.setattr("tuner.sweep.hardware.open_hardware", lambda *_, **__: nullcontext(Hardware([measurer])))
    return measurer
