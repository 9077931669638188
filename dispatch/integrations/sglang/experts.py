"""Serving SGLang's MoE layers, by replacing `fused_experts_impl`, which its Triton runner calls inside its own ops.

Routing, shared experts and the all-reduce lie outside that call. Adapters on the experts and the all-to-all backends
reach the Triton kernels by other ways, and so never reach us. `experts_marlin.py` and `experts_swizzled.py` serve
4-bit layers.
"""

import inspect
from functools import partial, wraps
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_exec, get_lora
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...ops.moe.operands import MoeOperands, MoeOptions
from ..experts import BIASES, CLAMPED, UNCOMBINED, count_bypass, plan_experts, try_experts, tuned_engine_config
from ..layer_plans import LayerPlan
from ..preconditions import require_parameters
from ..worker import WORKER, LayerKey, modules_of
from . import RIVAL
from .dense_layers import engine_skip_reason
from .experts_kernel import original_fused_experts
from .served_experts import ServedExperts, local_expert_map

_DEFAULTS = {name: each.default for name, each in inspect.signature(original_fused_experts).parameters.items()}
_TENSORS = ("hidden_states", "w1", "w2", "topk_weights", "topk_ids", "w1_scale", "w2_scale", "a1_scale", "a2_scale")
"""The tensor arguments of `fused_experts_impl`, in the order of `MoeOperands`."""
_SUPPORTED = {
    *_TENSORS,
    "inplace",
    "activation",
    "apply_router_weight_on_input",
    "block_shape",
    "routed_scaling_factor",
}
_IMPLIED = {"use_fp8_w8a8", "per_channel_quant", "filter_expert", "gate_up_interleaved"}
"""Arguments that we can ignore. The tensors imply the first three, and the last matters only with clamped gating."""
_MARLIN, _OPENAI = "marlin", "triton_kernel"
"""Values of --moe-runner-backend."""
_LORA_NOTE = "adapters on the experts run SGLang's own kernels"


def plan_layers(model: torch.nn.Module) -> list[LayerPlan]:
    """Return the plan for each MoE layer. This changes nothing, and raises if the release is incompatible."""
    if not (layers := modules_of([model], FusedMoE)):
        return []
    require_parameters(fused_moe.fused_experts_impl, "hidden_states w1 w2 topk_weights topk_ids", more=True)
    if missing := _SUPPORTED - _DEFAULTS.keys():
        raise TypeError(f"fused_experts_impl no longer takes {min(missing)}")
    reason = engine_skip_reason() or _options_skip_reason()
    blocks = {child: parent for parent in model.modules() for child in parent.children()}
    return [reason or _plan(layer, blocks.get(layer)) for layer in layers]


def _options_skip_reason() -> str | None:
    if (backend := get_moe_runner_backend()).value not in ("auto", "triton", _MARLIN, _OPENAI):
        return f"--moe-runner-backend is {backend.value}"
    if not (exchange := get_moe_a2a_backend()).is_none():
        return f"--moe-a2a-backend is {exchange.value}"
    if get_exec().comm.enable_symm_mem:
        return "--enable-symm-mem is set"
    return "--enable-fused-moe-sum-all-reduce is set" if get_exec().moe.enable_fused_moe_sum_all_reduce else None


def _plan(layer: Any, block: Any) -> LayerPlan:
    """Return the plan for a layer. The modules for 4-bit layers are imported late, since releases differ in those."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    runner = getattr(method, "runner", None) or getattr(getattr(method, "kernel", None), "runner", None)
    backend = runner and runner.runner_backend.value
    if getattr(runner, "fused_func", None) is fused_experts_none_to_triton and hasattr(layer, "w13_weight"):
        plan = _plan_triton(layer, method)
    elif backend == _MARLIN:
        from . import experts_marlin

        plan = experts_marlin.plan_layer(layer)
    elif backend == _OPENAI:
        from . import experts_swizzled

        plan = experts_swizzled.plan_layer(layer, block)
    else:
        return f"it runs {type(method).__name__}, and neither Marlin nor the Triton kernel for 16-bit or FP8 experts"
    return plan if isinstance(plan, str) or not get_lora().enable_lora else plan._replace(note=_LORA_NOTE)


def _plan_triton(layer: Any, method: Any) -> LayerPlan:
    config = layer.moe_runner_config
    if getattr(layer, "w13_weight_bias", None) is not None or getattr(layer, "w2_weight_bias", None) is not None:
        return BIASES
    if (config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit) != (None, None, None):
        return CLAMPED
    if config.no_combine:
        return UNCOMBINED
    if getattr(method, "w13_swiglu_interleaved", False):
        return "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED has reordered its weights"
    w13, expert_map = layer.w13_weight, local_expert_map(config, layer.w13_weight)
    tensors = {"w13": w13, "w2": layer.w2_weight, "expert_map": expert_map}
    for name in ("w13", "w2"):
        usual = getattr(layer, f"{name}_weight_scale", None)
        tensors[f"{name}_scale"] = getattr(layer, f"{name}_weight_scale_inv", usual)
    blocks = getattr(method, "weight_block_size", None)
    options = MoeOptions(config.activation, block_shape=blocks and tuple(blocks))
    return plan_experts(tensors, config.params_dtype, config.top_k, options, partial(_attach, w13, expert_map))


def _attach(w13: Tensor, expert_map: Tensor | None, key: LayerKey) -> None:
    WORKER.expert_layers.setdefault((w13.shape, w13.dtype, dict(key.dims)["top_k"]), ServedExperts(key, expert_map))
    fused_moe.fused_experts_impl = _fused_experts


@wraps(original_fused_experts)
def _fused_experts(*arguments: Any, **options: Any) -> Tensor:
    given = _DEFAULTS | dict(zip(_DEFAULTS, arguments, strict=False)) | options
    if is_dynamo_compiling() or not (layers := _served_experts(given)):
        return original_fused_experts(*arguments, **options)
    x, blocks, factor = given["hidden_states"], given["block_shape"], given["routed_scaling_factor"]
    operands = MoeOperands(*(given[name] for name in _TENSORS))
    operands = operands._replace(expert_map=layers.expert_map, out=x if given["inplace"] else None)
    activation, weights_on_input = given["activation"], given["apply_router_weight_on_input"]
    ours = MoeOptions(activation, weights_on_input, block_shape=blocks and tuple(blocks), writes_out_last=True)
    if (out := try_experts(layers.key, operands, ours, 1 if factor is None else factor)) is not None:
        return out
    with tuned_engine_config(RIVAL, layers.key, x):
        return original_fused_experts(*arguments, **options)


def _served_experts(given: dict[str, Any]) -> ServedExperts | None:
    """Return the served layers that a call's arguments belong to, or None if SGLang must run the call."""
    w13 = given["w1"]
    layers: ServedExperts | None = WORKER.expert_layers.get((w13.shape, w13.dtype, given["topk_ids"].shape[-1]))
    if layers is None or not len(given["hidden_states"]):
        return None
    for name, value in given.items():
        if value is not _DEFAULTS.get(name) and name not in _SUPPORTED and name not in _IMPLIED:
            count_bypass(layers.key, f"its calls set {name}")
            return None
    return layers
