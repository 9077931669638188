"""vLLM's layers of experts. We replace `FusedMoEKernel.apply`, where it would run Triton on this rank's own tokens.

Routing, shared experts, scaling factors and the all-reduce all lie outside that call, and so stay as they are. A weight
reload makes a new kernel object, so the class is patched, and a layer that we serve is known by its config.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel, FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

from ...ops.moe_operands import Operands, Options
from ..experts import BIASES, CLAMPED, plan_experts, refuse, try_experts, tuned_engine
from ..plans import Plan
from ..products import Weight
from ..switch import require_parameters
from . import RIVAL
from .layers import FP8_SWITCH, worker_objection

_own_apply = FusedMoEKernel.apply


def plan_layers(models: Iterable[torch.nn.Module]) -> list[Plan]:
    """Changes nothing, and raises if this release is not as we expect."""
    modules = (module for model in models for module in model.modules())
    layers = dict.fromkeys(module for module in modules if isinstance(module, RoutedExperts))
    if layers:
        _check_release()
    return [worker_objection() or _plan(layer) for layer in layers]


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


def _plan(layer: Any) -> Plan:
    if (kernel := getattr(layer.quant_method, "moe_kernel", None)) is None:
        return f"it runs {type(layer.quant_method).__name__}"
    if objection := _objection(kernel):
        return objection
    config = kernel.moe_config
    if kernel.fused_experts.quant_config.use_fp8_w8a8 and FP8_SWITCH in envs.VLLM_DISABLED_KERNELS:
        return f"VLLM_DISABLED_KERNELS names {FP8_SWITCH}"
    if any(getattr(each, "_vllm_is_uva_offloaded", False) for each in layer.parameters()):
        return "its weights are offloaded to the host"
    tensors = {"w13": layer.w13_weight, "w2": layer.w2_weight, "expert_map": layer.expert_map, **_scales(kernel)}
    options = _options(kernel, layer.activation, layer.apply_router_weight_on_input)
    return plan_experts(tensors, config.in_dtype, config.experts_per_token, options, partial(_attach, config))


def _objection(kernel: Any) -> str | None:
    """It is asked again at each call, since a model or an adapter may change its kernel after loading."""
    experts, config = kernel.fused_experts, kernel.moe_config
    if type(kernel.prepare_finalize) is not MoEPrepareAndFinalizeNoDPEPModular and not kernel.is_monolithic:
        return f"it exchanges tokens with other ranks, by {type(kernel.prepare_finalize).__name__}"
    if type(experts) is not TritonExperts:
        return f"it runs {type(experts).__name__}, and rows race only the kernel of --moe-backend triton"
    quantisation = experts.quant_config
    if config.is_lora_enabled or experts._lora_context is not None:
        return "LoRA is enabled"
    if quantisation.w1_bias is not None or quantisation.w2_bias is not None:
        return BIASES
    if quantisation.gemm1_clamp_limit is not None or config.swiglu_limit is not None:
        return CLAMPED
    if getattr(experts, "post_gemm2_hook", None) is not None:
        return "the model reads each expert's output"
    if not quantisation.use_fp8_w8a8 and (quantisation.quant_dtype or quantisation.w1_scale is not None):
        return "its experts are neither 16-bit nor FP8 with FP8 inputs"
    return None


def _scales(kernel: Any) -> dict[str, Any]:
    given = kernel.fused_experts.quant_config
    return {
        "w13_scale": given.w1_scale,
        "w2_scale": given.w2_scale,
        "a1_scale": given.a1_scale,
        "a2_scale": given.a2_scale,
    }


def _options(kernel: Any, activation: Any, weights_on_input: bool) -> Options:
    blocks = kernel.fused_experts.quant_config.block_shape
    return Options(activation.value, weights_on_input, block_shape=blocks and tuple(blocks))


def _attach(config: Any, weight: Weight) -> None:
    config.gemm_dispatch_weight = weight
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
    """vLLM runs the shared experts in here only while it exchanges tokens."""
    tensors, routing = (hidden_states, w1, w2, topk_weights, topk_ids), (global_num_experts, expert_map)
    arguments = (*tensors, activation, *routing, apply_router_weight_on_input, shared_experts, shared_experts_input)
    weight = getattr(self.moe_config, "gemm_dispatch_weight", None)
    if not weight or is_dynamo_compiling() or not len(hidden_states):
        return _own_apply(self, *arguments)
    if objection := _objection(self):
        refuse(weight, objection)
        return _own_apply(self, *arguments)
    operands = Operands(*tensors, **_scales(self), expert_map=expert_map)
    if (out := try_experts(weight, operands, _options(self, activation, apply_router_weight_on_input))) is None:
        with tuned_engine(RIVAL, weight, hidden_states):
            return _own_apply(self, *arguments)
    # vLLM sizes its workspace by the calls of its warm-up, and then locks it. A later miss must find it large enough.
    (m, top_k), (count, rows, k) = topk_ids.shape, w1.shape
    total = count if global_num_experts == -1 else global_num_experts
    self.impl._allocate_buffers(out.dtype, out.device, m, m, rows, k, top_k, total, count, None, activation)
    return out
