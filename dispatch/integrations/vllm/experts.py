"""Serving vLLM's MoE layers, by replacing `FusedMoEKernel.apply` where it runs a known kernel on this rank's tokens.

Routing, shared experts, scaling factors and the all-reduce all lie outside that call, and so stay as they are.
Reloading weights makes a new kernel object, so the class is patched, and a served layer is recognized by its config.
"""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_cutlass_moe import TritonOrCutlassExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel, FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.platforms import current_platform

from tuning_tables.rivals import HUMMING, VLLM_MARLIN, Rival

from ...backends.families.moe import W13Order
from ...ops.moe.fallback import ExpertWeights
from ...ops.moe.operands import MoeOperands, MoeOptions
from ..experts import (
    BIASES,
    CLAMPED,
    UNCOMBINED,
    count_bypass,
    is_first_call,
    plan_experts,
    try_experts,
    tuned_engine_config,
)
from ..layer_plans import LayerPlan
from ..marlin_experts import layout_fault
from ..preconditions import require_parameters
from ..worker import WORKER, LayerKey, modules_of
from . import RIVAL, experts_int4, experts_marlin, experts_mxfp4
from .dense_layers import FP8_SWITCH, worker_skip_reason

_original_apply = FusedMoEKernel.apply

_KERNELS = {
    TritonExperts.__name__: (Rival("vllm/triton"), W13Order.GATE_FIRST),
    TritonOrCutlassExperts.__name__: (Rival("vllm/cutlass"), W13Order.GATE_FIRST),  # on Hopper, always CUTLASS
    "FlashInferExperts": (Rival("vllm/flashinfer_cutlass"), W13Order.UP_FIRST),
    "FlashInferCuteDSLSm90Experts": (Rival("vllm/flashinfer_cutedsl"), W13Order.INTERLEAVED),
    **dict.fromkeys(experts_int4.EXPERTS_CLASSES, (Rival(HUMMING), W13Order.GATE_FIRST)),
    experts_marlin.EXPERTS_CLASS: (Rival(VLLM_MARLIN), W13Order.GATE_FIRST),
}
"""By the name of its class: each kernel that a row may displace, and the order in which vLLM stores w13 for it."""


def plan_layers(models: Iterable[torch.nn.Module]) -> list[LayerPlan]:
    """Return the plan for each MoE layer. This changes nothing, and raises if the release is incompatible."""
    if layers := modules_of(models, RoutedExperts):
        _check_release()
    return [worker_skip_reason() or _plan(layer) for layer in layers]


def _check_release() -> None:
    require_parameters(
        FusedMoEKernel.apply,
        "self hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map"
        " apply_router_weight_on_input shared_experts shared_experts_input",
    )
    require_parameters(
        FusedMoEKernelModularImpl._allocate_buffers,
        "self out_dtype device M_chunk M_full N K top_k global_num_experts local_num_experts expert_tokens_meta"
        " activation",
    )
    require_parameters(TritonOrCutlassExperts.get_clses()[0]._get_permute_scratch, "self")


def _plan(layer: Any) -> LayerPlan:
    if (kernel := getattr(layer.quant_method, "moe_kernel", None)) is None:
        return f"it runs {type(layer.quant_method).__name__}"
    if any(getattr(each, "_vllm_is_uva_offloaded", False) for each in layer.parameters()):
        return "its weights are offloaded to the host"
    if type(kernel.fused_experts).__name__ == experts_mxfp4.EXPERTS_CLASS:
        return experts_mxfp4.plan_layer(layer, kernel.fused_experts)
    if reason := _skip_reason(kernel, layer.apply_router_weight_on_input):
        return reason
    config, experts_class = kernel.moe_config, type(kernel.fused_experts)
    if kernel.fused_experts.quant_config.use_fp8_w8a8 and FP8_SWITCH in envs.VLLM_DISABLED_KERNELS:
        return f"VLLM_DISABLED_KERNELS names {FP8_SWITCH}"
    if _is_humming(kernel) and (reason := experts_int4.layout_fault(kernel.fused_experts, layer.w13_weight.device)):
        return reason
    tensors = {"w13": layer.w13_weight, "w2": layer.w2_weight, "expert_map": layer.expert_map, **_scales(kernel)}
    options = _options(kernel, layer.activation, layer.apply_router_weight_on_input)
    attach, rivals = partial(_attach, config, experts_class), _KERNELS[experts_class.__name__][:1]
    fault = _marlin_fault if _is_marlin(kernel) else None
    return plan_experts(tensors, config.in_dtype, config.experts_per_token, options, attach, rivals, fault)


def _marlin_fault(experts: ExpertWeights) -> str | None:
    from .experts_kernel import load_marlin  # only here, since it imports much that other layers do not need

    return layout_fault(RIVAL, current_platform.get_device_capability(), load_marlin, experts)


