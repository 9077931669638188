"""The public products, under the module name that saved graphs know them by."""

from .ops.dense import linear, matmul
from .ops.mx import mx_linear
from .ops.scaled import scaled_mm

__all__ = ["linear", "matmul", "mx_linear", "scaled_mm"]
