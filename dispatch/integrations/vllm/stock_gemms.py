"""Putting vLLM's own FP8 and int4 GEMMs back into a compiled graph, for steps where the CPU is the bottleneck.

Our ops prepare a launch for each new number of tokens, which such steps cannot afford.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

from tuning_tables.weight_formats import SCALE_BLOCK

from ...ops.library import TORCH_OPS
from ..engine_ops import opaque_op
from ..fusion import elementwise_ops, fx_nodes
from ..gemm_ops import INT4_SCHEMA, fake_int4
from . import humming, int4_layers, machete
from .gemm_replacements import BLOCK_REPLACEMENTS, CUTLASS_REPLACEMENTS
from .marlin import MARLIN

_CUTLASS_ALIGNMENT = 16


def restore_cutlass_gemms(graph: fx.Graph) -> None:
    """Have the compiled code call vLLM's CUTLASS op directly, in place of our op for per-channel and per-tensor FP8."""
    for each in CUTLASS_REPLACEMENTS.values():
        for node in fx_nodes.calls_of(graph, getattr(TORCH_OPS, each.name).default):
            *operands, dtype, bias = node.args
            if all(size % _CUTLASS_ALIGNMENT == 0 for size in fx_nodes.value(operands[1]).shape):
                inputs = operands if bias is None else [*operands, bias]
                fx_nodes.replace(node, fx_nodes.traced(node, partial(_cutlass_gemm, dtype), inputs))


def _cutlass_gemm(dtype: Any, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None) -> Any:
    """Call vLLM's CUTLASS GEMM in functional form. Inductor later makes it write in place again."""
    op, out = torch.ops._C.cutlass_scaled_mm.default, a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    names = (each.name for each in op._schema.arguments)
    return auto_functionalized(op, **dict(zip(names, (out, a, b, scale_a, scale_b, bias), strict=True)))[1]


def restore_int4_gemms(graph: fx.Graph) -> None:
    """Have the compiled code call vLLM's kernels with no lookup, in place of our ops for int4 weights."""
    for node in fx_nodes.calls_of(graph, int4_layers.MARLIN_GEMM.overload):
        fx_nodes.replace_call(node, TORCH_OPS.vllm_stock_marlin.default, node.args)
    for node in fx_nodes.calls_of(graph, int4_layers.HUMMING_GEMM.overload):
        fx_nodes.replace_call(node, TORCH_OPS.vllm_stock_humming.default, node.args)
    for node in fx_nodes.calls_of(graph, int4_layers.MACHETE_GEMM.overload):
        *operands, bias = node.args
        gemm = partial(machete.gemm, offsets=None) if operands[-1] is None else machete.gemm
        out = fx_nodes.traced(node, gemm, [each for each in operands if each is not None])
        fx_nodes.replace(node, out if bias is None else fx_nodes.traced(node, torch.add, [out, bias]))


def restore_block_gemms(graph: fx.Graph) -> None:
    """Replace each of our block FP8 GEMMs, and our quantization of its input, by one op that runs vLLM's kernels."""
    fx_nodes.drop_views(graph)
    for name in BLOCK_REPLACEMENTS:
        for node in fx_nodes.calls_of(graph, getattr(TORCH_OPS, name).default):
            a, b, _, scale_b, dtype, _ = node.args
            if a.target is not operator.getitem or (step := a.args[0]).target is not elementwise_ops.STEP.overload:
                continue
            given = fx_nodes.arguments_of(step)
            if given["weight"] is None and not given["activation"]:
                arguments = (name, given["x"], b, scale_b, dtype, given["power_of_two"], given["padding"] > 1)
                fx_nodes.replace_call(node, TORCH_OPS.vllm_block_linear.default, arguments)
                if not any(result.users for result in step.users):
                    fx_nodes.erase(*step.users, step)


def _block_linear(
    gemm: str, x: Tensor, b: Tensor, scale_b: Tensor, dtype: torch.dtype, power_of_two: bool, is_padded: bool
) -> Tensor:
    """Quantize `x` with vLLM's kernel, and run the GEMM that our op named `gemm` would fall back on."""
    layout = {"column_major_scales": True, "tma_aligned_scales": is_padded}
    a, scale_a = per_token_group_quant_fp8(x.contiguous(), SCALE_BLOCK, use_ue8m0=power_of_two, **layout)
    return BLOCK_REPLACEMENTS[gemm].original(a, b, scale_a, scale_b, dtype, None)


opaque_op(f"vllm_stock_marlin({INT4_SCHEMA}) -> Tensor", MARLIN.gemm, fake_int4)
opaque_op(f"vllm_stock_humming({INT4_SCHEMA}) -> Tensor", humming.gemm, fake_int4)
opaque_op(
    "vllm_block_linear(str gemm, Tensor x, Tensor b, Tensor scale_b, ScalarType dtype, bool power_of_two,"
    " bool is_padded) -> Tensor",
    _block_linear,
    lambda gemm, x, b, scale_b, dtype, *_: x.new_empty((x.shape[0], b.shape[1]), dtype=dtype),
)
