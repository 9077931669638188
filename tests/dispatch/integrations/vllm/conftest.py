"""Fixtures for the tests inside vLLM's Python. The project's own Python reads this too, so they import vLLM late."""

import logging

import pytest


@pytest.fixture(autouse=True)
def enabled_plugin(monkeypatch, tmp_path, caplog):
    """Turns the plugin on, with the CPU standing in for our launches."""
    import torch
    from vllm import envs

    from dispatch.integrations.vllm import graph_sizes, hooks
    from tests.dispatch import stand_in

    stand_in.install(monkeypatch)
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    monkeypatch.setenv("DISPATCH_FUSION", "0")  # fusion has tests of its own
    monkeypatch.setattr(graph_sizes, "_HOST_BOUND_BELOW", 0)  # a CPU has no CUDA graphs, so compile as if inside one
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(hooks, "_log", logging.getLogger("plugin"))  # vLLM keeps its own loggers from caplog
    caplog.set_level(logging.INFO, "plugin")
    envs.environment_variables.pop("DISPATCH_ENABLE", None)
    with torch.no_grad():
        yield


@pytest.fixture
def flashinfer(monkeypatch):
    """Makes vLLM choose FlashInfer for block FP8, as it does with a CUDA toolkit."""
    from tests.dispatch.integrations.vllm import vllm_on_cpu

    for module in (vllm_on_cpu.fp8_kernels.flashinfer, vllm_on_cpu.vllm_flashinfer):
        monkeypatch.setattr(module, "is_flashinfer_fp8_blockscale_gemm_supported", lambda: True)
