"""The serving engines and kernel libraries that are installed here, told without importing them."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata

_ENGINES = {"vllm": ("vllm",), "sglang": ("sglang", "sglang-kernel")}
_KERNEL_LIBRARIES = {"flashinfer": ("flashinfer-python",), "deep_gemm": ("deep-gemm", "sgl-deep-gemm")}


@cache
def installed_engines() -> dict[str, str]:
    """The version of each, by its name."""
    return _versions(_ENGINES)


@cache
def installed_kernel_libraries() -> dict[str, str]:
    """The version of each library that an engine takes kernels from, by the name that its kernels have as rivals."""
    return _versions(_KERNEL_LIBRARIES)


def _versions(distributions: Mapping[str, Sequence[str]]) -> dict[str, str]:
    found = ((owner, each) for owner, names in distributions.items() for each in reversed(names))
    return {owner: installed.version for owner, name in found for installed in metadata.distributions(name=name)}
