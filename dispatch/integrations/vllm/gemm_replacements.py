"""Our replacements for the GEMM methods of vLLM's FP8 kernel classes. They keep vLLM's argument names.

Quantizing the input and adding a block FP8 layer's bias stay in vLLM's code, where its compiler passes can fuse them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.platforms import current_platform

from tuning_tables.rivals import VLLM_FLASHINFER_THEN_DEEP_GEMM, Rival, Rivals

from .. import gemm_ops
from ..layer_plans import cutlass_ops_on
from ..worker import Ops
from . import fp8_kernels
from .kernel_classes import CUTLASS, CUTLASS_BLOCK, DEEP_GEMM, FLASHINFER


class Replacement(NamedTuple):
    """Our op for the layers of one of vLLM's FP8 kernel classes."""

    name: str
    """vLLM's compile cache refers to the op by this name."""
    ops: Ops
    gemm: Callable[..., Tensor]
    rivals: Rivals
    """The kernels that a miss runs, which a row must therefore beat."""
    original: gemm_ops.ScaledGemm


def _replacement(name: str, ops: Ops, original: gemm_ops.ScaledGemm, *rivals: Rival) -> Replacement:
    return Replacement(name, ops, gemm_ops.scaled_gemm(name, ops, original), rivals, original)


_BLOCK, _CUTLASS = gemm_ops.FP8_BLOCK, Rival("vllm/cutlass")
CUTLASS_REPLACEMENTS = {
    ops: _replacement(name, ops, fp8_kernels.cutlass, _CUTLASS)
    for name, ops in (("engine_scaled_mm", gemm_ops.FP8_FAST), ("vllm_precise_scaled_mm", gemm_ops.FP8_PRECISE))
}
_BLOCK_REPLACEMENTS: dict[type, Replacement] = {
    CUTLASS_BLOCK: _replacement("vllm_cutlass_block_mm", _BLOCK, fp8_kernels.cutlass, _CUTLASS),
    DEEP_GEMM: _replacement("vllm_deep_gemm", _BLOCK, fp8_kernels.deep_gemm, Rival("vllm/deep_gemm")),
    FLASHINFER: _replacement(
        "vllm_flashinfer_block_mm", _BLOCK, fp8_kernels.flashinfer_or_deep_gemm, *VLLM_FLASHINFER_THEN_DEEP_GEMM
    ),
}
BLOCK_REPLACEMENTS = {each.name: each for each in _BLOCK_REPLACEMENTS.values()}


def replacement_for(kernel: Any) -> Replacement:
    """Return our op for one of vLLM's FP8 kernel objects on this GPU. It is too slow to ask in each forward pass."""
    if type(kernel) is CUTLASS:
        return CUTLASS_REPLACEMENTS[cutlass_ops_on(current_platform.get_device_capability())]
    return _BLOCK_REPLACEMENTS[type(kernel)]


def cutlass(gemm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `gemm` with the signature of the CUTLASS kernel's `apply_scaled_mm`."""
    return lambda A, B, out_dtype, As, Bs, bias, output_shape: gemm(A, B, As, Bs, out_dtype, bias).view(*output_shape)


def block(gemm: Callable[..., Tensor], dtype: torch.dtype, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    """Run `gemm` as `apply_block_scaled_mm`. On Hopper, scales that vLLM rounds to E8M0 are still stored as fp32."""
    return gemm(A, B.t(), As, Bs.t(), dtype, None)
