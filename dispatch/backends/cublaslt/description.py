"""cuBLASLt's descriptors for a call, and the algorithms that can run it."""

import weakref
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

from tuning_tables.configs.cublaslt import FP32_REDUCTION, CublasLtConfig
from tuning_tables.weight_formats import DType

from ...cuda import ALIGNMENT
from ...errors import UnsupportedCallError
from ..call import Call
from . import library as lt

MAX_WORKSPACE_BYTES = 32 << 20
_MAX_SUGGESTIONS = 16
_PLACEHOLDER_ADDRESS = 0x10000 + ALIGNMENT
"""Takes the place of real addresses, since the library chooses kernels by whether a pointer is set and aligned."""

_TYPES = {DType.BF16: lt.CUDA_R_16BF, DType.FP16: lt.CUDA_R_16F, DType.E4M3: lt.CUDA_R_8F_E4M3}
_FIELDS = {
    "tile_id": lt.CUBLASLT_ALGO_CONFIG_TILE_ID,
    "splits": lt.CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
    "reduction_scheme": lt.CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
    "swizzling": lt.CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING,
    "custom_option": lt.CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION,
    "stages_id": lt.CUBLASLT_ALGO_CONFIG_STAGES_ID,
    "inner_shape_id": lt.CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID,
    "cluster_shape_id": lt.CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID,
}
_PREFERENCES = {
    lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: MAX_WORKSPACE_BYTES,
    lt.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: FP32_REDUCTION,
    lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: ALIGNMENT,
    lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: ALIGNMENT,
    lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: ALIGNMENT,
    lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: ALIGNMENT,
}


class Description:
    """The matmul and layout descriptors of one call.

    The library is column-major, so it computes the transpose of D: its A is our W, and its B is our A.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self._out_type = lt.CUDA_R_16F if call.half_out else lt.CUDA_R_16BF
        self._in_type = _TYPES[call.op.weight_format.input]
        self.vector_scales = _has_vector_scales(call)
        self.w = self._layout(self._in_type, call.k, call.n, call.stride_w)
        self.a = self._layout(self._in_type, call.k, call.m, call.stride_a)
        self.d = self._layout(self._out_type, call.n, call.m, call.stride_d)
        self.operation = self._create("MatmulDesc", lt.CUBLAS_COMPUTE_32F, lt.CUDA_R_32F)
        self.set(lt.CUBLASLT_MATMUL_DESC_TRANSA, lt.CUBLAS_OP_T)
        if call.op.is_fp8:
            self.set(lt.CUBLASLT_MATMUL_DESC_FAST_ACCUM, call.op.is_fast)
            self.set(lt.CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, _PLACEHOLDER_ADDRESS)
            self.set(lt.CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, _PLACEHOLDER_ADDRESS)
        if self.vector_scales:
            self.set(lt.CUBLASLT_MATMUL_DESC_A_SCALE_MODE, lt.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F)
            self.set(lt.CUBLASLT_MATMUL_DESC_B_SCALE_MODE, lt.CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F)
        if call.bias:
            self.set(lt.CUBLASLT_MATMUL_DESC_EPILOGUE, lt.CUBLASLT_EPILOGUE_BIAS)
            self.set(lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER, _PLACEHOLDER_ADDRESS)
            if call.op.is_fp8:
                self.set(lt.CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, self._out_type)

    def set(self, attribute: lt.Attribute, value: int) -> None:
        _require(lt.set_attribute(lt.api().cublasLtMatmulDescSetAttribute, self.operation, attribute, value))

    def suggestions(self, handle: c_void_p) -> list[CublasLtConfig]:
        """Return the configs that the library's heuristic offers, best first."""
        preference = self._create("MatmulPreference")
        for attribute, value in _PREFERENCES.items():
            lt.check(lt.set_attribute(lt.api().cublasLtMatmulPreferenceSetAttribute, preference, attribute, value))
        results, count = (lt.HeuristicResult * _MAX_SUGGESTIONS)(), c_int()
        status = lt.api().cublasLtMatmulAlgoGetHeuristic(
            handle, self.operation, self.w, self.a, self.d, self.d, preference, len(results), results, byref(count)
        )
        if status in (lt.CUBLAS_STATUS_NOT_SUPPORTED, lt.CUBLAS_STATUS_INVALID_VALUE):
            return []
        lt.check(status)
        return [self._config(result.algo) for result in results[: count.value] if not result.state]

    def rebuild(self, config: CublasLtConfig, handle: c_void_p) -> tuple[lt.Algorithm, int]:
        """Return a config's algorithm and workspace size. Raises UnsupportedCallError if the library refuses it."""
        api, algorithm, result = lt.api(), lt.Algorithm(), lt.HeuristicResult()
        types = (lt.CUBLAS_COMPUTE_32F, lt.CUDA_R_32F, self._in_type, self._in_type, self._out_type, self._out_type)
        _require(api.cublasLtMatmulAlgoInit(handle, *types, config.algorithm, byref(algorithm)))
        setter = api.cublasLtMatmulAlgoConfigSetAttribute
        for name, attribute in _FIELDS.items():
            if _read(algorithm, attribute) != (value := getattr(config, name)):
                _require(lt.set_attribute(setter, byref(algorithm), attribute, value))
        layouts = (self.w, self.a, self.d, self.d)
        _require(api.cublasLtMatmulAlgoCheck(handle, self.operation, *layouts, byref(algorithm), byref(result)))
        _require(result.state)
        return algorithm, result.workspaceSize

    def _config(self, algorithm: lt.Algorithm) -> CublasLtConfig:
        return CublasLtConfig(
            library_version=lt.version(),
            fast_accumulation=self.call.op.is_fast,
            algorithm=_read(algorithm, lt.CUBLASLT_ALGO_CONFIG_ID),
            **{name: _read(algorithm, attribute) for name, attribute in _FIELDS.items()},
        )

    def _layout(self, kind: int, rows: int, columns: int, stride: int) -> c_void_p:
        if columns > 1 and stride < rows:
            raise UnsupportedCallError("cuBLASLt does not take rows that overlap")
        return self._create("MatrixLayout", kind, c_uint64(rows), c_uint64(columns), c_int64(max(stride, rows)))

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        """Create a descriptor that lives as long as this object. Queued work and CUDA graphs do not refer to it."""
        created = c_void_p()
        _require(lt.api()[f"cublasLt{kind}Create"](byref(created), *arguments))
        weakref.finalize(self, lt.api()[f"cublasLt{kind}Destroy"], created).atexit = False
        return created


def _has_vector_scales(call: Call) -> bool:
    if not (call.op.is_fp8 and (call.scale_strides.a or call.scale_strides.w)):
        return False
    if (call.scale_strides.a or call.m == 1) and call.scale_strides.w:
        return True
    raise UnsupportedCallError("cuBLASLt does not take a single scale on one side and a vector on the other")


def _read(algorithm: lt.Algorithm, attribute: lt.Attribute) -> int:
    value = attribute.kind()
    getter = lt.api().cublasLtMatmulAlgoConfigGetAttribute
    _require(getter(byref(algorithm), attribute.number, byref(value), c_size_t(sizeof(value)), byref(c_size_t())))
    return int(value.value)


def _require(status: int) -> None:
    if status:
        raise UnsupportedCallError(f"cuBLASLt {lt.version()} refuses this algorithm or call: {lt.status_name(status)}")
