"""vLLM's layers of experts. We replace `FusedMoEKernel.apply`, where it runs Triton or CUTLASS on this rank's tokens.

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
from vllm.model_executor.layers.fused_moe.experts.triton_cutlass_moe import TritonOrCutlassExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel, FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

from tuning_tables.rivals import Rival

from ...ops.moe.operands import MoeOperands, MoeOptions
from ..experts import BIASES, CLAMPED, count_miss, plan_experts, refuse, try_experts, tuned_engine
from ..gemm_ops import Weight
from ..layer_plans import Plan
from ..preconditions import require_parameters
from . import RIVAL
from .layers import FP8_SWITCH, worker_objection

_own_apply = FusedMoEKernel.apply

_RIVALS = {TritonExperts: Rival("vllm/triton"), TritonOrCutlassExperts: Rival("vllm/cutlass")}
"""vLLM's kernels that keep the weights in the layout that ours read. On Hopper, the second always runs CUTLASS."""
_REARRANGED = {"FlashInferCuteDSLSm90Experts": "interleaved", "FlashInferExperts": "swapped"}
"""What vLLM does to the gate and up rows for FlashInfer's kernels, by class name. Our kernels cannot read either."""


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
    require_parameters(TritonOrCutlassExperts.get_clses()[0]._get_permute_scratch, "self")


def _plan(layer: Any) -> Plan:
    if (kernel := getattr(layer.quant_method, "moe_kernel", None)) is None:
        return f"it runs {type(layer.quant_method).__name__}"
    if objection := _objection(kernel, layer.apply_router_weight_on_input):
        return objection
    config, experts_class = kernel.moe_config, type(kernel.fused_experts)
    if kernel.fused_experts.quant_config.use_fp8_w8a8 and FP8_SWITCH in envs.VLLM_DISABLED_KERNELS:
        return f"VLLM_DISABLED_KERNELS names {FP8_SWITCH}"
    if any(getattr(each, "_vllm_is_uva_offloaded", False) for each in layer.parameters()):
        return "its weights are offloaded to the host"
    tensors = {"w13": layer.w13_weight, "w2": layer.w2_weight, "expert_map": layer.expert_map, **_scales(kernel)}
    options = _options(kernel, layer.activation, layer.apply_router_weight_on_input)
    attach, rivals = partial(_attach, config, experts_class), (_RIVALS[experts_class],)
    return plan_experts(tensors, config.in_dtype, config.experts_per_token, options, attach, rivals)


def _objection(kernel: Any, weights_on_input: bool) -> str | None:
    """It is asked again at each call, since a model or an adapter may change its kernel after loading."""
    experts, config = kernel.fused_experts, kernel.moe_config
    if type(kernel.prepare_finalize) is not MoEPrepareAndFinalizeNoDPEPModular and not kernel.is_monolithic:
        return f"it exchanges tokens with other ranks, by {type(kernel.prepare_finalize).__name__}"
    if type(experts) not in _RIVALS:
        name = type(experts).__name__
        why = f"with gate and up rows {_REARRANGED[name]}" if name in _REARRANGED else "which no row races"
        return f"it runs {name}, {why}; rows can serve it with --moe-backend triton"
    if type(experts) is not getattr(config, "gemm_dispatch_experts_class", type(experts)):
        return f"its kernel became {type(experts).__name__} after loading"
    if weights_on_input and type(experts) is not TritonExperts:
        return "its router weights apply to the input, and vLLM's CUTLASS kernel applies them to the output too"
    quantisation = experts.quant_config
    if config.is_lora_enabled or getattr(experts, "_lora_context", None) is not None:
        return "LoRA is enabled"
    if quantisation.w1_bias is not None or quantisation.w2_bias is not None:
        return BIASES
    if quantisation.gemm1_clamp_limit is not None or config.swiglu_limit is not None:
        return CLAMPED
    if getattr(experts, "post_gemm2_hook", None) is not None or getattr(experts, "defer_finalize", False):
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


def _options(kernel: Any, activation: Any, weights_on_input: bool) -> MoeOptions:
    blocks = kernel.fused_experts.quant_config.block_shape
    return MoeOptions(activation.value, weights_on_input, block_shape=blocks and tuple(blocks))


def _attach(config: Any, experts_class: type, weight: Weight) -> None:
    config.gemm_dispatch_weight, config.gemm_dispatch_experts_class = weight, experts_class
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
    if objection := _objection(self, apply_router_weight_on_input):
        refuse(weight, objection)
        return _own_apply(self, *arguments)
    operands = MoeOperands(*tensors, **_scales(self), expert_map=expert_map)
    if (out := try_experts(weight, operands, _options(self, activation, apply_router_weight_on_input))) is not None:
        _reserve_workspace(self, operands, activation, global_num_experts)
        return out
    if type(self.fused_experts) is not TritonExperts:
        count_miss(weight)
        return _own_apply(self, *arguments)
    with tuned_engine(RIVAL, weight, hidden_states):
        return _own_apply(self, *arguments)


def _reserve_workspace(kernel: Any, operands: MoeOperands, activation: Any, global_num_experts: int) -> None:
    """Reserve what vLLM's kernel would need for this call.

    vLLM sizes its workspace by the calls of its warm-up, and then locks it. A later miss must find it large enough.
    """
    x, (m, top_k), (count, rows, k) = operands.x, operands.topk_ids.shape, operands.w13.shape
    total = count if global_num_experts == -1 else global_num_experts
    kernel.impl._allocate_buffers(x.dtype, x.device, m, m, rows, k, top_k, total, count, None, activation)
    if type(kernel.fused_experts) is TritonOrCutlassExperts:
        scratch = kernel.fused_experts.experts._get_permute_scratch()
        if hasattr(scratch, "reserve"):  # in older releases it has a fixed size
            scratch.reserve(m * top_k)
