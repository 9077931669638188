"""The MoE family: a whole layer of gated experts, and the grouped GEMM."""

from .grouped import grouped_mm
from .layer import moe

__all__ = ["grouped_mm", "moe"]
