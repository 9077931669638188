"""The plugins against the engines' own code, on the CPU. `.ci/engines` makes the Pythons that these variables name."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from dispatch.integrations import sglang, vllm

LOOPBACK_ONLY = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
PARTS = ("", "_experts", "_fusion", "_lora")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("engine", "tests"),
    [
        (engine, tests)
        for engine in ("vllm", "sglang")
        for tests in (*(f"inside_{engine}{part}.py" for part in PARTS), "engine_configs.py")
    ]
    + [
        ("vllm", "inside_vllm_families.py"),
        ("vllm", "inside_vllm_uncompiled.py"),
        ("vllm", "inside_vllm_bench.py"),
        ("vllm", "inside_vllm_precision.py"),
        ("vllm", "inside_vllm_graphs.py"),
        ("vllm", "inside_vllm_expert_rivals.py"),
    ],
)
def test_inside_the_engine(engine, tests, tmp_path):
    """Its newest and oldest releases run side by side."""
    variables = [f"TEST_{age}{engine.upper()}_PYTHON" for age in ("", "OLDEST_")]
    if not (given := [each for each in variables if os.environ.get(each)]):
        pytest.skip(f"needs {' or '.join(variables)}")
    environment = os.environ | LOOPBACK_ONLY | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(variable):
        options = ["-q", "--tb=short", f"--basetemp={tmp_path / variable}", Path(__file__).with_name(tests)]
        command, threads = [os.environ[variable], "-m", "pytest", *options], {"OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=environment | threads, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor() as pool:
        failed = [each for each in pool.map(run, given) if each.returncode]
    assert not failed, "\n".join(f"{each.args[0]}:\n{(each.stdout + each.stderr)[-8000:]}" for each in failed)


@pytest.mark.parametrize(("engine", "register"), [("vllm", vllm.register), ("sglang", sglang.register)])
def test_a_release_with_no_hooks_gets_one_warning(engine, register, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, engine, ModuleType(engine))
    import_module(f"dispatch.integrations.{engine}.hooks").install.cache_clear()
    register()
    assert not caplog.records
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    register(), register()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "leaves it unchanged" in caplog.text
