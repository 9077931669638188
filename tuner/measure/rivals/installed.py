"""Finding the installed serving engines and kernel libraries, without importing them."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata

from tuning_tables import Bucket, Problem, WeightKey, standard_bucket
from tuning_tables.rivals import layer_key, raced_rivals

_ENGINES = {"vllm": ("vllm",), "sglang": ("sglang", "sglang-kernel")}
_KERNEL_LIBRARIES = {
    "flashinfer": ("flashinfer-python",),
    "deep_gemm": ("deep-gemm", "sgl-deep-gemm"),
    "humming": ("humming-kernels",),
}
_chosen: dict[tuple[WeightKey, Bucket], Sequence[str]] = {}


@cache
def installed_engines() -> dict[str, str]:
    """Return the version of each installed engine, by name."""
    return _versions(_ENGINES)


@cache
def installed_kernel_libraries() -> dict[str, str]:
    """Return the version of each installed library that engines take kernels from, by its name as a rival."""
    return _versions(_KERNEL_LIBRARIES)


def race_only(rivals: Mapping[tuple[WeightKey, Bucket], Sequence[str]] | None) -> None:
    """Have this process race just these kernels, by `layer_key` and standard bucket. None restores the default."""
    _chosen.clear()
    _chosen.update(rivals or {})


def rival_names(problem: Problem) -> list[str]:
    """Return the names of the installed engines' kernels that race on a problem."""
    if (chosen := _chosen.get((layer_key(problem.weight), standard_bucket(problem.m)))) is not None:
        return list(chosen)
    return [name for engine in installed_engines() for name in raced_rivals(engine, problem.weight, problem.m)]


def _versions(distributions: Mapping[str, Sequence[str]]) -> dict[str, str]:
    found = ((owner, each) for owner, names in distributions.items() for each in reversed(names))
    return {owner: installed.version for owner, name in found for installed in metadata.distributions(name=name)}
