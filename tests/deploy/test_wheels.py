"""The two wheels, installed outside the checkout."""

import json
import os
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.serving import HOST_TOKEN, running_server
from tuner.engines import vllm
from tuner.engines.base import LOOPBACK_ONLY

ROOT = Path(__file__).parents[2]
ON_A_HOST = """
import importlib, importlib.util, pkgutil, torch, dispatch
for module in pkgutil.walk_packages(dispatch.__path__, "dispatch."):
    if "vllm" not in module.name and "sglang" not in module.name:
        importlib.import_module(module.name)
model = torch.nn.Sequential(torch.nn.Linear(128, 128, dtype=torch.bfloat16))
dispatch.patch(model, quantize="fp8")
with torch.inference_mode():
    model(torch.ones(2, 128, dtype=torch.bfloat16))
print(dispatch.lookup(16, 4096, 4096, device="h100").matches[0].entry.location, dispatch.stats().misses)
print([name for name in ("tuner", "optuna", "pandas", "fastapi", "pyarrow") if importlib.util.find_spec(name)])
"""

IN_VLLM = """
from tests.dispatch.integrations.vllm import vllm_on_cpu
import dispatch, vllm.plugins, vllm.v1.worker.worker_base as base
vllm.plugins.load_general_plugins()
print(dispatch.__file__, base.WorkerBase.__init__.__code__.co_filename)
"""


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def test_the_lighter_installs_follow_the_whole_package(server_requirements):
    whole, runtime = project("."), project("deploy/runtime")
    for field in ("version", "license", "requires-python", "entry-points"):
        assert runtime[field] == whole[field]
    offered = {*whole["dependencies"], *whole["optional-dependencies"]["postgres"]}
    assert {*runtime["dependencies"], *server_requirements} <= offered


def test_both_wheels_have_the_licence_and_every_file_of_the_runtime(wheels):
    sources = (path for package in ("dispatch", "tuning_tables") for path in (ROOT / package).rglob("*.*"))
    expected = {str(path.relative_to(ROOT)) for path in sources if path.suffix not in (".pyc", ".lock")}
    for wheel in wheels.values():
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
            described = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
        assert "License-Expression: Apache-2.0" in described
        assert any(name.endswith("/NOTICE") for name in names)
        assert expected - set(names) == set()


def test_the_runtime_alone_dispatches_and_reports_to_a_server(install, tmp_path, cli):
    python = install("deploy/runtime") / "python"
    with running_server(tmp_path) as server:
        variables = {"DISPATCH_TABLES": server.url, "DISPATCH_TOKEN": HOST_TOKEN, "DISPATCH_STARTUP_SECONDS": "60"}
        variables |= {"DISPATCH_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        printed = subprocess.check_output(
            [python, "-c", ON_A_HOST], env=os.environ | variables, cwd=tmp_path, text=True
        )
        reported = json.loads(cli("misses", server.url, "--json").out)
    assert printed.startswith(server.url)
    assert printed.endswith(" 1\n[]\n")
    assert [(miss["op"], miss["n"]) for miss in reported] == [("fp8_row", 128)]


def test_the_whole_wheel_runs_a_sweep(install, tmp_path):
    command = [install(".") / "tuner", "sweep", "--model", "llama-8b-fp8", "--op", "fp8_row", "--m", "16", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}))
    assert (report["buckets"], report["faults"], report["replayed"]) == (4, [], True)


@pytest.mark.parametrize("package", [".", "deploy/runtime"])
def test_vllm_loads_the_plugin_from_the_wheel(wheels, package, tmp_path):
    if not (python := os.environ.get("TEST_VLLM_PYTHON")):
        pytest.skip("needs TEST_VLLM_PYTHON")
    with zipfile.ZipFile(wheels[package]) as archive:
        archive.extractall(tmp_path)
    variables = LOOPBACK_ONLY | vllm.ENVIRONMENT
    variables |= {"DISPATCH_ENABLE": "1", "PYTHONPATH": f"{tmp_path}:{ROOT}", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([python, "-c", IN_VLLM], env=os.environ | variables, cwd=tmp_path, text=True)
    assert printed.endswith(f"{tmp_path}/dispatch/__init__.py {tmp_path}/dispatch/integrations/vllm/patching.py\n")
