"""What replaces SGLang's products. Quantising the input and adding a block layer's bias stay in SGLang's code."""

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

from ...ops.dense.base_gemm import GemmOperands
from .. import gemm_ops
from ..block_scales import tma_aligned
from ..preconditions import require_parameters
from ..worker import Ops
from .interception import offered

ROW_WISE_PRODUCTS: dict[Ops, str] = {
    (Op.FP8_ROW_FAST,): "sglang_scaled_mm",
    (Op.FP8_ROW,): "sglang_precise_scaled_mm",
}
"""The custom op for each accumulation. SGLang spreads most per-tensor weight scales over the channels."""
PER_TENSOR = (Op.FP8_TENSOR,)
BLOCK = [SCALE_BLOCK, SCALE_BLOCK]
BLOCK_PRODUCT = "sglang_deep_gemm"

_own_row_wise: Any = getattr(fp8_utils, "fp8_scaled_mm", None)  # only with CUDA
_own_block = fp8_utils.w8a8_block_fp8_matmul_deepgemm


def check_release() -> None:
    require_parameters(_own_row_wise, "mat_a mat_b scales_a scales_b out_dtype bias")
    require_parameters(_own_block, "A B As Bs block_size output_dtype", more=True)


def _deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, _: Tensor | None) -> Tensor:
    out: Tensor = _own_block(a, b.t(), scale_a, scale_b.t(), BLOCK, dtype)
    return out


def _torch(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype)


_row_wise = {ops: gemm_ops.scaled_gemm(name, ops, _own_row_wise) for ops, name in ROW_WISE_PRODUCTS.items()}
_per_tensor = gemm_ops.scaled_gemm("sglang_torch_scaled_mm", PER_TENSOR, _torch)
_block = gemm_ops.scaled_gemm(BLOCK_PRODUCT, gemm_ops.FP8_BLOCK, _deep_gemm)


def attach_row_wise(ops: Ops) -> None:
    """Every FP8 method of SGLang reaches its CUTLASS kernel by this one name."""
    fp8_utils.fp8_scaled_mm = FP8_SCALED_MM[ops]


@cache
def attach_block(n: int, k: int, device: torch.device) -> None:
    """SGLang compiles all of a weight's DeepGEMM kernels at its first call, which takes minutes.

    That call is made here. Otherwise a warm-up that only hits would leave it to a request.
    """
    fp8_utils.w8a8_block_fp8_matmul_deepgemm = block_matmul
    a, weight = (torch.zeros(rows, k, dtype=torch.float8_e4m3fn, device=device) for rows in (1, n))
    scale_a, scale_w = (torch.ones(rows, k // SCALE_BLOCK, device=device) for rows in (1, -(-n // SCALE_BLOCK)))
    _own_block(a, weight, tma_aligned(scale_a), scale_w, BLOCK, torch.bfloat16)


def attach_head(processors: Iterable[Any]) -> None:
    for processor in processors:
        processor._compute_lm_head = partial(_head, partial(type(processor)._compute_lm_head, processor))


def per_tensor(own: Callable[..., Tensor], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """A compressed-tensors layer with one scale on each side, which SGLang gives to torch."""
    if not isinstance(x, Tensor) or x.dtype not in gemm_ops.HALF:  # the layer before has quantised it
        return own(layer, x, bias)
    a, scale_a = fp8_utils.scaled_fp8_quant(x.view(-1, x.shape[-1]), layer.input_scale)
    out = _per_tensor(a, layer.weight, scale_a.view(1), layer.weight_scale.view(1), x.dtype, bias)
    return out.view(*x.shape[:-1], out.shape[1])


def _as_fp8_scaled_mm(product: gemm_ops.ScaledGemm) -> Callable[..., Tensor]:
    def fp8_scaled_mm(
        mat_a: Tensor,
        mat_b: Tensor,
        scales_a: Tensor,
        scales_b: Tensor,
        out_dtype: torch.dtype,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = offered(GemmOperands(mat_a, mat_b, scales_a, scales_b, bias))
        return product(mat_a, mat_b, scales_a, scales_b, out_dtype, bias) if out is None else out

    return fp8_scaled_mm


FP8_SCALED_MM = {ops: _as_fp8_scaled_mm(product) for ops, product in _row_wise.items()}
"""The replacement for SGLang's `fp8_scaled_mm`, for each accumulation."""


def block_matmul(
    a: Tensor,
    weight: Tensor,
    scale_a: Tensor,
    scale_w: Tensor,
    block_size: list[int],
    output_dtype: torch.dtype,
    **extras: Any,
) -> Tensor:
    if list(block_size) != BLOCK or a.dim() != 2 or any(each is not None for each in extras.values()):
        own: Tensor = _own_block(a, weight, scale_a, scale_w, block_size, output_dtype, **extras)
        return own
    b, scale_b = weight.t(), scale_w.t()
    out = offered(GemmOperands(a, b, scale_a, scale_b))
    return _block(a, b, scale_a, scale_b, output_dtype, None) if out is None else out


def _head(
    own: Callable[..., Tensor], hidden_states: Tensor, lm_head: Any, embedding_bias: Tensor | None = None, **extras: Any
) -> Tensor:
    """An adapter wraps the head in another class. SGLang writes into `out` only if that has the weight's dtype."""
    plain = type(lm_head) in (ParallelLMHead, VocabParallelEmbedding)
    plain = plain and type(lm_head.quant_method) is UnquantizedEmbeddingMethod
    out = extras.get("out")
    bare = embedding_bias is None and extras.keys() <= {"out"} and (out is None or out.dtype != hidden_states.dtype)
    if plain and bare and hidden_states.dtype == lm_head.weight.dtype:
        return gemm_ops.linear(hidden_states, lm_head.weight, None)
    return own(hidden_states, lm_head, embedding_bias, **extras)
