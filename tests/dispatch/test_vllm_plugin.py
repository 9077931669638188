"""Against vLLM's own code, on the CPU. TEST_VLLM_PYTHON names a Python that has vLLM and this package."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from dispatch import vllm_plugin


@pytest.mark.parametrize("enabled", ["1", "0"])
def test_inside_vllm(enabled):
    if not (python := os.environ.get("TEST_VLLM_PYTHON")):
        pytest.skip("needs TEST_VLLM_PYTHON")
    environment = os.environ | {"DISPATCH_ENABLE": enabled, "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    script = Path(__file__).with_name("inside_vllm.py")
    run = subprocess.run([python, "-P", script], env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-4000:]
    assert (run.stdout + run.stderr).count("gemm-dispatch serves 4 FP8 layers") == int(enabled)


def test_a_release_that_does_not_fit_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    for name in ("vllm", "vllm.envs", "vllm.model_executor.kernels.linear"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    vllm_plugin._install.cache_clear()
    vllm_plugin.register(), vllm_plugin.register()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "leaves it unchanged" in caplog.text
