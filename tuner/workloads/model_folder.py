"""Finding, in a model's folder, the config and the weight files that an engine would load."""

import re
from collections import defaultdict
from pathlib import Path

from tuning_tables import InputError
from tuning_tables.models.config import MAX_CONFIG_BYTES, parse_config

from .checkpoints import Headers

CONFIG = "config.json"
_MAX_INDEX_BYTES = 256 << 20
_COPIES = ("model", "consolidated")
"""The file stems of a whole copy of the weights, the preferred one first. Mistral's folders hold both."""
_SHARD = re.compile(r"(.+?)(?:\.safetensors)?[-_]\d{1,9}-of-(\d{1,9})\.safetensors")
_LFS_POINTER = b"version https://git-lfs"
_INSTEAD_OF_A_CONFIG = {
    "adapter_config.json": "it is a LoRA adapter's, so give it with --lora, and its base model with --model",
    "params.json": "params.json is not read, so give the model in Hugging Face's format",
    "*.gguf": "GGUF files are not read, so give the model in Hugging Face's format",
    f"*/{CONFIG}": "give the folder inside it that has one",
    f"snapshots/*/{CONFIG}": "give one of the folders in snapshots",
}


def config_in(folder: Path) -> Path:
    """Return the path of a folder's config. In the Hub's cache, a model's folder stands for its main revision."""
    main = (read_file(folder, "refs/main") or b"").decode(errors="replace").strip()
    for path in (folder / CONFIG, folder / "snapshots" / main[:100] / CONFIG):
        if path.exists():
            return path
    advice = next((f"; {text}" for pattern, text in _INSTEAD_OF_A_CONFIG.items() if any(folder.glob(pattern))), "")
    raise InputError(f"the folder has no {CONFIG}{advice}")


def read_file(folder: Path, name: str, limit: int = MAX_CONFIG_BYTES) -> bytes | None:
    """Return a file's content up to one byte past `limit`, or None if there is no such file."""
    try:
        with open(folder / name, "rb") as file:
            return file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None


def read_headers(config: Path) -> Headers:
    """Return the tensors of one copy of the weights. Those beside a config of another name may be another model's."""
    from safetensors import SafetensorError, safe_open

    headers: dict[str, tuple[list[int], str]] = {}
    for path in _weight_files(config.parent) if config.name == CONFIG else ():
        try:
            with safe_open(path, "numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                headers |= {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
        except OSError as error:
            raise InputError(f"{path.name} cannot be read: {error}") from None
        except SafetensorError as error:
            if (read_file(path.parent, path.name, len(_LFS_POINTER)) or b"").startswith(_LFS_POINTER):
                raise InputError(f"{path.name} is only a Git LFS pointer; run `git lfs pull`") from None
            raise InputError(f"{path.name} is damaged, or its download is incomplete ({error})") from None
    return headers


def _weight_files(folder: Path) -> list[Path]:
    """Return the files of the first whole copy of the weights, or none if the folder has no weights at all."""
    present = [path for path in sorted(folder.glob("*.safetensors")) if path.is_file()]
    present = [path for path in present if not path.name.startswith((".", "adapter_"))]
    sets: dict[tuple[str, int], list[Path]] = defaultdict(list)
    for path in present:
        shard = _SHARD.fullmatch(path.name)
        sets[(shard[1], int(shard[2])) if shard else (path.stem, 1)].append(path)
    short = {key: f"only {len(files)} of {key[1]} files like {files[0].name} are there" for key, files in sets.items()}
    short = {key: text for key, text in short.items() if len(sets[key]) < key[1]}
    faults = []
    for name in _COPIES:
        indexed = _indexed(folder, index := f"{name}.safetensors.index.json")
        missing = [path for path in indexed if not path.is_file()]
        if indexed and not missing:
            return indexed
        if len(missing) < len(indexed):
            faults.append(f"{missing[0].name[:200]}, which {index} names, is missing")
        for key in (key for key in sets if key[0] == name and not {*sets[key]} & {*indexed}):
            if key not in short:
                return sets[key]
    if faults := [*faults, *short.values()]:
        raise InputError(f"the download is incomplete: {faults[0]}")
    return present


def _indexed(folder: Path, index: str) -> list[Path]:
    """Return the files that an index names, or none if there is no such index."""
    if (content := read_file(folder, index, _MAX_INDEX_BYTES)) is None:
        return []
    files = parse_config(content, index, _MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise InputError(f"{index} has no weight_map from tensors to files")
    return [folder / name for name in sorted(set(files.values()))]
