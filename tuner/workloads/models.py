"""The workload of a model: a preset, a config.json, a model folder or a Hugging Face id."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tuning_tables import InputError
from tuning_tables.file_formats.text_files import faults_at
from tuning_tables.files import expanded
from tuning_tables.models.config import parse_config
from tuning_tables.models.presets import PRESETS, find_preset
from tuning_tables.models.serving import Serving, config_workload, preset_workload
from tuning_tables.workload import Workload

from . import hub
from .checkpoints import Headers, find_weights
from .model_folder import CONFIG, config_in, read_file, read_headers

MODELOPT = "hf_quant_config.json"


class Checkpoint(NamedTuple):
    """A model's config, and functions that read the rest of its checkpoint."""

    name: str
    config: bytes
    read: Callable[[str], bytes | None]
    """Returns the content of a file beside the config, or None."""
    read_headers: Callable[[], Headers]


def from_model(model: str, **options: Any) -> Workload:
    """Return the weights of one rank of a model. `options` are the fields of `Serving`, such as `tp` and `engine`."""
    serving = Serving(**options)
    with faults_at(model[:300]):
        if preset := find_preset(model):
            return preset_workload(preset, serving)
        name, config, read, headers = locate(model)
        fields, modelopt = parse_config(config), {} if serving.ops else parse_config(read(MODELOPT) or b"{}", MODELOPT)
        return config_workload(name, fields, serving, modelopt, partial(find_weights, read_headers=headers))


def locate(model: str) -> Checkpoint:
    """Return the checkpoint that a path or a Hugging Face id names."""
    path = Path(os.path.abspath(expanded(model)))
    if model and os.path.exists(path):
        path = config_in(path) if path.is_dir() else path
        read = partial(read_file, path.parent)
        return Checkpoint(_name_of(path), read(path.name) or b"", read, partial(read_headers, path))
    unknown = f"no such preset (they are {', '.join(PRESETS)}), file or folder"
    # The Hub's ids without an owner are a few old ones, so any other bare word is a slip, not worth a request.
    if not hub.is_repository(model) or ("/" not in model and "gpt2" not in model):
        raise InputError(f"{unknown}; a Hugging Face id has the form owner/name")
    try:
        if (content := hub.download(model, CONFIG)) is None:
            raise InputError(f"the Hugging Face Hub has no {CONFIG} for it")
    except InputError as error:
        raise InputError(f"no such file or folder, and {error}") from None
    name = model.rpartition("/")[2]
    return Checkpoint(name, content, partial(hub.download, model), partial(hub.tensor_headers, model))


def _name_of(config: Path) -> str:
    if config.name != CONFIG:
        return config.stem
    if config.parent.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/REVISION
        return config.parents[2].name.rpartition("--")[2]
    return config.parent.name
