"""The serving engines that are installed here, told without importing them."""

from functools import cache
from importlib import metadata

_DISTRIBUTIONS = {"vllm": ("vllm",), "sglang": ("sglang", "sglang-kernel")}


@cache
def installed_engines() -> dict[str, str]:
    """The version of each, by its name."""
    found = ((engine, each) for engine, names in _DISTRIBUTIONS.items() for each in reversed(names))
    return {engine: installed.version for engine, name in found for installed in metadata.distributions(name=name)}
