"""The workload of a model: a preset, a config.json, a model folder or a Hugging Face id."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tuning_tables import InputError, Op
from tuning_tables.ops import HALF_OPS
from tuning_tables.table import name_from

from . import hub
from .architectures import language_model, weights
from .presets import PRESETS
from .quantisation import checkpoint_ops
from .workload import Shape, Workload, distinct

_CONFIG = "config.json"
_MODELOPT = "hf_quant_config.json"


def from_model(model: str, *, tp: int | None = None, ops: Sequence[Op] = (), unfused: bool = False) -> Workload:
    """The weights of one of `tp` ranks, in `ops` or else in the checkpoint's own.

    Q, K and V are one product, and so are gate and up, unless `unfused`.
    """
    if tp is not None and tp < 1:
        raise InputError(f"--tp must be 1 or more, not {tp}")
    try:
        if preset := PRESETS.get(name := model.strip().lower().replace("_", "-")):
            return _workload(name, preset.config, tp or preset.tp, ops or preset.ops, unfused)
        name, content, beside = _locate(model)
        config = language_model(_parse(content, "the config"))
        weights(config, tp or 1, unfused)  # a fault here comes first, since no --op would cure it
        ops = ops or checkpoint_ops(config, _parse(beside(_MODELOPT) or b"{}", _MODELOPT))
        return _workload(name, config, tp or 1, ops, unfused)
    except InputError as error:
        raise InputError(f"{model[:300]}: {error}") from None


def _workload(name: str, config: Mapping[str, Any], tp: int, ops: Sequence[Op], unfused: bool) -> Workload:
    shapes = distinct(
        Shape(op, weight.n, weight.k, None, weight.layers, weight.label)
        for op in dict.fromkeys(ops)
        for weight in weights(config, tp, unfused)
        if weight.quantised or op in HALF_OPS
    )
    return Workload(name_from(name), shapes, {"vision tower": 1} if config.get("vision_config") else {})


def _locate(model: str) -> tuple[str, bytes, Callable[[str], bytes | None]]:
    """The model's name, its config, and a reader for the files beside that."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if model and os.path.exists(path):
        path = path / _CONFIG if path.is_dir() else path
        beside = partial(_read, path.parent)
        if (content := beside(path.name)) is None:
            raise InputError(f"the folder has no {_CONFIG}")
        return _name_of(path), content, beside
    unknown = f"no such preset (they are {', '.join(PRESETS)}), file or folder"
    # The Hub's ids without an owner are a few old ones, so any other bare word is a slip, not worth a request.
    if not hub.is_repository(model) or ("/" not in model and "gpt2" not in model):
        raise InputError(f"{unknown}; a Hugging Face id has the form owner/name")
    try:
        if (content := hub.download(model, _CONFIG)) is None:
            raise InputError(f"the Hugging Face Hub has no {_CONFIG} for it")
    except InputError as error:
        raise InputError(f"no such file or folder, and {error}") from None
    return model.rpartition("/")[2], content, partial(hub.download, model)


def _name_of(config: Path) -> str:
    if config.name != _CONFIG:
        return config.stem
    if config.parent.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/REVISION
        return config.parents[2].name.rpartition("--")[2]
    return config.parent.name


def _read(folder: Path, name: str) -> bytes | None:
    try:
        with open(folder / name, "rb") as file:
            return file.read(hub.MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None


def _parse(content: bytes, what: str) -> dict[str, Any]:
    if len(content) > hub.MAX_CONFIG_BYTES:
        raise InputError(f"{what} is larger than the limit of {hub.MAX_CONFIG_BYTES >> 20} MB")
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{what} is not a JSON object")
    return parsed
