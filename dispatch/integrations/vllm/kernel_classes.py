"""vLLM's classes of FP8 linear kernels. Release 0.36 renamed them, so each has a newer and an older name."""

from typing import Any

from vllm.model_executor.kernels import linear


def _named(newer: str, older: str) -> Any:
    return getattr(linear, newer, None) or getattr(linear, older)


CUTLASS = _named("CutlassFp8LinearKernel", "CutlassFP8ScaledMMLinearKernel")
CUTLASS_BLOCK = _named("CutlassFp8BlockLinearKernel", "CutlassFp8BlockScaledMMKernel")
DEEP_GEMM = _named("DeepGemmFp8BlockLinearKernel", "DeepGemmFp8BlockScaledMMKernel")
FLASHINFER = _named("FlashInferFp8DeepGemmDynamicBlockLinearKernel", "FlashInferFp8DeepGEMMDynamicBlockScaledKernel")
ANY_FP8 = (
    _named("Fp8LinearKernel", "FP8ScaledMMLinearKernel"),
    _named("Fp8BlockLinearKernel", "Fp8BlockScaledMMLinearKernel"),
)
