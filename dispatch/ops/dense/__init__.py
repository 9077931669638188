"""The dense family: one GEMM with one weight, in any weight format."""

from .half import linear, matmul
from .scaled import scaled_mm
from .weight_only import mx_linear

__all__ = ["linear", "matmul", "mx_linear", "scaled_mm"]
