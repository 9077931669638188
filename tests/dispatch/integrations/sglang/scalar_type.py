"""A stand-in for `sgl_kernel.scalar_type`, since the Pythons for these tests have no kernel package."""

from types import SimpleNamespace
from typing import NamedTuple


class ScalarType(NamedTuple):
    size_bits: int
    bias: int = 0
    exponent: int = 0
    signed: bool = False

    def is_floating_point(self):
        return self.exponent > 0


scalar_types = SimpleNamespace(
    uint4=ScalarType(4),
    uint8=ScalarType(8),
    uint4b8=ScalarType(4, 8),
    uint8b128=ScalarType(8, 128),
    float4_e2m1f=ScalarType(4, exponent=2, signed=True),
    float8_e4m3fn=ScalarType(8, exponent=4, signed=True),
)
