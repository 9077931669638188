"""Calls of vLLM's own FP8 GEMM kernels, which a miss falls back on and the tuner races."""

from collections.abc import Callable

import torch
import vllm
from torch import Tensor
from vllm import _custom_ops
from vllm.platforms import current_platform
from vllm.utils import deep_gemm as vllm_deep_gemm
from vllm.utils import flashinfer as vllm_flashinfer

from tuning_tables import Op
from tuning_tables.rivals import FLASHINFER_UP_TO

from ..block_scales import tma_aligned


def version() -> str:
    """Return the installed release of vLLM."""
    return str(vllm.__version__)


def rival_gemm(
    op: Op,
    a: Tensor,
    weight: Tensor,
    scale_a: Tensor | None,
    scale_w: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str,
) -> Callable[[Tensor], Tensor] | None:
    """Return vLLM's GEMM named `kernel`, as a function of a copy of `weight` [N, K].

    The scales are as `torch._scaled_mm` takes them. None means that this install cannot run the GEMM with that kernel.
    """
    n, k = weight.shape
    if scale_a is None or scale_w is None or n % 16 or k % 16:
        return None
    if op.is_fast:
        return lambda copy: cutlass(a, copy.t(), scale_a, scale_w, out_dtype, None)
    if op is not Op.FP8_BLOCK or not current_platform.is_device_capability(90):
        return None
    if kernel != "cutlass" and not vllm_deep_gemm.should_use_deepgemm_for_fp8_linear(out_dtype, (n, k)):
        return None
    if kernel == "flashinfer" and not vllm_flashinfer.is_flashinfer_fp8_blockscale_gemm_supported():
        return None
    gemm, blocks = _BLOCK_KERNELS[kernel], scale_w.t().contiguous().t()
    tokens = scale_a.t().contiguous().t() if kernel == "cutlass" else tma_aligned(scale_a)
    return lambda copy: gemm(a, copy.t(), tokens, blocks, out_dtype, None)


def cutlass(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Run vLLM's CUTLASS FP8 GEMM on a [M, K] and b [K, N]."""
    out: Tensor = _custom_ops.cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)
    return out


def deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, _: Tensor | None) -> Tensor:
    """Run DeepGEMM's block FP8 GEMM on a [M, K] and b [K, N]. It takes no bias."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    vllm_deep_gemm.fp8_gemm_nt((a, scale_a), (b.t(), scale_b.t()), out)
    return out


def flashinfer(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, _: Tensor | None) -> Tensor:
    """Run FlashInfer's block FP8 GEMM on quantized activations. It takes no bias.

    The kernel reads only the operands' addresses, so this gives them the layout that it assumes.
    """
    out: Tensor = vllm_flashinfer.flashinfer_fp8_blockscale_gemm(
        input=a.contiguous(), weight=b.t(), input_scale=tma_aligned(scale_a), weight_scale=scale_b.t(), out_dtype=dtype
    )
    return out


def flashinfer_or_deep_gemm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    """Run the block FP8 kernel that vLLM chooses for this many tokens where FlashInfer is present."""
    return (flashinfer if len(a) <= FLASHINFER_UP_TO else deep_gemm)(a, b, scale_a, scale_b, dtype, bias)


_BLOCK_KERNELS: dict[str, Callable[..., Tensor]] = {
    "cutlass": cutlass,
    "deep_gemm": deep_gemm,
    "flashinfer": flashinfer,
}
