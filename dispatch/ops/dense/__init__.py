"""The dense family: one GEMM with one weight, in any weight format."""

from .any_format import dense_gemm
from .half import linear, matmul
from .int4 import int4_linear
from .scaled import scaled_mm
from .weight_only import mx_linear, weight_only_linear

__all__ = ["dense_gemm", "int4_linear", "linear", "matmul", "mx_linear", "scaled_mm", "weight_only_linear"]
