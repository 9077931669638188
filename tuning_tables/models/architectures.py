"""The weights of the commonest model architectures, from their configs alone, and a guess for similar ones.

These need no download and no torch, so the server can use them. The tuner asks transformers about other models.
"""

import re
from collections.abc import Callable, Iterator

from ..errors import InputError
from .config import EXPERT_COUNT, MAX_LAYERS, ModelConfig, StoredWeight

LayerWeights = Callable[[ModelConfig, int], Iterator[StoredWeight]]
"""A function that yields the weights of the decoder layer with a given number, named relative to that layer."""

_WIDTH = ("intermediate_size", "ffn_hidden_size")
_UNUSUAL = re.compile(
    r"mamba|ssm_|^linear_|state_size|hybrid|block_configs|attn_type_list|^index_|is_encoder_decoder"
    r"|heads_per_layer|per_layer_config|attention_other_setting|(?:swa|global|sliding)_\w{0,20}head"
)
"""Keys of models that have other kinds of layers, or layers of different sizes."""


def _attention(
    config: ModelConfig, fused: str | None = None, gated: bool = False, heads: int | None = None
) -> Iterator[StoredWeight]:
    """Yield an attention layer's weights. An output gate is stored with Q. `heads` overrides the config's."""
    q, kv = (heads or config.heads) * config.head_dim, config.kv_heads * config.head_dim
    for name, n in ({fused: q + 2 * kv} if fused else {"q_proj": q * (1 + gated), "k_proj": kv, "v_proj": kv}).items():
        yield StoredWeight(f"self_attn.{name}", n, config.hidden, kv_heads=config.kv_heads, heads=heads)
    yield StoredWeight("self_attn.o_proj", config.hidden, q)


