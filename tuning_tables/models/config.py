"""A Hugging Face config.json, and the weights that a checkpoint stores."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import InputError
from ..ops import MAX_DIMENSION

MAX_CONFIG_BYTES = 16 << 20
MAX_LAYERS = 2000

_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_LAYER_COUNT = re.compile(r"(?!max_)(?:.*_)?(?:layers|blocks|depths?|(?:n|num)_layer|(?:n|num)_block)")


class MissingSizeError(InputError):
    """A config leaves out a size."""


class StoredWeight(NamedTuple):
    """A weight as its checkpoint has it: whole, and not yet fused with others."""

    name: str
    """The weight's name, such as "model.layers.0.self_attn.q_proj"."""
    n: int
    k: int
    experts: int = 0
    """How many experts of its layer have such a weight."""
    kv_heads: int | None = None
    """The KV heads of its attention layer, where they may differ from the config's."""
    bits: int | None = None
    """The bits of each element, where a checkpoint's header gives them. 0 means packed, with unknown N and K."""
    heads: int | None = None
    """The query heads of its attention layer, where they may differ from the config's."""

    @property
    def layer(self) -> int | None:
        """The number of the decoder layer that holds it."""
        return next((int(part) for part in self.name.split(".") if part.isdecimal()), None)


class ModelConfig:
    """A model's config.json. In a multimodal one, the nested language model's fields override the outer ones."""

    def __init__(self, whole: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.whole, self.fields = whole, {**(defaults or {}), **whole}
        for nest in _NESTS:
            if isinstance(inner := self.fields.get(nest), dict):
                self.fields |= {key: value for key, value in inner.items() if value is not None}

    @property
    def kind(self) -> str:
        """The config's `model_type`."""
        if not isinstance(kind := self.fields.get("model_type"), str):
            raise InputError("it has no model_type, so it is no model config")
        return kind[:60]

    @cached_property
    def architecture(self) -> str:
        names = self.fields.get("architectures")
        return str(names[0])[:200] if isinstance(names, list) and names else ""

    @property
    def is_nested(self) -> bool:
        return any(self.whole.get(nest) for nest in _NESTS)

    def size(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """Return the whole number under the first of `names` that the config has."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                if type(value) is not int or not least <= value <= MAX_DIMENSION:
                    raise InputError(f"{name} must be a whole number of {least} or more, not {value!r:.40}")
                return value
        if default is None:
            raise MissingSizeError(f"the config has no {' or '.join(names[:2])}")
        return default

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "d_model")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head", "n_heads", "num_heads")

    @property
    def kv_heads(self) -> int:
        return self.size("num_key_value_heads", "multi_query_group_num", "num_attention_groups", default=self.heads)

    @property
    def head_dim(self) -> int:
        if self.fields.get("head_dim") is None and self.hidden % self.heads:
            raise InputError(
                f"the config has no head_dim, and {self.heads} heads do not divide the hidden size {self.hidden}"
            )
        return self.size("head_dim", default=self.hidden // self.heads)

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers", "n_layer", "num_layers", "n_layers", "decoder_layers")
        if layers > MAX_LAYERS:
            raise InputError(f"more layers than the limit of {MAX_LAYERS}")
        return layers

    @property
    def top_k(self) -> int | None:
        """How many experts each token goes to."""
        return next((value for name in _TOP_K if type(value := self.fields.get(name)) is int and value > 0), None)

    @property
    def head(self) -> StoredWeight:
        return StoredWeight("lm_head", self.size("vocab_size", "padded_vocab_size"), self.hidden)


def check_layer_counts(config: ModelConfig) -> None:
    """Refuse a config that has too many layers under any key, in any of its parts."""
    waiting: list[tuple[str, Any]] = list(config.whole.items())
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):  # of numbers, only a vision model's stages count layers
            waiting += ((key, each) for each in value if key == "depths" or isinstance(each, dict))
        elif isinstance(value, int | float) and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key[-100:]):
            raise InputError(f"more layers than the limit of {MAX_LAYERS}, in {key:.60}")


def parse_config(content: bytes | str, what: str = "the config", limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Return the JSON object in a config file. `what` names the file in errors."""
    if len(content) > limit:
        raise InputError(f"{what} is larger than the limit of {limit >> 20} MB")
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{what} is not a JSON object")
    return parsed