def _skip_reason(kernel: Any, weights_on_input: bool) -> str | None:
    """Return why vLLM must run this kernel object, or None. Each call asks, since a model may change it later."""
    experts, config = kernel.fused_experts, kernel.moe_config
    if type(kernel.prepare_finalize) is not MoEPrepareAndFinalizeNoDPEPModular and not kernel.is_monolithic:
        return f"it exchanges tokens with other ranks, by {type(kernel.prepare_finalize).__name__}"
    if (name := type(experts).__name__) not in _KERNELS:
        is_int4 = getattr(experts.quant_config, "use_int4_w4a16", False)
        advice = (
            "rows serve int4 experts only in Humming and Marlin"
            if is_int4
            else "rows can serve it with --moe-backend triton"
        )
        return f"it runs {name}, which no row races; {advice}"
    if type(experts) is not getattr(config, "gemm_dispatch_experts_class", type(experts)):
        return f"its kernel became {type(experts).__name__} after loading"
    if weights_on_input and type(experts) is not TritonExperts:
        return f"its router weights apply to the input, which {name} does in its own way"
    quantization = experts.quant_config
    if config.is_lora_enabled or getattr(experts, "_lora_context", None) is not None:
        return "LoRA is enabled"
    if quantization.w1_bias is not None or quantization.w2_bias is not None:
        return BIASES
    if quantization.gemm1_clamp_limit is not None or config.swiglu_limit is not None:
        return CLAMPED
    if getattr(experts, "post_gemm2_hook", None) is not None or getattr(experts, "defer_finalize", False):
        return UNCOMBINED
    if _is_humming(kernel):  # `layout_fault` checks its format, once
        return None
    if _is_marlin(kernel):
        return experts_marlin.skip_reason(experts)
    if not quantization.use_fp8_w8a8 and (quantization.quant_dtype or quantization.w1_scale is not None):
        return "its experts are neither 16-bit nor FP8 with FP8 inputs"
    return None


def _is_humming(kernel: Any) -> bool:
    return type(kernel.fused_experts).__name__ in experts_int4.EXPERTS_CLASSES


def _is_marlin(kernel: Any) -> bool:
    return type(kernel.fused_experts).__name__ == experts_marlin.EXPERTS_CLASS


def _scales(kernel: Any) -> dict[str, Any]:
    """Return the scales of w13, w2 and their inputs, and any zero points, by their names in `MoeOperands`."""
    given = kernel.fused_experts.quant_config
    scales = {"w13_scale": given.w1_scale, "w2_scale": given.w2_scale}
    zero_points = {"w13_zero_points": given.w1_zp, "w2_zero_points": given.w2_zp}
    return {"a1_scale": given.a1_scale, "a2_scale": given.a2_scale, **scales, **zero_points}


def _options(kernel: Any, activation: Any, weights_on_input: bool) -> MoeOptions:
    if _is_marlin(kernel):  # its block shape is only its group size
        return MoeOptions(activation.value, weights_on_input, marlin_zero_points=True)
    blocks, (_, order) = kernel.fused_experts.quant_config.block_shape, _KERNELS[type(kernel.fused_experts).__name__]
    return MoeOptions(activation.value, weights_on_input, block_shape=blocks and tuple(blocks), w13_order=order)


def _attach(config: Any, experts_class: type, key: LayerKey) -> None:
    config.gemm_dispatch_key, config.gemm_dispatch_experts_class = key, experts_class
    FusedMoEKernel.apply = _apply


def _apply(
    self: Any,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    global_num_experts: int,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    shared_experts: Any = None,
    shared_experts_input: Tensor | None = None,
) -> Any:
    """Our `FusedMoEKernel.apply`. vLLM runs `shared_experts` in it only while exchanging tokens, so hits ignore it."""
    tensors, routing = (hidden_states, w1, w2, topk_weights, topk_ids), (global_num_experts, expert_map)
    arguments = (*tensors, activation, *routing, apply_router_weight_on_input, shared_experts, shared_experts_input)
    key = getattr(self.moe_config, "gemm_dispatch_key", None)
    if not key or is_dynamo_compiling() or not len(hidden_states):
        return _original_apply(self, *arguments)
    if reason := _skip_reason(self, apply_router_weight_on_input):
        count_bypass(key, reason)
        return _original_apply(self, *arguments)
    operands = MoeOperands(*tensors, expert_map=expert_map, **_scales(self))
    options = _options(self, activation, apply_router_weight_on_input)._replace(global_num_experts=global_num_experts)
    if options.w13_order and import_module("flashinfer.autotuner").AutoTuner.get().is_tuning_mode:
        return _original_apply(self, *arguments)  # one call tunes FlashInfer for every M, and our misses need that
    must_compile = _is_humming(self) and is_first_call(key)
    if (out := try_experts(key, operands, options)) is not None:
        _reserve_workspace(self, operands, activation, global_num_experts)
        if must_compile:
            _original_apply(self, *arguments)
        return out
    if type(self.fused_experts) is not TritonExperts:
        WORKER.coverage.misses[key] += 1
        return _original_apply(self, *arguments)
    with tuned_engine_config(RIVAL, key, hidden_states):
        return _original_apply(self, *arguments)


def _reserve_workspace(kernel: Any, operands: MoeOperands, activation: Any, global_num_experts: int) -> None:
    """Reserve the workspace that vLLM's kernel would need for this call.

    vLLM sizes its workspace by the calls of its warm-up, and then locks it. A later miss must find it large enough.
    """
    x, w13, w2, _, topk_ids, *_ = operands
    count, m, rows, k, top_k = kernel.fused_experts.moe_problem_size(x, w13, w2, topk_ids)
    total = count if global_num_experts == -1 else global_num_experts
    kernel.impl._allocate_buffers(x.dtype, x.device, m, m, rows, k, top_k, total, count, None, activation)
    if _is_marlin(kernel):
        experts_marlin.reserve_locks(x.device)
    is_cutlass = type(experts := kernel.fused_experts) is TritonOrCutlassExperts
    if is_cutlass or type(experts).__name__ == experts_int4.GROUPED_CLASS:
        scratch = (experts.experts if is_cutlass else experts)._get_permute_scratch()
        if hasattr(scratch, "reserve"):  # in older releases it has a fixed size
            scratch.reserve(m * top_k)
