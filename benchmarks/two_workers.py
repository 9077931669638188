"""A replayed sweep at its recorded pace, on one worker and on two: `python benchmarks/two_workers.py`."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tuner.measure.replay import ReplayMeasurer
from tuner.search.scope import Scope
from tuner.sweep.campaign import Campaign
from tuner.sweep.job_runner import Settings
from tuner.sweep.jobs import plan_jobs
from tuner.sweep.venue import Venue
from tuner.workloads import from_model


def seconds(workers: int) -> float:
    sys.setswitchinterval(0.0005)  # as the `tuner` command does
    with tempfile.TemporaryDirectory() as home:
        os.environ["DISPATCH_HOME"] = home
        venue = Venue([ReplayMeasurer.shipped("h100-sxm", pace=1) for _ in range(workers)])
        jobs = plan_jobs(from_model("llama-405b-fp8").shapes)
        campaign = Campaign(jobs, venue, Settings("paced", Scope(("cublaslt", "sm90"))), Path(home))
        campaign.run(None)
    return campaign.seconds


def in_new_process(workers: int) -> float:
    """So that neither run finds what the other has cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds, workers).result()


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the `tuner` command does
    two, one = in_new_process(2), in_new_process(1)
    print(f"One worker {one:.1f} s, two {two:.1f} s: {one / two:.2f} times as fast")
