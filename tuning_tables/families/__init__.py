"""Families of ops. A family says what a call computes around its GEMM, whatever the weight format."""

from .base import Family
from .dense import DENSE
from .gated import GATED
from .lora import LORA, Adapters
from .moe import GROUPED, MOE, Routing

__all__ = ["DENSE", "GATED", "GROUPED", "LORA", "MOE", "Adapters", "Family", "Routing"]
