"""A file rendezvous for an engine's ranks. torch's TCP store listens on every interface, whatever its address."""

import tempfile
from functools import cache


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def file_store(*_: object) -> str:
    """Return torch's `init_method` for the one engine that this process starts."""
    return f"file://{_folder().name}/store"
