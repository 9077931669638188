"""Building `dequantize.cu`, which an MX miss runs before torch's GEMM."""

from functools import cache
from pathlib import Path

from tuning_tables import Op

from ...cuda.nvrtc import Program, read_sources, shared_headers
from ..dequantizing import OLDEST_ARCH


@cache
def program(op: Op, half: bool, arch: int) -> Program:
    """Return the kernel that dequantises an op's weights to bf16, or with `half` to fp16."""
    source = read_sources(Path(__file__).parent)["dequantize.cu"]
    macros = {"ELEMENT_BITS": op.weight_format.weight.bits, "FP16": half}
    return Program(source, "gemm_dispatch_mx_dequantize", f"sm_{arch}", macros, shared_headers())


def warmup_programs(op: Op, arch: int) -> list[Program]:
    """Return the kernel that a miss with bf16 input runs, if this architecture can run it."""
    return [program(op, False, arch)] if arch >= OLDEST_ARCH else []
