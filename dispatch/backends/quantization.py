"""How a kernel rounds its result for the GEMM that follows."""

from enum import StrEnum
from typing import NamedTuple

from tuning_tables.weight_formats import SCALE_PADDING


class ScaleMode(StrEnum):
    """What shares a scale in an e4m3 result."""

    NONE = "none"
    """The result keeps 16 bits."""
    FIXED = "fixed"
    """All of it, and the caller gives the scale."""
    TOKEN = "token"
    GROUP = "group"
    """Each 128 values of a token. These scales are stored token-fastest."""


class Quantization(NamedTuple):
    scales: ScaleMode = ScaleMode.NONE
    power_of_two: bool = False
    """Whether each scale is rounded up to one, as E8M0 would hold it."""
    padding: int = SCALE_PADDING
    """The columns of group scales are a multiple of this many apart."""

    def column_stride(self, m: int) -> int:
        return (m + self.padding - 1) // self.padding * self.padding


UNQUANTIZED = Quantization()
