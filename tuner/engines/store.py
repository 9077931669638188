"""Where an engine's ranks meet. torch's TCP store listens on every interface, whatever address it is given."""

import tempfile
from functools import cache


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def file_store(*_: object) -> str:
    """torch's `init_method` for the one engine that this process starts."""
    return f"file://{_folder().name}/store"
