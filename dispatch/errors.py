"""Errors of the runtime."""

from tuning_tables import GemmDispatchError, InputError

__all__ = [
    "BuildError",
    "CudaError",
    "GemmDispatchError",
    "InputError",
    "MissError",
    "ResourceError",
    "UnsupportedCallError",
]


class CudaError(GemmDispatchError, RuntimeError):
    """The CUDA driver is missing or refused a call."""


class BuildError(GemmDispatchError, RuntimeError):
    """A kernel cannot be built."""


class ResourceError(BuildError):
    """A kernel compiled, but it spills registers or needs more shared memory than the GPU has."""


class UnsupportedCallError(GemmDispatchError, RuntimeError):
    """A legal config cannot run this call, for instance because of its strides."""


class MissError(GemmDispatchError, RuntimeError):
    """No row covers a call, and misses are configured to raise."""
