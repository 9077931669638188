"""Config files and tensor headers from the Hugging Face Hub. Weights are never fetched."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tuning_tables import InputError
from tuning_tables.models.config import MAX_CONFIG_BYTES

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def is_repository(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and ".." not in name and not name.lower().endswith(".json")


def download(repository: str, filename: str) -> bytes | None:
    """Return a file from a model's main branch, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    with _as_input_errors():
        try:
            path = hf_hub_download(repository, filename)
        except errors.EntryNotFoundError as error:
            if filename == "config.json" and isinstance(error, errors.LocalEntryNotFoundError):
                raise
            return None
    with open(path, "rb") as file:
        return file.read(MAX_CONFIG_BYTES + 1)


def tensor_headers(repository: str) -> dict[str, tuple[list[int], str]]:
    """Return each tensor's shape and dtype, read by range requests. A model with no safetensors has none."""
    from huggingface_hub import errors, get_safetensors_metadata

    with _as_input_errors():
        try:
            files = get_safetensors_metadata(repository).files_metadata.values()
        except (errors.NotASafetensorsRepoError, errors.OfflineModeIsEnabled):
            return {}
    return {name: (tensor.shape, tensor.dtype) for file in files for name, tensor in file.tensors.items()}


@contextmanager
def _as_input_errors() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.LocalEntryNotFoundError:
        raise InputError("the Hugging Face Hub cannot be reached, and its cache has no copy") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        hint = "; the model is unknown, or it is gated and needs HF_TOKEN" if status in (401, 403, 404) else ""
        raise InputError(f"the Hugging Face Hub answered {status}{hint}") from None
    except Exception as error:  # which HTTP library raises here depends on the release
        raise InputError(f"the Hugging Face Hub cannot be read: {error}") from None
