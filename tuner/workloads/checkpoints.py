"""The weights of any model: from transformers' own layers, or else from its checkpoint's headers."""

import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tuning_tables import InputError
from tuning_tables.models.config import MissingSizeError, ModelConfig, Stored
from tuning_tables.models.serving import Found, guess

from .checked import CHECKED_IN_VLLM

Headers = Mapping[str, tuple[Sequence[int], str]]
"""Each tensor's shape and dtype, as safetensors names it."""

_BITS = {"F32": 32, "BF16": 16, "F16": 16, "F8_E4M3": 8}
_IN_A_LAYER = re.compile(
    r"\b(?:layers|h|blocks)\.(\d+)\.(.*?)(?:\.weight|\.qweight|\.weight_packed|_blocks|(?<=_proj))$"
)
_OTHER_PARTS = re.compile(r"vision|visual|audio|mtp|embed|conv1d|projector")
_ONE_EXPERT = re.compile(r"(?<=experts)\.\d+(?=\.)")
_GENERATES = ("CausalLM", "ConditionalGeneration", "LMHeadModel")


class _Tensor(NamedTuple):
    name: str
    shape: Sequence[int]
    kv_heads: int | None = None
    bits: int | None = None


def find_weights(config: ModelConfig, read_headers: Callable[[], Headers]) -> Found:
    """No code of the model's own is ever run."""
    try:
        full, tensors = _from_transformers(config)
        notes = () if full.kind in CHECKED_IN_VLLM else (_unchecked(config, "transformers' layers"),)
    except InputError:
        raise
    except Exception as error:  # an unknown family, a missing library or a config that it rejects
        cause = f"transformers cannot build it ({' '.join(str(error).split())[:200]})"
        if not (tensors := list(_from_headers(config, read_headers()))):
            try:
                return guess(config)
            except InputError as refusal:
                raise InputError(f"{refusal}, or its folder with the weights. {cause}") from None
        full, notes = config, (_unchecked(config, "the checkpoint's tensors"),)
    has_head = not config.architecture or config.architecture.endswith(_GENERATES)
    return Found(full, [*_stored(tensors), *([full.head] if has_head else [])], notes)


def _unchecked(config: ModelConfig, source: str) -> str:
    return f"the sizes are those of {source}; how engines fuse and split them in {config.kind!r} is a guess"


def _from_transformers(config: ModelConfig) -> tuple[ModelConfig, list[_Tensor]]:
    """The config with its class's defaults, and the tensors of the language model."""
    with suppress(MissingSizeError):
        _ = config.layers  # too many are refused before any is built
    import torch
    import transformers

    whole = config.whole if config.whole.get("model_type") in transformers.CONFIG_MAPPING else config.fields
    fields = {key: value for key, value in whole.items() if key not in ("quantization_config", "auto_map")}
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise LookupError(f"release {transformers.__version__} does not know it")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"), TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(fields))
            outer = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            text = outer.get_text_config()
            options = {"trust_remote_code": False, "attn_implementation": "eager"}
            if type(text) in transformers.MODEL_MAPPING:
                model = transformers.AutoModel.from_config(text, **options)
            else:
                model = transformers.AutoModelForImageTextToText.from_config(outer, **options).get_decoder()
    finally:
        transformers.logging.set_verbosity(verbosity)
    defaults = {key: value for key, value in text.to_dict().items() if value is not None}
    return ModelConfig(config.whole, defaults), list(_tensors_of(model))


def _tensors_of(model: Any) -> Iterator[_Tensor]:
    import torch

    for name, module in model.named_modules(prefix="model"):
        parent = model.get_submodule(name.partition(".")[2].rpartition(".")[0])
        keys, head_dim = getattr(parent, "k_proj", None), getattr(parent, "head_dim", None)
        kv_heads = keys.out_features // head_dim if isinstance(keys, torch.nn.Linear) and head_dim else None
        for own, weight in module.named_parameters(recurse=False):
            if weight.dim() == 3 and name.endswith("experts"):
                yield _Tensor(f"{name}.{own}", weight.shape)
            elif weight.dim() == 2 and own == "weight" and not isinstance(module, torch.nn.Embedding):
                yield _Tensor(name, weight.shape[:: -1 if type(module).__name__ == "Conv1D" else 1], kv_heads)


def _from_headers(config: ModelConfig, headers: Headers) -> Iterator[_Tensor]:
    for name, (shape, dtype) in headers.items():
        place = _IN_A_LAYER.search(name)
        stacked = len(shape) > 2 and "experts" in name
        if place and (len(shape) == 2 or stacked) and not _OTHER_PARTS.search(name) and int(place[1]) < config.layers:
            yield _Tensor(f"model.layers.{place[1]}.{place[2]}", shape[:3], bits=_BITS.get(dtype, 0))


def _stored(tensors: Iterable[_Tensor]) -> Iterator[Stored]:
    """Experts may be stacked in one tensor, or each have their own. Both become one entry for each projection."""
    named = [(_ONE_EXPERT.sub("", tensor.name), tensor) for tensor in tensors]
    experts = Counter(name for name, tensor in named if name != tensor.name)
    by_name = dict(named)
    for name, tensor in by_name.items():
        if len(tensor.shape) == 2:
            yield Stored(name, tensor.shape[0], tensor.shape[1], experts[name], tensor.kv_heads, tensor.bits)
            continue
        parent, _, leaf = name.rpartition(".")
        count, n, k = tensor.shape
        if _is_transposed(by_name.get(f"{parent}.gate_up_proj"), by_name.get(f"{parent}.down_proj")):
            n, k = k, n
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        yield from (Stored(f"{parent}.{each}", n // len(leaves), k, count, bits=tensor.bits) for each in leaves)


def _is_transposed(gate_up: _Tensor | None, down: _Tensor | None) -> bool:
    """Gate and up together are twice as wide as what down reads."""
    return gate_up is not None and down is not None and gate_up.shape[1] != 2 * down.shape[2]
