"""Layers that an engine builds in a way of its own, which decides what the plugin can do with them."""

from collections.abc import Collection, Sequence

from .config import ModelConfig
from .layer_list_matcher import FUSED_NAMES
from .roles import LinearLayer

_FP32_ROUTERS = ("glm4_moe", "glm4v_moe", "glm_moe_dsa", "minimax_m2", "ernie4_5_moe")
_OWN_ROUTERS = {
    "vllm": (*_FP32_ROUTERS, "nemotron_h", "step3p5"),
    "sglang": (*_FP32_ROUTERS, "deepseek_v", "kimi_k2"),
}
"""The starts of the model types whose router gives fp32, or is no linear layer of the engine's."""


def router_fault(config: ModelConfig, engine: str | None) -> str:
    """Return why the plugin leaves this model's routers to the engine, or an empty text."""
    if engine is None:
        return ""
    asks_for_fp32 = engine == "vllm" and config.fields.get("moe_router_dtype") == "float32"
    is_own = asks_for_fp32 or config.kind.startswith(_OWN_ROUTERS[engine])
    return f"{engine} runs this model's routers with fp32 output or in a kernel of their own" if is_own else ""


def fuses_gate(layer: LinearLayer, engine: str | None) -> bool:
    """Return False for a gate-up weight whose input SGLang quantises with a fixed scale, so that it keeps the MLP."""
    is_gate_up = "gate_up" in (layer.role.fused or layer.role.label)
    return not (is_gate_up and engine == "sglang" and layer.format.has_fixed_input_scale)


def takes_adapters(parts: Sequence[LinearLayer], targets: Collection[str] | None) -> bool:
    """Return whether SGLang gives LoRA slots to the layer that has these weights.

    `targets` are the module names in the adapters' configs, or None for all. SGLang goes by the last part of a name,
    and gives slots to a whole fused weight if any part is named. Experts get them only if both their GEMMs are named.
    """
    if targets is None:
        return True
    own = {_fused(part.weight.name) for part in parts}
    named = {_fused(target) for target in targets}
    return {"gate_up_proj", "down_proj"} <= named if parts[0].weight.experts else bool(own & named)


def _fused(name: str) -> str:
    leaf = name.rpartition(".")[2]
    return FUSED_NAMES.get(leaf, leaf)
