"""A model as a folder that an engine can load."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuning_tables import InputError
from tuning_tables.files import expanded
from tuning_tables.models import find_preset, parse_config
from tuning_tables.models.config import ModelConfig

from ..workloads.models import CONFIG, MODELOPT, locate
from .base import Setup


def setup_of(
    model: str, scratch: Path, *, tp: int | None, layers: int | None, batches: Sequence[int], prefill: int
) -> Setup:
    """A folder with weights is used as it is. For any other model `scratch` gets the config, and nothing is fetched."""
    folder = expanded(model)
    has_weights = layers is None and any(folder.glob("*.safetensors"))
    if preset := find_preset(model):
        whole, tp = dict(preset.config), tp or preset.tp
    else:
        checkpoint = locate(model)
        whole = parse_config(checkpoint.config)
        if quantisation := checkpoint.read(MODELOPT):
            (scratch / MODELOPT).write_bytes(quantisation)
    if layers is not None:
        whole = _with_layers(whole, layers)
    (scratch / CONFIG).write_text(json.dumps(whole))
    config = ModelConfig(whole)
    vocabulary, kv_bytes = config.size("vocab_size"), _kv_bytes(config, tp or 1)
    return Setup(
        folder if has_weights else scratch, has_weights, tp or 1, vocabulary, tuple(batches), prefill, kv_bytes
    )


def _with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Lists with an entry for each layer are cut too."""
    if isinstance(inner := config.get("text_config"), dict):
        return config | {"text_config": _with_layers(inner, layers)}
    if not isinstance(depth := config.get("num_hidden_layers"), int) or layers > depth:
        raise InputError(f"--layers must be at most the config's num_hidden_layers, which is {depth!r:.20}")
    lists = {name: value[:layers] for name, value in config.items() if "layer" in name and _is_list_of(value, depth)}
    return config | lists | {"num_hidden_layers": layers}


def _is_list_of(value: object, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def _kv_bytes(config: ModelConfig, tp: int) -> int:
    """In 16 bits, as if every layer attended to the whole context."""
    heads = config.size("num_attention_heads", "n_head")
    if latent := config.size("kv_lora_rank", default=0):
        width = latent + config.size("qk_rope_head_dim")
    else:
        head_dim = config.size("head_dim", default=config.size("hidden_size", "n_embd") // heads)
        width = 2 * -(-config.size("num_key_value_heads", default=heads) // tp) * head_dim
    return 2 * width * config.size("num_hidden_layers", "n_layer")
