"""The vLLM plugin. Its `vllm.general_plugins` entry point does nothing unless DISPATCH_ENABLE is set."""

from ..switch import is_enabled

RIVAL = "vllm"


def register() -> None:
    """vLLM calls this in each of its processes."""
    if is_enabled():
        from .hooks import install

        install()
