"""Runs inside a network namespace: starts a Ray cluster, sweeps on it from the recording, and kills a worker."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tuner.measure.cluster import open_cluster
from tuner.measure.replay import ReplayMeasurer
from tuner.search.scope import Scope
from tuner.sweep.hardware import Hardware
from tuner.sweep.job_runner import SweepSettings
from tuner.sweep.jobs import plan_jobs
from tuner.sweep.sweep import Sweep
from tuner.workloads import from_model
from tuning_tables import Index, Op, find_table

HOME = Path.home()


def open_recording():
    """Of the cluster's three GPUs, the last is of another kind."""
    import ray

    (gpu,) = map(int, ray.get_gpu_ids())
    with (HOME / f"gpu{gpu}").open("x") as file:  # which fails if two workers get one GPU
        file.write(str(os.getpid()))
    return ReplayMeasurer.shipped("h200" if gpu == 2 else "h100-sxm"), []


def kill_a_worker_midway(_):
    if len(sweep.finished) == 3:
        os.kill(int((HOME / "gpu0").read_text()), signal.SIGKILL)


head = [
    Path(sys.executable).with_name("ray"),
    "start",
    "--head",
    "--node-ip-address=127.0.0.1",
    "--port=6379",
    "--num-gpus=3",
]
head += ["--num-cpus=1", "--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
subprocess.run(head, check=True)
measurers = open_cluster("127.0.0.1:6379", "h100", 8, open_recording)
assert [each.environment.device for each in measurers] == ["h100-sxm"] * 2
shapes = from_model("llama-8b-fp8", ops=[Op.FP8_ROW]).shapes
sweep = Sweep(plan_jobs(shapes, [8, 16, 64, 256]), Hardware(measurers), SweepSettings("mine", Scope(("sm90",))), HOME)
sweep.run(None, kill_a_worker_midway)
index = Index([find_table(str(sweep.path))], "h100")
assert len(sweep.finished) == sweep.tasks == 16
assert all(index.lookup(m, each.n, each.k, each.op).hit for each in shapes for m in (8, 16, 64, 256))
print("every bucket is tuned")
