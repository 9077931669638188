"""Serving the 4-bit experts that SGLang gives to Marlin, by replacing `fused_marlin_moe`.

AWQ, GPTQ, compressed-tensors and MXFP4 all end in that call. Our kernels read its tensors, so they are not copied.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuning_tables.rivals import SGLANG_MARLIN, Rival

from ...backends.engine_moe.engine import replaced
from ...ops.library import TORCH_OPS, define
from ...ops.moe.fallback import CLAMPED_SWIGLU, SWIGLU_ALPHA, SWIGLU_LIMIT
from ...ops.moe.operands import MoeOperands, MoeOptions
from ..experts import (
    ACT_ORDER,
    CLAMPED,
    NOT_GPT_OSS,
    UNCOMBINED,
    count_bypass,
    is_first_call,
    plan_experts,
    try_experts,
)
from ..layer_plans import LayerPlan
from ..marlin_experts import layout_fault
from ..worker import WORKER, LayerKey
from . import RIVAL, dense_layers
from .experts_marlin_kernel import MODULE, load_marlin, original_marlin_moe
from .served_experts import ServedExperts, local_expert_map

Arguments = Mapping[str, Any]
"""Every argument of a call of `fused_marlin_moe`, by name."""

_SCHEMA = torch.ops.sglang.fused_marlin_moe.default._schema
_DEFAULTS = {each.name: each.default_value for each in _SCHEMA.arguments}
_WEIGHTS = {
    "w13": "w1",
    "w2": "w2",
    "w13_scale": "w1_scale",
    "w2_scale": "w2_scale",
    "w13_bias": "w1_bias",
    "w2_bias": "w2_bias",
    "w13_zero_points": "w1_zeros",
    "w2_zero_points": "w2_zeros",
}
"""SGLang's name for each of a layer's fields of `MoeOperands`."""
_SUPPORTED = {
    *_WEIGHTS.values(),
    *("hidden_states", "topk_weights", "topk_ids", "num_bits"),
    *("activation", "gemm1_alpha", "clamp_limit", "routed_scaling_factor"),
}
_IMPLIED = {"gating_output", "workspace", "expert_map", "global_num_experts", "is_k_full"}
_IMPLIED |= {"no_combine_keep_router_weight"}
"""Arguments that we can ignore. The ids are already local, and the last two matter only with another argument."""
_REASONS = {"g_idx1": ACT_ORDER, "no_combine": UNCOMBINED, "is_gated": "its experts have no gate"}


def plan_layer(layer: Any) -> LayerPlan:
    """Return the plan for a layer that runs Marlin. Raise if the release is incompatible."""
    if missing := _SUPPORTED - _DEFAULTS.keys():
        raise TypeError(f"fused_marlin_moe no longer takes {min(missing)}")
    if (given := _arguments_of(layer)) is None:
        return "it does not call fused_marlin_moe"
    if reason := _skip_reason(given):
        return reason
    config = layer.moe_runner_config
    expert_map = local_expert_map(config, given["w1"])
    attach = partial(_attach, _signature(given), expert_map)
    weights, dtype = _weights(given) | {"expert_map": expert_map}, given["hidden_states"].dtype
    fault = partial(layout_fault, RIVAL, dense_layers.capability(), load_marlin)
    return plan_experts(weights, dtype, config.top_k, _options(given), attach, (Rival(SGLANG_MARLIN),), fault)


def _arguments_of(layer: Any) -> Arguments | None:
    """Return what a layer passes to `fused_marlin_moe`, without running that. Each scheme has its own names for it."""
    config, device, calls = layer.moe_runner_config, next(layer.parameters()).device, []

    def record(*positional: Any, **named: Any) -> Tensor:
        calls.append(given := _by_name(positional, named))
        return torch.empty_like(given["hidden_states"])

    x = torch.zeros(1, layer.hidden_size, dtype=config.params_dtype, device=device)
    weights, logits = (x.new_zeros(1, size, dtype=torch.float32) for size in (config.top_k, config.num_experts))
    with replaced(MODULE, fused_marlin_moe=record):
        layer.run_moe_core(StandardDispatchOutput(x, None, StandardTopKOutput(weights, weights.int(), logits)))
    return calls[0] if len(calls) == 1 else None


def _by_name(positional: tuple[Any, ...], named: Arguments) -> Arguments:
    return {**_DEFAULTS, **dict(zip(_DEFAULTS, positional, strict=False)), **named}


def _skip_reason(given: Arguments) -> str | None:
    """Return why Marlin must run a call with these arguments, or None. An empty tensor counts as absent."""
    if given["num_bits"] != 4:
        return f"its weights have {given['num_bits']} bits"
    for name, value in given.items():
        if name in _SUPPORTED or name in _IMPLIED:
            continue
        if value.numel() if isinstance(value, Tensor) else value != _DEFAULTS.get(name):
            return _REASONS.get(name) or f"its calls set {name}"
    gating = (given["gemm1_alpha"], given["clamp_limit"])
    if not _is_mxfp4(given):
        return None if gating == (None, None) else CLAMPED
    is_gpt_oss = (given["activation"], *gating) == ("silu", SWIGLU_ALPHA, SWIGLU_LIMIT)
    return None if is_gpt_oss else NOT_GPT_OSS


def _is_mxfp4(given: Arguments) -> bool:
    return bool(given["w1_scale"].dtype == torch.float8_e8m0fnu)


def _weights(given: Arguments) -> dict[str, Any]:
    return {ours: given[theirs] for ours, theirs in _WEIGHTS.items()}


def _options(given: Arguments) -> MoeOptions:
    return MoeOptions(CLAMPED_SWIGLU if _is_mxfp4(given) else given["activation"], marlin_zero_points=True)


def _signature(given: Arguments) -> tuple[object, ...]:
    """Return what tells a call's layer from any with another key."""
    scales = given["w1_scale"]
    return given["w1"].shape, scales.shape, scales.dtype, given["w1_zeros"] is None, given["topk_ids"].shape[-1]


