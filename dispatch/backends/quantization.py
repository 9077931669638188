"""How a kernel quantises its output for the next GEMM."""

from enum import StrEnum
from typing import NamedTuple

from tuning_tables.weight_formats import SCALE_PADDING


class ScaleMode(StrEnum):
    """Which values of an e4m3 output share a scale. The kernels number the modes in this order."""

    NONE = "none"
    """The output is not quantised, and stays in 16 bits."""
    FIXED = "fixed"
    """One static scale for the whole output, which the caller gives."""
    TOKEN = "token"
    """One dynamic scale for each token."""
    GROUP = "group"
    """One dynamic scale for each 128 values of a token. These scales are stored token-fastest."""


class Quantization(NamedTuple):
    """How an output is quantised to e4m3, and how its scales are stored."""

    scales: ScaleMode = ScaleMode.NONE
    power_of_two: bool = False
    """Whether each scale is rounded up to a power of two, as E8M0 would hold it."""
    padding: int = SCALE_PADDING
    """Group scales are stored with M padded to a multiple of this."""

    def column_stride(self, m: int) -> int:
        """Return the distance between one token's group scales, for `m` tokens."""
        return (m + self.padding - 1) // self.padding * self.padding


UNQUANTIZED = Quantization()
