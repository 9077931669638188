"""The LoRA family: a GEMM fused with a low-rank adapter for each token."""

from .fused import lora_linear

__all__ = ["lora_linear"]
