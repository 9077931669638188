"""Our replacements for SGLang's GEMM functions. SGLang still quantizes the input and adds a block FP8 layer's bias."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from torch import Tensor

from tuning_tables import Op
from tuning_tables.weight_formats import SCALE_BLOCK

from .. import gemm_ops
from ..block_scales import tma_aligned
from ..preconditions import require_parameters
from ..worker import Ops
from .interception import interceptable

OP_NAMES: dict[Ops, str] = {
    (Op.FP8_ROW_FAST,): "sglang_scaled_mm",
    (Op.FP8_ROW,): "sglang_precise_scaled_mm",
    gemm_ops.FP8_BLOCK: "sglang_deep_gemm",
}
"""The custom op for each row-wise or block FP8 layer. SGLang expands most per-tensor weight scales to row-wise."""
PER_TENSOR = (Op.FP8_TENSOR,)
BLOCK = [SCALE_BLOCK, SCALE_BLOCK]

_original_row_wise: Any = getattr(fp8_utils, "fp8_scaled_mm", None)  # only with CUDA
_original_block = fp8_utils.w8a8_block_fp8_matmul_deepgemm


def check_release() -> None:
    """Raise TypeError if the SGLang functions that we replace have other parameters in this release."""
    require_parameters(_original_row_wise, "mat_a mat_b scales_a scales_b out_dtype bias")
    require_parameters(_original_block, "A B As Bs block_size output_dtype", more=True)


def _deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, _: Tensor | None) -> Tensor:
    out: Tensor = _original_block(a, b.t(), scale_a, scale_b.t(), BLOCK, dtype)
    return out


def _torch(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype)


GEMMS = {
    ops: interceptable(gemm_ops.scaled_gemm(name, ops, _deep_gemm if ops == gemm_ops.FP8_BLOCK else _original_row_wise))
    for ops, name in OP_NAMES.items()
}
"""The function that calls each op in `OP_NAMES`."""
_per_tensor = gemm_ops.scaled_gemm("sglang_torch_scaled_mm", PER_TENSOR, _torch)
_block = GEMMS[gemm_ops.FP8_BLOCK]


def attach_row_wise(ops: Ops) -> None:
    """Replace `fp8_scaled_mm`, through which every FP8 method of SGLang reaches its CUTLASS kernel."""
    fp8_utils.fp8_scaled_mm = GEMMS[ops]


@cache
def attach_block(n: int, k: int, device: torch.device) -> None:
    """Replace SGLang's block FP8 GEMM, and call the original once for a weight of this shape.

    SGLang compiles all of a weight's DeepGEMM kernels at its first call, which takes minutes. If warm-up only hit, a
    request would otherwise wait for that.
    """
    fp8_utils.w8a8_block_fp8_matmul_deepgemm = _block_matmul
    a, weight = (torch.zeros(rows, k, dtype=torch.float8_e4m3fn, device=device) for rows in (1, n))
    scale_a, scale_w = (torch.ones(rows, k // SCALE_BLOCK, device=device) for rows in (1, -(-n // SCALE_BLOCK)))
    _original_block(a, weight, tma_aligned(scale_a), scale_w, BLOCK, torch.bfloat16)


def attach_head(processors: Iterable[Any]) -> None:
    """Replace the GEMM of the LM head in each of these logits processors."""
    for processor in processors:
        processor._compute_lm_head = partial(_head, partial(type(processor)._compute_lm_head, processor))


def per_tensor(original: Callable[..., Tensor], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Our `apply_weights` for a compressed-tensors layer with per-tensor scales, which SGLang gives to torch."""
    if not isinstance(x, Tensor) or x.dtype not in gemm_ops.HALF:  # the layer before has quantized it
        return original(layer, x, bias)
    a, scale_a = fp8_utils.scaled_fp8_quant(x.view(-1, x.shape[-1]), layer.input_scale)
    out = _per_tensor(a, layer.weight, scale_a.view(1), layer.weight_scale.view(1), x.dtype, bias)
    return out.view(*x.shape[:-1], out.shape[1])


def _block_matmul(
    a: Tensor, weight: Tensor, scale_a: Tensor, scale_w: Tensor, block_size: Any, output_dtype: Any, **extras: Any
) -> Any:
    """Our `w8a8_block_fp8_matmul_deepgemm`. SGLang's runs other block sizes, batches and calls with options."""
    if list(block_size) != BLOCK or a.dim() != 2 or any(each is not None for each in extras.values()):
        return _original_block(a, weight, scale_a, scale_w, block_size, output_dtype, **extras)
    return _block(a, weight.t(), scale_a, scale_w.t(), output_dtype)


def _head(
    original: Callable[..., Tensor],
    hidden_states: Tensor,
    lm_head: Any,
    embedding_bias: Tensor | None = None,
    **extras: Any,
) -> Tensor:
    """Our `_compute_lm_head`. SGLang's runs calls with a bias or options, and a head that an adapter has wrapped."""
    is_plain = type(lm_head) in (ParallelLMHead, VocabParallelEmbedding)
    is_plain = is_plain and type(lm_head.quant_method) is UnquantizedEmbeddingMethod
    out = extras.get("out")  # SGLang writes into it only if it has the weight's dtype
    is_bare = embedding_bias is None and extras.keys() <= {"out"} and (out is None or out.dtype != hidden_states.dtype)
    if is_plain and is_bare and hidden_states.dtype == lm_head.weight.dtype:
        return gemm_ops.linear(hidden_states, lm_head.weight, None)
    return original(hidden_states, lm_head, embedding_bias, **extras)
