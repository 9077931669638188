"""Models that are known by name, with no download."""

from typing import Any, NamedTuple

from ..ops import FP8_OPS, MX_OPS, Op


class Preset(NamedTuple):
    """A model's config, with its default number of ranks and the ops that a sweep tunes without an engine."""

    config: dict[str, Any]
    tp: int
    ops: tuple[Op, ...]
    name: str


def _header(architecture: str, model_type: str, positions: int) -> dict[str, Any]:
    """Return the fields that every preset's config starts with."""
    names = {"architectures": [architecture], "model_type": model_type}
    return names | {"max_position_embeddings": positions, "dtype": "bfloat16"}


def _llama(hidden: int, intermediate: int, heads: int, layers: int) -> dict[str, Any]:
    return {
        **_header("LlamaForCausalLM", "llama", 131072),
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "num_hidden_layers": layers,
        "vocab_size": 128256,
    }


_MODELS = {
    "llama-8b": (_llama(4096, 14336, 32, 32), 1),
    "llama-70b": (_llama(8192, 28672, 64, 80), 1),
    "llama-405b": (_llama(16384, 53248, 128, 126), 8),
}
_FP8 = {"type": "float", "num_bits": 8}
_ROWWISE_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "linear": {
            "targets": ["Linear"],
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "linear": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True},
        }
    },
}
_FORMS: dict[str, tuple[tuple[Op, ...], dict[str, Any]]] = {
    "fp8": (FP8_OPS, {"quantization_config": _ROWWISE_FP8}),
    "bf16": ((Op.BF16,), {}),
    "fp16": ((Op.FP16,), {"dtype": "float16"}),
    "int4": ((Op.INT4_BF16,), {"quantization_config": _INT4}),
    "mx": (MX_OPS, {"quantization_config": {"quant_method": "mxfp4"}}),
}
"""For each ending of a preset's name: its ops, and the config fields of the checkpoint that it stands for."""

_QWEN3_MOE = {
    **_header("Qwen3MoeForCausalLM", "qwen3_moe", 40960),
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
_DEEPSEEK_V3 = {
    **_header("DeepseekV3ForCausalLM", "deepseek_v3", 163840),
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "vocab_size": 129280,
}
_MIXTRAL = _llama(4096, 14336, 32, 32) | {
    **_header("MixtralForCausalLM", "mixtral", 32768),
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
}


def _qwen3_moe(hidden: int, dense_width: int, width: int, heads: int, layers: int) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": dense_width, "moe_intermediate_size": width}
    return _QWEN3_MOE | widths | {"num_attention_heads": heads, "num_hidden_layers": layers}


def _in_blocks(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a block FP8 checkpoint. It lists the routers as exempt, or an engine may quantise them."""
    routers = [f"model.layers.{at}.mlp.gate" for at in range(config["num_hidden_layers"])]
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return config | {"quantization_config": scheme | {"modules_to_not_convert": ["lm_head", *routers]}}


def _gpt_oss(experts: int, layers: int) -> dict[str, Any]:
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _llama(2880, 2880, 64, layers) | {
        **_header("GptOssForCausalLM", "gpt_oss", 131072),
        "head_dim": 64,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "vocab_size": 201088,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": exempt},
    }


_QWEN3_30B = _qwen3_moe(2048, 6144, 768, 32, 48)
_ONE_SCALE = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
_INT4_BUT_ROUTERS = {"quantization_config": _INT4 | {"ignore": ["lm_head", "re:.*mlp.gate$"]}}
_WITH_EXPERTS = (
    Preset(_in_blocks(_QWEN3_30B), 1, (Op.FP8_BLOCK,), "qwen3-30b-a3b-fp8"),
    Preset(_QWEN3_30B, 1, (Op.BF16,), "qwen3-30b-a3b-bf16"),
    Preset(_QWEN3_30B | _INT4_BUT_ROUTERS, 1, (Op.INT4_BF16,), "qwen3-30b-a3b-int4"),
    Preset(_in_blocks(_qwen3_moe(4096, 12288, 1536, 64, 94)), 4, (Op.FP8_BLOCK,), "qwen3-235b-fp8"),
    Preset(_in_blocks(_DEEPSEEK_V3), 8, (Op.FP8_BLOCK,), "deepseek-v3"),
    Preset(_MIXTRAL | _ONE_SCALE, 2, (Op.FP8_TENSOR, Op.FP8_TENSOR_FAST), "mixtral-8x7b-fp8"),
    Preset(_MIXTRAL, 2, (Op.BF16,), "mixtral-8x7b-bf16"),
    Preset(_gpt_oss(32, 24), 1, (Op.MOE_MXFP4,), "gpt-oss-20b"),
    Preset(_gpt_oss(128, 36), 1, (Op.MOE_MXFP4,), "gpt-oss-120b"),
)

PRESETS = {
    f"{model}-{form}": Preset(config | checkpoint, tp, ops, f"{model}-{form}")
    for model, (config, tp) in _MODELS.items()
    for form, (ops, checkpoint) in _FORMS.items()
} | {preset.name: preset for preset in _WITH_EXPERTS}


def find_preset(name: str) -> Preset | None:
    return PRESETS.get(name.strip().lower().replace("_", "-"))
