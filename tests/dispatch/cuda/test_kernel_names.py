"""A user's profile says whose each kernel is."""

import re
from pathlib import Path

import pytest

import dispatch
from dispatch.backends import Call, best_guess, get_backend
from dispatch.backends.elementwise.program import quantizer_programs
from dispatch.formats import fallback_kernels
from tests.builders import H100, L40S
from tuning_tables import Op, Problem
from tuning_tables.families import Adapters, Routing


def test_every_kernel_takes_its_name_from_its_program():
    entry = re.compile(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(")
    sources = Path(dispatch.__file__).parent.rglob("*.cu*")
    assert {name for path in sources for name in entry.findall(path.read_text())} == {"ENTRY"}


@pytest.mark.parametrize(
    ("op", "dims", "limits", "expected"),
    [
        (Op.BF16, (), H100, {"sm90_gemm"}),
        (Op.BF16, (), L40S, {"triton_gemm"}),
        (Op.GATED_BF16, (), H100, {"sm90_gated_gemm"}),
        (Op.LORA_BF16, Adapters(8, 16, 1).dims, H100, {"sm90_lora_gemm", "sm90_lora_shrink"}),
        (Op.MOE_BF16, Routing(8, 2, 8).dims, H100, {"sm90_moe_route", "sm90_moe_gemm", "sm90_moe_sum"}),
    ],
)
def test_the_tuned_kernels_are_named_for_the_project_and_their_job(op, dims, limits, expected):
    problem = Problem(op, 64, 4096, 4096, dims)
    config = best_guess(problem, limits)
    kernels = get_backend(config.backend).build(config, Call.contiguous(problem), limits).kernels
    assert {each.entry for each in kernels} == {f"gemm_dispatch_{name}" for name in expected}
    assert all(each.entry.encode() in each.image for each in kernels)


def test_so_are_the_untuned_kernels():
    programs = [*quantizer_programs(Op.FP8_ROW, False, 90), *fallback_kernels(Op.MXFP4, 90)]
    programs += fallback_kernels(Op.INT4_FP16, 90)
    assert {each.entry for each in programs} == {
        f"gemm_dispatch_{name}" for name in ("elementwise", "mx_dequantize", "int4_dequantize")
    }
