"""The Triton kernel with no GPU: its PTX for Ada, and its results under Triton's interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch

from dispatch.backends import get_backend
from dispatch.backends.triton.launch import grids, numbers
from dispatch.backends.triton.program import Variant, compile_kernel
from dispatch.errors import BuildError
from tests.builders import L40S
from tests.dispatch.backends.gemms import Gemm, make_call
from tuning_tables import Op
from tuning_tables.configs.triton import TritonConfig

CONFIGS = [
    TritonConfig(block_tile_shape=(16, 64, 128), swap_operands=True, splits=3),
    TritonConfig(block_tile_shape=(32, 32, 256), persistent_blocks=3, group_m=2, evict_weights_first=True),
]


def ada_ptx(op):
    config = TritonConfig(block_tile_shape=(64, 64, 128))
    return compile_kernel(Variant.of(config, op, False, L40S)).asm["ptx"]


def test_on_ada_only_precise_ops_add_outside_the_tensor_cores():
    precise, fast = ada_ptx(Op.FP8_ROW), ada_ptx(Op.FP8_ROW_FAST)
    assert ".target sm_89" in precise
    assert all("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3" in ptx for ptx in (precise, fast))
    sums_of_a_thread = 64 * 64 // 128
    assert [len(re.findall(r"\badd\.(?:rn\.)?f32", ptx)) for ptx in (precise, fast)] == [sums_of_a_thread, 0]


def test_fp_fusion_does_not_depend_on_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    fused = ada_ptx(Op.FP8_BLOCK)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert "fma.rn.f32" in fused
    assert ada_ptx(Op.FP8_BLOCK) == fused


def test_ampere_has_only_the_16_bit_ops():
    ampere, config = L40S.model_copy(update={"arch": 80}), CONFIGS[0]
    assert "sm_89" in config.illegal_reason(Op.FP8_ROW, ampere)
    assert get_backend("triton").build(config, make_call("bf16", 8, 64, 512), ampere).image


def test_a_config_that_spills_is_dropped():
    config = TritonConfig(block_tile_shape=(128, 128, 128), num_stages=2)
    with pytest.raises(BuildError, match="spills"):
        get_backend("triton").build(config, make_call("fp8_row", 256, 256, 256), L40S)


def interpret():
    """The interpreter has no bf16 arithmetic, so the output is fp16."""
    from dispatch.backends.triton.kernel import gemm_dispatch_triton_gemm as kernel

    for op in ("fp16", "fp8_tensor", "fp8_row", "fp8_row_fast", "fp8_block"):
        for config in CONFIGS:
            call = make_call(op, 70, 136, 656, pad=16, half_out=True, bias=config.splits > 1)
            case, spare = Gemm(call, "cpu"), torch.zeros(config.splits * call.m * call.n)
            optional = (spare if tensor is None else tensor for tensor in (case.scale_a, case.scale_w, case.bias))
            tensors = (case.a, case.w, case.d, *optional, spare)
            constants = dict(Variant.of(config, call.op, True, L40S).constants)
            for adding_up, blocks in enumerate(grids(config, call)):
                kernel[(blocks,)](*tensors, adding_up, *numbers(config, call), **constants)
            case.check(config.summary())
            print("right")


def test_results_are_right_under_the_interpreter():
    command = [sys.executable, "-c", "from tests.dispatch.backends.test_triton import interpret; interpret()"]
    assert (
        subprocess.check_output(command, text=True, env=os.environ | {"TRITON_INTERPRET": "1"}).split()
        == ["right"] * 10
    )
