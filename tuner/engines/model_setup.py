"""Preparing a folder from which an engine can load a model."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuning_tables import InputError
from tuning_tables.files import cache_dir, expanded, write_atomically
from tuning_tables.models.config import ModelConfig, parse_config
from tuning_tables.models.presets import find_preset

from ..workloads.model_folder import CONFIG
from ..workloads.models import MODELOPT, locate
from .base import Setup
from .one_rank import one_ranks_config

_LEAST_CONTEXT = 4096
_LEAST_TEXT_TOKENS, _MOST_CHARACTERS = 2000, 1 << 20
_GPTQ_MODULES = "modules_in_block_to_quantize"


def setup_of(
    model: str,
    *,
    tp: int | None,
    layers: int | None,
    batches: Sequence[int] = (),
    prefill: int = 0,
    simulated_in: str | None = None,
) -> Setup:
    """Return a model's setup. A folder with weights is used as it is; any other model gets a folder with its config.

    With an engine in `simulated_in`, the setup is one rank's share of the model in that engine, with random weights.
    """
    folder, files = expanded(model).absolute(), {}
    has_weights = layers is None and not simulated_in and any(folder.glob("*.safetensors"))
    if preset := find_preset(model):
        whole, tp = dict(preset.config), tp or preset.tp
    else:
        checkpoint = locate(model)
        whole = parse_config(checkpoint.config)
        if quantisation := checkpoint.read(MODELOPT):
            files[MODELOPT] = quantisation
    if layers is not None:
        whole = _with_layers(whole, layers)
    simulated_tp = 0
    if simulated_in and tp:
        whole, simulated_tp, tp = one_ranks_config(whole, tp, simulated_in), tp, 1
    config = ModelConfig(whole)
    vocabulary, kv_bytes = config.size("vocab_size"), _kv_bytes(config, tp or 1)
    if not has_weights:
        files[CONFIG] = json.dumps(_with_gptq_modules(whole)).encode()
        # The path is part of the key of vLLM's compile cache, so the same config must get the same path in every run.
        folder = cache_dir() / "models" / hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
        for name, content in files.items():
            write_atomically(folder / name, content, durable=False)
    return Setup(folder, has_weights, tp or 1, vocabulary, tuple(batches), prefill, kv_bytes, simulated_tp=simulated_tp)


def context_for(setup: Setup, longest: int) -> int:
    """Return a context length that holds requests of `longest` tokens.

    It is a power of two where the model allows, so that vLLM's compile cache serves other loads too.
    """
    config = ModelConfig(parse_config((setup.folder / CONFIG).read_bytes()))
    wanted = max(_LEAST_CONTEXT, 1 << (longest + 16).bit_length())
    most = config.size("max_position_embeddings", "n_positions", default=wanted)
    return wanted if longest >= most else min(wanted, most)  # scaled RoPE may allow more, which the engine knows


def tokenize(setup: Setup, path: Path) -> list[int]:
    """Return the first tokens of a text file, by the model's own tokenizer."""
    if not setup.has_tokenizer:
        raise InputError("--agreement-text needs a model folder with weights and a tokenizer, and no --layers")
    from transformers import AutoTokenizer

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    tokenizer = AutoTokenizer.from_pretrained(setup.folder, local_files_only=True, trust_remote_code=False)
    if len(tokens := tokenizer.encode(text, add_special_tokens=False, verbose=False)) < _LEAST_TEXT_TOKENS:
        raise InputError(f"{path} has {len(tokens)} tokens, and --agreement-text needs {_LEAST_TEXT_TOKENS}")
    return list(tokens)


def _with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Return the config cut down to `layers` layers, with its per-layer lists cut to match."""
    if isinstance(inner := config.get("text_config"), dict):
        return config | {"text_config": _with_layers(inner, layers)}
    if not isinstance(depth := config.get("num_hidden_layers"), int) or layers > depth:
        raise InputError(f"--layers must be at most the config's num_hidden_layers, which is {depth!r:.20}")
    lists = {name: value for name, value in config.items() if "layer" in name and isinstance(value, list)}
    cut = {name: value[:layers] for name, value in lists.items() if len(value) == depth}
    return config | cut | {"num_hidden_layers": layers}


def _with_gptq_modules(config: dict[str, Any]) -> dict[str, Any]:
    """Return a GPTQ config that names its quantised layers. With no weights to go by, vLLM 0.26 would quantise none."""
    scheme = config.get("quantization_config")
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "gptq" or scheme.get(_GPTQ_MODULES):
        return config
    return config | {"quantization_config": scheme | {_GPTQ_MODULES: [["_proj"]]}}  # each matches any part of a name


def _kv_bytes(config: ModelConfig, tp: int) -> int:
    """Return one token's KV cache bytes on one rank, in 16 bits, as if every layer attended to the whole context."""
    heads = config.size("num_attention_heads", "n_head")
    if latent := config.size("kv_lora_rank", default=0):
        width = latent + config.size("qk_rope_head_dim")
    else:
        head_dim = config.size("head_dim", default=config.size("hidden_size", "n_embd") // heads)
        width = 2 * -(-config.size("num_key_value_heads", default=heads) // tp) * head_dim
    return 2 * width * config.size("num_hidden_layers", "n_layer")
