"""The parts of cublasLt.h that we use. A test compiles each number and layout here against the real header."""

import ctypes
import re
import sys
from ctypes import byref, c_float, c_int, c_int8, c_int32, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

from tuning_tables.configs.cublaslt import release_of

from ...cuda.driver import on_gpu
from ...errors import CudaError

_WHEELS = ("nvidia-cublas", "nvidia-cublas-cu12")

CUDA_R_32F = 0
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUDA_R_8F_E4M3 = 28
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_STATUS_INVALID_VALUE = 7
CUBLAS_STATUS_NOT_SUPPORTED = 15
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F = 3


class Attribute(NamedTuple):
    """An enumerator, and the C type of the value that goes with it."""

    number: int
    kind: Any


CUBLASLT_MATMUL_DESC_TRANSA = Attribute(3, c_int32)
CUBLASLT_MATMUL_DESC_EPILOGUE = Attribute(7, c_uint32)
CUBLASLT_MATMUL_DESC_BIAS_POINTER = Attribute(8, c_void_p)
CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = Attribute(17, c_void_p)
CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = Attribute(18, c_void_p)
CUBLASLT_MATMUL_DESC_FAST_ACCUM = Attribute(25, c_int8)
CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = Attribute(26, c_int32)
CUBLASLT_MATMUL_DESC_A_SCALE_MODE = Attribute(31, c_int32)
CUBLASLT_MATMUL_DESC_B_SCALE_MODE = Attribute(32, c_int32)

CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = Attribute(1, c_uint64)
CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = Attribute(3, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = Attribute(5, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = Attribute(6, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = Attribute(7, c_uint32)
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = Attribute(8, c_uint32)

CUBLASLT_ALGO_CONFIG_ID = Attribute(0, c_int32)
CUBLASLT_ALGO_CONFIG_TILE_ID = Attribute(1, c_uint32)
CUBLASLT_ALGO_CONFIG_SPLITK_NUM = Attribute(2, c_int32)
CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME = Attribute(3, c_uint32)
CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING = Attribute(4, c_uint32)
CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION = Attribute(5, c_uint32)
CUBLASLT_ALGO_CONFIG_STAGES_ID = Attribute(6, c_uint32)
CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID = Attribute(7, c_uint16)
CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID = Attribute(8, c_uint16)


class Algorithm(ctypes.Structure):
    """`cublasLtMatmulAlgo_t`."""

    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(ctypes.Structure):
    """`cublasLtMatmulHeuristicResult_t`."""

    _fields_ = (
        ("algo", Algorithm),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


@cache
def api() -> ctypes.CDLL:
    """Return the copy of cuBLASLt that torch mapped into this process, whatever else the loader's path holds.

    Its functions declare no argument types, which makes calls cheaper: pass all but a C `int` as a ctypes value.
    """
    torch = import_module("torch")
    major = (torch.version.cuda or "").partition(".")[0]
    try:
        mapped = re.search(rf"/.*/libcublasLt[^/\n]*\.so\.{major}[.\d]*$", Path("/proc/self/maps").read_text(), re.M)
        if not (major and mapped):
            raise CudaError("this build of torch has not loaded cuBLASLt")
        library = ctypes.CDLL(mapped[0])
    except OSError as error:
        raise CudaError(f"cuBLASLt cannot be loaded: {error}") from None
    library.cublasLtGetVersion.restype = c_size_t
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


@cache
def version() -> int:
    """Return the library's version as a number, such as 130101 for 13.1.1."""
    return int(api().cublasLtGetVersion())


def release() -> str:
    """Return the library's version, such as "13.1.1". Before torch's slow import, it comes from the installed wheel."""
    if "torch" not in sys.modules:
        wheels = [wheel for name in _WHEELS for wheel in metadata.distributions(name=name)]
        if len(wheels) == 1:
            return ".".join(wheels[0].version.split(".")[:3])
    return release_of(version())


def status_name(status: int) -> str:
    return str(api().cublasLtGetStatusName(status).decode())


def check(status: int) -> None:
    """Raise CudaError unless a cuBLASLt status means success."""
    if status:
        raise CudaError(f"cuBLASLt failed with {status_name(status)}")


def set_attribute(setter: Any, target: Any, attribute: Attribute, value: int) -> int:
    """Call one of the library's `...SetAttribute` functions, and give its status."""
    return int(setter(target, attribute.number, byref(attribute.kind(value)), c_size_t(ctypes.sizeof(attribute.kind))))


@cache
def handle(index: int) -> c_void_p:
    """Return a GPU's cuBLASLt handle. It holds no stream and no workspace, so all threads and streams share it."""
    created = c_void_p()
    with on_gpu(index):
        check(api().cublasLtCreate(byref(created)))
    return created
