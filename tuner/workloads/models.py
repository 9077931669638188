"""The workload of a model: a preset, a config.json, a model folder or a Hugging Face id."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tuning_tables import InputError, Op
from tuning_tables.files import expanded
from tuning_tables.models import PRESETS, Serving, config_workload, find_preset, parse_config, preset_workload
from tuning_tables.models.config import MAX_CONFIG_BYTES
from tuning_tables.workload import Workload

from . import hub
from .checkpoints import Headers, find_weights

CONFIG = "config.json"
MODELOPT = "hf_quant_config.json"


class Checkpoint(NamedTuple):
    name: str
    config: bytes
    read: Callable[[str], bytes | None]
    """Gives a file beside the config."""
    read_headers: Callable[[], Headers]


def from_model(
    model: str,
    *,
    tp: int | None = None,
    ops: Sequence[Op] = (),
    unfused: bool = False,
    ep: int | None = None,
    engine: str | None = None,
    quantization: str | None = None,
) -> Workload:
    """The weights of one of `tp` ranks, in `ops` or else in the checkpoint's own.

    Q, K and V are one product, and so are gate and up, unless `unfused`. Experts are spread over `ep` ranks. With an
    `engine` the ops are those that it calls. `quantization` is the engine's flag of that name, for a 16-bit checkpoint.
    """
    serving = Serving(tp, ep, engine, ops, unfused, quantization=quantization)
    try:
        if preset := find_preset(model):
            return preset_workload(preset, serving)
        name, config, read, read_headers = locate(model)
        fields, modelopt = parse_config(config), {} if ops else parse_config(read(MODELOPT) or b"{}", MODELOPT)
        return config_workload(name, fields, serving, modelopt, partial(find_weights, read_headers=read_headers))
    except InputError as error:
        raise InputError(f"{model[:300]}: {error}") from None


def locate(model: str) -> Checkpoint:
    path = Path(os.path.abspath(expanded(model)))
    if model and os.path.exists(path):
        path = path / CONFIG if path.is_dir() else path
        if (content := _read(path.parent, path.name)) is None:
            raise InputError(f"the folder has no {CONFIG}")
        return Checkpoint(_name_of(path), content, partial(_read, path.parent), partial(_read_headers, path))
    unknown = f"no such preset (they are {', '.join(PRESETS)}), file or folder"
    # The Hub's ids without an owner are a few old ones, so any other bare word is a slip, not worth a request.
    if not hub.is_repository(model) or ("/" not in model and "gpt2" not in model):
        raise InputError(f"{unknown}; a Hugging Face id has the form owner/name")
    try:
        if (content := hub.download(model, CONFIG)) is None:
            raise InputError(f"the Hugging Face Hub has no {CONFIG} for it")
    except InputError as error:
        raise InputError(f"no such file or folder, and {error}") from None
    return Checkpoint(
        model.rpartition("/")[2], content, partial(hub.download, model), partial(hub.tensor_headers, model)
    )


def _name_of(config: Path) -> str:
    if config.name != CONFIG:
        return config.stem
    if config.parent.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/REVISION
        return config.parents[2].name.rpartition("--")[2]
    return config.parent.name


def _read(folder: Path, name: str) -> bytes | None:
    try:
        with open(folder / name, "rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None


def _read_headers(config: Path) -> Headers:
    """Tensors beside a config of another name may be another model's."""
    from safetensors import SafetensorError, safe_open

    headers: dict[str, tuple[list[int], str]] = {}
    for path in sorted(config.parent.glob("*.safetensors")) if config.name == CONFIG else ():
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                headers |= {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path.name} cannot be read: {error}") from None
    return headers
