"""A simulated sweep on one worker and on two: `python benchmarks/two_workers.py`.

No GPU takes part. Each race sleeps as long as it took when it was recorded, so this shows only how work is shared out.
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tuner.measure.replay import ReplayMeasurer
from tuner.search.scope import Scope
from tuner.sweep.hardware import Hardware
from tuner.sweep.job_runner import SweepSettings
from tuner.sweep.jobs import plan_jobs
from tuner.sweep.sweep import Sweep
from tuner.workloads import from_model


def seconds(workers: int) -> float:
    sys.setswitchinterval(0.0005)  # as the `tuner` command does
    with tempfile.TemporaryDirectory() as home:
        os.environ["DISPATCH_HOME"] = home
        hardware = Hardware([ReplayMeasurer.shipped("h100-sxm", pace=1) for _ in range(workers)])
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
