"""The SGLang plugin. Its `sglang.srt.plugins` entry point does nothing unless DISPATCH_ENABLE is set."""

from ..preconditions import is_enabled

RIVAL = "sglang"


def register() -> None:
    """Register the plugin's hooks if it is enabled. SGLang calls this in each process, and then applies the hooks."""
    if is_enabled():
        from .hooks import install

        install()
