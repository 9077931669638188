"""A simulated sweep on one worker and on two: `python benchmarks/two_workers.py`.

No GPU takes part. Each race sleeps as long as it took when it was recorded, so this shows only how work is shared out.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd

from tuner.measure import FINAL_ROUNDS, Outcome
from tuner.measure.cold_l2 import L2_CLEARS, copies_walked
from tuner.measure.replay import ReplayMeasurer
from tuner.search.scope import Scope
from tuner.sweep.hardware import Hardware
from tuner.sweep.job_runner import SweepSettings
from tuner.sweep.jobs import plan_jobs
from tuner.sweep.sweep import Sweep
from tuner.workloads import from_model
from tuning_tables import Config, Problem, TorchConfig
from tuning_tables.devices import KNOWN_PEAKS


class PacedReplay(ReplayMeasurer):
    """A recording whose races run one at a time, and sleep as long as they took on the GPU."""

    def __init__(self, trials: pd.DataFrame) -> None:
        super().__init__(trials)
        self._gpu_lock = threading.Lock()

    def race(self, problem: Problem, configs: Sequence[Config], rounds: int) -> list[Outcome]:
        outcomes = super().race(problem, configs, rounds)
        with self._gpu_lock:
            time.sleep(self._gpu_seconds(problem, outcomes, rounds))
        return outcomes

    def _gpu_seconds(self, problem: Problem, outcomes: Sequence[Outcome], rounds: int) -> float:
        """Return a race's GPU time: the graphs of each config, torch and the control, and the clearing of L2."""
        l2_bytes = self.environment.limits.l2_bytes
        copies = copies_walked(problem.m, problem.op.weight_bytes(problem.n * problem.k), l2_bytes)
        times = [each.time_us for each in outcomes if each.time_us and each.config != TorchConfig()]
        times += [max(each.baseline_us or 0 for each in outcomes)] * (1 + (rounds >= FINAL_ROUNDS))
        clearing_us = L2_CLEARS * l2_bytes / KNOWN_PEAKS[self.environment.device].bytes_per_us
        return sum((rounds + 1) * copies * time_us + rounds * clearing_us for time_us in times) / 1e6


def seconds(workers: int) -> float:
    sys.setswitchinterval(0.0005)  # as the `tuner` command does
    with tempfile.TemporaryDirectory() as home:
        os.environ["DISPATCH_HOME"] = home
        hardware = Hardware([PacedReplay.shipped("h100-sxm") for _ in range(workers)])
        jobs = plan_jobs(from_model("llama-405b-fp8").shapes)
        sweep = Sweep(jobs, hardware, SweepSettings("paced", Scope(("cublaslt", "sm90"))), Path(home))
        sweep.run(None)
    return sweep.seconds


def in_new_process(workers: int) -> float:
    """Time a sweep in a new process, so that it finds nothing that the other sweep cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds, workers).result()


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the `tuner` command does
    two, one = in_new_process(2), in_new_process(1)
    print(f"Simulated: one worker {one:.1f} s, two {two:.1f} s: {one / two:.2f} times as fast")
