"""What replaces the product in each of vLLM's layers and kernels. They keep vLLM's names for its arguments.

Quantising the input and adding a block layer's bias stay in vLLM's code, where its compiler passes can fuse them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tuning_tables.rivals import VLLM_FLASHINFER_THEN_DEEP_GEMM, Rival, Rivals

from .. import products
from . import kernels
from .kernel_classes import CUTLASS, CUTLASS_BLOCK, DEEP_GEMM, FLASHINFER


class Replacement(NamedTuple):
    """Our op for the layers of one of vLLM's FP8 kernel classes."""

    name: str
    """vLLM's compile cache refers to the op by this name."""
    gemm: Callable[..., Tensor]
    rivals: Rivals
    """The kernels that a miss runs, which a row must therefore beat."""


def _replacement(name: str, ops: products.Ops, own: products.ScaledProduct, *rivals: Rival) -> Replacement:
    return Replacement(name, products.scaled_product(name, ops, own), rivals)


_BLOCK, _CUTLASS = products.FP8_BLOCK, Rival("vllm/cutlass")
REPLACEMENTS: dict[type, Replacement] = {
    CUTLASS: _replacement("engine_scaled_mm", products.FP8_FAST, kernels.cutlass, _CUTLASS),
    CUTLASS_BLOCK: _replacement("vllm_cutlass_block_mm", _BLOCK, kernels.cutlass, _CUTLASS),
    DEEP_GEMM: _replacement("vllm_deep_gemm", _BLOCK, kernels.deep_gemm, Rival("vllm/deep_gemm")),
    FLASHINFER: _replacement(
        "vllm_flashinfer_block_mm", _BLOCK, kernels.flashinfer_or_deep_gemm, *VLLM_FLASHINFER_THEN_DEEP_GEMM
    ),
}
_cutlass = REPLACEMENTS[CUTLASS].gemm


def cutlass(
    *,
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype,
    As: Tensor,
    Bs: Tensor,
    bias: Tensor | None,
    output_shape: list[int],
) -> Tensor:
    return _cutlass(A, B, As, Bs, out_dtype, bias).view(*output_shape)


def block(gemm: Callable[..., Tensor], dtype: torch.dtype, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    """Run a block FP8 layer's GEMM. On Hopper, scales that vLLM rounds to E8M0 are still stored as fp32."""
    return gemm(A, B.t(), As, Bs.t(), dtype, None)
