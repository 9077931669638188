"""Building `dequantize.cu`, which an int4 miss runs before torch's GEMM."""

from functools import cache
from pathlib import Path

from tuning_tables import Op

from ...cuda.nvrtc import Program, read_sources, shared_headers
from ..dequantizing import OLDEST_ARCH


@cache
def program(op: Op, half: bool, arch: int) -> Program:
    """Return the kernel that dequantises an op's weights, however they are grouped, to bf16 or with `half` to fp16."""
    source, macros = read_sources(Path(__file__).parent), {"HALF_SCALES": op is Op.INT4_FP16, "FP16": half}
    return Program(source["dequantize.cu"], "gemm_dispatch_int4_dequantize", f"sm_{arch}", macros, shared_headers())


def warmup_programs(op: Op, arch: int) -> list[Program]:
    """Return the kernel that a miss in the op's own dtype runs, if this architecture can run it."""
    return [program(op, op is Op.INT4_FP16, arch)] if arch >= OLDEST_ARCH else []
