"""Config files from the Hugging Face Hub. Weights are never fetched."""

import os
import re

from tuning_tables import InputError

MAX_CONFIG_BYTES = 16 << 20

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_TIMEOUT_S = 20


def is_repository(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and ".." not in name and not name.lower().endswith(".json")


def download(repository: str, filename: str) -> bytes | None:
    """A file from a model's main branch, or None where the model has no such file."""
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        return _download_plainly(repository, filename)
    try:
        with open(huggingface_hub.hf_hub_download(repository, filename), "rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except errors.LocalEntryNotFoundError:
        if filename != "config.json" and huggingface_hub.constants.HF_HUB_OFFLINE:
            return None
        raise InputError("the Hugging Face Hub cannot be reached, and its cache has no copy") from None
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        raise _refusal(error.response.status_code) from None
    except Exception as error:  # which HTTP library raises here depends on the release
        raise InputError(f"the Hugging Face Hub cannot be read: {error}") from None


def _download_plainly(repository: str, filename: str) -> bytes | None:
    import httpx

    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
        raise InputError("HF_HUB_OFFLINE is set, and without huggingface_hub there is no cache to read")
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    headers = {"Authorization": f"Bearer {token}"} if (token := os.environ.get("HF_TOKEN", "").strip()) else {}
    url = f"{endpoint}/{repository}/resolve/main/{filename}"
    try:
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S) as response:
            if response.status_code == 404:
                return None
            if not response.is_success:
                raise _refusal(response.status_code)
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > MAX_CONFIG_BYTES:
                    break
            return bytes(content)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"the Hugging Face Hub cannot be reached: {type(error).__name__}") from None


def _refusal(status: int) -> InputError:
    hint = "; the model is unknown, or it is gated and needs HF_TOKEN" if status in (401, 403, 404) else ""
    return InputError(f"the Hugging Face Hub answered {status}{hint}")
