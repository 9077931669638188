"""What a process that forks, or is ended by a signal, can rely on."""

import multiprocessing
import subprocess
import sys
import textwrap

import pytest
import torch

import dispatch
from dispatch.cuda import driver
from dispatch.formats.fp8 import fallback
from tuning_tables import Op
from tuning_tables.miss_file import read_misses


def gemm(n):
    dispatch.linear(torch.zeros(4, 64, dtype=torch.bfloat16), torch.zeros(n, 64, dtype=torch.bfloat16))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_pools_worker_leaves_its_misses_however_soon_it_is_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCH_MISS_FILE", str(tmp_path / "misses"))
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, [1]) as pool:  # OpenMP's die in a fork
        pool.map(gemm, [128, 256, 512])
    assert sorted((miss.n, miss.count) for miss in read_misses(tmp_path / "misses").misses) == [
        (128, 1),
        (256, 1),
        (512, 1),
    ]


def test_a_named_device_does_not_start_the_driver(monkeypatch):
    monkeypatch.setattr(driver, "is_started", lambda: False)
    monkeypatch.setattr(driver, "api", lambda: pytest.fail("the driver was started"))
    assert dispatch.lookup(16, 4096, 4096, "fp8_row", "h100").hit
    assert dispatch.warmup(device="l40s").kernels == 0


@pytest.mark.gpu
def test_a_fork_after_a_lookup_and_a_warmup_can_use_the_gpu():
    script = """
        import os, torch, dispatch
        dispatch.lookup(16, 4096, 4096, "fp8_row", "h100")
        dispatch.warmup(device="h100", ops="fp8_row", weights=[(1024, 4096)])
        if not os.fork():
            os._exit(int(torch.ones(3, device="cuda").sum().item() != 3))
        raise SystemExit(os.wait()[1] != 0)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.parametrize(("cuda", "has"), [("12.8", False), ("12.9", True), ("12.10", True), ("13.0", True)])
def test_a_block_scaled_miss_asks_torch_only_where_its_build_can(monkeypatch, cuda, has):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert fallback.torch_has_block_gemm(torch.device("cuda")) == has


@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.float16])
def test_a_bias_of_another_dtype_leaves_that_of_torchs_block_gemm(monkeypatch, bias_dtype):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(fallback, "torch_has_block_gemm", lambda _: True)
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, out_dtype: torch.ones(4, 128, dtype=out_dtype))
    a, b = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((4, 512), (512, 128)))
    operands, bias = (a, b, torch.ones(4, 4), torch.ones(4, 1)), torch.ones(128, dtype=bias_dtype)
    out = fallback.adapted_scaled_mm(Op.FP8_BLOCK, operands, bias, None, torch.bfloat16, False, None)
    torch.testing.assert_close(out, torch.full((4, 128), 2, dtype=torch.bfloat16))