def _attach(signature: tuple[object, ...], expert_map: Tensor | None, key: LayerKey) -> None:
    WORKER.expert_layers.setdefault(signature, ServedExperts(key, expert_map))
    MODULE.fused_marlin_moe = _marlin_moe


def _marlin_moe(*positional: Any, **named: Any) -> Tensor:
    """Our `fused_marlin_moe`. Like SGLang's, it is a custom op to a compiler, so that each call chooses its kernel."""
    out: Tensor = (TORCH_OPS.sglang_marlin_moe if is_dynamo_compiling() else _run)(*positional, **named)
    return out


def _run(*positional: Any, **named: Any) -> Tensor:
    given, marlin = _by_name(positional, named), partial(original_marlin_moe, *positional, **named)
    x, layers = given["hidden_states"], WORKER.expert_layers.get(_signature(given))
    if layers is None or not len(x):
        return marlin()
    if reason := _skip_reason(given):
        count_bypass(layers.key, reason)
        return marlin()
    routing = {name: given[name] for name in ("topk_weights", "topk_ids")}
    operands = MoeOperands(x, **routing, **_weights(given), expert_map=layers.expert_map)
    # In MXFP4, SGLang takes the router's weights to hold the factor already.
    factor = 1 if _is_mxfp4(given) or given["routed_scaling_factor"] is None else given["routed_scaling_factor"]
    must_compile = is_first_call(layers.key)
    if (out := try_experts(layers.key, operands, _options(given), factor)) is None:
        WORKER.coverage.misses[layers.key] += 1
        return marlin()
    if must_compile:
        marlin()
    return out


define(
    f"sglang_marlin_moe({str(_SCHEMA).partition('(')[2]}",
    _run,
    lambda hidden_states, *_, **__: torch.empty_like(hidden_states),
)