def _latent_attention(config: ModelConfig) -> Iterator[StoredWeight]:
    plain, rotary, value = (config.size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    kv_rank, q_rank = config.size("kv_lora_rank"), config.size("q_lora_rank", default=0)
    q_name, q_width = ("q_a_proj", q_rank) if q_rank else ("q_proj", config.heads * (plain + rotary))
    yield StoredWeight(f"self_attn.{q_name}", q_width, config.hidden)
    yield StoredWeight("self_attn.kv_a_proj_with_mqa", kv_rank + rotary, config.hidden)
    if q_rank:
        yield StoredWeight("self_attn.q_b_proj", config.heads * (plain + rotary), q_rank)
    yield StoredWeight("self_attn.kv_b_proj", config.heads * (plain + value), kv_rank)
    yield StoredWeight("self_attn.o_proj", config.hidden, config.heads * value)
    if config.fields.get("index_topk"):
        heads, width = config.size("index_n_heads"), config.size("index_head_dim")
        yield StoredWeight("self_attn.indexer.wq_b", heads * width, config.size("q_lora_rank"))
        yield StoredWeight("self_attn.indexer.wk", width, config.hidden)
        yield StoredWeight("self_attn.indexer.weights_proj", heads, config.hidden)


def _linear_attention(config: ModelConfig) -> Iterator[StoredWeight]:
    heads = config.size("linear_num_value_heads")
    keys = config.size("linear_num_key_heads") * config.size("linear_key_head_dim")
    values = heads * config.size("linear_value_head_dim")
    parts = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    if config.kind == "qwen3_next":
        parts = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    yield from (StoredWeight(f"linear_attn.in_proj_{name}", n, config.hidden) for name, n in parts.items())
    yield StoredWeight("linear_attn.out_proj", config.hidden, values)


def _gated_mlp(config: ModelConfig, width: int, parent: str = "mlp", experts: int = 0) -> Iterator[StoredWeight]:
    if width:
        yield StoredWeight(f"{parent}.gate_proj", width, config.hidden, experts)
        yield StoredWeight(f"{parent}.up_proj", width, config.hidden, experts)
        yield StoredWeight(f"{parent}.down_proj", config.hidden, width, experts)


def _mixture(config: ModelConfig, width: int, parent: str = "mlp") -> Iterator[StoredWeight]:
    yield StoredWeight(f"{parent}.gate", experts := config.size(*EXPERT_COUNT), config.hidden)
    yield from _gated_mlp(config, width, f"{parent}.experts", experts)


def _listed(config: ModelConfig, key: str, layer: int) -> object:
    """Return the layer's entry in a list that has one for each layer, or None."""
    entries = config.fields.get(key)
    return entries[layer] if isinstance(entries, list) and layer < len(entries) else None


def _llama(config: ModelConfig, _: int) -> Iterator[StoredWeight]:
    yield from _attention(config)
    yield from _gated_mlp(config, config.size(*_WIDTH))


def _phi3(config: ModelConfig, _: int) -> Iterator[StoredWeight]:
    yield from _attention(config, "qkv_proj")
    yield StoredWeight("mlp.gate_up_proj", 2 * config.size(*_WIDTH), config.hidden)
    yield StoredWeight("mlp.down_proj", config.hidden, config.size(*_WIDTH))


def _gpt2(config: ModelConfig, _: int) -> Iterator[StoredWeight]:
    yield from _attention(config, "c_attn")
    yield StoredWeight("mlp.c_fc", width := config.size("n_inner", default=4 * config.hidden), config.hidden)
    yield StoredWeight("mlp.c_proj", config.hidden, width)


def _mixtral(config: ModelConfig, _: int) -> Iterator[StoredWeight]:
    yield from _attention(config)
    yield from _mixture(config, config.size(*_WIDTH))


def _llama4(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    step, listed = config.size("interleave_moe_layer_step"), config.fields.get("moe_layers")
    yield from _attention(config)
    if layer in listed[:MAX_LAYERS] if isinstance(listed, list) else (layer + 1) % step == 0:
        yield from _mixture(config, config.size(*_WIDTH), "feed_forward")
        yield from _gated_mlp(config, config.size(*_WIDTH), "feed_forward.shared_expert")
    else:
        yield from _gated_mlp(config, config.size("intermediate_size_mlp"), "feed_forward")


def _qwen_moe(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    yield from _attention(config)
    yield from _qwen_mlp(config, layer)


def _qwen_hybrid(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    if kind := _listed(config, "layer_types", layer):
        linear = kind == "linear_attention"
    else:
        linear = (layer + 1) % config.size("full_attention_interval") > 0
    yield from _linear_attention(config) if linear else _attention(config, gated=True)
    yield from _gated_mlp(config, config.size(*_WIDTH)) if config.kind == "qwen3_5_text" else _qwen_mlp(config, layer)


def _qwen_mlp(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    dense = config.fields.get("mlp_only_layers") or []
    if not isinstance(dense, list) or len(dense) > MAX_LAYERS or not all(type(each) is int for each in dense):
        raise InputError("mlp_only_layers must be a list of layer numbers")
    if layer in dense or (layer + 1) % config.size("decoder_sparse_step", default=1):
        yield from _gated_mlp(config, config.size(*_WIDTH))
        return
    yield from _mixture(config, config.size("moe_intermediate_size"))
    if shared := config.size("shared_expert_intermediate_size", default=0, least=0):
        yield from _gated_mlp(config, shared, "mlp.shared_expert")
        yield StoredWeight("mlp.shared_expert_gate", 1, config.hidden)


def _nemotron_h(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    """Yield a Nemotron-H layer's weights. Each layer is one of Mamba, attention, experts, or an MLP with no gate."""
    hidden, kind = config.hidden, config.fields["hybrid_override_pattern"][layer : layer + 1]

    def mlp(parent: str, width: int, features: int = hidden, experts: int = 0) -> Iterator[StoredWeight]:
        yield StoredWeight(f"{parent}.up_proj", width, features, experts)
        yield StoredWeight(f"{parent}.down_proj", features, width, experts)

    if kind == "M":
        heads, state = config.size("mamba_num_heads"), config.size("n_groups") * config.size("ssm_state_size")
        width = heads * config.size("mamba_head_dim")
        yield StoredWeight("mixer.in_proj", 2 * width + 2 * state + heads, hidden)
        yield StoredWeight("mixer.out_proj", hidden, width)
    elif kind == "*":
        yield from (each._replace(name=each.name.replace("self_attn", "mixer")) for each in _attention(config))
    elif kind == "E":
        yield StoredWeight("mixer.gate", experts := config.size(*EXPERT_COUNT), hidden)
        if latent := config.size("moe_latent_size", default=0):
            yield StoredWeight("mixer.fc1_latent_proj", latent, hidden)
            yield StoredWeight("mixer.fc2_latent_proj", hidden, latent)
        yield from mlp("mixer.experts", config.size("moe_intermediate_size"), latent or hidden, experts)
        yield from mlp("mixer.shared_experts", config.size("moe_shared_expert_intermediate_size"))
    elif kind == "-":
        yield from mlp("mixer", config.size(*_WIDTH))
    else:
        raise InputError(f"hybrid_override_pattern has no M, *, E or - for layer {layer}")


def _step(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    """Yield a Step 3.5 layer's weights. Layers with a sliding window have their own number of query heads."""
    heads, other = config.heads, config.fields.get("attention_other_setting")
    if _listed(config, "layer_types", layer) == "sliding_attention":
        if isinstance(other, dict):
            heads = ModelConfig({"heads": other.get("num_attention_heads")}).size("heads", default=heads)
        heads = config.size("num_sliding_attention_heads", default=heads)
    yield from _attention(config, heads=heads)
    if config.fields.get("use_head_wise_attn_gate", True):
        yield StoredWeight("self_attn.g_proj", heads, config.hidden)
    if _step_has_experts(config, layer):
        yield from _mixture(config, config.size("moe_intermediate_size"), "moe")
        yield from _gated_mlp(config, config.size("share_expert_dim", "share_expert_dims"), "share_expert")
    else:
        yield from _gated_mlp(config, config.size(*_WIDTH))


def _step_has_experts(config: ModelConfig, layer: int) -> bool:
    if kind := _listed(config, "mlp_layer_types", layer):
        return kind == "sparse"
    if (numbers := config.fields.get("moe_layers_enum")) is None:
        return layer >= 3
    if not isinstance(numbers, str | list) or len(numbers) > 6 * MAX_LAYERS:
        raise InputError("moe_layers_enum must be a list of layer numbers")
    return layer in numbers if isinstance(numbers, list) else f",{layer}," in f",{numbers},".replace(" ", "")


def _deepseek(config: ModelConfig, layer: int) -> Iterator[StoredWeight]:
    """Yield a DeepSeek layer's weights. Without latent attention or experts, this fits most other decoders too."""
    yield from _latent_attention(config) if config.fields.get("kv_lora_rank") else _attention(config)
    first, step = config.size("first_k_dense_replace", default=0, least=0), config.size("moe_layer_freq", default=1)
    if layer < first or layer % step or not config.size(*EXPERT_COUNT, default=0, least=0):
        yield from _gated_mlp(config, config.size(*_WIDTH))
        return
    width = config.size("moe_intermediate_size", *_WIDTH)
    yield from _mixture(config, width)
    shared = config.size("n_shared_experts", "num_shared_experts", default=0, least=0)
    yield from _gated_mlp(config, width * shared, "mlp.shared_experts")


# A saved config may leave out a key that has its class's default. These are the ones that published configs omit.
_GEMMA3_DEFAULTS = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_DEEPSEEK_DEFAULTS = {"first_k_dense_replace": 3, "kv_lora_rank": 512, "n_routed_experts": 256}
_QWEN_HYBRID_DEFAULTS = {"num_key_value_heads": 2, "head_dim": 256, "shared_expert_intermediate_size": 512}

_ARCHITECTURES: dict[str, tuple[LayerWeights, dict[str, int]]] = {
    "llama": (_llama, {}),
    "mistral": (_llama, {"num_key_value_heads": 8}),
    "qwen2": (_llama, {"num_key_value_heads": 32}),
    "qwen3": (_llama, {"num_key_value_heads": 32, "head_dim": 128}),
    "gemma": (_llama, {"num_key_value_heads": 16, "head_dim": 256}),
    "gemma2": (_llama, {"num_key_value_heads": 4, "head_dim": 256}),
    "gemma3": (_llama, _GEMMA3_DEFAULTS),
    "gemma3_text": (_llama, _GEMMA3_DEFAULTS),
    "phi3": (_phi3, {}),
    "gpt2": (_gpt2, {}),
    "mixtral": (_mixtral, {"num_key_value_heads": 8}),
    "qwen2_moe": (_qwen_moe, {"num_key_value_heads": 16}),
    "qwen3_moe": (_qwen_moe, {"num_key_value_heads": 4}),
    "deepseek_v3": (_deepseek, _DEEPSEEK_DEFAULTS),
    "deepseek_v32": (_deepseek, _DEEPSEEK_DEFAULTS | {"index_topk": 2048}),
    "glm4_moe": (_deepseek, {"num_key_value_heads": 8, "first_k_dense_replace": 1, "n_shared_experts": 1}),
    "gpt_oss": (_mixtral, {"num_key_value_heads": 8, "head_dim": 64}),
    "minimax_m2": (_mixtral, {"num_key_value_heads": 8, "head_dim": 128}),
    "llama4_text": (_llama4, {"num_key_value_heads": 8, "head_dim": 128}),
    "nemotron_h": (_nemotron_h, {"num_key_value_heads": 8, "head_dim": 128}),
    "step3p5": (_step, {"head_dim": 128}),
    "qwen3_vl_text": (_llama, {"num_key_value_heads": 32, "head_dim": 128}),
    "qwen3_vl_moe_text": (_qwen_moe, {"num_key_value_heads": 16}),
    "qwen3_next": (_qwen_hybrid, _QWEN_HYBRID_DEFAULTS),
    "qwen3_5_text": (_qwen_hybrid, {"num_key_value_heads": 4, "head_dim": 256}),
    "qwen3_5_moe_text": (_qwen_hybrid, _QWEN_HYBRID_DEFAULTS),
}
_BY_CLASS_NAME = {"LlamaForCausalLM": "llama", "DeepseekV3ForCausalLM": "deepseek_v3"}
"""Model types by `architectures` entry. Engines go by that entry, whatever a config's model_type is."""


def described_type(config: ModelConfig) -> str | None:
    """Return the model type under which this file describes the model, or None if it does not."""
    if config.fields.get("indexer_types") or config.fields.get("index_topk_freq"):  # some layers share an indexer
        return None
    if config.kind == "nemotron_h" and not _is_plain_hybrid(config):
        return None
    return config.kind if config.kind in _ARCHITECTURES else _BY_CLASS_NAME.get(config.architecture)


def _is_plain_hybrid(config: ModelConfig) -> bool:
    """Return whether a Nemotron-H config has its layers' kinds in one string, and one set of sizes for all."""
    fields = config.fields
    named = isinstance(fields.get("hybrid_override_pattern"), str) and "num_hidden_layers" in fields
    return named and not fields.get("block_configs") and not fields.get("attention_head_dim")


def described_weights(config: ModelConfig, model_type: str) -> tuple[ModelConfig, list[StoredWeight]]:
    """Return the config with its class's defaults in place of the keys that it leaves out, and the model's weights."""
    layer, defaults = _ARCHITECTURES[model_type]
    return (full := ModelConfig(config.whole, defaults)), _weights(full, layer)


def guessed_weights(config: ModelConfig) -> list[StoredWeight]:
    """Return the weights of a usual decoder with this config. Raise if the config shows that it is not one."""
    if unusual := next((key for key, value in config.fields.items() if value and _UNUSUAL.search(key)), None):
        raise InputError(f"its {unusual:.40} shows that it is no plain decoder")
    return _weights(config, _deepseek)


def _weights(config: ModelConfig, layer: LayerWeights) -> list[StoredWeight]:
    found = [(at, each) for at in range(config.layers) for each in layer(config, at)]
    return [*(each._replace(name=f"model.layers.{at}.{each.name}") for at, each in found), config.head]
