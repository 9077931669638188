"""An emulated Hopper GPU in the CUDA driver's place, so that a backend's own launch code and kernels run on the CPU.

It shows faults of logic: a wrong index or layout, an access out of bounds, a deadlock, a missing wait. It knows nothing
of speed, clusters, memory ordering or the tensor cores' rounding, so it does not replace the `gpu` tests.
"""

import contextlib
import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from cuda.bindings import driver as bindings

from dispatch.backends import scratch
from dispatch.cuda import driver, launcher, nvrtc, tensor_map
from dispatch.cuda.cache import Binary, cache_key, kernel_folder
from tests.builders import H100
from tests.dispatch.emulator.translate import translate

LIMITS = H100.model_copy(update={"sm_count": 3})
"""So few that each block takes several tiles."""

_HERE = Path(__file__).parent
_COMPILER = ["g++", "-std=c++20", "-fPIC", "-w", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{_HERE}"]
_CHECKED = [
    "-O1",
    "-fsanitize=kernel-address,integer-divide-by-zero",
    "--param=asan-instrumentation-with-call-threshold=0",
]
_OK = (bindings.CUresult.CUDA_SUCCESS,)


class KernelFaultError(AssertionError):
    pass


def _library(files, options):
    """Compiles the first of the files."""
    key = cache_key(files, options, [path.read_text() for path in sorted(_HERE.glob("*.h"))])
    if not (path := kernel_folder() / f"emulated-{key}.so").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            subprocess.run([*_COMPILER, *options, "-c", next(iter(files)), "-o", "object"], cwd=folder, check=True)
            subprocess.run(["g++", "-shared", "-Wl,-Bsymbolic", "object", "-o", "built"], cwd=folder, check=True)
            Path(folder, "built").replace(path)
    return str(path)


@cache
def _machine():
    machine = ctypes.CDLL(_library({"machine.cpp": (_HERE / "machine.cpp").read_text()}, ["-O2"]), ctypes.RTLD_GLOBAL)
    machine.add_memory.argtypes = [ctypes.c_uint64] * 2
    machine.queue.argtypes = [ctypes.c_void_p, *[ctypes.c_uint32] * 3, ctypes.c_bool, ctypes.c_void_p]
    machine.synchronize.restype = ctypes.c_char_p
    return machine


def _build(program):
    entry = f'extern "C" void emulated(void** list, u32* sizes) {{ enter({program.entry}, list, sizes); }}'
    files = {"kernel.cpp": f'#include "device.h"\n{translate(program.source)}\n{entry}\n'}
    files |= {name: translate(text) for name, text in program.headers.items()}
    return Binary(_library(files, [*_CHECKED, *program.defines]).encode(), "emulated")


class _TensorMap(ctypes.c_uint64 * 16):
    def getPtr(self):
        return ctypes.addressof(self)


class _Driver:
    """The bindings' own types, with the calls that need a GPU replaced."""

    def __getattr__(self, name):
        return getattr(bindings, name)

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
        assert len(sizes) == len(strides) + 1 == len(box) == len(steps) == rank
        sizes, box = ([*map(int, each), 1][:3] for each in (sizes, box))
        strides, size = [*map(int, strides), 0][:2], int(kind.name.rpartition("UINT")[2]) // 8
        assert not any(each % 16 for each in (*strides, box[0] * size)) and max(box) <= 256 and min(*sizes, *box) > 0
        return *_OK, _TensorMap(address, *sizes, *strides, size, *box, not swizzle.name.endswith("NONE"))

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        assert address % 16 == 0
        tensor_map[0] = address
        return _OK

    def cuFuncSetAttribute(self, *_):
        return _OK

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, *_):
        return *_OK, 1

    def cuLaunchKernelEx(self, config, function, arguments, _):
        assert config.sharedMemBytes <= LIMITS.shared_bytes and config.gridDimX > 0
        cluster = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        assert not config.numAttrs or config.attrs[0].id != cluster, "clusters are not emulated"
        dependent = bool(config.numAttrs)
        _machine().queue(function, config.gridDimX, config.blockDimX, config.sharedMemBytes, dependent, arguments)
        self.launches += 1
        return _OK


class EmulatedGpu:
    device, limits = "cpu", LIMITS

    def __init__(self, monkeypatch):
        _machine()
        self._driver, self._scratch = _Driver(), []
        for module in (driver, launcher, tensor_map):
            monkeypatch.setattr(module, "api", lambda: self._driver)
        monkeypatch.setattr(driver, "gpu", lambda _: SimpleNamespace(limits=LIMITS))
        monkeypatch.setattr(driver, "on_gpu", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(driver, "load_function", self._load)
        monkeypatch.setattr(nvrtc.Program, "build", _build)
        monkeypatch.setattr(scratch, "allocate", self._allocate)
        monkeypatch.setattr(scratch, "release", lambda _: None)

    def run(self, launch, *, seed=0, **tensors):
        """Launches, waits, and gives the number of kernels. They may touch only these tensors and their scratch."""
        self._driver.launches, self._scratch = 0, []
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        try:
            launch(0, **{name: tensor.data_ptr() for name, tensor in given.items()})
            for tensor in (*given.values(), *self._scratch):
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                _machine().add_memory(tensor.data_ptr(), (last + 1) * tensor.element_size())
        finally:
            failure = _machine().synchronize(seed)
        if failure:
            raise KernelFaultError(failure.decode())
        return self._driver.launches

    def _allocate(self, size, *_):
        self._scratch.append(torch.full((size,), 0x7F, dtype=torch.uint8))
        return self._scratch[-1].data_ptr()

    @staticmethod
    def _load(image, entry, _):
        return ctypes.cast(ctypes.CDLL(image.decode())[entry], ctypes.c_void_p).value
