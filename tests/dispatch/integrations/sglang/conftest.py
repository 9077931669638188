"""Fixtures for the tests inside SGLang's Python. The project's Python reads this too, so they import it late."""

import logging
import sys
from importlib.util import find_spec

import pytest

from tests.dispatch.integrations.sglang import scalar_type

if find_spec("sglang") and not find_spec("sgl_kernel"):
    sys.modules["sgl_kernel.scalar_type"] = scalar_type  # before any import of SGLang


@pytest.fixture(autouse=True)
def enabled_plugin(monkeypatch, caplog):
    """Turns the plugin on, with the CPU standing in for our launches."""
    import torch

    from tests.dispatch import stand_in

    stand_in.install(monkeypatch)
    monkeypatch.setenv("DISPATCH_ENABLE", "1")
    monkeypatch.setenv("DISPATCH_FUSION", "0")  # fusion has tests of its own
    caplog.set_level(logging.INFO, "sglang.gemm_dispatch")
    enable_plugin(monkeypatch)
    with torch.no_grad():
        yield


def enable_plugin(monkeypatch):
    from sglang.srt import plugins
    from sglang.srt.layers.quantization import fp8_utils

    from dispatch.integrations.sglang import dense_layers, gemm_replacements

    monkeypatch.setattr(dense_layers, "is_cuda", lambda: True)
    for name in ("fp8_scaled_mm", "w8a8_block_fp8_matmul_deepgemm", "FP8_GEMM_RUNNER_BACKEND"):
        monkeypatch.setattr(fp8_utils, name, getattr(fp8_utils, name, None), raising=False)  # each test starts afresh
    gemm_replacements.attach_block.cache_clear()
    plugins.load_plugins()
