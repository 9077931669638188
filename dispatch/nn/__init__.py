"""Drop-in linear layers that call the dispatcher."""

from .fp8_linear import Fp8Linear
from .linear import Linear
from .mx_linear import MxLinear

__all__ = ["Fp8Linear", "Linear", "MxLinear"]
