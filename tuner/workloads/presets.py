"""Models that are known by name, with no download."""

from typing import Any, NamedTuple

from tuning_tables import Op
from tuning_tables.ops import FP8_OPS, MX_OPS


class Preset(NamedTuple):
    config: dict[str, Any]
    tp: int
    ops: tuple[Op, ...]


def _llama(hidden: int, intermediate: int, heads: int, layers: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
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
_FORMS = {"fp8": FP8_OPS, "bf16": (Op.BF16,), "fp16": (Op.FP16,), "mx": MX_OPS}

PRESETS = {
    f"{model}-{form}": Preset(config, tp, ops)
    for model, (config, tp) in _MODELS.items()
    for form, ops in _FORMS.items()
}
