"""The plugins against the engines' own code, on the CPU. `.ci/engines` makes the Pythons that these variables name."""

import logging
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from dispatch import vllm_plugin
from dispatch.integrations import sglang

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
    [
        (f"TEST_{age}{engine.upper()}_PYTHON", tests)
        for engine in ("vllm", "sglang")
        for tests in (f"inside_{engine}.py", f"inside_{engine}_experts.py", "engine_configs.py")
        for age in ("", "OLDEST_")
    ],
)
def test_inside_the_engine(variable, tests, tmp_path):
    if not (python := os.environ.get(variable)):
        pytest.skip(f"needs {variable}")
    command = [python, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}", Path(__file__).with_name(tests)]
    environment = os.environ | LOOPBACK_ONLY | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, (run.stdout + run.stderr)[-8000:]


@pytest.mark.parametrize(("engine", "register"), [("vllm", vllm_plugin.register), ("sglang", sglang.register)])
def test_a_release_with_no_hooks_gets_one_warning(engine, register, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, engine, ModuleType(engine))
    import_module(f"dispatch.integrations.{engine}.hooks").install.cache_clear()
    register()
    assert not caplog.records
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    register(), register()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "leaves it unchanged" in caplog.text
