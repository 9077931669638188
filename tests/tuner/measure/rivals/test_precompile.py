"""The rivals' kernels are compiled in real processes. Only the last test has a GPU, and a real rival."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import pytest

from dispatch.cuda import driver
from tests.builders import H100
from tests.tuner.synthetic import ENVIRONMENT, no_gpu
from tuner.measure.builder import Builder
from tuner.measure.cases.dense.tensors import PoolKey, TensorPool, blank_blocks
from tuner.measure.live import LiveMeasurer
from tuner.measure.rivals import precompile
from tuner.measure.rivals.installed import installed_engines
from tuner.measure.rivals.precompile import RivalBuilder
from tuning_tables import Op, Problem

CARD = driver.Gpu(1, "h200", "h200", H100, "u1")
BLOCK = Problem(Op.FP8_BLOCK, 64, 512, 256)


def note_build(path, index, problem):
    with path.open("a") as file:
        print(index, problem.op, problem.m, problem.n, file=file)
    if problem.m == 8:
        raise RuntimeError("nvcc is missing")
    if problem.m == 4096:
        time.sleep(600)


@pytest.fixture
def host(tmp_path, monkeypatch):
    def describe(cores, mode, mebibytes, engines=("vllm",)):
        (tool := tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\necho 'GPU-u0, Default, 80000'\necho 'GPU-u1, {mode}, {mebibytes}'\n"
        )
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        monkeypatch.setattr(precompile, "installed_engines", lambda: dict.fromkeys(engines))
        monkeypatch.setattr(precompile, "find_spec", lambda _: None)

    return describe


def test_each_block_gemm_that_a_measurer_expects_is_built_once_and_nothing_waits_for_it(host, tmp_path):
    host(3, "Default", 80000)
    (built := tmp_path / "built").touch()
    others = set(multiprocessing.active_children())
    expected = [
        BLOCK._replace(m=8),
        BLOCK._replace(op=Op.FP8_ROW, m=16),
        BLOCK._replace(op=Op.MOE_FP8_BLOCK, m=32),
        BLOCK,
        BLOCK._replace(op=Op.GATED_FP8_BLOCK),
        BLOCK._replace(op=Op.GATED_FP8_BLOCK, n=1024),
        BLOCK._replace(m=4096),
    ]
    with (
        closing(Builder(H100)) as builder,
        closing(RivalBuilder(CARD, partial(note_build, built))) as rivals,
        closing(LiveMeasurer(1, ENVIRONMENT, builder, factory=no_gpu, rival_builder=rivals)) as measurer,
    ):
        for problem in expected:
            measurer.expect(problem, [])
        deadline = time.monotonic() + 120
        while "4096 512" not in built.read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
    sizes = ("8 512", "64 512", "64 1024", "4096 512")
    assert built.read_text().splitlines() == [f"1 fp8_block {each}" for each in sizes]
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize(
    ("facts", "workers"),
    [
        ((16, "Default", 80000), 5),
        ((200, "Default", 80000), 8),
        ((16, "Default", 17000), 2),
        ((16, "Default", 9000), 0),
        ((16, "Default", "[N/A]"), 0),
        ((16, "Exclusive_Process", 80000), 0),
        ((2, "Default", 80000), 0),
        ((16, "Default", 80000, ()), 0),
    ],
)
def test_helpers_leave_the_races_their_cores_and_their_gpu(host, facts, workers):
    host(*facts)
    assert precompile._worker_count(CARD) == workers


@pytest.mark.parametrize("m", [1, 6, 64])
def test_blank_tensors_lie_as_those_of_a_race(m):
    def layouts(case):
        tensors = (case.a, case.weights[0], case.scale_a, case.scale_w, case.d)
        return [(each.shape, each.stride(), each.dtype) for each in tensors]

    problem = Problem(Op.FP8_BLOCK, m, 320, 384)
    raced = TensorPool(PoolKey.of(problem), 1 << 16, "cpu").tensors(problem)
    assert layouts(blank_blocks(problem, "cpu")) == layouts(raced)


RACE_AFTER_BUILDING = """
import os, pathlib
from tuner.measure.racer import Racer
from tuner.measure.rivals.precompile import build_bucket
from tuning_tables import Op, Problem, TorchConfig

def kernels():
    return set(pathlib.Path(os.environ["DG_JIT_CACHE_DIR"]).rglob("*.cubin"))

top = Problem(Op.FP8_BLOCK, 64, 512, 256)
build_bucket(0, top)
built, racer = kernels(), Racer(0)
for m in (64, 63, 48, 33):
    (outcome,) = racer.race(top._replace(m=m), [TorchConfig()], 2)
    assert "vllm/deep_gemm" in outcome.rivals_us
assert built and kernels() == built, (built, kernels())
"""


@pytest.mark.gpu
@pytest.mark.skipif("vllm" not in installed_engines(), reason="needs vLLM")
def test_races_in_a_built_bucket_compile_no_rival(tmp_path):
    if driver.gpu(0).limits.arch != 90:
        pytest.skip("DeepGEMM needs Hopper")
    environment = os.environ | {"DG_JIT_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", RACE_AFTER_BUILDING], env=environment, check=True, timeout=300)
