"""A prepared `cublasLtMatmul` call, which needs only the addresses and the stream."""

import threading
from ctypes import byref, c_float, c_size_t, c_void_p

from ...cuda import ALIGNMENT, driver
from .. import scratch
from . import library as lt
from .description import Description

_VECTORS = (
    lt.CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
    lt.CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
    lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER,
)
"""The descriptor attributes that take the addresses of scale_a, scale_w and the bias."""


class MatmulLaunch:
    """A prepared cuBLASLt call. Each launch updates its arguments and descriptor in place, under a lock."""

    def __init__(self, description: Description, algorithm: lt.Algorithm, workspace_bytes: int, index: int) -> None:
        self._description, self._workspace_bytes, self._index = description, workspace_bytes, index
        self._a, self._w, self._d, self._workspace, self._stream = (c_void_p() for _ in range(5))
        self._arguments = (
            *(lt.handle(index), description.operation),
            *(byref(c_float(1)), self._w, description.w, self._a, description.a),
            *(byref(c_float(0)), self._d, description.d, self._d, description.d),
            *(byref(algorithm), self._workspace, c_size_t(workspace_bytes), self._stream),
        )
        self._matmul, self._set = lt.api().cublasLtMatmul, lt.api().cublasLtMatmulDescSetAttribute
        self._current_gpu = driver.api().cuCtxGetDevice
        self._pointer = c_void_p()
        self._pointer_argument = (byref(self._pointer), c_size_t(8))
        self._vectors = [0, 0, 0]
        call = description.call
        scales = (4 * call.m, 4 * call.n) if description.vector_scales else (4, 4) if call.op.is_fp8 else (0, 0)
        self._vector_bytes = (*scales, 2 * call.n * call.bias)
        self._lock = threading.Lock()

    def run(self, stream: int, *, a: int, w: int, d: int, scale_a: int = 0, scale_w: int = 0, bias: int = 0) -> None:
        """Launch the GEMM. This method is a `Launch`."""
        status, current = self._current_gpu()
        if status or int(current) != self._index:  # a new thread, or one that works on another GPU
            with driver.on_gpu(self._index):
                return self.run(stream, a=a, w=w, d=d, scale_a=scale_a, scale_w=scale_w, bias=bias)
        vectors = [scale_a, scale_w, bias]
        held: list[int] = []
        try:
            if (scale_a | scale_w | bias) % ALIGNMENT:
                self._align(vectors, held, stream)
            if self._workspace_bytes:
                held.append(scratch.allocate(self._workspace_bytes, self._index, stream))
            with self._lock:
                if vectors != self._vectors:
                    self._point_at(vectors)
                if self._workspace_bytes:
                    self._workspace.value = held[-1]
                self._a.value, self._w.value, self._d.value, self._stream.value = a, w, d, stream
                status = self._matmul(*self._arguments)
        finally:
            for address in held:
                scratch.release(address)
        return lt.check(status) if status else None

    def _point_at(self, vectors: list[int]) -> None:
        for place, address in enumerate(vectors):
            if address != self._vectors[place] and self._vector_bytes[place]:
                self._pointer.value = address
                lt.check(self._set(self._description.operation, _VECTORS[place].number, *self._pointer_argument))
            self._vectors[place] = address

    def _align(self, vectors: list[int], held: list[int], stream: int) -> None:
        """Copy any misaligned scales or bias to scratch memory, since the algorithm was checked for aligned ones."""
        for place, (address, size) in enumerate(zip(vectors, self._vector_bytes, strict=True)):
            if size and address % ALIGNMENT:
                held.append(scratch.allocate(size, self._index, stream))
                driver.checked(driver.api().cuMemcpyDtoDAsync(held[-1], address, size, stream))
                vectors[place] = held[-1]
