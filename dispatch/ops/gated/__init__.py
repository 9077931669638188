"""The gated family: an MLP's gate-up GEMM fused with its activation."""

from .fused import gated_linear

__all__ = ["gated_linear"]
