"""GPUs, contexts and loaded kernels, through the CUDA driver API."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import UUID

from tuning_tables import DeviceLimits
from tuning_tables.devices import gpu_slug

from ..errors import CudaError


@cache
def api() -> Any:
    """Return `cuda.bindings.driver`, initialised. It is imported late, so that hosts with no GPU never need it."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        raise CudaError(f"the CUDA driver cannot be loaded: {str(error).splitlines()[0]}") from None
    if status:
        raise CudaError(f"the CUDA driver did not start: {status.name}")
    return driver


def is_started() -> bool:
    """Return whether we or torch have started the driver. Once it has started, a forked process cannot use CUDA."""
    torch = sys.modules.get("torch")
    return bool(api.cache_info().currsize or (torch and torch.cuda.is_initialized()))


def present_gpus() -> "list[Gpu]":
    """Return every GPU that the driver offers. This starts the driver."""
    return [gpu(index) for index in range(gpu_count())]


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise CudaError if the call failed."""
    if result[0]:
        raise CudaError(result[0].name)
    return result[1] if len(result) > 1 else None


@dataclass(frozen=True)
class Gpu:
    """A GPU on this host. `index` is its number in torch."""

    index: int
    name: str
    slug: str
    limits: DeviceLimits
    uuid: str


def gpu_count() -> int:
    """Return how many GPUs the driver offers, or 0 if there is no driver."""
    with suppress(CudaError):
        return int(checked(api().cuDeviceGetCount()))
    return 0


@cache
def gpu(index: int) -> Gpu:
    """Return the name and the limits of GPU `index`."""
    cu = api()
    device = checked(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        number = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(number, device)))

    name = checked(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode().strip()
    limits = DeviceLimits(
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
    )
    uuid = UUID(bytes=checked(cu.cuDeviceGetUuid(device)).bytes)
    return Gpu(index, name, gpu_slug(name, limits.sm_count), limits, str(uuid))


@cache
def _primary_context(index: int) -> Any:
    cu = api()
    return checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Make torch's context for a GPU current in this thread, and allow set-up calls during graph capture."""
    cu = api()
    checked(cu.cuCtxPushCurrent(_primary_context(index)))
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
        cu.cuCtxPopCurrent()


@cache
def load_function(image: bytes, entry: str, index: int) -> Any:
    """Load a cubin or PTX image, and return its `CUfunction`, which may use all of the GPU's shared memory.

    Modules are never unloaded: a captured graph may launch from one for as long as the process lives.
    """
    cu = api()
    attribute = cu.CUfunction_attribute
    with on_gpu(index):
        function = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(image + b"\0")), entry.encode()))
        static = checked(cu.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = gpu(index).limits.shared_bytes - static
        checked(cu.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    return function


@cache
def prefer_shared_memory(function: Any, index: int) -> None:
    """Give a kernel the largest shared-memory carveout, as the GEMM has.

    An SM changes its split between L1 and shared memory only while idle, so kernels that overlap on one must agree.
    """
    cu = api()
    carveout = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    with on_gpu(index):
        checked(cu.cuFuncSetAttribute(function, carveout, 100))
