"""Config files from the Hugging Face Hub. Weights are never fetched."""

import re

from tuning_tables import InputError

MAX_CONFIG_BYTES = 16 << 20

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def is_repository(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and ".." not in name and not name.lower().endswith(".json")


def download(repository: str, filename: str) -> bytes | None:
    """A file from a model's main branch, or None where the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        with open(hf_hub_download(repository, filename), "rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except errors.EntryNotFoundError as error:
        if filename == "config.json" and isinstance(error, errors.LocalEntryNotFoundError):
            raise InputError("the Hugging Face Hub cannot be reached, and its cache has no copy") from None
        return None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        hint = "; the model is unknown, or it is gated and needs HF_TOKEN" if status in (401, 403, 404) else ""
        raise InputError(f"the Hugging Face Hub answered {status}{hint}") from None
    except Exception as error:  # which HTTP library raises here depends on the release
        raise InputError(f"the Hugging Face Hub cannot be read: {error}") from None
