"""Sweeps on a Ray cluster."""

import os
import secrets
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.tuner.synthetic import ENVIRONMENT
from tuner.measure.cluster import RayMeasurer
from tuner.measure.measurer import GpuLostError
from tuning_tables import Op, Problem, TorchConfig

# Ray's head asks cloud metadata addresses who it is, so it gets a network with only loopback. With a process
# namespace too, all of its processes end when the script does.
SEALED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SEALED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def can_seal():
    try:
        return subprocess.run([*SEALED, "true"], capture_output=True, check=False).returncode == 0
    except OSError:
        return False


@pytest.mark.parametrize("kind", ["OutOfMemoryError", "NodeDiedError", "WorkerCrashedError", "RayActorError"])
def test_however_ray_loses_a_worker_its_jobs_can_go_to_another(monkeypatch, kind):
    ray = pytest.importorskip("ray")
    error = getattr(ray.exceptions, kind)
    monkeypatch.setattr(ray, "get", Mock(side_effect=error("planted") if kind.startswith(("Out", "Node")) else error()))
    with pytest.raises(GpuLostError, match=kind):
        RayMeasurer(ray, Mock(), (ENVIRONMENT, True, [])).race(Problem(Op.BF16, 1, 8, 8), [TorchConfig()], 1)


def test_a_sweep_on_a_ray_cluster_outlives_a_worker():
    if not find_spec("ray") or not can_seal():
        pytest.skip("needs Ray, and a network namespace of its own")
    with tempfile.TemporaryDirectory() as home:  # Ray's socket paths must be short
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
        quiet = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        quiet |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | quiet
        command = [*SEALED, sys.executable, "-P", Path(__file__).with_name("on_ray_cluster.py")]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert (run.returncode, "every bucket is tuned" in run.stdout) == (0, True), run.stderr[-3000:]
