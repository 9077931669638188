"""The LoRA family: a GEMM fused with a low-rank adapter for each token."""

from .fused import lora_linear

__all__ = ["lora_linear"]
from .fused import GemmOperands as Operands, unfused  # TEMPORARY # noqa
