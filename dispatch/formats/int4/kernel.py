"""Building the dequantise kernel, which an int4 miss runs before torch's GEMM."""

from functools import cache
from pathlib import Path

from tuning_tables import Op
from tuning_tables.weight_formats import DType

from ...cuda.nvrtc import Program, read_sources, shared_headers
from ..dequantizing import OLDEST_ARCH


@cache
def program(op: Op, half: bool, arch: int) -> Program:
    """Return the kernel that dequantises an op's weights, however they are grouped, to bf16 or with `half` to fp16."""
    source, macros = (
        read_sources(Path(__file__).parent),
        {"HALF_SCALES": op.weight_format.input is DType.FP16, "FP16": half},
    )
    name = "dequantize_marlin.cu" if op.weight_format.marlin else "dequantize.cu"
    return Program(source[name], "gemm_dispatch_int4_dequantize", f"sm_{arch}", macros, shared_headers())


def warmup_programs(op: Op, arch: int) -> list[Program]:
    """Return the kernel that a miss in the op's own dtype runs, if this architecture can run it."""
    return [program(op, op.weight_format.input is DType.FP16, arch)] if arch >= OLDEST_ARCH else []
