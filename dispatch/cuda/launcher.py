"""Launching one kernel through the driver, with its grid and argument list prepared ahead."""

import ctypes
from collections.abc import Sequence
from typing import Any

from ..errors import CudaError
from .driver import api, checked, on_gpu


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-dividend // divisor)


def launch_config(
    grid: Sequence[int], threads: int, shared_bytes: int = 0, *, cluster: int = 1, dependent: bool = False
) -> Any:
    """Return a `CUlaunchConfig`. A `dependent` kernel may start early, and must wait with `griddepcontrol.wait`."""
    cu = api()
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    attributes = []
    if cluster > 1:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
        attributes.append(attribute)
    if dependent:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class Launcher:
    """Launches one function with arguments that live at fixed host addresses.

    The caller writes the arguments and then calls `launch`. The driver copies them before it returns, so a lock
    around both steps makes one launcher safe for many threads.
    """

    __slots__ = ("_address", "_arguments", "_config", "_function", "_index", "_launch", "_stream")

    def __init__(self, function: Any, config: Any, arguments: Sequence[int], index: int) -> None:
        self._function, self._config, self._index = function, config, index
        self._arguments = (ctypes.c_void_p * len(arguments))(*arguments)
        self._address = ctypes.addressof(self._arguments)
        self._launch = api().cuLaunchKernelEx
        self._stream = 0

    def launch(self, stream: int) -> None:
        if stream != self._stream:
            self._config.hStream = api().CUstream(stream)
            self._stream = stream
        (status,) = self._launch(self._config, self._function, self._address, 0)
        if status:
            self._retry(status)

    def _retry(self, status: Any) -> None:
        """Retry a launch that failed because this thread has no CUDA context, or has another GPU's."""
        if status.name not in ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE"):
            raise CudaError(status.name)
        with on_gpu(self._index):
            checked(self._launch(self._config, self._function, self._address, 0))
