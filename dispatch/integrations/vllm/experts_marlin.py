"""int4 experts in vLLM's Marlin kernel: which of its layers our kernels can read, and making one for the tuner."""

from importlib import import_module
from inspect import signature
from typing import Any

import torch

from ...ops.moe.fallback import ExpertWeights
from ..experts import ACT_ORDER
from ..marlin_experts import with_marlin_zero_points

EXPERTS_CLASS = "MarlinExperts"


def skip_reason(experts: Any) -> str | None:
    """Return why vLLM must run one of `EXPERTS_CLASS`, or None. Releases differ in which options they have."""
    if not experts.quant_config.use_int4_w4a16:
        return "it runs Marlin, and its weights are not int4"
    if getattr(experts, "input_dtype", None) is not None or getattr(experts, "emulate_mxfp8_activations", False):
        return "it runs Marlin with quantised activations"
    order = getattr(experts, "w13_g_idx", None)
    return ACT_ORDER if order is not None and order.numel() else None


def reserve_locks(device: torch.device) -> None:
    """Have vLLM allocate Marlin's locks for the current stream, in a release that keeps them in its workspace."""
    if get_locks := getattr(_module(), "get_marlin_workspace", None):
        get_locks(device)


def engine_kernel(experts: ExpertWeights, config: Any) -> Any:
    """Return the `FusedMoEKernel` that vLLM builds for a layer like this, on our own codes and scales."""
    oracle, stored = (
        import_module("vllm.model_executor.layers.fused_moe.oracle.int_wna16"),
        with_marlin_zero_points(experts),
    )
    quantization = oracle.make_wna16_moe_quant_config(
        stored.w13_scale,
        stored.w2_scale,
        group_size=experts.int4_weights[0].group_size,
        num_bits=4,
        w1_zp=stored.w13_zero_points,
        w2_zp=stored.w2_zero_points,
    )
    act_order = {"is_k_full": True} if "is_k_full" in signature(oracle.make_wna16_moe_kernel).parameters else {}
    return oracle.make_wna16_moe_kernel(quantization, config, _module().MarlinExperts, **act_order)


def _module() -> Any:
    return import_module("vllm.model_executor.layers.fused_moe.experts.marlin_moe")
