"""vLLM's activation quantizers: which of them our elementwise kernel can replace, and a cheap call of the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

from tuning_tables.weight_formats import SCALE_BLOCK, SCALE_PADDING

from ...backends.quantization import Quantization, ScaleMode
from ...runtime import launch
from ...tensors.layouts import FP8

_MIN_ABSMAX, _FP8_MAX = 1e-10, torch.finfo(FP8).max
"""vLLM's limits for a group's largest value, before and after scaling."""


def quantization_of(quantizer: Any) -> tuple[str, bool, int] | None:
    """Return the fields of the `Quantization` that matches one of vLLM's quantizers.

    None means that our kernel cannot do what it does, such as computing one scale for a whole batch.
    """
    if type(quantizer) is not QuantFP8 or quantizer.num_token_padding is not None:
        return None
    form = (quantizer.static, *quantizer.group_shape)
    if form == (False, 1, SCALE_BLOCK) and quantizer.column_major_scales:
        return ScaleMode.GROUP.value, bool(quantizer.use_ue8m0), SCALE_PADDING if quantizer.tma_aligned_scales else 1
    scales = {(False, 1, -1): ScaleMode.TOKEN, (True, -1, -1): ScaleMode.FIXED}.get(form)
    return (scales.value, False, 1) if scales else None


def bind_vllm_quantizer(
    quantizer: Any, scale: Tensor | None, upper_bound: Tensor | None
) -> Callable[[Tensor], list[Tensor]]:
    """Return vLLM's quantizer as a function from a matrix to its FP8 values and their scales.

    For block scales the function calls vLLM's CUDA kernel directly. vLLM's Python around that kernel would make a
    FlashInfer layer, which otherwise has none, slower on the host than it is without us.
    """
    forward, form = quantizer._forward_method, quantization_of(quantizer)
    kernel: Any = getattr(getattr(torch.ops._C, "per_token_group_fp8_quant", None), "default", None)
    limits = (SCALE_BLOCK, _MIN_ABSMAX, -_FP8_MAX, _FP8_MAX)
    options = (*limits, bool(quantizer.use_ue8m0), quantizer.column_major_scales, quantizer.tma_aligned_scales)
    is_known = kernel is not None and len(kernel._schema.arguments) == 3 + len(options)
    if not (is_known and form and form[0] == ScaleMode.GROUP and forward == quantizer.forward_cuda):
        return lambda x: [*forward(x, scale, upper_bound)]
    column_stride = Quantization(padding=form[2]).column_stride

    def quantize(x: Tensor) -> list[Tensor]:
        m, k = x.shape
        if k % SCALE_BLOCK or not x.is_contiguous():
            return [*forward(x, scale, upper_bound)]
        values = launch.empty_on_gpu((m, k), (k, 1), FP8)
        scales = launch.empty_on_gpu((m, k // SCALE_BLOCK), (1, column_stride(m)), torch.float32)
        kernel(x, values, scales, *options)
        return [values, scales]

    return quantize
