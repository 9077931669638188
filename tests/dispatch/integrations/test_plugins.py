"""The plugins against the engines' own code, on the CPU. `.ci/engines` makes the Pythons that these variables name."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from dispatch import vllm_plugin
from dispatch.integrations.vllm import hooks

LOOPBACK_ONLY = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("variable", "tests"),
    [("TEST_VLLM_PYTHON", "inside_vllm.py"), ("TEST_OLDEST_VLLM_PYTHON", "inside_vllm.py")],
)
def test_inside_the_engine(variable, tests, tmp_path):
    if not (python := os.environ.get(variable)):
        pytest.skip(f"needs {variable}")
    command = [python, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}", Path(__file__).with_name(tests)]
    environment = os.environ | LOOPBACK_ONLY | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, (run.stdout + run.stderr)[-8000:]


def test_a_vllm_that_does_not_fit_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    for name in ("vllm", "vllm.v1.worker.worker_base"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    hooks.install.cache_clear()
    vllm_plugin.register(), vllm_plugin.register()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "leaves it unchanged" in caplog.text
