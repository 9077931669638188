"""Finding the installed serving engines and kernel libraries, without importing them."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata

_ENGINES = {"vllm": ("vllm",), "sglang": ("sglang", "sglang-kernel")}
_KERNEL_LIBRARIES = {"flashinfer": ("flashinfer-python",), "deep_gemm": ("deep-gemm", "sgl-deep-gemm")}


@cache
def installed_engines() -> dict[str, str]:
    """Return the version of each installed engine, by name."""
    return _versions(_ENGINES)


@cache
def installed_kernel_libraries() -> dict[str, str]:
    """Return the version of each installed library that engines take kernels from, by its name as a rival."""
    return _versions(_KERNEL_LIBRARIES)


def _versions(distributions: Mapping[str, Sequence[str]]) -> dict[str, str]:
    found = ((owner, each) for owner, names in distributions.items() for each in reversed(names))
    return {owner: installed.version for owner, name in found for installed in metadata.distributions(name=name)}
