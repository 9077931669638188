"""SGLang's own FP8 GEMMs, for the tuner to race. Its packages `sglang-kernel` and `sgl-deep-gemm` are enough."""

from collections.abc import Callable
from importlib import import_module, metadata
from importlib.util import find_spec

import torch
from torch import Tensor

from tuning_tables import Op

from ..block_scales import tma_aligned


def version() -> str:
    """Return the installed release of SGLang, or else of its kernel package."""
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return f"sglang-kernel {metadata.version('sglang-kernel')}"


def rival_gemm(
    op: Op,
    a: Tensor,
    weight: Tensor,
    scale_a: Tensor | None,
    scale_w: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str = "",
) -> Callable[[Tensor], Tensor] | None:
    """Return the SGLang GEMM that a row of `op` must beat, as a function of a copy of `weight` [N, K].

    The scales are as `torch._scaled_mm` takes them. None is returned for 16-bit ops, and for those that we do not serve
    in SGLang. SGLang has one kernel for each op, so `kernel` is unused.
    """
    (m, k), n = a.shape, weight.shape[0]
    if scale_a is None or scale_w is None or n % 16 or k % 16:
        return None
    if op is Op.FP8_TENSOR:  # without this race, no row of the op would serve
        return lambda copy: torch._scaled_mm(a, copy.t(), scale_a, scale_w, out_dtype=out_dtype)
    if op is Op.FP8_ROW_FAST:  # on Ada, the tuner asks for this op when it races the precise one
        # The engine's own function may choose between CUTLASS and torch by the shape.
        gemm = import_module("sglang.kernels.ops.gemm" if find_spec("sglang") else "sgl_kernel").fp8_scaled_mm
        tokens = scale_a.reshape(-1, 1).expand(m, 1).contiguous()
        channels = scale_w.reshape(-1, 1).expand(n, 1).contiguous()
        return lambda copy: gemm(a, copy.t(), tokens, channels, out_dtype)
    if op is not Op.FP8_BLOCK or out_dtype != torch.bfloat16 or n % 64 or k % 128:
        return None
    if torch.cuda.get_device_capability(a.device) != (9, 0):
        return None
    return _deep_gemm(a, tma_aligned(scale_a), scale_w.t().contiguous())


def _deep_gemm(a: Tensor, scale_a: Tensor, scale_w: Tensor) -> Callable[[Tensor], Tensor]:
    deep_gemm = import_module("deep_gemm")
    deep_gemm.set_pdl(True)  # as SGLang does

    def run(weight: Tensor) -> Tensor:
        out = a.new_empty((a.shape[0], weight.shape[0]), dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((a, scale_a), (weight, scale_w), out)
        return out

    return run
