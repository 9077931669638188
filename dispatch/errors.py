"""The exceptions that the dispatcher raises or handles."""

from tuning_tables import GemmDispatchError as GemmDispatchError
from tuning_tables import InputError as InputError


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
