"""The first start's sweep on a made-up GPU, as the plugin's child process. TEST_STARTUP says how it goes wrong."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

from tests.tuner.synthetic import SyntheticMeasurer
from tuner import startup
from tuner.measure.measurer import GpuBusyError, MeasureError
from tuner.measure.rivals import installed
from tuner.sweep import hardware
from tuning_tables.rivals import engine_in

MODE = os.environ.get("TEST_STARTUP", "")


class Measurer(SyntheticMeasurer):
    def __init__(self):
        super().__init__(torch_us=lambda problem: 1e4)

    def race(self, problem, configs, rounds, announce=None):
        if problem.m > 8 and MODE:
            time.sleep(1)  # so that the first bucket is on disk
            self._go_wrong(problem)
        names = [name for name in installed.rival_names(problem) if engine_in(name) and MODE != "unraced"]
        rivals_us = dict.fromkeys({*names} - {os.environ.get("TEST_BROKEN_RIVAL")}, 2e4) or None
        return [each._replace(rivals_us=rivals_us) for each in super().race(problem, configs, rounds)]

    def _go_wrong(self, problem):
        if MODE == "crash":
            print("the driver has gone", flush=True)
            os._exit(11)
        if MODE == "hang":
            time.sleep(600)
        if MODE == "busy":
            raise GpuBusyError("another process is using the GPU")
        if MODE == "memory":
            raise MeasureError(f"{problem}: it does not fit")

    def prepare(self, problem, seconds):
        time.sleep(float(os.environ.get("TEST_RIVAL_COMPILES_FOR", "0")))


@contextmanager
def open_hardware(device, *, gpus, races):
    with Path(os.environ["TEST_STARTS"]).open("a") as starts:
        print(os.getpid(), file=starts)
    assert races.alone and "DISPATCH_ENABLE" not in os.environ
    installed.race_only(races.rivals)
    yield hardware.Hardware([Measurer()])


if __name__ == "__main__":
    hardware.open_hardware, startup._USUAL_START_SECONDS = open_hardware, 0
    startup.main()
