"""Finding any model's weight shapes: from transformers' own layers, or else from its checkpoint's headers."""

import errno
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tuning_tables import InputError
from tuning_tables.files import write_atomically
from tuning_tables.models.config import ModelConfig, StoredWeight, check_layer_counts
from tuning_tables.models.roles import role_of
from tuning_tables.models.serving import CheckpointWeights, guess

from .verified_models import CHECKED_IN_VLLM

Headers = Mapping[str, tuple[Sequence[int], str]]
"""Each tensor's shape and dtype, as safetensors names it."""

_BITS = {"F32": 32, "BF16": 16, "F16": 16, "F8_E4M3": 8}
_IN_A_LAYER = re.compile(
    r"\b(?:layers|h|blocks)\.(\d+)\.(.*?)(?:\.weight|\.qweight|\.weight_packed|_blocks|(?<=_proj))$"
)
_OTHER_PARTS = re.compile(r"vision|visual|audio|mtp|embed|conv1d|projector|lora_[AB]")
_ONE_EXPERT = re.compile(r"(?<=experts)\.\d+(?=\.)")
_GENERATES = ("CausalLM", "ConditionalGeneration", "LMHeadModel")
_MAX_MODULES = 200_000
"""DeepSeek-V3 has 75,000 where each expert is a module."""


class _Tensor(NamedTuple):
    name: str
    shape: Sequence[int]
    head_dim: int | None = None
    """The head size of the attention layer that holds the tensor."""
    bits: int | None = None


def find_weights(config: ModelConfig, read_headers: Callable[[], Headers]) -> CheckpointWeights:
    """Return a model's weights. No code that comes with the model is ever run."""
    check_layer_counts(config)
    notes: tuple[str, ...]
    try:
        full, tensors = _from_transformers(config)
        notes = () if full.kind in CHECKED_IN_VLLM else (_unchecked(config, "transformers' layers"),)
    except InputError:
        raise
    except Exception as error:  # an unknown family, a missing library or a config that it rejects
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = f"transformers cannot build it ({' '.join(str(error).split())[:200]})"
        if not (tensors := list(_from_headers(config, read_headers()))):
            try:
                return guess(config)
            except InputError as refusal:
                raise InputError(f"{refusal}, or its folder with the weights. {cause}") from None
        full, notes = config, (_unchecked(config, "the checkpoint's tensors"), *_missing_layers(config, tensors))
    has_head = not config.architecture or config.architecture.endswith(_GENERATES)
    return CheckpointWeights(full, [*_stored(tensors, full), *([full.head] if has_head else [])], notes)


def _unchecked(config: ModelConfig, source: str) -> str:
    return f"the sizes are those of {source}; how engines fuse and split them in {config.kind!r} is a guess"


def _missing_layers(config: ModelConfig, tensors: Sequence[_Tensor]) -> list[str]:
    """Return a note if some layers have no tensor."""
    if (found := len({tensor.name.split(".")[2] for tensor in tensors})) >= config.layers:
        return []
    return [f"only {found} of the {config.layers} layers have tensors, so counts are too low if a file is missing"]


@contextmanager
def _limit_on_modules() -> Iterator[None]:
    """Stop the building of a model that is too large, whichever key of its config makes it so."""
    import torch

    built = count()

    def note(*_: object) -> None:
        if next(built) > _MAX_MODULES:
            raise InputError(f"more modules than the limit of {_MAX_MODULES}")

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        yield


def _from_transformers(config: ModelConfig) -> tuple[ModelConfig, list[_Tensor]]:
    """Build the language model on the meta device. Return its config, with defaults filled in, and its tensors."""
    import torch
    import transformers

    whole = config.whole if config.whole.get("model_type") in transformers.CONFIG_MAPPING else config.fields
    fields = {key: value for key, value in whole.items() if key not in ("quantization_config", "auto_map")}
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise LookupError(f"release {transformers.__version__} does not know it")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.device("meta"),
            _limit_on_modules(),
            TemporaryDirectory() as folder,
        ):
            write_atomically(Path(folder, "config.json"), json.dumps(fields).encode(), durable=False)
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
        head_dim = getattr(parent, "head_dim", None)
        for own, weight in module.named_parameters(recurse=False):
            if weight.dim() == 3 and name.endswith("experts"):
                yield _Tensor(f"{name}.{own}", weight.shape)
            elif weight.dim() == 2 and own == "weight" and not isinstance(module, torch.nn.Embedding):
                yield _Tensor(name, weight.shape[:: -1 if type(module).__name__ == "Conv1D" else 1], head_dim)


def _from_headers(config: ModelConfig, headers: Headers) -> Iterator[_Tensor]:
    head_dim = None
    with suppress(InputError):
        head_dim = config.head_dim
    for name, (shape, dtype) in headers.items():
        place = _IN_A_LAYER.search(name)
        stacked = len(shape) > 2 and "experts" in name
        if place and (len(shape) == 2 or stacked) and not _OTHER_PARTS.search(name) and int(place[1]) < config.layers:
            yield _Tensor(f"model.layers.{place[1]}.{place[2]}", shape[:3], head_dim, _BITS.get(dtype, 0))


def _stored(tensors: Iterable[_Tensor], config: ModelConfig) -> Iterator[StoredWeight]:
    """Yield one entry for each projection, whether experts are stacked in one tensor or each have their own."""
    named = [(_ONE_EXPERT.sub("", tensor.name), tensor) for tensor in tensors]
    experts = Counter(name for name, tensor in named if name != tensor.name)
    by_name = dict(named)
    heads = _heads(by_name, config)
    for name, tensor in by_name.items():
        parent, _, leaf = name.rpartition(".")
        if len(tensor.shape) == 2:
            own = {"heads": heads.get((parent, "o")), "kv_heads": heads.get((parent, "k")), "bits": tensor.bits}
            yield StoredWeight(name, tensor.shape[0], tensor.shape[1], experts[name], **own)
            continue
        stacked, n, k = tensor.shape
        if _is_transposed(by_name.get(f"{parent}.gate_up_proj"), by_name.get(f"{parent}.down_proj")):
            n, k = k, n
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        yield from (StoredWeight(f"{parent}.{each}", n // len(leaves), k, stacked, bits=tensor.bits) for each in leaves)


def _heads(tensors: Mapping[str, _Tensor], config: ModelConfig) -> dict[tuple[str, str], int]:
    """Return each attention layer's own numbers of heads: of queries under "o", and of keys under "k"."""
    found = {}
    for name, tensor in tensors.items():
        label = role_of(StoredWeight(name, 0, 0)).label
        if label in ("k", "o") and type(tensor.head_dim) is int and tensor.bits != 0:
            width = config.size("v_head_dim", default=tensor.head_dim) if label == "o" else tensor.head_dim
            heads, rest = divmod(tensor.shape[label == "o"], width)
            if not rest:
                found[name.rpartition(".")[0], label] = heads
    return found


def _is_transposed(gate_up: _Tensor | None, down: _Tensor | None) -> bool:
    """Return whether stacked experts are stored [E, K, N].

    In the other layout, [E, N, K], gate-up has twice as many rows as down has columns.
    """
    return gate_up is not None and down is not None and gate_up.shape[1] != 2 * down.shape[2]
