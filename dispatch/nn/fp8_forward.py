"""`Fp8Linear`'s forward pass: one kernel quantises the input, and the GEMM follows it by dependent launch."""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from .. import runtime
from ..formats.fp8.quantize import dequantize_weight
from ..ops.dense.fp8_input import quantize_activations
from ..ops.dense.scaled import scaled_gemm
from ..ops.library import define
from ..tensors.layouts import HALF_OPS
from ..tensors.observers import needs_grad
from .quantized import cast_operands


def fp8_forward(
    x: Tensor, weight: Tensor, scales: Tensor, input_scale: Tensor | None, bias: Tensor | None, blocks: bool, fast: bool
) -> Tensor:
    """Run `fp8_linear` correctly under autocast, autograd and `torch.compile`."""
    x, bias = cast_operands(x, bias)
    opaque = is_compiling() or torch._C._is_tracing()  # TorchScript's fuser fails on FP8 casts
    run = torch.ops.gemm_dispatch.fp8_linear.default if opaque else fp8_linear
    if not needs_grad(x, bias):
        result: Tensor = run(x, weight, scales, input_scale, bias, blocks, fast)
        return result
    # The quantised result, with the gradients of a plain layer that has the same weights.
    plain = functional.linear(x, dequantize_weight(weight, scales, blocks).to(x.dtype), bias)
    with torch.no_grad():
        result = run(x, weight, scales, input_scale, bias, blocks, fast)
    return result + (plain - plain.detach())


def fp8_linear(
    x: Tensor, weight: Tensor, scales: Tensor, input_scale: Tensor | None, bias: Tensor | None, blocks: bool, fast: bool
) -> Tensor:
    """Quantise `x` and multiply it by an e4m3 weight. `blocks` means block scales, and `fast` fast accumulation."""
    if not x.dim() or x.shape[-1] != weight.shape[1]:
        raise RuntimeError(f"expected input with {weight.shape[1]} features, not {tuple(x.shape)}")
    if not scales.dim() and input_scale is None and runtime.current().settings.batch_invariant:
        scales = scales.repeat(weight.shape[0], 1)  # or a lone token's scale would pass for the tensor's
    rows, scale_a, ours = quantize_activations(x.reshape(-1, x.shape[-1]), input_scale, groups=blocks)
    dtype = x.dtype if x.dtype in HALF_OPS else torch.bfloat16
    fused = bias if dtype == x.dtype else None
    out = scaled_gemm((rows, weight.t(), scale_a, scales.t()), fused, dtype, fast, ours)
    if dtype != x.dtype:
        out = out.to(x.dtype) if bias is None else out.to(x.dtype) + bias
    return out.view(*x.shape[:-1], weight.shape[0])


define(
    "fp8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? input_scale, Tensor? bias,"
    " bool blocks, bool fast) -> Tensor",
    fp8_linear,
    lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
