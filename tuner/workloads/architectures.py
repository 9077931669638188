"""The weights that one tensor-parallel rank holds, for each architecture that we know."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuning_tables import InputError
from tuning_tables.ops import MAX_DIMENSION

_VOCABULARY_PADDING = 64
_MAX_LAYERS = 100_000


class Weight(NamedTuple):
    label: str
    n: int
    k: int
    layers: int
    quantised: bool = True
    """False for the output head and the routers, which quantised checkpoints keep in 16 bits."""


@dataclass(frozen=True)
class _Model:
    """A config, and how it is served."""

    config: Mapping[str, Any]
    tp: int
    unfused: bool

    def size(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """The value under the first of `names` that the config has."""
        for name in names:
            if (value := self.config.get(name)) is not None:
                if type(value) is not int or not least <= value <= MAX_DIMENSION:
                    raise InputError(f"{name} must be a whole number of {least} or more, not {value!r:.40}")
                return value
        if default is None:
            raise InputError(f"the config has no {' or '.join(names)}")
        return default

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head")

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers", "n_layer")
        if layers > _MAX_LAYERS:
            raise InputError(f"more layers than the limit of {_MAX_LAYERS}")
        return layers

    def share(self, total: int, what: str) -> int:
        """One rank's part."""
        if total % self.tp:
            raise InputError(f"--tp {self.tp} does not divide the {total} {what}")
        return total // self.tp

    def side_by_side(self, fused: str, parts: Mapping[str, int], count: int) -> Iterator[Weight]:
        """Weights that all read the hidden state, which engines run as one product."""
        for label, n in parts.items() if self.unfused else [(fused, sum(parts.values()))]:
            yield Weight(label, n, self.hidden, count)


