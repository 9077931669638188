"""What replaces the product in each of vLLM's layers and kernels. They keep vLLM's names for its arguments.

Quantising the input and adding a block layer's bias stay in vLLM's code, where its compiler passes can fuse them.
"""

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from tuning_tables.ops import SCALE_BLOCK

from .. import products
from . import kernels

FLASHINFER_BELOW = 32
"""With FlashInfer, vLLM gives it the block FP8 products of fewer tokens than this, and DeepGEMM the rest."""
FLASHINFER_NOTE = (
    f"FlashInfer keeps its calls of fewer than {FLASHINFER_BELOW} tokens, unless VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=0"
)

_cutlass = products.scaled_product("engine_scaled_mm", products.FP8_FAST, kernels.cutlass)
_cutlass_block = products.scaled_product("vllm_cutlass_block_mm", products.FP8_BLOCK, kernels.cutlass)
_deep_gemm = products.scaled_product("vllm_deep_gemm", products.FP8_BLOCK, kernels.deep_gemm)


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


def cutlass_block(dtype: torch.dtype, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    return _cutlass_block(A, B.t(), As, Bs.t(), dtype, None)


def deep_gemm_block(dtype: torch.dtype, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    """On Hopper, scales that vLLM rounds to E8M0 are still stored as fp32."""
    return _deep_gemm(A, B.t(), As, Bs.t(), dtype, None)


def flashinfer_block(dtype: torch.dtype, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    """`A` is not quantised yet, and `As` is a placeholder."""
    return _flashinfer_or_deep_gemm(A, B, Bs)


def _run_flashinfer_or_deep_gemm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """FlashInfer quantises inside its product, which no row has raced. So we stand in for DeepGEMM alone."""
    e8m0 = is_deep_gemm_e8m0_used()
    if x.shape[0] < FLASHINFER_BELOW:
        out: Tensor = torch.ops.vllm.dynamic_flashinfer_deepgemm_blockscale_gemm(x, weight, scales, SCALE_BLOCK, e8m0)
        return out
    a, scale_a = per_token_group_quant_fp8(
        x, SCALE_BLOCK, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=e8m0
    )
    return deep_gemm_block(torch.bfloat16, a, weight, scale_a, scales)


_flashinfer_or_deep_gemm = products.opaque(
    "vllm_flashinfer_or_deep_gemm(Tensor x, Tensor weight, Tensor scales) -> Tensor",
    _run_flashinfer_or_deep_gemm,
    lambda x, weight, scales: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.bfloat16),
)
