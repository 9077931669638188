"""Planning which dense layers of a loaded SGLang model we serve, and which function we replace for each."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization import fp8_utils, unquant
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import get_device_capability, is_cuda

from tuning_tables.rivals import Rival

from ..gemm_ops import FP8_BLOCK
from ..layer_plans import LayerPlan, ServedLayer, cutlass_ops_on, find_dense_layers, plan_unquantized_linear
from ..preconditions import gpu_skip_reason, require_parameters
from ..worker import LayerKey, modules_of
from . import gemm_replacements, int4_layers


def plan_layers(model: torch.nn.Module) -> dict[Any, LayerPlan]:
    """Return the plan for each dense layer. This changes nothing, and raises if the release is incompatible."""
    layers = find_dense_layers(model, LinearBase, ParallelLMHead, VocabParallelEmbedding)
    if reason := engine_skip_reason():
        return dict.fromkeys(layers, reason)
    gemm_replacements.check_release()
    require_parameters(unquant.UnquantizedLinearMethod.apply, "self layer x bias")
    require_parameters(LogitsProcessor._compute_lm_head, "self hidden_states lm_head embedding_bias", more=True)
    processors = modules_of([model], LogitsProcessor)
    return {each: _plan(each) if isinstance(each, LinearBase) else _plan_head(each, processors) for each in layers}


def engine_skip_reason() -> str | None:
    """Return why this worker serves no layer of any kind, or None if it can serve layers."""
    options = get_exec()
    if options.deterministic.enable_deterministic_inference or options.deterministic.rl_on_policy_target:
        return "deterministic inference is on"
    if getattr(options.graph, "torchao_config", None):
        return "--torchao-config is set"
    return gpu_skip_reason(capability())


def capability() -> Any:
    """Return the compute capability of the worker's GPU, or None if it has no CUDA GPU."""
    return get_device_capability() if is_cuda() else None


def _plan(layer: Any) -> LayerPlan:
    method = layer.quant_method
    if getattr(type(method), "apply", None) is unquant.UnquantizedLinearMethod.apply:
        if not (backend := unquant.get_bf16_gemm_backend()).is_auto():
            return f"--bf16-gemm-backend is {backend.value}"
        return plan_unquantized_linear(layer)
    if int4_layers.runs_marlin(layer):
        return int4_layers.plan_layer(layer, capability())
    scheme = getattr(layer, "scheme", None) or method
    weight = getattr(layer, "weight", None)
    if weight is None or weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
        return f"it runs {type(scheme).__name__}"
    if not (backend := fp8_utils.get_fp8_gemm_runner_backend()).is_auto():
        return f"--fp8-gemm-backend is {backend.value}"
    block = getattr(scheme, "weight_block_size", None)
    return _plan_block(layer, scheme, block) if block else _plan_scaled(layer, scheme)


def _plan_head(layer: Any, processors: list[Any]) -> LayerPlan:
    """Return the plan for the LM head. SGLang runs an unquantized head's GEMM in the logits processor."""
    if type(layer.quant_method) is not unquant.UnquantizedEmbeddingMethod:
        return f"it runs {type(layer.quant_method).__name__}"
    if any(each.use_fp32_lm_head or getattr(each, "use_fp32_lm_head_output", False) for each in processors):
        return "the head has fp32 output"
    if {type(each)._compute_lm_head for each in processors} != {LogitsProcessor._compute_lm_head}:
        return "the model has its own code for the head"
    plan = plan_unquantized_linear(layer)
    return plan if isinstance(plan, str) else plan._replace(attach=partial(gemm_replacements.attach_head, processors))


def _plan_scaled(layer: Any, scheme: Any) -> LayerPlan:
    k, n = layer.weight.shape
    scales = layer.weight_scale.numel() if hasattr(layer, "weight_scale") else 0
    if scales == n and fp8_utils.cutlass_fp8_supported():
        ops = cutlass_ops_on(capability())[:1]  # SGLang expands a per-tensor scale to one for each channel
        attach = partial(gemm_replacements.attach_row_wise, ops)
        return ServedLayer(LayerKey(ops, n, k), layer.params_dtype, attach, rivals=(Rival("sglang/cutlass"),))
    static = type(scheme) is CompressedTensorsW8A8Fp8 and getattr(layer, "input_scale", None) is not None
    if not (scales == 1 and static):
        return f"{type(scheme).__name__} does not give it to SGLang's CUTLASS kernel"
    if get_exec().graph.cuda_graph_config.prefill.tc_compiler == "inductor":
        return "Inductor fuses its quantization with the layer before"
    require_parameters(scheme.apply_weights, "layer x bias")
    attach = partial(setattr, scheme, "apply_weights", partial(gemm_replacements.per_tensor, scheme.apply_weights))
    return ServedLayer(LayerKey(gemm_replacements.PER_TENSOR, n, k), layer.params_dtype, attach)


def _plan_block(layer: Any, scheme: Any, block: list[int]) -> LayerPlan:
    linear = getattr(scheme, "w8a8_block_fp8_linear", None)
    n, k = layer.weight.shape
    fits = layer.params_dtype == torch.bfloat16 and n % 64 == 0 and k % 128 == 0
    if getattr(linear, "func", linear) is not fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback or not fits:
        return "SGLang does not give it to DeepGEMM"
    if list(block) != gemm_replacements.BLOCK:
        return f"its blocks are not {gemm_replacements.BLOCK}"
    attach = partial(gemm_replacements.attach_block, n, k, layer.weight.device)
    return ServedLayer(LayerKey(FP8_BLOCK, n, k), torch.bfloat16, attach)
