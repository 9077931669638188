"""vLLM's own FP8 kernels: what a miss runs, and what the tuner races."""

from collections.abc import Callable

import torch
import vllm
from torch import Tensor
from vllm import _custom_ops
from vllm.platforms import current_platform
from vllm.utils import deep_gemm as vllm_deep_gemm

from tuning_tables import Op

from ..block_scales import tma_aligned


def version() -> str:
    return str(vllm.__version__)


def product(
    op: Op, a: Tensor, weight: Tensor, scale_a: Tensor | None, scale_w: Tensor | None, out_dtype: torch.dtype
) -> Callable[[Tensor], Tensor] | None:
    """The kernel that a row of `op` would displace, as a function of a copy of `weight` [N, K].

    The scales are as `torch._scaled_mm` takes them. None where vLLM leaves the op to torch, or we leave it to vLLM.
    """
    n, k = weight.shape
    if scale_a is None or scale_w is None or n % 16 or k % 16:
        return None
    if op.is_fast:
        return lambda copy: cutlass(a, copy.t(), scale_a, scale_w, out_dtype, None)
    if op is not Op.FP8_BLOCK or not current_platform.is_device_capability(90):
        return None
    blocks = scale_w.t().contiguous().t()
    kernel: Callable[..., Tensor]
    if vllm_deep_gemm.should_use_deepgemm_for_fp8_linear(out_dtype, (n, k)):
        kernel, tokens = deep_gemm, tma_aligned(scale_a)
    else:
        kernel, tokens = cutlass, scale_a.t().contiguous().t()
    return lambda copy: kernel(a, copy.t(), tokens, blocks, out_dtype, None)


def cutlass(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    out: Tensor = _custom_ops.cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)
    return out


def deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, _: Tensor | None) -> Tensor:
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    vllm_deep_gemm.fp8_gemm_nt((a, scale_a), (b.t(), scale_b.t()), out)
    return out
