"""Drop-in linear layers that call the dispatcher."""

from .fp8_linear import Fp8Linear
from .int4_linear import Int4Linear
from .linear import Linear
from .mx_linear import MxLinear

__all__ = ["Fp8Linear", "Int4Linear", "Linear", "MxLinear"]
