"""The vLLM plugin. Its `vllm.general_plugins` entry point does nothing unless DISPATCH_ENABLE is set."""

from ..preconditions import is_enabled, is_graphs_only

RIVAL = "vllm"


def register() -> None:
    """Install the plugin's hooks if it is enabled. vLLM calls this in each of its processes."""
    if is_enabled() or is_graphs_only():
        from .hooks import install

        install()