def _attention(model: _Model) -> Iterator[Weight]:
    heads, kv_heads = model.heads, model.size("num_key_value_heads", default=model.heads)
    if model.config.get("head_dim") is None and model.hidden % heads:
        raise InputError(f"the config has no head_dim, and {heads} heads do not divide the hidden size {model.hidden}")
    head_dim = model.size("head_dim", default=model.hidden // heads)
    q = model.share(heads, "attention heads") * head_dim
    replicated = model.tp % kv_heads == 0
    kv = (1 if replicated else model.share(kv_heads, "KV heads")) * head_dim
    yield from model.side_by_side("qkv", {"q": q, "k": kv, "v": kv}, model.layers)
    yield Weight("o", model.hidden, q, model.layers)


def _latent_attention(model: _Model) -> Iterator[Weight]:
    heads, layers = model.share(model.heads, "attention heads"), model.layers
    plain, rotary, value = (model.size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    kv_rank, q_rank = model.size("kv_lora_rank"), model.size("q_lora_rank", default=0)
    if q_rank:  # every rank holds the down-projections whole
        yield from model.side_by_side("qkv_a", {"q_a": q_rank, "kv_a": kv_rank + rotary}, layers)
        yield Weight("q_b", heads * (plain + rotary), q_rank, layers)
    else:
        yield Weight("q", heads * (plain + rotary), model.hidden, layers)
        yield Weight("kv_a", kv_rank + rotary, model.hidden, layers)
    yield Weight("kv_b", heads * (plain + value), kv_rank, layers)
    yield Weight("o", model.hidden, heads * value, layers)


def _gated_mlp(model: _Model, width: int, count: int, kind: str = "") -> Iterator[Weight]:
    if count and width:
        width = model.share(width, f"{kind}MLP features")
        yield from model.side_by_side(f"{kind}gate_up", {f"{kind}gate": width, f"{kind}up": width}, count)
        yield Weight(f"{kind}down", model.hidden, width, count)


def _mixture(model: _Model, layers: int, width: int, shared_width: int = 0) -> Iterator[Weight]:
    """The MLPs of a model in which `layers` layers have experts and the rest are dense."""
    if layers < model.layers:
        yield from _gated_mlp(model, model.size("intermediate_size"), model.layers - layers)
    if layers:
        experts = model.size("num_local_experts", "num_experts", "n_routed_experts")
        yield Weight("router", experts, model.hidden, layers, quantised=False)
        yield from _gated_mlp(model, width, layers * experts, "expert ")
        yield from _gated_mlp(model, shared_width, layers, "shared expert ")


def _head(model: _Model) -> Weight:
    vocabulary = model.size("vocab_size")
    if model.tp > 1:  # as vLLM and SGLang pad it before they split it
        vocabulary += -vocabulary % _VOCABULARY_PADDING
    return Weight("head", model.share(vocabulary, "vocabulary entries"), model.hidden, 1, quantised=False)


def _llama(model: _Model) -> Iterator[Weight]:
    yield from _attention(model)
    yield from _gated_mlp(model, model.size("intermediate_size"), model.layers)


def _phi3(model: _Model) -> Iterator[Weight]:
    return _llama(_Model(model.config, model.tp, unfused=False))  # its checkpoints are stored fused


def _gpt2(model: _Model) -> Iterator[Weight]:
    yield from _attention(_Model(model.config, model.tp, unfused=False))  # likewise
    width = model.share(model.size("n_inner", default=4 * model.hidden), "MLP features")
    yield Weight("up", width, model.hidden, model.layers)
    yield Weight("down", model.hidden, width, model.layers)


def _mixtral(model: _Model) -> Iterator[Weight]:
    yield from _attention(model)
    yield from _mixture(model, model.layers, model.size("intermediate_size"))


def _qwen_moe(model: _Model) -> Iterator[Weight]:
    dense = model.config.get("mlp_only_layers") or []
    if not isinstance(dense, list) or not all(isinstance(layer, int) for layer in dense):
        raise InputError("mlp_only_layers must be a list of layer numbers")
    step = model.size("decoder_sparse_step", default=1)
    sparse = len(set(range(step - 1, model.layers, step)).difference(dense))
    shared_width = model.size("shared_expert_intermediate_size", default=0, least=0)
    yield from _attention(model)
    yield from _mixture(model, sparse, model.size("moe_intermediate_size"), shared_width)
    if shared_width and sparse:
        yield Weight("shared expert router", 1, model.hidden, sparse, quantised=False)


def _deepseek(model: _Model) -> Iterator[Weight]:
    first, step = model.size("first_k_dense_replace", least=0), model.size("moe_layer_freq", default=1)
    sparse = sum(layer % step == 0 for layer in range(first, model.layers))
    width = model.size("moe_intermediate_size")
    yield from _latent_attention(model)
    yield from _mixture(model, sparse, width, width * model.size("n_shared_experts", default=0, least=0))


# A saved config may leave out a key that has its class's default. These are the ones that published configs omit.
_GEMMA3_DEFAULTS = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}

_ARCHITECTURES: dict[str, tuple[Callable[[_Model], Iterator[Weight]], dict[str, int]]] = {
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
    "deepseek_v3": (_deepseek, {}),
}


def language_model(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the language model, which a multimodal config nests."""
    inner = config.get("text_config")
    return {**config, **{key: inner[key] for key in inner if inner[key] is not None}} if type(inner) is dict else config


def weights(config: Mapping[str, Any], tp: int, unfused: bool) -> list[Weight]:
    """Every linear layer of a language model, as one of `tp` ranks holds it."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        cause = (
            "it has no model_type, so it is no model config" if kind is None else f"unknown architecture {kind!r:.60}"
        )
        raise InputError(f"{cause}; known are {', '.join(_ARCHITECTURES)}. For any other, give a list of shapes")
    body, defaults = _ARCHITECTURES[kind]
    model = _Model({**defaults, **config}, tp, unfused)
    found = [*body(model), _head(model)]
    if too_large := [weight.label for weight in found if max(weight.n, weight.k) > MAX_DIMENSION]:
        raise InputError(f"the {too_large[0]} weight has a side above the limit of {MAX_DIMENSION}")
    return found
