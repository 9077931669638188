"""Models that are known by name, with no download."""

from typing import Any, NamedTuple

from ..ops import FP8_OPS, MX_OPS, Op


class Preset(NamedTuple):
    config: dict[str, Any]
    tp: int
    ops: tuple[Op, ...]
    name: str


def _llama(hidden: int, intermediate: int, heads: int, layers: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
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
_FORMS: dict[str, tuple[tuple[Op, ...], dict[str, Any]]] = {
    "fp8": (FP8_OPS, {"quantization_config": _ROWWISE_FP8}),
    "bf16": ((Op.BF16,), {}),
    "fp16": ((Op.FP16,), {"dtype": "float16"}),
    "mx": (MX_OPS, {"quantization_config": {"quant_method": "mxfp4"}}),
}
"""The ops of each, and the checkpoint that it stands for in an engine."""

PRESETS = {
    f"{model}-{form}": Preset(config | checkpoint, tp, ops, f"{model}-{form}")
    for model, (config, tp) in _MODELS.items()
    for form, (ops, checkpoint) in _FORMS.items()
}


def find_preset(name: str) -> Preset | None:
    return PRESETS.get(name.strip().lower().replace("_", "-"))
